"""Refuse a run whose runtimes are absent or cannot start, before anything is exported or built."""

import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmill.config import ConfigError
from benchmill.machine import cuda_install
from benchmill.machine.fingerprint import Machine
from benchmill.planning.plan import Plan
from benchmill.runner.execute import run_module
from benchmill.runtimes.registry import BASELINE, ONNX_BASELINE, RUNTIMES
from benchmill.spec.jobs import MeasureJob
from benchmill.spec.quantization import EIGHT_BIT
from benchmill.tasks.reported import missing_program

_TRIAL_SECONDS = 300


def require_runtimes(plan: Plan, python: Sequence[str]) -> None:
    """Check each runtime that a target still has to be measured on. `python` runs the jobs."""
    needed = sorted(
        {
            need
            for job in plan.selected
            if not job.skip and plan.is_due(job)
            for need in _runtimes_of(job)
        }
    )
    # In a fleet, a fault that only some nodes have is a finding, and gets rows of its own.
    machines = list(plan.survey.machines.values()) if plan.survey else [plan.machine]

    def check(runtime: str, device: str) -> str | None:
        # Importing torch takes seconds, and a login node does not have the compute nodes' GPUs.
        tried = not plan.queued and (device == "cuda" or runtime != BASELINE)
        faults = [find_fault(machine, python, runtime, device, tried) for machine in machines]
        if not (faults and all(faults)):
            return None
        return f"this config needs {RUNTIMES[runtime].title}, but {faults[0]}"

    # A GPU in the exclusive compute mode refuses a second process.
    exclusive = any(gpu.exclusive for gpu in plan.machine.gpus.usable)
    with ThreadPoolExecutor(1 if exclusive else None) as pool:
        faults = dict.fromkeys(filter(None, pool.map(lambda need: check(*need), needed)))
    # A compute node or an image has programs of its own, and its rows name a missing one.
    if not (plan.queued or plan.machine.in_container):
        for job in (job for job in plan.selected if job.target.settings.programs()):
            advice = missing_program(job.target.settings, job.target.placement.env.get("PATH"))
            faults |= {advice: None} if advice and not job.skip and plan.is_due(job) else {}
    if faults:
        raise ConfigError("\n".join([*faults, "Or leave those targets out, with `only`."]))


def _runtimes_of(job: MeasureJob) -> set[tuple[str, str]]:
    """Return each runtime that a job loads, with the device that it uses it on."""
    columns = job.target.settings.columns()
    if {"PYTHONPATH", "LD_LIBRARY_PATH"} & job.target.placement.env.keys():
        return set()  # The target may bring a runtime of its own.
    if job.target.placement.ray_address:  # Its GPUs are on the Ray cluster.
        return {(BASELINE, "cpu")}
    needed = {(BASELINE, job.device), (columns.get("runtime", BASELINE), job.device)}
    quantized = job.graph and columns.get("precision") in EIGHT_BIT
    if quantized or (job.target.model and job.target.model.family == "onnx"):
        needed.add((ONNX_BASELINE, "cpu"))  # It calibrates, and computes the reference outputs.
    return {need for need in needed if need[0] in RUNTIMES and RUNTIMES[need[0]].has("trial")}


def find_fault(
    machine: Machine, python: Sequence[str], name: str, device: str, tried: bool = True
) -> str | None:
    """Return why a runtime cannot be used, and how to fix it. `tried` runs a convolution too."""
    runtime, gpus = RUNTIMES[name], machine.gpus
    builds = gpus.cuda_builds if device == "cuda" else {}
    cuda = 12 if gpus.cuda_builds.get("torch") == 12 else 13
    wheels = (wheel.format(cuda=cuda) for wheel in runtime.wheels or runtime.packages[:1])
    install = cuda_install.install_command(python[-1], cuda, *wheels)
    if not runtime.is_installed(machine):
        if machine.in_container:
            return "the image does not have it."
        return f"it is not installed. To install it, run:\n  {install}"
    # A CUDA 13 torch that runs on an old driver has NVIDIA's compatibility package.
    old_driver = cuda == 12 and cuda_install.driver_is_old(gpus.driver)
    cause = runtime.cuda_fault(builds)
    if old_driver and 13 in map(builds.get, runtime.packages[:1]):
        cause = f"it needs driver {cuda_install.CUDA_13_DRIVER} or newer, and this is {gpus.driver}"
    elif tried and not cause:
        cause = run_trial(python, name, device)
    if cause is None:
        return None
    if mix := cuda_install.describe_mix(builds):
        command = cuda_install.reinstall_command(python[-1], cuda)
        return f"{mix}: {cause}. To install the whole CUDA {cuda} set, run:\n  {command}"
    return f"it cannot start on {device}: {cause}. To reinstall it, run:\n  {install}"


def run_trial(python: Sequence[str], runtime: str, device: str) -> str | None:
    """Return why a runtime cannot run a convolution. A broken one can crash, so it runs apart."""
    try:
        trial = run_module(
            "benchmill.runtimes.trial", runtime, device, python=python, timeout=_TRIAL_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"it did not finish a convolution in {_TRIAL_SECONDS} s"
    if trial.returncode == 0:
        return None
    # A crash leaves no line of its own, and the last one may be a harmless warning.
    lines = trial.stderr.strip().splitlines() if trial.returncode > 0 else []
    return lines[-1] if lines else f"it crashed with exit code {trial.returncode}"
