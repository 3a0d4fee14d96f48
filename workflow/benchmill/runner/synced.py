"""The timing loop as many ranks see it together."""

from dataclasses import dataclass

import numpy as np

from benchmill.machine import ranks
from benchmill.timing.loop import Calls, Loop
from benchmill.timing.remeasuring import DisturbanceWatch


@dataclass(frozen=True)
class RankSyncedLoop:
    """A step takes as long as its slowest rank. All ranks get the same times and the same clock,
    so they all choose the same number of steps."""

    loop: Loop
    origin: int

    @classmethod
    def over(cls, loop: Loop) -> "RankSyncedLoop":
        ranks.gather(None)  # Ranks on other hosts share no clock, only this moment.
        return cls(loop, loop.clock())

    def run(self, count: int) -> Calls:
        own = self.loop.run(count)
        return Calls(ranks.highest(own.host_ns), ranks.highest(own.device_ns), own.latency_ns)

    def clock(self) -> int:
        return int(ranks.highest(np.array([self.loop.clock() - self.origin]))[0])


@dataclass(frozen=True)
class RankSyncedWatch:
    """All ranks get the worst rank's disturbance, so they all measure again or none does."""

    watch: DisturbanceWatch

    def start(self) -> None:
        self.watch.start()

    def disturbance(self) -> float:
        return float(ranks.highest(np.array([self.watch.disturbance()]))[0])
