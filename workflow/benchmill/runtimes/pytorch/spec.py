"""What PyTorch declares."""

from collections.abc import Mapping
from typing import Any

from benchmill.runtimes.registry import lacks_precision
from benchmill.runtimes.spec import GPU_FLOATS, Runtime
from benchmill.spec.model import ModelSpec
from benchmill.spec.values import DeviceKind, Gpu

_TENSOR_CORES = ("tf32", "fp16", "bf16", "amp-fp16", "amp-bf16", "int8", "fp8")
WEIGHT_ONLY = ("int8", "int4")


class PyTorch(Runtime):
    def generation_skip_reason(
        self, keys: Mapping[str, Any], model: ModelSpec, device: DeviceKind, gpu: Gpu | None
    ) -> str | None:
        return lacks_precision("bf16", device, gpu) if keys["precision"] in WEIGHT_ONLY else None


RUNTIME = PyTorch(
    "PyTorch",
    "benchmill.runtimes.pytorch.session",
    ("torch", "torchao", "triton"),
    "module",
    keys=("compile", "deterministic", "memory_format"),
    # oneDNN and the tensor cores compute in it. cuDNN's strict fp32 kernels do not.
    channels_last={"cpu": ("fp32", *_TENSOR_CORES), "cuda": _TENSOR_CORES},
    has_fp8=True,
    tries={"cpu": ("fp32", "bf16"), "cuda": GPU_FLOATS, "rocm": ("fp32", "fp16")},
    aliases=("torch",),
    colour="#E69F00",
    rank=0,
    wheels=("torch", "torchvision"),
    generation_packages=("torchao", "triton"),
)
