"""Judge a relation from rounds in which its two sides take turns."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Literal

from pydantic import BaseModel, Field
from scipy.special import bdtr

from benchmill.results.samples import Findings
from benchmill.selftest.relations import Relation

# Fewer rounds give a median no 95% interval.
_MIN_ROUNDS = 6
_MAX_SECONDS = 20


class RelationResult(BaseModel):
    """The answer for one relation, with all that it was computed from."""

    relation: str
    verdict: Literal["pass", "fail", "skipped"]
    ratio: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    expected: str
    source: str
    reason: str = ""
    rounds: list[tuple[float, float]] = Field(default_factory=list)
    """The FLOP/s of the subject and of the baseline."""
    findings: list[Findings] = Field(default_factory=list)

    @classmethod
    def of(cls, relation: Relation, **fields: object) -> "RelationResult":
        fixed = {"relation": relation.name, "expected": relation.expected}
        return cls.model_validate(fixed | {"source": relation.source} | fields)


def judged(relation: Relation, ratio: float, **fields: object) -> RelationResult:
    verdict = "pass" if relation.low <= ratio <= relation.high else "fail"
    return RelationResult.of(relation, verdict=verdict, ratio=ratio, **fields)


def in_turns(
    relation: Relation, subject: Callable[[], float], baseline: Callable[[], float]
) -> RelationResult:
    """Add rounds until the median ratio's interval is inside the range or outside it, or the time
    is up. The median then decides."""
    rounds: list[tuple[float, float]] = []
    deadline = time.monotonic() + _MAX_SECONDS
    while True:
        rounds.append((subject(), baseline()))
        rounds.append((baseline(), subject())[::-1])
        if len(rounds) < _MIN_ROUNDS:
            continue
        ratios = sorted(ours / theirs for ours, theirs in rounds)
        low, high = _median_interval(ratios)
        inside = relation.low <= low and high <= relation.high
        if inside or high < relation.low or low > relation.high or time.monotonic() > deadline:
            return judged(relation, median(ratios), ci_low=low, ci_high=high, rounds=rounds)


def _median_interval(ordered: Sequence[float]) -> tuple[float, float]:
    """Return the sign test's 95% interval, which a stall in one round cannot move."""
    count = len(ordered)
    outside = max(k for k in range(count // 2) if bdtr(k, count, 0.5) <= 0.025)
    return ordered[outside], ordered[-1 - outside]
