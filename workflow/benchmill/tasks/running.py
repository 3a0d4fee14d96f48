"""What a task's run module provides. Needs no torch."""

import importlib
from collections.abc import Callable
from typing import Any, Protocol

from benchmill.results.samples import Findings
from benchmill.spec.jobs import MeasureJob
from benchmill.timing.loop import Stopwatch


class Workload(Protocol):
    """A loaded model, as a run module's `load(job, device, threads)` returns it.

    One with several calls in flight also has a `streams_loop`, and its `work` is that of a step.
    One that gives each process other samples has `start_repeat(number)`, and one whose calls differ
    in size a `heaviest_call`, which is not timed and decides the peak memory.
    """

    samples_per_call: int
    work: dict[str, float]
    """What one call does, by metric, as in `results.samples.CaseSamples`."""
    min_calls: int = 0
    """Timed calls that a process needs for a fair mean, if that is more than usual."""
    call: Callable[[], object]
    """The work that is timed."""
    stopwatch: Stopwatch | None = None
    """A clock to use in place of the device's own."""

    def begin(self) -> None:
        """Note that the warm-up is over."""
        return

    def stage(self) -> None:
        """Put the next input in place. This is not timed."""
        return

    def after(self) -> None:
        """Look at the call that has just ended. This is not timed."""
        return

    def check(self) -> dict[str, float]:
        """Return metrics of the calls so far. Raise `Invalid` if they were wrong."""

    def describe(self) -> Findings:
        """Say what runs, without running it."""

    def inspect(self) -> Findings:
        """Check at length and say what really runs, in a process that times nothing."""


def model_work(time: str, samples: int, flops_per_sample: float) -> dict[str, float]:
    """`time` names the metric of a call's duration."""
    flops = {"flops": flops_per_sample * samples} if flops_per_sample else {}
    return {time: 1, "throughput": samples, **flops}


def run_module(job: MeasureJob) -> Any:
    """Return the task's run module. Importing it must start no thread and no device.

    It has `sweep` or `load`. It may have `preload(job)`, which imports what is slow to import, and
    `prepare(job)`, which does once, on the CPU, what all repeats share, and leaves it in files.
    """
    return importlib.import_module(job.target.settings.run_module)


def preload(job: MeasureJob) -> None:
    if hasattr(module := run_module(job), "preload"):
        module.preload(job)
