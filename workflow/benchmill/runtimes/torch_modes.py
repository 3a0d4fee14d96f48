"""PyTorch's switches for precision and layout, shared by inference and training."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmill.machine import host
from benchmill.machine.device import Device
from benchmill.models.from_program import move_programs
from benchmill.models.layouts import channels_last
from benchmill.models.tensors import Tensors, cast_floats, weight_type
from benchmill.results.samples import Findings
from benchmill.spec.jobs import MeasureJob

_cold_seconds: dict[Path, float] = {}


def set_switches(precision: str, threads: int, deterministic: bool = False) -> None:
    """Call this after the user's code has run, since that may have set them too."""
    torch.set_num_threads(threads)
    # Torch's defaults differ between the two, and would run fp32 convolutions in TF32.
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Or cuBLAS refuses.
        torch.use_deterministic_algorithms(True)


def switches(precision: str, device: Device) -> Findings:
    emulated = device.place.type == "cpu" and not host.cpu_computes_in(precision)
    return Findings(
        flags=["emulated"] if emulated else [],
        evidence={
            "provider": f"torch:{device.place.type}",
            "threads": torch.get_num_threads(),
            "tf32_matmul": torch.backends.cuda.matmul.allow_tf32,
            "tf32_cudnn": torch.backends.cudnn.allow_tf32,
        },
    )


def compile_time(job: MeasureJob, call: Callable[[], object], device: Device) -> float:
    """Make a compiled model's first call, and return the seconds of the target's first such call.

    A model that is loaded again, as after a failed capture, finds the caches warm.
    """
    start = time.perf_counter()
    call()
    device.synchronize()
    return _cold_seconds.setdefault(job.folder, time.perf_counter() - start)


def autocast(precision: str, device: Device) -> torch.autocast:
    amp = precision.startswith("amp-")
    dtype = weight_type(precision.removeprefix("amp-")) if amp else None
    # The cache of cast weights dies with the context, so a CUDA graph must not point into it.
    return torch.autocast(device.place.type, dtype, enabled=amp, cache_enabled=False)


def place_module(
    module: torch.nn.Module, precision: str, memory_format: str, device: Device
) -> torch.nn.Module:
    if (dtype := weight_type(precision)) != torch.float32:
        module = module.to(dtype)
    module = module.to(device.place)
    move_programs(module, device.place, dtype)
    if memory_format == "channels_last":
        for parameter in module.parameters():
            parameter.data = channels_last(parameter.data)
    return module


def place_inputs(
    inputs: Tensors, precision: str, memory_format: str, device: Device, copy: bool = True
) -> Tensors:
    placed = (x.to(device.place, copy=copy) for x in cast_floats(inputs, weight_type(precision)))
    return tuple(channels_last(x) if memory_format == "channels_last" else x for x in placed)
