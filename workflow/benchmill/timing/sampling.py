"""How many calls one process makes: warm up until steady, then time enough of them."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from benchmill.results.samples import Series
from benchmill.spec.settings import Effort
from benchmill.timing.loop import Calls
from benchmill.timing.series import MAX_KEPT, SeriesBuilder
from benchmill.timing.stopping import MIN_REPEATS_TO_CONVERGE, USUAL_REPEATS

STEADY = 0.02
# A plateau can outlast the warm-up's windows. A fall this large within the timed calls is one
# ending, and is far more than the noise between calls, so timing again does not pick lucky runs.
LATE_FALL = 0.25
MIN_CALLS = 5


class Runs(Protocol):
    """A `Loop`, or several that run in step."""

    @property
    def clock(self) -> Callable[[], int]: ...
    def run(self, count: int) -> Calls: ...


@dataclass(frozen=True)
class WarmUp:
    calls: int
    steady: bool
    first_call_ns: int | None = None
    typical_ns: float | None = None


@dataclass(frozen=True)
class Timed:
    series: dict[str, Series]
    made: int
    """All the calls that were made, also those that only kept the device busy."""

    @classmethod
    def of(cls, blocks: Iterable[Calls], untimed: int = 0) -> "Timed":
        host, device, latency = SeriesBuilder(), SeriesBuilder(), SeriesBuilder()
        for block in blocks:
            host.add(block.host_ns)
            device.add(block.device_ns)
            latency.add(block.latency_ns)
        series = {"calls": host.series(), "device": device.series(), "latency": latency.series()}
        return cls({k: v for k, v in series.items() if v.count}, series["calls"].count + untimed)


class Sampler:
    """Spends one process's share of an effort. `span` is the seconds of timed calls to aim for."""

    def __init__(self, loop: Runs, effort: Effort, span: float, min_calls: int = 0) -> None:
        self._loop, self._effort = loop, effort
        self._min_calls = max(min_calls, MIN_CALLS)
        self._share = effort.budget / effort.repeats_or(USUAL_REPEATS)
        self._fewest_repeats = effort.repeats_or(MIN_REPEATS_TO_CONVERGE)
        self._hold = effort.duration / self._fewest_repeats
        self._span = min(span, self._share / 2)
        self._began = 0.0

    def warm_up(self) -> WarmUp:
        """Run until a window is no faster than the one before, or half the share is spent."""
        count, limit = self._effort.warmup_steps, self._effort.time_limit
        self._began = self._now() if limit else 0.0
        if count == 0:
            return WarmUp(0, steady=True)
        if count is not None:
            times = self._counted(count, 0.5).host_ns
            made = len(times)
            return WarmUp(made, made == count, int(times[0]), float(np.median(times[made // 2 :])))

        first = int(self._loop.run(1).host_ns[0])
        deadline = self._now() + self._share / 2
        calls, before = 1, math.inf
        while True:
            window = self._run_for(self._span / 3).host_ns
            calls += len(window)
            typical = float(np.median(window))
            steady = typical >= before * (1 - STEADY)
            if steady or self._now() >= deadline:
                return WarmUp(calls, steady, first, typical)
            before = typical

    def measure(self, warm: WarmUp) -> Timed:
        start = self._now()
        if self._effort.steps is not None:
            kept = self._counted(self._effort.steps, 1.0)
            return Timed.of([kept], self._keep_busy(start + self._hold))
        if self._hold > self._span:
            return Timed.of(self._blocks_until(start + self._hold))
        if warm.typical_ns is None:
            kept = self._run_for(self._span)
            return Timed.of([kept], self._keep_busy(start + self._hold))

        kept = self._loop.run(self.call_count(warm.typical_ns))
        dropped = 0
        while self._effort.warmup_steps is None and self._now() - start < self._share:
            if (late := late_fall(kept.host_ns)) is None:
                break
            dropped += len(kept.host_ns)
            kept = self._loop.run(self.call_count(late))
        return Timed.of([kept], dropped + self._keep_busy(start + self._hold))

    def spare_seconds(self, warm: WarmUp) -> float:
        """Return what this process may spend on timing its calls again.

        It has none where the user has fixed the count of all calls, or how long they last.
        """
        effort = self._effort
        fixed = effort.counts_every_call or effort.duration or effort.time_limit
        if fixed or warm.typical_ns is None:
            return 0.0
        calls = warm.calls + (effort.steps or self.call_count(warm.typical_ns))
        return max(effort.budget / self._fewest_repeats - calls * warm.typical_ns / 1e9, 0.0)

    def _counted(self, count: int, share: float) -> Calls:
        """`count` calls, or as many as fit until this share of the time limit has passed."""
        if (limit := self._effort.time_limit) is None:
            return self._loop.run(count)
        return self._run_for(self._began + share * limit - self._now(), count)

    def call_count(self, typical_ns: float) -> int:
        # Fixed before the calls are made: stopping on the clock would favour slow calls.
        seconds = max(typical_ns, 1.0) / 1e9
        affordable = max(1, int(self._share / 2 / seconds))
        return min(max(math.ceil(self._span / seconds), self._min_calls), affordable, MAX_KEPT)

    def _blocks_until(self, deadline: float) -> Iterator[Calls]:
        while self._now() < deadline:
            yield self._run_for(min(1.0, deadline - self._now()))

    def _keep_busy(self, deadline: float) -> int:
        return sum(len(block.host_ns) for block in self._blocks_until(deadline))

    def _run_for(self, seconds: float, most: float = math.inf) -> Calls:
        """At least one call, and then blocks that each aim for the time that is left."""
        start = self._now()
        blocks, made = [self._loop.run(1)], 1
        while (spent := self._now() - start) < seconds:
            count = round(min((seconds - spent) * made / max(spent, 1e-9), most - made))
            if count == 0:
                break
            blocks.append(self._loop.run(min(count, MAX_KEPT)))
            made += len(blocks[-1].host_ns)
        return _join(blocks)

    def _now(self) -> float:
        return self._loop.clock() / 1e9


def late_fall(times: np.ndarray) -> float | None:
    """Return the typical time of the last calls, if they were much faster than the first."""
    if (third := len(times) // 3) < 2:
        return None
    early, late = np.median(times[:third]), float(np.median(times[-third:]))
    return late if late < early * (1 - LATE_FALL) else None


def _join(blocks: list[Calls]) -> Calls:
    return Calls(
        np.concatenate([block.host_ns for block in blocks]),
        np.concatenate([block.device_ns for block in blocks]),
        np.concatenate([block.latency_ns for block in blocks]),
    )
