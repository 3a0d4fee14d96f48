"""Which GPUs torch can use here. Torch runs in a process of its own, so callers stay light."""

import signal
import subprocess
import sys
from pathlib import Path

from pydantic import Field

from benchmill.spec.values import Frozen, Gpu

__all__ = ["NVLINK_MAXIMA", "Gpu", "Gpus", "ask_torch", "find_gpus"]

NVLINK_MAXIMA = (2**16 - 1, 2**32 - 1, 2**64 - 1)
"""Where an NVLink's error counter may stop. NVML does not say how wide it is."""

# NVIDIA, ROCm and WSL.
_DEVICE_FILES = ("nvidia[0-9]*", "kfd", "dxg")
PROBE_SECONDS = 300
# Torch's import comes first. It can be slow while a whole cluster reads it from one file server.
_IMPORT_SECONDS = 1800
IMPORTED = "torch is imported"


class Gpus(Frozen):
    usable: tuple[Gpu, ...] = ()
    driver: str = ""
    problem: str = ""
    """Why a GPU that is present cannot be used."""
    libraries: dict[str, str] = Field(default_factory=dict)
    """The versions of the cuDNN, cuBLAS and NCCL that torch loads."""
    cuda_builds: dict[str, int] = Field(default_factory=dict)
    """The major CUDA version that each runtime was built for, or 0 for a CPU build."""


def find_gpus() -> Gpus:
    present = any(any(Path("/dev").glob(pattern)) for pattern in _DEVICE_FILES)
    return ask_torch() if present else Gpus()


def ask_torch() -> Gpus:
    command = [sys.executable, "-P", "-m", "benchmill.machine.cuda_probe"]
    limit = _IMPORT_SECONDS + PROBE_SECONDS
    silent = Gpus(problem=f"the GPU driver did not answer in {PROBE_SECONDS} s")
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=limit)
    except subprocess.TimeoutExpired as late:
        if IMPORTED.encode() not in (late.stdout or b""):
            return Gpus(problem=f"torch did not load in {limit} s; check its file system")
        return silent
    if probe.returncode == -signal.SIGALRM:
        return silent
    # Libraries print here too, some of them as the process ends.
    answers = [line for line in probe.stdout.splitlines() if line.startswith('{"usable":')]
    if probe.returncode != 0 or not answers:
        last = (probe.stderr.strip().splitlines() or [f"exit code {probe.returncode}"])[-1]
        return Gpus(problem=f"looking for GPUs failed: {last}")
    return Gpus.model_validate_json(answers[-1])
