"""What a runtime declares. Needs no torch."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol, cast

if TYPE_CHECKING:
    from benchmill.runtimes.session import Request, Session
    from benchmill.spec.jobs import MeasureJob


class Backend(Protocol):
    """What a runtime's module provides."""

    def preload(self, job: MeasureJob) -> None:
        """Import what is slow to import. No thread may start, and no device be touched."""

    def open_session(self, request: Request) -> Session: ...


@dataclass(frozen=True)
class Runtime:
    title: str
    module: str
    packages: tuple[str, ...]
    takes: Literal["module", "graph", "engine"]
    needs_nvidia: bool = False
    keys: tuple[str, ...] = ()
    """Those of `compile`, `deterministic`, `memory_format` and `optimization` that it obeys."""
    cpu_only: bool = False
    casts: tuple[str, ...] = ()
    """The precisions that it makes by itself, from the fp32 graph."""
    channels_last: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    """For each kind of device, the precisions in which that layout is a convnet's fastest."""

    has_fp8: bool = False

    def backend(self) -> Backend:
        return cast(Backend, importlib.import_module(self.module))


_TENSOR_CORES = ("tf32", "fp16", "bf16", "amp-fp16", "amp-bf16", "int8", "fp8")

PYTORCH = Runtime(
    "PyTorch",
    "benchmill.runtimes.pytorch",
    ("torchao", "triton"),
    "module",
    keys=("compile", "deterministic", "memory_format"),
    # oneDNN and the tensor cores compute in it. cuDNN's strict fp32 kernels do not.
    channels_last={"cpu": ("fp32", *_TENSOR_CORES), "cuda": _TENSOR_CORES},
    has_fp8=True,
)
ONNX_RUNTIME = Runtime(
    "ONNX Runtime",
    "benchmill.runtimes.onnx_runtime",
    ("onnxruntime",),
    "graph",
    keys=("memory_format", "optimization"),
    channels_last={"cuda": ("tf32", "fp16")},
)
OPENVINO = Runtime(
    "OpenVINO",
    "benchmill.runtimes.open_vino",
    ("openvino",),
    "graph",
    cpu_only=True,
    casts=("fp16", "bf16"),
)
TENSORRT = Runtime(
    "TensorRT", "benchmill.runtimes.tensor_rt", ("tensorrt",), "engine", True, has_fp8=True
)
