"""Time calls again when a neighbour has disturbed them, for as long as there is time to spare."""

from collections.abc import Callable
from typing import Protocol, TypeVar

T = TypeVar("T")

# Past this many, the neighbour has come to stay, however large the budget is.
MAX_ATTEMPTS = 8


class DisturbanceWatch(Protocol):
    def start(self) -> None: ...
    def disturbance(self) -> float:
        """Return the time lost to neighbours since `start`, over the most that is tolerated."""


class Unwatched:
    def start(self) -> None:
        pass

    def disturbance(self) -> float:
        return 0.0


class Remeasurer:
    """The times of the calls never decide what is kept, so a model's own stalls always stay."""

    def __init__(
        self, watch: DisturbanceWatch, spare_seconds: float, clock: Callable[[], int]
    ) -> None:
        self._watch, self._spare, self._clock = watch, spare_seconds, clock
        self.remeasured = 0
        self.seconds = self.disturbance = 0.0
        """Those of the attempt that was last kept."""

    def run(self, attempt: Callable[[], T]) -> T:
        """Return the first attempt that was not disturbed, or else the last that was made."""
        for number in range(1, MAX_ATTEMPTS + 1):
            self._watch.start()
            start = self._clock()
            result = attempt()
            self.seconds = (self._clock() - start) / 1e9
            self.disturbance = self._watch.disturbance()
            if self.disturbance <= 1 or number == MAX_ATTEMPTS or not self.spend(self.seconds):
                break
            self.remeasured += 1
        return result

    def spend(self, seconds: float) -> bool:
        """Take this much of the spare time, if there is that much."""
        if enough := seconds < self._spare:
            self._spare -= seconds
        return enough
