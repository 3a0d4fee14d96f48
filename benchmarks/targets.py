"""Set up real targets on the CPU, in a results folder that the parts share."""

import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from benchmill.config import load_suite
from benchmill.machine import host
from benchmill.machine.device import Cpu
from benchmill.machine.fingerprint import this_machine
from benchmill.planning.plan import Plan
from benchmill.runner import execute
from benchmill.spec.jobs import Job, MeasureJob
from benchmill.tasks.running import Workload, run_module
from benchmill.timing.loop import Loop


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="benchmill-")


def write_config(results: str = "results", models: Mapping[str, Any] = {}, **keys: Any) -> Path:
    folder = Path(_folder().name)
    config = {
        "device": "cpu",
        "results": str(folder / results),
        "models": {
            "spinner": {"factory": f"{Path(__file__).with_name('spinner.py')}:build"},
            **models,
        },
        "benchmarks": {"b": {"task": "inference", **keys}},
    }
    (folder / "bench.yaml").write_text(yaml.safe_dump(config))
    return folder / "bench.yaml"


def job_for(**keys: Any) -> MeasureJob:
    """One target's job, with all that it needs built."""
    plan = Plan(load_suite(write_config(**keys), {}), this_machine(look_for_gpus=False))
    for build in plan.selected[0].builds:
        run(build)
    return plan.selected[0]


def run(job: Job) -> None:
    if (outcome := execute.build(job)).status != "ok":
        raise SystemExit(f"{job.folder} ended as {outcome.status}: {outcome.reason}")


def load(job: MeasureJob) -> Workload:
    """The target's workload in this process, so that it can take turns with another."""
    job.scratch.mkdir(parents=True, exist_ok=True)
    run_module(job).prepare(job)
    return run_module(job).load(job, Cpu(), host.usable_cpus())


Timer = Callable[[int], list[int]]


def our_loop(workload: Workload) -> Timer:
    loop = Loop(workload.call, workload.stage, workload.after, Cpu().synchronize)
    loop = replace(loop, mode=getattr(workload, "mode", loop.mode))
    loop = getattr(workload, "streams_loop", None) or loop
    return lambda count: loop.run(count).host_ns.tolist()


def bare_loop(call: Callable[[], object]) -> Timer:
    def times(count: int) -> list[int]:
        found = []
        for _ in range(count):
            start = time.perf_counter_ns()
            call()
            found.append(time.perf_counter_ns() - start)
        return found

    return times


def alternate(
    timers: Mapping[str, Timer], rounds: int, calls: int, pause: float = 0
) -> dict[str, np.ndarray]:
    """The median ms of each timer in each round. The order turns round every time."""
    found: dict[str, list[float]] = {name: [] for name in timers}
    for number in range(rounds):
        for name in list(timers)[:: -1 if number % 2 else 1]:
            time.sleep(pause)
            timers[name](1)
            found[name].append(float(np.median(timers[name](calls))) / 1e6)
    return {name: np.array(values) for name, values in found.items()}
