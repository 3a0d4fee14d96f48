"""Tell when one GPU's process has hung, so that it is ended and the others keep their samples."""

import math
import time
from collections.abc import Callable, Collection

from benchmill.results.outcome import Outcome
from benchmill.runner import deadline
from benchmill.runner.barrier import Barrier
from benchmill.spec.jobs import MeasureJob, patience


class HangWatch:
    """Watches the processes of one round. `turns` is how many such rounds follow each other."""

    def __init__(
        self,
        job: MeasureJob,
        barrier: Barrier,
        turns: int = 1,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._barrier, self._clock, self._patience = barrier, clock, patience(job)
        # A GPU that runs alone has nobody to fall behind. If each of them took over its share of
        # the timeout, none would get a result.
        self._share = job.timeout / turns if job.timeout and turns > 1 else math.inf
        self._started = now = clock()
        count = len(barrier.arrivals)
        self._signs = [(0, 0)] * count
        self._arrived, self._alive = [now] * count, [now] * count
        self._overtaken: dict[int, float] = {}

    def finished(self, index: int) -> None:
        self._barrier.at(index).leave()

    def hung(self, running: Collection[int]) -> dict[int, Outcome]:
        """Return the running processes that have hung, each with its outcome."""
        now, arrivals = self._clock(), list(self._barrier.arrivals)
        hindmost = min((arrivals[index] for index in running), default=0)
        found = {}
        for index in running:
            if (sign := (arrivals[index], self._barrier.beats[index])) != self._signs[index]:
                if sign[0] != self._signs[index][0]:
                    self._arrived[index] = now
                    self._overtaken.pop(index, None)
                self._signs[index], self._alive[index] = sign, now
            if arrivals[index] == hindmost < max(arrivals):
                overtaken = self._overtaken.setdefault(index, now)
                # Loading and compiling give no sign, so it gets as long again as the others took.
                limit = max(self._patience, overtaken - self._arrived[index])
                if now - max(overtaken, self._alive[index]) >= limit:
                    found[index] = _hung(f"it kept the other GPUs waiting for {limit:.0f} s")
            elif now - self._started >= (limit := max(self._share, self._patience)):
                found[index] = _hung(f"one process took {limit:.0f} s, its share of `timeout`")
        return found


def _hung(how: str) -> Outcome:
    return deadline.hung(f"this GPU hung: {how}")
