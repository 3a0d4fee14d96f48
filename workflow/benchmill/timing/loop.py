"""The one loop that times every runtime and task."""

import gc
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Nanoseconds = NDArray[np.int64]


class Stopwatch(Protocol):
    """A clock on the device itself, such as a pair of CUDA events."""

    def start(self) -> None: ...
    def stop(self) -> None: ...
    def elapsed_ns(self) -> int: ...


@dataclass(frozen=True)
class Calls:
    host_ns: Nanoseconds
    device_ns: Nanoseconds
    """Empty without a stopwatch."""
    latency_ns: Nanoseconds = field(default_factory=lambda: np.array([], np.int64))
    """Where several calls are in flight, the time of each. `host_ns` then has that of steps."""


def nothing() -> None:
    pass


def collect_young() -> None:
    if gc.get_count()[0] > gc.get_threshold()[0]:
        gc.collect(1)


@dataclass(frozen=True)
class Loop:
    call: Callable[[], object]
    stage: Callable[[], object] = nothing
    """Runs untimed before each call, to put the next input in place."""
    after: Callable[[], object] = nothing
    """Runs untimed after each call."""
    synchronize: Callable[[], object] = nothing
    stopwatch: Stopwatch | None = None
    clock: Callable[[], int] = time.perf_counter_ns
    min_steps: int = 1
    """The fewest steps of a `run` that is to be kept."""
    mode: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Is entered once around all calls of a run, as PyTorch's inference mode is."""

    def run(self, count: int) -> Calls:
        """Time `count` calls, one by one, with the device idle at both ends of each."""
        call, stage, after = self.call, self.stage, self.after
        synchronize, stopwatch, clock = self.synchronize, self.stopwatch, self.clock
        host = [0] * count
        device = [0] * count if stopwatch else []
        collecting = gc.isenabled()
        with self.mode(), ExitStack() as restore:
            restore.callback(gc.enable if collecting else nothing)
            for index in range(count):
                stage()
                synchronize()
                # Off for the span alone: a model that makes reference cycles would otherwise
                # hold every call's tensors until the loop ends.
                gc.disable()
                if stopwatch:
                    stopwatch.start()
                start = clock()
                call()
                if stopwatch:
                    stopwatch.stop()
                synchronize()
                end = clock()
                if collecting:
                    gc.enable()
                    collect_young()
                host[index] = end - start
                if stopwatch:
                    device[index] = stopwatch.elapsed_ns()
                after()
        return Calls(np.array(host, dtype=np.int64), np.array(device, dtype=np.int64))
