"""Find where a series of speeds moves to another level. docs/trend.md gives the rule."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from benchmill.table.ratios import Ratio
from benchmill.table.uncertainty import StandardError

MIN_LEVEL_RUNS = 3
# The probability that a flat series gets a step, before the margin makes it rarer still.
_ALPHA = 0.01
# What a further segment costs, in variances times the logarithm of the count of runs. 2 is the BIC.
_STEP_PENALTY, _OUTLIER_PENALTY = 2, 6
# The median distance between two normal values, in standard deviations.
_MEDIAN_GAP = 0.954


class Level(NamedTuple):
    start: int
    """The index of its first value."""
    value: float
    step: Ratio | None
    """Its value over that of the level before."""


class _Step(NamedTuple):
    size: float
    error: StandardError

    @property
    def p_value(self) -> float:
        return 2 * self.error.p_value(abs(self.size))


def find_levels(values: Sequence[float], margin: float) -> list[Level]:
    """Split positive values into levels whose neighbours differ by more than noise and `margin`."""
    logs, least = np.log(values), math.log1p(margin)
    kept, bounds = list(range(len(logs))), [0, len(logs)]
    if len(logs) >= 2 * MIN_LEVEL_RUNS and np.ptp(logs) > least:
        noise = max(float(np.median(np.abs(np.diff(logs)))) / _MEDIAN_GAP, 1e-4)
        # One or two runs that stand far apart are outliers, and must not bend a level.
        spans = [range(*ends) for ends in pairwise(_pelt(logs / noise, 1, _OUTLIER_PENALTY))]
        kept = [index for span in spans if len(span) >= MIN_LEVEL_RUNS for index in span] or kept
        logs = logs[kept]
        bounds = _pelt(logs / noise, MIN_LEVEL_RUNS, _STEP_PENALTY)
    # The search tried every place for a step, so the test is corrected for their number.
    alpha = _ALPHA / max(len(logs) - 2 * MIN_LEVEL_RUNS + 1, 1)
    while True:
        parts = [logs[start:end] for start, end in pairwise(bounds)]
        steps = [_step(before, after) for before, after in pairwise(parts)]
        weak = [i for i, s in enumerate(steps) if s.p_value >= alpha or abs(s.size) <= least]
        if not weak:
            break
        del bounds[1 + max(weak, key=lambda index: steps[index].p_value)]
    ratios = [Ratio(math.exp(s.size), s.error.half_width) for s in steps]
    starts = [0, *(kept[bound] for bound in bounds[1:-1])]
    return list(map(Level, starts, (math.exp(part.mean()) for part in parts), [None, *ratios]))


def _pelt(scaled: np.ndarray, min_size: int, penalty: float) -> list[int]:
    """Return the bounds of the segments of values whose noise has a variance of 1."""
    import ruptures  # It is slow to import, and most reports have no history.

    if len(scaled) < 2 * min_size:
        return [0, len(scaled)]
    search = ruptures.KernelCPD(kernel="linear", min_size=min_size)
    ends = search.fit_predict(scaled - scaled.mean(), pen=penalty * math.log(len(scaled)))
    return [0, *map(int, ends)]


def _step(before: np.ndarray, after: np.ndarray) -> _Step:
    """Return the difference of two means, with Student's pooled standard error."""
    freedom = len(before) + len(after) - 2
    variance = (before.var() * len(before) + after.var() * len(after)) / freedom
    error = math.sqrt(variance * (1 / len(before) + 1 / len(after)))
    return _Step(float(after.mean() - before.mean()), StandardError(error, freedom))
