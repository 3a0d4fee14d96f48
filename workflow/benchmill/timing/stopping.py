"""When to stop adding processes."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from benchmill.results.samples import Headline
from benchmill.spec.settings import Effort
from benchmill.timing.intervals import pooled

# Stopping on a narrow interval favours samples that happen to agree. From 7 processes on, the
# 95% interval still covers the truth 94% of the time; from 3, only 91%.
MIN_REPEATS_TO_CONVERGE = 7
# Each process may spend the budget over this many.
USUAL_REPEATS = 10
MIN_REPEATS = 3
# The jackknife of a percentile takes time with the square of the count of processes.
MAX_REPEATS = 500

StopReason = Literal["repeats", "tolerance", "budget", "most-repeats", "no-case", "timeout"]


class Cost(NamedTuple):
    """The seconds that one process took. In a group, the other members' turns are left out."""

    measuring: float
    whole: float = 0.0
    """With loading and checking."""
    job: float = 0.0
    """Those of the whole job so far, which count towards its timeout."""


class StoppingRule:
    def __init__(self, effort: Effort) -> None:
        self._effort = effort
        self._headlines: list[Headline] = []
        self._costs: list[Cost] = []

    def add(self, headline: Headline, cost: Cost) -> None:
        """Count one process."""
        self._headlines.append(headline)
        self._costs.append(cost)

    def reason(self) -> StopReason | None:
        """Why to stop now, or None to go on. With `tolerance`, another process is affordable."""
        effort, count = self._effort, len(self._costs)
        if effort.repeats != "auto":
            return "repeats" if count >= effort.repeats else None
        if count < MIN_REPEATS or (effort.duration and count < MIN_REPEATS_TO_CONVERGE):
            return None  # A burn-in is shared out between MIN_REPEATS_TO_CONVERGE processes.
        if count >= MAX_REPEATS:
            return "most-repeats"
        # Loading counts too for the further processes, or cheap calls could add hours of it.
        further = count >= USUAL_REPEATS
        spent = sum(max(cost.measuring, further * cost.whole) for cost in self._costs)
        if spent * (count + 1) / count > effort.budget:
            return "budget"
        if further and effort.timeout and self._costs[-1].job > effort.timeout / 2:
            return "timeout"  # A narrower interval is not worth the risk of losing the result.
        if count < MIN_REPEATS_TO_CONVERGE:
            return None
        estimate = pooled(*zip(*self._headlines, strict=True))
        return "tolerance" if estimate.within(effort.tolerance) else None


class CaseRules:
    """A rule for each case of a target. Every process runs all cases, so the last one decides."""

    def __init__(self, effort: Effort) -> None:
        self._effort = effort
        self._rules: dict[str, StoppingRule] | None = None

    def add(self, headlines: Mapping[str, Headline], cost: Cost) -> None:
        """A case that is missing has failed, and is waited for no more."""
        if self._rules is None:
            self._rules = {case: StoppingRule(self._effort) for case in headlines}
        self._rules = {case: rule for case, rule in self._rules.items() if case in headlines}
        for case, rule in self._rules.items():
            rule.add(headlines[case], cost)

    def reason(self) -> StopReason | None:
        if self._rules is None:
            return None
        reasons = [rule.reason() for rule in self._rules.values()]
        if None in reasons:
            return None
        return min(reasons, key=lambda reason: reason == "tolerance", default="no-case")
