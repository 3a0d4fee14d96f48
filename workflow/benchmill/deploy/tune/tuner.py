"""Spend a budget: screen candidates in rounds, and then measure the finalists afresh."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from benchmill.config import ConfigError
from benchmill.deploy.profile import job_of, profile_job
from benchmill.deploy.tune.candidates import (
    Candidate,
    baseline_among,
    fastest_first,
    read_candidates,
)
from benchmill.deploy.tune.rounds import RoundRunner
from benchmill.deploy.tune.search import Search
from benchmill.deploy.tune.space import Space
from benchmill.planning.bounds import format_duration
from benchmill.results.csvfile import ResultsError
from benchmill.results.status import TargetError
from benchmill.runner.pauses import active_time
from benchmill.spec.target import Target
from benchmill.table.bounds import Bounds
from benchmill.table.choices import Advice, Option, advise, data_note
from benchmill.table.measurements import pluralize
from benchmill.table.ratios import MARGIN, Ratio, paired_ratio
from benchmill.tasks.search import CAPACITY, Values

_MAX_IN_ROUND = 8
_EXPORT_SECONDS, _PROFILE_SECONDS = 15.0, 15.0
# The most of the budget that is kept back for the final round and the package.
_MAX_RESERVE = 0.45
# A gain of this size is no noise of one screening.
_CLEAR_GAIN = 2.0


@dataclass
class TuneResult:
    screened: list[Candidate]
    finalists: list[Candidate]
    """Those that the final round measured to the end, with the baseline."""
    winner: Candidate | None
    advice: Advice
    notes: list[str]
    space: Space

    @property
    def baseline_words(self) -> str:
        return "yours" if self.space.rules.tunes_own else "fp32"

    @property
    def confirmed(self) -> bool:
        return self.winner in self.finalists

    @property
    def speedup(self) -> tuple[str, Ratio] | None:
        """The name of the baseline in the winner's stage, and the winner's gain on it."""
        winner, own = self.winner, self.space.own
        baseline = baseline_among(self.finalists if self.confirmed else self.screened, own)
        if winner and not baseline:  # The final round had only the finalists.
            baseline, name = baseline_among(self.screened, own), winner.target.name
            if self.space.goal != CAPACITY:  # The best of many short trials would be a lucky one.
                winner = next((c for c in self.screened if c.target.name == name), None)
        if not (winner and winner.option and baseline and baseline.option) or baseline is winner:
            return None
        name = f"your set-up ({baseline.name})" if own else baseline.name
        if winner in self.finalists or paired_ratio(winner.measurement, baseline.measurement):
            return name, winner.option.over(baseline.option)
        # Their rounds are joined only by a chain of references.
        return name, Ratio(winner.speed / baseline.speed, None)


class Tuner:
    def __init__(
        self, space: Space, rounds: RoundRunner, bounds: Bounds, say: Callable[[str], None]
    ) -> None:
        self._space, self._rounds, self._bounds, self._say = space, rounds, bounds, say
        self._search = Search(space, bounds, self._find_layers)
        self._notes = list(space.rules.notes)
        self._search_ends = 0.0
        """No screening is planned to last beyond this."""
        self._measuring_ends = 0.0
        """A round that is measuring is stopped only at this time."""
        if not self._search.starts:
            raise ConfigError("no runtime and precision of the config can run on this device")

    def tune(self, deadline: float, strict: bool = True) -> TuneResult:
        """`deadline` is on the clock `active_time`. Time is left before it to write the package.

        Only a final round counts replicas, so for capacity it passes a deadline that is not strict.
        """
        most = _MAX_RESERVE * (deadline - active_time())
        for number in count(1):
            self._search_ends = deadline - min(self._reserve(), most)
            self._measuring_ends = deadline - min(self._packing(), most / 3)
            if not self._screen(str(number)):
                break
        return self._choose(self._final(strict or self._space.goal != CAPACITY))

    def _screen(self, label: str) -> bool:
        """Run one round of the search, and return whether to go on."""
        untried: set[str] = set()
        for wanted in self._search.proposals():
            untried |= {target.name for target in wanted}
            if chosen := self._affordable(label, wanted):
                planned_end = self._search_ends if self._search.best else self._measuring_ends
                if not (unfinished := self._measure(label, chosen, planned_end)):
                    return True
                # The builds overran. Those that did end are measured, at the final round's cost.
                built = self._rounds.built(self._for_screening(unfinished))
                if built and not self._space.own and active_time() < self._measuring_ends:
                    ready = [target for target in unfinished if target.name in built]
                    self._measure(f"{label}-built", ready, math.inf)
                break
        if untried := untried - self._search.screened.keys():
            self._notes.append(f"the budget left {pluralize(len(untried), 'candidate')} untried")
        return False

    def _affordable(self, label: str, wanted: Sequence[Target]) -> list[Target]:
        """Return those that fit in the time: at least one, until there is an answer."""
        left, chosen = self._search_ends - active_time(), list[Target]()
        for target in wanted:
            members = self._for_screening(self._with_reference([*chosen, target]))
            if len(members) <= _MAX_IN_ROUND and self._rounds.seconds(label, members) < left:
                chosen.append(target)
        if self._search.best is None and not any(map(self._space.holds, chosen)):
            return list(wanted[:1]) if active_time() < self._measuring_ends else []
        return chosen

    def _measure(self, label: str, chosen: Sequence[Target], planned_end: float) -> list[Target]:
        """Screen these targets, and return those for which the time ran out."""
        search, left = self._search, max(self._search_ends - active_time(), 0)
        limit = f", {format_duration(left)} to search" if math.isfinite(left) else ""
        self._say(f"Round {label}: {pluralize(len(chosen), 'candidate')}{limit}{self._progress()}")
        members = self._with_reference(chosen)
        prepared = self._for_screening(members)
        # A compilation is part of the measurement, and must leave the final round its time.
        rules = self._space.rules
        compiles = rules.tunes_own and all(map(rules.build_cost, chosen))
        end = min(planned_end, self._measuring_ends) if compiles else self._measuring_ends
        if source := self._rounds.run(label, prepared, end, planned_end):
            search.record(read_candidates(members, source, self._bounds, search.fp32))
        if self._bounds.top1_loss is not None and search.fp32 and search.fp32.value("top1") is None:
            raise ConfigError("--max-top1-loss needs labels, and the data has none")
        return [target for target in chosen if target.name not in search.screened]

    def _progress(self) -> str:
        if (best := self._search.best) is None:
            return ""
        baseline = baseline_among(self._search.screened.values(), own := self._space.own)
        words = "your set-up" if own else "fp32"
        gain = f", at {best.speed / baseline.speed:.2f} times {words}" if baseline else ""
        gain *= baseline is not best
        return f"; the best so far is {self._space.label(best.target) or best.name}{gain}"

    def _final(self, strict: bool) -> list[Candidate]:
        """Measure the finalists interleaved with the baseline, as thoroughly as the time allows."""
        finalists = [candidate.target for candidate in self._search.finalists()]
        left = self._measuring_ends - active_time()
        end = self._measuring_ends if strict else math.inf
        if not finalists or active_time() >= end:
            return []
        plans = [
            self._final_targets(finalists[:size], effort)
            for size in range(len(finalists), 0, -1)
            for effort in self._space.rules.final_efforts()
        ]
        targets = next((x for x in plans if self._final_seconds(x) < left), plans[-1])
        self._say(f"Final round: {pluralize(len(targets), 'target')}, measured afresh")
        if (source := self._rounds.run("final", targets, end)) is None:
            return []
        candidates = read_candidates(targets, source, self._bounds)
        first = next((candidate.option for candidate in candidates if candidate.option), None)
        for each in candidates:
            each.speed = each.option.over(first).value if each.option and first else 0.0
        return candidates

    def _final_targets(self, finalists: Sequence[Target], effort: Values) -> list[Target]:
        """Add the fastest baseline that was screened, and one to pair with the favourite."""
        screened, alike = self._search.screened, self._space.baseline(finalists[0])
        fastest = baseline_among(screened.values(), self._space.own)
        baselines = [fastest.target] if fastest else []
        if self._space.goal != CAPACITY:
            baselines += [alike] * (alike.name not in screened)
        elif fastest and (self._search.best or fastest).speed >= _CLEAR_GAIN * fastest.speed:
            baselines = []  # Rates are never paired, and a slow one's trials would take the round.
        prepared = (self._prepared(t, effort, final=True) for t in (*baselines, *finalists))
        return list({target.name: target for target in prepared}.values())

    def _choose(self, finalists: list[Candidate]) -> TuneResult:
        """Choose by the final round. A finalist that it had no time for counts as screened."""
        screened = list(self._search.screened.values())
        remeasured = {candidate.target.name for candidate in finalists}
        unconfirmed = [c for c in self._search.finalists() if c.target.name not in remeasured]
        favourite_is_missing = unconfirmed[:1] == self._search.finalists()[:1]
        if favourite_is_missing:
            judged = [c for c in screened if c.target.name not in remeasured]
        elif any(c.fits for c in self._eligible(finalists)):
            judged = finalists
        else:
            judged = unconfirmed if any(c.fits for c in unconfirmed) else finalists
        by_option = {c.option: c for c in self._eligible(judged) if c.option}
        advice = advise(Advice("", "", "", "", self._ties_broken(by_option)), self._bounds)
        winner = by_option[advice.best] if advice.best else None
        if unchecked := [c.option for c in fastest_first(screened) if c.option and c.needs_data]:
            self._notes.append(f"{data_note(unchecked)}. Give real ones with --data")
        if winner and winner not in finalists:
            self._notes.append(
                "the budget ended before a final round could measure it, so these metrics are "
                "from the screening that chose it, and were not confirmed"
            )
        return TuneResult(screened, finalists, winner, advice, self._notes, self._space)

    def _ties_broken(self, by_option: Mapping[Option, Candidate]) -> list[Option]:
        """For what noise could gain, neither change the user's set-up nor give up accuracy."""
        advice = advise(Advice("", "", "", "", ranked := list(by_option)), self._bounds)
        if (best := advice.best) is None:
            return ranked
        place = ranked.index(best)
        if self._space.own:
            near = (by_option[x] for x in (best, *advice.tied) if best.over(x).value < 1 + MARGIN)
            chosen = min(near, key=lambda candidate: len(self._space.changes(candidate.target)))
        else:
            chosen = self._search.most_accurate([by_option[x] for x in ranked[place:]])
        assert chosen.option
        return list(dict.fromkeys([*ranked[:place], chosen.option, *ranked[place:]]))

    def _eligible(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Leave out a baseline that the user's keys rule out, and what needs real inputs."""
        ranked = fastest_first(candidates)
        return [c for c in ranked if self._space.holds(c.target) and not c.needs_data]

    def _reserve(self) -> float:
        """Return the seconds that the final round and the package should take."""
        likely = [candidate.target for candidate in self._search.finalists()]
        targets = likely or [self._space.baseline(self._search.starts[0])]
        efforts = self._space.rules.final_efforts()
        members = self._final_targets(targets, efforts[len(efforts) // 2])
        return self._final_seconds(members) * (1.2 if likely else 3) + self._packing()

    def _final_seconds(self, targets: Sequence[Target]) -> float:
        seconds = 0.0
        for target in targets:
            screened = self._search.screened.get(target.name)
            each = screened and self._space.rules.repeat_seconds(target, screened.metrics)
            if not each or target.effort.repeats == "auto":
                return self._rounds.seconds("final", targets)
            seconds += each * target.effort.repeats
        return seconds

    def _packing(self) -> float:
        return 0.0 if self._space.rules.tunes_own else _EXPORT_SECONDS * self._rounds.pace

    def _with_reference(self, targets: Sequence[Target]) -> list[Target]:
        """Add the best so far, if it would be paired with them.

        Unpaired, it would only lose the luck that made it the best, which would flatter the rest.
        """
        if reference := self._search.reference:
            first, *others = self._for_screening([reference.target, *targets])
            if self._rounds.interleaves(first, others):
                return [reference.target, *targets]
        return list(targets)

    def _for_screening(self, targets: Sequence[Target]) -> list[Target]:
        effort = self._space.rules.screening_effort
        return [self._prepared(target, effort(target), final=False) for target in targets]

    def _prepared(self, target: Target, effort: Values, final: bool) -> Target:
        """Give a target its effort, and its half of the user's or the built-in samples."""
        # An error that the user allows must not make it `invalid`; a smaller one is only a bound.
        if (self._bounds.error or 0) > (self._space.rules.error_limit(target) or math.inf):
            effort = {**effort, "max_error": self._bounds.error}
        settings = target.settings.model_copy(update=self._space.rules.halves[final])
        update = {"effort": target.effort.model_copy(update=effort), "settings": settings}
        return target.model_copy(update=update)

    def _find_layers(self, candidate: Candidate) -> list[str]:
        if (left := self._search_ends - active_time()) < _PROFILE_SECONDS * self._rounds.pace:
            return []
        self._say(f"Looking for the layers at which the error of {candidate.name} enters")
        try:
            job = job_of(candidate.source, candidate.target.name)
            if self._bounds.error:  # It names as many layers as it takes to come within the limit.
                effort = job.target.effort.model_copy(update={"max_error": self._bounds.error})
                target = job.target.model_copy(update={"effort": effort})
                job = job.model_copy(update={"target": target})
            return profile_job(job, left).blamed
        except (ResultsError, TargetError) as error:
            self._notes.append(f"{candidate.name} could not be profiled: {error}")
            return []
