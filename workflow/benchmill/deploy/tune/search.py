"""Decide what to try next: a hill climb from each family of candidates, one key at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from benchmill.deploy.tune.candidates import Candidate, fastest_first
from benchmill.deploy.tune.space import Space, value_of
from benchmill.runtimes.registry import RUNTIMES
from benchmill.spec.target import Target
from benchmill.table.bounds import ACCURACY, Bounds
from benchmill.table.measurements import Measurement, group_by
from benchmill.table.ratios import MARGIN
from benchmill.tasks.search import CAPACITY

# A screening may be wrong by this factor, and a step must gain this much to be followed further.
_NOISE, _MIN_GAIN = 1.1, 1.02
_CLEARLY_MORE_ERROR = 1.25
_MAX_REPAIRS = 3
_FINALISTS = 3
# Within this share of a bound on accuracy, a candidate should hold it on unseen samples too.
_SAFE_SHARE = 0.8
# Two of a task's `build_cost`.
_ENGINE, _UNLIKELY_ENGINE = 2, 3

FindLayers = Callable[[Candidate], Sequence[str]]
"""It names the layers at which a candidate's error enters."""


class Search:
    def __init__(self, space: Space, bounds: Bounds, find_layers: FindLayers) -> None:
        self._space, self._bounds, self._find_layers = space, bounds, find_layers
        self._rules = space.rules
        # Under arrivals a size is only the most in a batch, and need not delay a request.
        slow = bounds.latency is not None and space.goal != CAPACITY
        self.starts = space.starts(small=bounds.memory is not None or slow)
        self.screened: dict[str, Candidate] = {}
        self._sensitive_layers: dict[object, Sequence[str]] = {}

    @property
    def best(self) -> Candidate | None:
        return next(iter(self._promising()), None)

    @property
    def reference(self) -> Candidate | None:
        """The candidate that the next round's speeds are set against, to put all on one scale."""
        return self.best or _fastest(self.screened.values())

    @property
    def fp32(self) -> Measurement | None:
        """A valid measurement whose `top1` the others are held against."""
        exact = (
            c for c in self.screened.values() if c.option and c.measurement.row.precision == "fp32"
        )
        return next((candidate.measurement for candidate in exact), None)

    def record(self, candidates: Sequence[Candidate]) -> None:
        """Add a round's candidates. Speeds come from its paired ratios, and not from its clock."""
        if valid := [(candidate, candidate.option) for candidate in candidates if candidate.option]:
            known = [pair for pair in valid if pair[0].target.name in self.screened]
            first, option = (known or valid)[0]
            earlier = self.screened.get(first.target.name) or self.reference
            scale = 1.0
            if earlier and earlier.option:  # Unpaired, if the reference failed or was left out.
                scale = earlier.speed * (1 if known else option.over(earlier.option).value)
            for candidate, own in valid:
                candidate.speed = scale * own.over(option).value
        for candidate in candidates:
            self.screened.setdefault(candidate.target.name, candidate)

    def proposals(self) -> Iterator[list[Target]]:
        """Yield the sets of targets that could make the next round, the most urgent first.

        What needs no build comes first, so that there is an answer before any build can overrun.
        """
        untried = group_by(self._new(self.starts), cost := self._rules.build_cost)
        engines = (c for c in self._promising() if cost(c.target) >= _ENGINE)
        # The unlikely engines wait, unless no other engine is of use.
        last = untried.pop(_UNLIKELY_ENGINE, []) if any(engines) else []
        if self._space.goal == CAPACITY and self.screened and not self._rules.tunes_own:
            # The slower a candidate is, the longer its trials last, so fp32 waits for the rest.
            waiting = [target for targets in untried.values() for target in targets]
            narrow = [target for target in waiting if not _is_fp32(target)]
            if narrow or (self.best and not _is_fp32(self.best.target)):
                last, untried = [*filter(_is_fp32, waiting), *last], group_by(narrow, cost)
        baseline = None if self.screened else self._space.baseline(self.starts[0])
        for build in sorted(untried):
            yield self._new([self._space.own, *untried[build], baseline])
        inside = (c for c in self.screened.values() if self._space.holds(c.target))
        families = list(group_by(inside, self._family_of).values())
        stuck = [family for family in families if not any(c.promising for c in family)]
        moving = sorted((x for x in families if x not in stuck), key=lambda x: -_best_of(x).speed)
        repairs = [target for family in stuck for target in self._repairs(family)]
        steps = self._new([*repairs, *(step for family in moving for step in self._steps(family))])
        if self._rules.tunes_own:  # A compilation that overruns must not take the others with it.
            by_cost = group_by(steps, cost)
            yield from (by_cost[build] for build in sorted(by_cost))
        else:
            yield steps
        yield last

    def finalists(self) -> list[Candidate]:
        """Return the fastest few, and what to fall back on if a longer look rules them out."""
        ranked = self._promising()
        near = [c for c in ranked if c.speed * _NOISE >= ranked[0].speed]
        near = near and list(dict.fromkeys([self.most_accurate(near), *near]))[:_FINALISTS]
        safe = [candidate for candidate in ranked if candidate.fits][:1]
        safe += [candidate for candidate in ranked if self._surely_accurate(candidate)][:1]
        return list(dict.fromkeys([*near[:1], *safe, *near[1:]]))

    def most_accurate(self, ranked: Sequence[Candidate]) -> Candidate:
        """Return the first, unless it is quantized and one as fast has clearly less error."""
        first = ranked[0]
        able = [first, *(c for c in ranked if c.fits and c.speed * (1 + MARGIN) > first.speed)]
        errors = {c: c.option.error for c in able if c.option and c.option.error is not None}
        if not (self._rules.error_limit(first.target) and first in errors):
            return first
        most = _CLEARLY_MORE_ERROR * min(errors.values())
        return next(candidate for candidate, error in errors.items() if error <= most)

    def _surely_accurate(self, candidate: Candidate) -> bool:
        assert candidate.option
        if not self._rules.error_limit(candidate.target):
            return True
        shares = {x: s for x, s in candidate.option.excess(self._bounds).items() if x in ACCURACY}
        # Calibration was fitted to some samples, and a recipe only to the model's weights.
        return not shares or (not self._rules.layers_key and max(shares.values()) <= _SAFE_SHARE)

    def _family_of(self, candidate: Candidate) -> tuple[object, ...]:
        return tuple(value_of(candidate.target, key) for key in self._rules.family_keys)

    def _promising(self) -> list[Candidate]:
        promising = (candidate for candidate in self.screened.values() if candidate.promising)
        return fastest_first(c for c in promising if self._space.holds(c.target))

    def _new(self, targets: Iterable[Target | None]) -> list[Target]:
        return list({t.name: t for t in targets if t and t.name not in self.screened}.values())

    def _could_win(self, candidate: Candidate, keys: Iterable[str]) -> bool:
        room = _NOISE * math.prod(self._max_gain(candidate, key) for key in set(keys))
        return (best := self.best) is None or candidate.speed * room >= best.speed

    def _max_gain(self, candidate: Candidate, key: str) -> float:
        return self._rules.max_gain(key, candidate.metrics)

    def _steps(self, family: Sequence[Candidate]) -> list[Target]:
        start = _best_of(family)
        near = self._neighbours(start)
        steps = [(k, t) for k, t in near if self._new([t]) and self._max_gain(start, k) > _MIN_GAIN]
        # What did not fit may win once it is leaner, though no single step leads there.
        large = (c for c in family if c.short_of_memory and (not c.option or c.speed > start.speed))
        leaner = self._new(t for c in large for t in self._space.leaner(c.target))
        keys = [*(key for key, _ in steps), *[self._rules.size_key] * bool(leaner)]
        return [*(t for _, t in steps), *leaner] if self._could_win(start, keys) else []

    def _neighbours(self, start: Candidate) -> Iterator[tuple[str, Target]]:
        """From a size that is never filled, no step in size leads to another such."""
        size, largest = self._rules.size_key, self._rules.largest_size(start.target, start.metrics)
        unfilled = size and (value_of(start.target, size) or 0) >= largest
        smaller = self._space.smaller(start.target) if unfilled else None
        while smaller and value_of(smaller, size) > max(largest, 1):
            smaller = self._space.smaller(smaller)
        jumps = self._rules.capacity_jumps if self._space.goal == CAPACITY else ()
        far = [*(self._space.changed(start.target, **jump) for jump in jumps), smaller]
        yield from ((size, target) for target in far if target)
        yield from (x for x in self._space.neighbours(start.target) if not unfilled or x[0] != size)

    def _repairs(self, family: Sequence[Candidate]) -> Iterator[Target | None]:
        """Yield what could bring a family within the bounds."""
        if self.best and not self._rules.tunes_own and all(c.missed_times for c in family):
            return  # Another family holds a rate where this one holds none.
        fastest = _fastest(family)
        keys = [key for key, _ in self._space.neighbours(family[0].target)]
        if fastest and not self._could_win(fastest, keys):
            return
        for candidate in family:
            if candidate.too_large:
                yield self._space.smaller(candidate.target)
            if candidate.short_of_memory:
                yield from self._space.leaner(candidate.target)
            if candidate.needs_data:
                yield self._space.changed(candidate.target, **self._rules.uncalibrated)
        if self._rules.tunes_own and self.best is None:  # Any key may keep it from running.
            failed = (c for c in family[:1] if c.option is None and not c.short_of_memory)
            yield from (step for c in failed for _, step in self._space.neighbours(c.target))
        large = [candidate for candidate in family if candidate.too_large]
        missed = (candidate for candidate in large if candidate.missed_times)
        if self._rules.memory_savers:
            large = [candidate for candidate in large if not candidate.short_of_memory]
        if slow := _fastest(large) or (
            None if self.best else min(missed, key=_excess, default=None)
        ):
            # A lower latency may be one step away.
            steps = self._space.neighbours(slow.target)
            yield from (target for key, target in steps if key != self._rules.size_key)
        wrong = [c for c in family if c.inaccurate and self._rules.error_limit(c.target)]
        if wrong:
            yield from self._space.recipes(wrong[0].target)
            first = self._exact_layers(wrong[0])
            chain = [wrong[0], *(c for c in wrong[1:] if self._exact_layers(c) != first)]
            if self._rules.layers_key and len(chain) <= _MAX_REPAIRS:
                yield self._with_more_exact_layers(chain[-1])

    def _with_more_exact_layers(self, candidate: Candidate) -> Target | None:
        key, kept = self._rules.layers_key, self._exact_layers(candidate)
        if self._space.changed(candidate.target, **{key: (*kept, "*")}) is None:
            return None  # The config has chosen the layers itself.
        # Runtimes that are given the same graph share its profile.
        graph = RUNTIMES[candidate.measurement.row.runtime].takes == "module", kept
        if graph not in self._sensitive_layers:
            self._sensitive_layers[graph] = self._find_layers(candidate)
        layers = tuple(dict.fromkeys([*kept, *self._sensitive_layers[graph]]))
        return self._space.changed(candidate.target, **{key: layers})

    def _exact_layers(self, candidate: Candidate) -> tuple[str, ...]:
        return value_of(candidate.target, self._rules.layers_key) or ()


def _fastest(candidates: Iterable[Candidate]) -> Candidate | None:
    return next(iter(fastest_first(candidates)), None)


def _is_fp32(target: Target) -> bool:
    return bool(value_of(target, "precision") == "fp32")


def _excess(candidate: Candidate) -> list[float]:
    return candidate.excess


def _best_of(family: Sequence[Candidate]) -> Candidate:
    """Return the first promising one that is about as fast as any, so noise leads nowhere."""
    promising = [candidate for candidate in family if candidate.promising]
    fastest = max(candidate.speed for candidate in promising)
    return next(candidate for candidate in promising if candidate.speed * _MIN_GAIN >= fastest)
