"""Time a loaded model in a closed loop. It is a sweep of one case, which has no name."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmill.machine.device import Device, open_device
from benchmill.results.samples import CaseSamples, Findings
from benchmill.runner.drivers.closed_loop import Round, time_case
from benchmill.tasks.running import Workload, run_module
from benchmill.tasks.smoke_upcast import upcast_if_smoke
from benchmill.timing.loop import Loop


@dataclass(frozen=True)
class Loaded:
    device: Device
    workload: Workload
    loop: Loop
    seconds: float

    def complete(self, case: CaseSamples) -> CaseSamples:
        """Add what is known of the process, once its timed calls have ended."""
        case.work = self.workload.work
        case.findings.metrics["load_time"] = self.seconds
        return case

    def measure_peak(self, turn: Round, case: CaseSamples, call: Callable[[], object]) -> None:
        """Kept memory fragments over many calls, to several times what one needs. So on a CPU the
        peak is that of one further call, which the first process makes once its heap is trimmed."""
        if not turn.gpu:
            if turn.number:
                return
            self.device.reset_peak_memory()
            call()
        if (peak := self.device.peak_memory_mib()) is not None:
            case.findings.metrics.setdefault("peak_memory", peak)


def load(turn: Round) -> Loaded:
    upcast_if_smoke(turn.job)
    start = time.perf_counter()
    device = open_device(turn.gpu)
    workload: Workload = run_module(turn.job).load(turn.job, device, turn.threads)
    device.synchronize()
    seconds = time.perf_counter() - start
    if turn.job.target.settings.launch.launched:  # No process apart inspects a launched run.
        found = workload.describe() if turn.number else workload.inspect()
        turn.findings = found | _surroundings(workload)
    if start_repeat := getattr(workload, "start_repeat", None):
        start_repeat(turn.number)
    device.reset_peak_memory()
    stopwatch = workload.stopwatch or device.stopwatch()
    loop = Loop(workload.call, workload.stage, workload.after, device.synchronize, stopwatch)
    loop = replace(loop, mode=getattr(workload, "mode", loop.mode))
    loop = getattr(workload, "streams_loop", None) or loop
    return Loaded(device, workload, loop, seconds)


def inspect(turn: Round) -> Findings:
    workload = load(turn).workload
    return workload.inspect() | _surroundings(workload)


def run_round(turn: Round) -> dict[str, CaseSamples]:
    return {"": time_workload(turn, load(turn))}


def time_workload(turn: Round, loaded: Loaded) -> CaseSamples:
    workload, effort, span = loaded.workload, turn.job.target.effort, loaded.device.span
    early: dict[str, float] = {}

    heaviest = getattr(workload, "heaviest_call", None)

    def begin() -> None:
        if turn.gpu and heaviest:  # A GPU keeps what this takes, so its peak then includes it.
            heaviest()
        workload.begin()
        # Later on, a GPU's memory holds the members that were loaded after this one.
        if turn.peer and turn.gpu and (peak := loaded.device.peak_memory_mib()) is not None:
            early["peak_memory"] = peak

    case = time_case(turn, loaded.loop, effort, span, 0, workload.min_calls, begin)
    checked = workload.check()  # It may correct the `work`.
    loaded.complete(case).findings.metrics |= early | checked
    loaded.measure_peak(turn, case, heaviest or (lambda: loaded.loop.run(1)))
    return case


def _surroundings(workload: Workload) -> Findings:
    cpus = sorted(os.sched_getaffinity(0))
    return Findings(evidence={"cpus": cpus, "samples_per_call": workload.samples_per_call})
