"""Load one side of a relation, and time short blocks of its calls."""

import gc
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import numpy as np
import torch

from benchmill.machine.device import Device
from benchmill.machine.gpus import Gpu
from benchmill.results.peaks import vendor_peak
from benchmill.results.samples import Findings
from benchmill.results.status import Invalid, Skipped
from benchmill.runtimes.registry import RUNTIMES
from benchmill.runtimes.relations import Clock
from benchmill.runtimes.torch_modes import set_switches
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.running import run_module
from benchmill.tasks.sweep import Bench
from benchmill.timing.loop import Loop

_BLOCK_SECONDS = 0.05
_WARM_UP_CALLS = 3


@dataclass(frozen=True)
class Timer:
    flops: Callable[[], float]
    """Times one block, and returns its FLOP/s."""
    findings: Findings


def open_timer(job: MeasureJob, clock: Clock, device: Device, gpu: Gpu | None) -> Timer:
    """Raises `Invalid` if the target's output is wrong, since its speed would then mean nothing."""
    settings = job.target.settings.model_dump()
    threads, precision = settings["threads"] or 1, settings["precision"]
    if clock == "peak":
        peak = vendor_peak(device.name)
        if peak is None or precision not in peak.tflops:
            raise Skipped(f"no {precision} peak is known for {device.name}")
        return Timer(lambda: peak.tflops[precision] * 1e12, Findings())
    torch.set_num_threads(threads)
    loop, flops, findings = (_model if job.stored else _matmul)(job, device, gpu, threads)
    if "emulated" in findings.flags:
        raise Skipped(f"{device.name} has no {precision} units")
    if clock == "vendor":
        own = RUNTIMES[settings["runtime"]].part("relations")
        seconds = own.vendor_timer(job, device, findings.evidence)
        return Timer(lambda: flops / seconds(), findings)
    if clock == "numpy":
        a = np.random.default_rng(0).standard_normal((2, *[settings["size"]] * 2), np.float32)
        loop = Loop(partial(np.matmul, a[0], a[1], out=np.empty_like(a[0])))
    count = math.ceil(_BLOCK_SECONDS * 1e9 / loop.run(_WARM_UP_CALLS).host_ns[-1])

    def block() -> float:
        set_switches(precision, threads)  # They are global, and the other side has set its own.
        if clock == "bare":
            with loop.mode():
                return flops / median(_bare_seconds(loop.call, gpu) for _ in range(count))
        if clock == "events":  # Like a vendor's tool, it times a GPU that has been under load.
            loop.run(4 * count)
        calls = loop.run(20 * count if clock == "events" else count)
        return (
            flops * 1e9 / float(np.median(calls.device_ns if clock == "events" else calls.host_ns))
        )

    return Timer(block, findings)


def _model(
    job: MeasureJob, device: Device, gpu: Gpu | None, threads: int
) -> tuple[Loop, float, Findings]:
    task = run_module(job)
    task.prepare(job)
    findings = task.load(job, device, threads).inspect()  # Inspecting uses a workload up.
    gc.collect()  # Freeing its CUDA graph later could break the next one's capture.
    workload = task.load(job, device, threads)
    workload.stage()
    loop = Loop(
        workload.call, workload.stage, workload.after, device.synchronize, device.stopwatch()
    )
    return replace(loop, mode=workload.mode), workload.work["flops"], findings


def _matmul(
    job: MeasureJob, device: Device, gpu: Gpu | None, threads: int
) -> tuple[Loop, float, Findings]:
    (case,) = run_module(job).sweep(job.target.settings, Bench.of(device, gpu, False)).cases
    operation = case.build(ExitStack())
    if operation.check and not (error := operation.check()) <= operation.limit:
        raise Invalid(f"the matmul is wrong: its error is {error:.3g}")
    loop = Loop(operation.call, synchronize=device.synchronize)
    return loop, operation.work["flops"], operation.findings


def _bare_seconds(call: Callable[[], object], gpu: Gpu | None) -> float:
    """Time one call as a user's own script would, with none of benchmill's timing code."""
    if gpu is None:
        began = time.perf_counter()
        call()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(torch.cuda.current_stream())
    call()
    end.record(torch.cuda.current_stream())
    torch.cuda.synchronize(gpu.index)
    return start.elapsed_time(end) / 1e3
