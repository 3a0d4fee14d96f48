"""Keep several calls in flight: a thread for each stream, and a loop that times them together."""

import gc
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from benchmill.timing.loop import Calls, Loop, collect_young

T = TypeVar("T")


class StreamThreads:
    """The caller's thread for the first stream, and one that lasts for each of the others.

    Runtimes keep state for each thread: the CUDA stream, a captured graph, a pool of workers.
    """

    def __init__(self, count: int) -> None:
        self._others = [ThreadPoolExecutor(1, "stream") for _ in range(count - 1)]

    def on(self, stream: int, work: Callable[[], T]) -> T:
        return self._others[stream - 1].submit(work).result() if stream else work()

    def at_once(self, work: Callable[[int], T]) -> list[T]:
        """Give each stream's thread its number, and return when all have ended."""
        others = [thread.submit(work, n) for n, thread in enumerate(self._others, 1)]
        try:
            first = work(0)
        finally:
            wait(others)
        return [first, *(future.result() for future in others)]


@dataclass(frozen=True)
class StreamsLoop(Loop):
    """Each stream starts a call as soon as its last has ended, whatever the others do.

    A step is as many calls as there are streams, whichever of them made those. The steps add up to
    the wall time. This loop's own `stage` and `after` run around the first stream's calls.
    """

    streams: Sequence[Loop] = ()
    threads: StreamThreads = field(default_factory=partial(StreamThreads, 1))
    # The streams fill at the start of a run, and drain at its end.
    min_steps: int = 4

    def run(self, count: int) -> Calls:
        if not count:
            return super().run(0)
        width, collecting = len(self.streams), gc.isenabled()
        tickets = iter(range((count - 1) * width))  # Each stream's first call needs none.
        self.synchronize()
        gc.disable()
        try:
            start = self.clock()
            made = self.threads.at_once(partial(self._keep_full, tickets, collecting))
            self.synchronize()
            end = self.clock()
        finally:
            if collecting:
                gc.enable()
        ends, latency, device = np.array(sorted(x for own in made for x in own), np.int64).T
        steps = np.diff([start, *ends[width - 1 : -1 : width], end])
        return Calls(steps, device if self.streams[0].stopwatch else device[:0], latency)

    def _keep_full(
        self, tickets: Iterator[int], collecting: bool, number: int
    ) -> list[tuple[int, int, int]]:
        """Return each call's end, its time, and its time on the device."""
        own, clock = self.streams[number], self.clock
        stopwatch, made = own.stopwatch, list[tuple[int, int, int]]()
        with own.mode(), ExitStack() as ending:
            ending.callback(deque, tickets, 0)  # After a failure, the others stop too.
            while not made or next(tickets, None) is not None:
                if number == 0:
                    self.stage()
                own.stage()
                own.synchronize()
                if stopwatch:
                    stopwatch.start()
                start = clock()
                own.call()
                if stopwatch:
                    stopwatch.stop()
                own.synchronize()
                end = clock()
                made.append((end, end - start, stopwatch.elapsed_ns() if stopwatch else 0))
                own.after()
                if number == 0:
                    self.after()
                if collecting:
                    collect_young()
        return made
