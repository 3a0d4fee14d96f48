"""What this machine can run, and why not."""

import shutil
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from benchmill.machine.fingerprint import Machine, this_machine
from benchmill.machine.software import WHEELS, module_file, version
from benchmill.plan.preflight import PACKAGES, find_fault
from benchmill.runtimes.registry import RUNTIMES


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: Literal["ok", "absent", "problem"]
    detail: str


def examine() -> Iterator[Finding]:
    machine = this_machine()
    memory = f"{machine.memory_mib / 1024:.0f} GiB"
    yield Finding("CPU", "ok", f"{machine.cpu}, {machine.cpus} threads, {memory}")
    yield from _gpus(machine)
    yield from (_runtime(machine, name) for name in PACKAGES)
    if compiler := shutil.which("g++") or shutil.which("clang++"):
        yield Finding("Compiler", "ok", compiler)
    else:
        yield Finding("Compiler", "absent", "`compile` and PyTorch's int8 need g++; install it")
    yield _python_headers(machine)


def _gpus(machine: Machine) -> Iterator[Finding]:
    gpus = machine.gpus
    if gpus.problem:
        yield Finding("GPU", "problem", gpus.problem)
    elif not gpus.usable:
        yield Finding("GPU", "absent", "no GPU was found, so `device: auto` means the CPU")
    for gpu in gpus.usable:
        detail = f"{gpu.name}, {gpu.memory_mib / 1024:.0f} GiB, driver {gpus.driver}, {gpu.uuid}"
        yield Finding(f"cuda:{gpu.index}", "ok", detail)


def _runtime(machine: Machine, name: str) -> Finding:
    """Run a convolution on a runtime, on the GPU if there is one."""
    title, package = RUNTIMES[name].title, PACKAGES[name]
    nvidia = any(gpu.capability for gpu in machine.gpus.usable)
    if RUNTIMES[name].needs_nvidia and not nvidia:
        return Finding(title, "absent", "it needs an NVIDIA GPU; its targets will be skipped")
    if package == "onnxruntime" and _two_builds_share_a_folder():
        command = f"{sys.executable} -m pip uninstall onnxruntime onnxruntime-gpu"
        advice = f"run `{command}`, then install onnxruntime-gpu alone"
        return Finding(title, "problem", f"two builds share one folder; {advice}")
    if RUNTIMES[name].cpu_only and package not in machine.versions([package]):
        return Finding(title, "absent", f"it is optional; install benchmill's `{name}` extra")
    device = "cuda" if machine.gpus.usable and not RUNTIMES[name].cpu_only else "cpu"
    if fault := find_fault(machine, [sys.executable], name, device):
        return Finding(title, "problem", fault)
    return Finding(title, "ok", f"{version(package)} ran a convolution on {device}")


def _two_builds_share_a_folder() -> bool:
    file, names = module_file("onnxruntime"), WHEELS["onnxruntime"]
    folder = [str(file.parents[1])] if file else []
    return all(any(metadata.distributions(name=name, path=folder)) for name in names)


def _python_headers(machine: Machine) -> Finding:
    header = Path(sysconfig.get_path("include"), "Python.h")
    if header.is_file():
        return Finding("Python headers", "ok", str(header.parent))
    package = f"python{sysconfig.get_python_version()}-dev"
    detail = f"`compile` and PyTorch's int8 need {header}; install {package}, or python3-devel"
    # The shipped GPU configs have targets that compile.
    return Finding("Python headers", "problem" if machine.gpus.usable else "absent", detail)
