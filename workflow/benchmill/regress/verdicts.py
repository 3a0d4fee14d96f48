"""Judge two sides that were measured in turns. docs/regressions.md gives the rule."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from benchmill.regress.compare import (
    Change,
    Verdict,
    change_between,
    flag_notes,
    further_changes,
    noise_free_changes,
)
from benchmill.results.samples import Blocks, Paired, Samples
from benchmill.summary import paired
from benchmill.table.measurements import Measurement
from benchmill.table.pairing import pair
from benchmill.table.ratios import Ratio

_ALPHA = 0.05
# The fewest rounds after which a verdict may end the measuring.
MIN_ROUNDS = 5
# So many long stalls on the new side alone are too few for a verdict, but are worth more rounds.
_SUSPECT_STALLS, _SUSPECT_FACTOR = 2, 4
# Noise that both sides meet is in the interval already, and `stalls` is in the verdict.
_QUIET_FLAGS = ("noisy", "shared-device", "stalls")


@dataclass
class Judgement:
    verdict: Verdict
    slowdown: float
    """The logarithm of the new time over the old one."""
    half_width: float
    p_value: float
    notes: list[str] = field(default_factory=list)

    @property
    def settled(self) -> bool:
        return self.verdict == Verdict.SLOWER or not (
            self.verdict == Verdict.INCONCLUSIVE or self.notes
        )


def judge(rounds: Sequence[Paired], margin: float, tests: int) -> Judgement:
    """Judge the typical call, and then the tail. `tests` is the number of verdicts in the run."""
    typical = _judge([-x for x in paired.log_speedups(rounds)], margin, tests)
    if typical.verdict == Verdict.SLOWER:
        return typical
    mean = _judge([-x for x in paired.mean_log_speedups(rounds)], margin, tests)
    stalls = paired.stalls(rounds)
    counts = (
        f"a call took over {stalls.factor} times as long as usual in {stalls.own} of the new "
        f"side's turns, and in {stalls.baseline} of the base's"
    )
    if stalls.p_value * tests < paired.STALL_ALPHA:
        mean.verdict, mean.p_value = Verdict.SLOWER, stalls.p_value * tests
        mean.notes = [f"it stalls: {counts}"]
        return mean
    if mean.verdict == Verdict.SLOWER:
        mean.notes = ["the mean is slower, although the typical call is not"]
        return mean
    if stalls.own >= _SUSPECT_STALLS and not stalls.baseline and stalls.factor >= _SUSPECT_FACTOR:
        typical.notes.append(f"it may stall: {counts}")
    return typical


def judge_series(
    base: Samples, new: Samples, metrics: Sequence[str], margin: float, tests: int
) -> dict[str, Judgement]:
    """Judge metrics such as `ttft_mean` by the ratio of their series' means in each round."""
    judgements = {}
    for old, fresh in zip(base.devices, new.devices, strict=False):
        rounds = [
            (a.whole.series, b.whole.series)
            for a, b in zip(old.repeats, fresh.repeats, strict=False)
        ]
        for metric in metrics:
            name = metric.removesuffix("_mean")
            both = [(a[name], b[name]) for a, b in rounds if name in a and name in b]
            if slowdowns := [math.log(b.mean / a.mean) for a, b in both]:
                judgements[Blocks.key(fresh.device, metric)] = _judge(slowdowns, margin, tests)
    return judgements


def _judge(slowdowns: Sequence[float], margin: float, tests: int) -> Judgement:
    margin = math.log1p(margin)
    mean, half_width = fmean(slowdowns), paired.sequential_half_width(slowdowns, _ALPHA)
    beyond = abs(mean) > margin and math.isfinite(half_width)
    p_value = paired.sequential_p_value(slowdowns, math.copysign(margin, mean)) if beyond else 1.0
    verdict = Verdict.SAME if abs(mean) + half_width <= margin else Verdict.INCONCLUSIVE
    if p_value * tests < _ALPHA:
        verdict = Verdict.SLOWER if mean > 0 else Verdict.FASTER
    return Judgement(verdict, mean, half_width, min(p_value * tests, 1.0))


def changes_of(
    base: Sequence[Measurement], new: Sequence[Measurement], judgements: Mapping[str, Judgement]
) -> Iterator[Change]:
    """Describe one target. `judgements` are by `Blocks.key`."""
    failed = [m.row for m in new if m.row.fails]
    yield from (Change(row, Verdict.BROKEN, True, [f"new is {row.state}"]) for row in failed)
    if any(not row.case for row in failed):
        return
    broken = {(row.device, row.case) for row in failed}
    for old, fresh in pair(base, new):
        change = change_between(old, fresh, same_devices=True)
        if change is None or (change.row.device, change.row.case) in broken:
            continue
        if not (old and fresh and change.new):
            yield change
            continue
        change.notes = [*noise_free_changes(old, fresh), *flag_notes(old, fresh, _QUIET_FLAGS)]
        if found := judgements.get(Blocks.key(change.row.device, change.row.case)):
            yield _judged(change, found)
        else:
            yield Change(change.row, Verdict.INCONCLUSIVE, notes=["no round paired the two sides"])
        for more in further_changes(old, fresh):
            if found := judgements.get(Blocks.key(more.row.device, more.label)):
                yield _judged(replace(more, notes=[]), found)


def _judged(change: Change, found: Judgement) -> Change:
    known = math.isfinite(found.half_width)
    change.speedup = Ratio(math.exp(-found.slowdown), found.half_width if known else None, True)
    change.verdict, change.p_value = found.verdict, found.p_value
    change.fails = found.verdict == Verdict.SLOWER
    change.notes[:0] = found.notes + ["an interval takes 4 rounds"] * (not known)
    return change
