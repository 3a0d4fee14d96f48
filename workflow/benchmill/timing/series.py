"""Keep a long run of times in bounded space, without losing a stall."""

import numpy as np
from numpy.typing import ArrayLike

from benchmill.results.samples import Series
from benchmill.spec.jobs import MAX_KEPT

_SLOWEST_KEPT = 100


class SeriesBuilder:
    """Keeps the count, the sum and the slowest of all times, and a random sample of them in order.

    Every nth time could fall in with a loader's rhythm, and miss all its waits.
    """

    def __init__(self, earlier: Series | None = None) -> None:
        self._random = np.random.default_rng(earlier.count if earlier else 0)
        self._values = np.array(earlier.values if earlier else [], np.int64)
        self._slowest = np.array((earlier.slowest or earlier.values) if earlier else [], np.int64)
        self._count, self._total = (earlier.count, earlier.total) if earlier else (0, 0)

    def add(self, times: ArrayLike) -> "SeriesBuilder":
        new = np.asarray(times, np.int64)
        self._slowest = np.sort(np.concatenate([self._slowest, new]))[-_SLOWEST_KEPT:]
        parts = [self._values, new]
        if self._count + len(new) > MAX_KEPT:
            share = MAX_KEPT / (self._count + len(new))
            fresh = max(round(share * len(new)), MAX_KEPT - len(self._values))
            parts = [self._sample(self._values, MAX_KEPT - fresh), self._sample(new, fresh)]
        self._values = np.concatenate(parts)
        self._count, self._total = self._count + len(new), self._total + int(new.sum())
        return self

    def series(self) -> Series:
        slowest = self._slowest.tolist() if self._count > len(self._values) else []
        values = self._values.tolist()
        return Series(values=values, count=self._count, total=self._total, slowest=slowest)

    def _sample(self, values: np.ndarray, count: int) -> np.ndarray:
        return values[np.sort(self._random.choice(len(values), count, replace=False))]
