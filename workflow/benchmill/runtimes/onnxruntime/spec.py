"""What ONNX Runtime declares."""

import platform
import sys
from collections.abc import Mapping
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from benchmill.machine.software import WHEELS, module_file
from benchmill.runtimes.spec import GPU_FLOATS, Runtime
from benchmill.spec.model import ModelSpec
from benchmill.spec.values import DeviceKind, Gpu

_ON_X86 = platform.machine() == "x86_64"
# The first brings an onnxruntime that overwrites onnxruntime-gpu. The second runs on a CPU too.
_GENAI_WHEELS = ("onnxruntime-genai", "onnxruntime-genai-cuda")


class OnnxRuntime(Runtime):
    def install_fault(self) -> str | None:
        file, names = module_file("onnxruntime"), WHEELS["onnxruntime"]
        folder = [str(file.parents[1])] if file else []
        if not all(any(metadata.distributions(name=name, path=folder)) for name in names):
            return None
        command = f"{sys.executable} -m pip uninstall onnxruntime onnxruntime-gpu"
        return f"two builds share one folder; run `{command}`, then install onnxruntime-gpu alone"

    def cuda_fault(self, builds: Mapping[str, int]) -> str | None:
        own, torch = builds.get("onnxruntime"), builds.get("torch")
        if not torch or own in (None, torch):
            return None
        return "it must be built for the same CUDA as torch" if own else "it is a CPU build"

    def skip_reason(
        self, keys: Mapping[str, Any], device: DeviceKind, gpu: Gpu | None
    ) -> str | None:
        layout = keys.get("memory_format")
        if device != "cpu" and keys["precision"] == "bf16" and layout == "channels_last":
            return "ONNX Runtime has no bf16 convolutions in channels_last"
        return super().skip_reason(keys, device, gpu)

    def generation_skip_reason(
        self, keys: Mapping[str, Any], model: ModelSpec, device: DeviceKind, gpu: Gpu | None
    ) -> str | None:
        halves = () if device == "cpu" else ("fp16", "bf16")
        if keys["precision"] not in ("fp32", "int8", "int4", *halves):
            return "ONNX Runtime generates in fp32, int8 and int4, and on a GPU in fp16 and bf16"
        if model.weights != "pretrained":
            return "ONNX Runtime generates only from an `hf` model with its pretrained weights"
        graphed = device != "cpu" and keys["cuda_graph"] is True
        if graphed and not self.captures_decoding(keys["precision"]):
            return "ONNX Runtime's fp32 cache moves at each step, so no CUDA graph can hold it"
        return None

    def generation_problem(self) -> str | None:
        if find_spec("onnxruntime_genai"):
            return None
        command = f"pip install {_GENAI_WHEELS[_ON_X86]}"
        return f"it needs onnxruntime-genai. To install that, run:\n  {command}"

    def captures_decoding(self, precision: str) -> bool:
        return precision != "fp32"


RUNTIME = OnnxRuntime(
    "ONNX Runtime",
    "benchmill.runtimes.onnxruntime.session",
    ("onnxruntime",),
    "graph",
    keys=("memory_format", "optimization", "quantization"),
    channels_last={"cuda": ("tf32", "fp16")},
    tries={"cpu": ("fp32", "int8"), "cuda": GPU_FLOATS},
    aliases=("ort", "onnx-runtime"),
    colour="#56B4E9",
    rank=1,
    wheels=("onnxruntime-gpu" if _ON_X86 else "onnxruntime",),
    generation_packages=("onnxruntime", *_GENAI_WHEELS),
    builds_generator=True,
)
