"""What became of each candidate, read from a round's results."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from benchmill.results.status import Status
from benchmill.spec.target import Target
from benchmill.table.choices import BOUND_WORDS, Advice, Bounds, Option, needs_data, recommend
from benchmill.table.measurements import Measurement, group_by
from benchmill.table.sources import Source
from benchmill.table.words import name_of

_ACCURACY = {"error", "top1_loss"}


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
        return not self.needs_data and not _ACCURACY.isdisjoint(self._clearly_broken)

    @property
    def too_large(self) -> bool:
        """Whether a smaller batch could bring it within the bounds."""
        over = bool(self._clearly_broken) and not (self.inaccurate or self.needs_data)
        return over or self.measurement.row.status == Status.OOM

    @property
    def verdict(self) -> str:
        if self.option is None:
            return str(self.measurement.row.status)
        if self.needs_data:
            return "needs --data"
        words = " and ".join(BOUND_WORDS[name][0] for name in self.option.breaks(self.bounds))
        return f"over the bound on {words}" if words else "fits"

    @property
    def _clearly_broken(self) -> list[str]:
        """One slow call of a short screening says little of a p99, but a slow mean does."""
        if self.option is None:
            return []
        mean = self.measurement.value("latency_mean")
        return replace(self.option, latency=mean).breaks(self.bounds)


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


def baseline_among(candidates: Iterable[Candidate]) -> Candidate | None:
    """Return the fastest plain fp32 of one stage."""
    if not (ranked := fastest_first(candidates)):
        return None
    by_option = {candidate.option: candidate for candidate in ranked if candidate.option}
    advice = Advice("", "", "", "", list(by_option), bounds=ranked[0].bounds)
    baseline = advice.baseline_for(advice.options[0])
    return by_option[baseline] if baseline else None
