"""95% intervals with the process as the unit of replication."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# The fewest samples of which, with 99% confidence, at least two lie above the true percentile.
MIN_SAMPLES = {50: 1, 90: 64, 95: 130, 99: 662}


@dataclass(frozen=True)
class Estimate:
    value: float
    half_width: float | None = None

    def within(self, tolerance: float) -> bool:
        return self.half_width is not None and self.half_width <= tolerance * abs(self.value)

    def times(self, factor: float) -> "Estimate":
        width = None if self.half_width is None else self.half_width * factor
        return Estimate(self.value * factor, width)

    def rate(self, work: float) -> "Estimate":
        """`work` over this time, with the same relative width."""
        return self.times(work / self.value**2)


def student(values: Sequence[float]) -> Estimate:
    """The mean of one value for each process."""
    from scipy.special import stdtrit  # Planning imports this module, and SciPy takes a second.

    count = len(values)
    mean = math.fsum(values) / count
    if count == 1:
        return Estimate(mean)
    variance = math.fsum((value - mean) ** 2 for value in values) / (count - 1)
    return Estimate(mean, float(stdtrit(count - 1, 0.975)) * math.sqrt(variance / count))


def pooled(means: Sequence[float], calls: Sequence[int]) -> Estimate:
    """All the time over all the calls, from each process's mean and its count of calls.

    The interval is a jackknife over the processes. With equal counts it is `student`'s.
    """
    totals = [mean * count for mean, count in zip(means, calls, strict=True)]
    total, count = math.fsum(totals), sum(calls)
    if len(calls) == 1:
        return Estimate(means[0])
    without = [(total - own) / (count - made) for own, made in zip(totals, calls, strict=True)]
    return Estimate(total / count, student(without).times(len(calls) - 1).half_width)


def nearest_rank(samples: Sequence[float] | np.ndarray, percent: float) -> float:
    return float(np.percentile(samples, percent, method="inverted_cdf"))
