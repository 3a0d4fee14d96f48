"""What this machine can run, and why not."""

import shutil
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from benchmill.machine.fingerprint import Machine, this_machine
from benchmill.machine.software import version
from benchmill.planning.preflight import find_fault
from benchmill.runtimes.registry import RUNTIMES, ranked_runtimes


@dataclass(frozen=True)
class Check:
    subject: str
    verdict: Literal["ok", "absent", "problem"]
    detail: str


def examine() -> Iterator[Check]:
    machine = this_machine()
    memory = f"{machine.memory_mib / 1024:.0f} GiB"
    yield Check("CPU", "ok", f"{machine.cpu}, {machine.cpus} threads, {memory}")
    yield from _gpus(machine)
    yield from (_runtime(machine, name) for name in ranked_runtimes())
    if compiler := shutil.which("g++") or shutil.which("clang++"):
        yield Check("Compiler", "ok", compiler)
    else:
        yield Check("Compiler", "absent", "`compile` and PyTorch's int8 need g++; install it")
    yield _python_headers(machine)


def _gpus(machine: Machine) -> Iterator[Check]:
    gpus = machine.gpus
    if gpus.problem:
        yield Check("GPU", "problem", gpus.problem)
    elif not gpus.usable:
        yield Check("GPU", "absent", "no GPU was found, so `device: auto` means the CPU")
    for gpu in gpus.usable:
        detail = f"{gpu.name}, {gpu.memory_mib / 1024:.0f} GiB, driver {gpus.driver}, {gpu.uuid}"
        yield Check(f"cuda:{gpu.index}", "ok", detail)


def _runtime(machine: Machine, name: str) -> Check:
    """Run a convolution on a runtime, on the GPU if there is one."""
    runtime, gpus = RUNTIMES[name], machine.gpus.usable
    if runtime.needs_nvidia and not any(gpu.capability for gpu in gpus):
        return Check(runtime.title, "absent", "it needs an NVIDIA GPU; its targets will be skipped")
    if runtime.cpu_only and runtime.extra and not runtime.is_installed(machine):
        advice = f"it is optional; install benchmill's `{runtime.extra}` extra"
        return Check(runtime.title, "absent", advice)
    device = "cuda" if gpus and not runtime.cpu_only else "cpu"
    if fault := runtime.install_fault() or find_fault(machine, [sys.executable], name, device):
        return Check(runtime.title, "problem", fault)
    release = version(runtime.packages[0]) if runtime.packages else "it"
    did = f"ran a convolution on {device}" if runtime.has("trial") else "can be imported"
    return Check(runtime.title, "ok", f"{release} {did}")


def _python_headers(machine: Machine) -> Check:
    header = Path(sysconfig.get_path("include"), "Python.h")
    if header.is_file():
        return Check("Python headers", "ok", str(header.parent))
    package = f"python{sysconfig.get_python_version()}-dev"
    detail = f"`compile` and PyTorch's int8 need {header}; install {package}, or python3-devel"
    # The shipped GPU configs have targets that compile.
    return Check("Python headers", "problem" if machine.gpus.usable else "absent", detail)
