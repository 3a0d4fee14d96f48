"""What became of each candidate, read from a round's results."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from benchmill.results.status import Status
from benchmill.spec.target import Target
from benchmill.table.bounds import ACCURACY, BOUNDS, TIMES, Bounds
from benchmill.table.choices import Advice, Option, needs_data, recommend, tail_metric
from benchmill.table.measurements import Measurement, group_by
from benchmill.table.sources import Source
from benchmill.table.words import name_of


@dataclass(eq=False)
class Candidate:
    """One measurement of a target."""

    target: Target
    source: Source
    measurement: Measurement
    option: Option | None
    """None unless it is valid."""
    bounds: Bounds
    speed: float = 0.0
    """Its samples a second, on a scale that is common to its stage of the search."""

    @property
    def name(self) -> str:
        return name_of(self.measurement)

    @property
    def metrics(self) -> dict[str, float]:
        return {name: self.measurement.positive(name) for name in self.measurement.metrics}

    @property
    def needs_data(self) -> bool:
        return self.option is not None and needs_data(self.measurement)

    @property
    def fits(self) -> bool:
        """Whether it may be chosen."""
        return bool(self.option and not self.needs_data and not self.option.breaks(self.bounds))

    @property
    def promising(self) -> bool:
        """Whether it is worth a longer measurement, in which it could fit."""
        return self.option is not None and not self.needs_data and not self._clearly_broken

    @property
    def inaccurate(self) -> bool:
        if self.measurement.row.status == Status.INVALID:
            return True
        return not self.needs_data and not ACCURACY.isdisjoint(self._clearly_broken)

    @property
    def too_large(self) -> bool:
        """Whether a smaller batch could bring it within the bounds."""
        over = bool(self._clearly_broken) and not (self.inaccurate or self.needs_data)
        return over or bool(self.missed_times) or self.measurement.row.status == Status.OOM

    @property
    def short_of_memory(self) -> bool:
        over = self.too_large and "memory" in self._clearly_broken
        return over or self.measurement.row.status == Status.OOM

    @property
    def missed_times(self) -> dict[str, float]:
        """If it held no rate, the times of its lightest load that are over their bounds."""
        m, limits = self.measurement, self.bounds.given
        if self.option or m.row.status == Status.INVALID:
            return {}
        times = {time: m.positive(tail_metric(m, time)) for time in TIMES if time in limits}
        return {time: value for time, value in times.items() if value > limits[time]}

    @property
    def excess(self) -> list[float]:
        """Sorts the misses, the nearest first: by the bounds that are broken, and by how far."""
        limits = self.bounds.given
        shares = {x: BOUNDS[x].excess(v, limits[x]) for x, v in self.missed_times.items()}
        shares |= self.option.excess(self.bounds) if self.option else {}
        broken = sorted((share for share in shares.values() if share > 1), reverse=True)
        return [len(broken), *broken]

    @property
    def verdict(self) -> str:
        if self.option is None:
            return "holds no rate" if self.missed_times else str(self.measurement.row.status)
        if self.needs_data:
            return "needs --data"
        words = self.option.broken_words(self.bounds)
        return f"over the bound on {words}" if words else "fits"

    @property
    def _clearly_broken(self) -> list[str]:
        """One slow call of a short screening says little of a p99, but a slow mean does."""
        if self.option is None:
            return []
        means: dict[str, Any] = {time: self.measurement.value(f"{time}_mean") for time in TIMES}
        return replace(self.option, **means).breaks(self.bounds)


def read_candidates(
    targets: Sequence[Target], source: Source, bounds: Bounds, fp32: Measurement | None = None
) -> list[Candidate]:
    """Return a candidate for each target that ended. `fp32` gives `top1` where the round cannot."""
    by_target = group_by(source.measurements, lambda m: m.row.target)
    extra = [fp32] if fp32 and fp32.row.target not in by_target else []
    advice = recommend([*source.measurements, *extra], bounds)
    timed = (option for one in advice for option in (*one.options, *one.unchecked))
    options = {option.measurement.row.target: option for option in timed}
    candidates = []
    for target in targets:
        if own := by_target.get(target.name):
            option = options.get(target.name)
            measurement = option.measurement if option else min(own, key=lambda m: m.ok)
            candidates.append(Candidate(target, source, measurement, option, bounds))
    return candidates


def fastest_first(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Return the valid ones, by speed."""
    return sorted((c for c in candidates if c.option), key=lambda candidate: -candidate.speed)


def baseline_among(candidates: Iterable[Candidate], own: Target | None) -> Candidate | None:
    """Of one stage, return the user's `own` set-up, or without one the fastest plain fp32."""
    ranked = fastest_first(candidates)
    if own or not ranked:
        return next((each for each in ranked if own and each.target.name == own.name), None)
    by_option = {candidate.option: candidate for candidate in ranked if candidate.option}
    advice = Advice("", "", "", "", list(by_option), bounds=ranked[0].bounds)
    baseline = advice.baseline_for(advice.options[0])
    return by_option[baseline] if baseline else None
