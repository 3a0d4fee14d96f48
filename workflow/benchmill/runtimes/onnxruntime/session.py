"""ONNX Runtime, with inputs and outputs bound to buffers on the device."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort
import torch
from onnx import TensorProto
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from benchmill.graphs.layers import with_layer_names
from benchmill.models.operator_flops import operator_flops
from benchmill.models.tensors import Tensors
from benchmill.results.profile import LayerTime
from benchmill.results.samples import Findings
from benchmill.results.status import Skipped, TargetError
from benchmill.runtimes.session import Request, RunOptions, address_of, buffer_like
from benchmill.runtimes.shares import require_share, share_of
from benchmill.spec.jobs import FUSED_FILE, MeasureJob

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TORCH_TYPES = {"float": torch.float32, "double": torch.float64}
_KERNEL_TYPES = {"fp16": "float16", "bf16": "bfloat16"}
LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
# It would turn the biases of an int8 graph into int32, by a division that overflows in fp16.
OFF_ON_A_GPU = ["WeightBiasQuantization"]
_LAYOUTS = {"com.ms.internal.nhwc": "nhwc", "com.microsoft.nchwc": "nchwc"}
# Shapes cross between the host and the GPU in any graph, and have far fewer elements than this.
_LARGE_COPY = 1024
_MIN_CONV_SHARE = 0.01
_CALLS_BETWEEN_WAITS = 255
# Its profiler times a GPU's kernel from the host, and sees only the launch unless that waits.
PROFILE_ENV = {"CUDA_LAUNCH_BLOCKING": "1"}


@dataclass(frozen=True)
class _Kernel:
    operator: str
    provider: str
    types: set[str]
    flops: int
    elements: int
    """The size of its first output."""


def preload(job: MeasureJob) -> None:
    if job.device == "cuda":
        ort.preload_dlls()


def cuda_options(settings: RunOptions, index: int, stream: int) -> dict[str, str]:
    return {
        "device_id": str(index),
        "user_compute_stream": str(stream),
        # Without TF32 a convolution is kept off the tensor cores in every type, 16-bit ones too.
        "use_tf32": str(int(settings.precision != "fp32")),
        "prefer_nhwc": str(int(settings.memory_format == "channels_last")),
        # By default it grows in powers of two, which would count in `peak_memory`.
        "arena_extend_strategy": "kSameAsRequested",
    }


def graph_for(request: Request) -> Path:
    assert request.job.graph is not None
    fused = request.settings.optimization in ("extended", "all")
    return request.job.graph.with_name(FUSED_FILE) if fused else request.job.graph


class OrtSession:
    def __init__(self, request: Request, shared: ort.InferenceSession | None = None) -> None:
        self._request = request
        self._provider = _CPU if request.device.place.type == "cpu" else _CUDA
        self._graph = graph_for(request)
        self._seen: tuple[list[_Kernel], Counter[str]] | None = None
        # Torch only stages inputs here, and its idle threads would spin against ONNX Runtime's.
        torch.set_num_threads(1)
        self._session = shared or self._open(self._options(), request.settings.cuda_graph)
        self._provider_options = self._session.get_provider_options()[self._provider]
        self._threads = self._session.get_session_options().intra_op_num_threads
        self.inputs = self._buffers(request.inputs, self._session.get_inputs(), "inputs")
        self._outputs = self._buffers(request.outputs, self._session.get_outputs(), "outputs")
        self._binding = self._bind(self._session)
        # The loop waits for the device. A wait of its own would count in `device_time`.
        no_wait, waits = ort.RunOptions(), ort.RunOptions()
        for options in (no_wait, waits):  # Or each call would throw and catch a C++ exception.
            options.add_run_config_entry("gpu_graph_id", "0")
        no_wait.add_run_config_entry("disable_synchronize_execution_providers", "1")
        # Only a call that waits frees the pinned buffers of earlier ones. A replay takes none.
        waiting = [] if request.settings.cuda_graph else [waits]
        self._run_options = cycle([no_wait] * _CALLS_BETWEEN_WAITS + waiting)
        self._rebound = self._inputs_on_host()
        if request.settings.cuda_graph and self._rebound:
            raise TargetError(
                f"ONNX Runtime reads the input {self._rebound[0][0].name} on the CPU, so a CUDA "
                "graph would keep its first values"
            )
        if request.settings.cuda_graph:
            for _ in range(4):  # It captures by itself, after its first few runs.
                self.run()

    def another(self, request: Request) -> "OrtSession":
        """A session has one CUDA stream and one pool of threads. With neither, it can be shared."""
        shareable = self._provider == _CPU and request.threads == 1
        return OrtSession(request, self._session if shareable else None)

    def run(self) -> Tensors:
        if self._rebound:
            self._request.device.synchronize()
            for value, buffer in self._rebound:
                self._bind_one(self._binding.bind_input, value, buffer)
        return self._run_with(next(self._run_options))

    def _close(self) -> None:
        """Profiling takes a session of its own, and two copies of a large model may not fit."""
        if hasattr(self, "_session"):
            del self._binding, self._session

    def profile(self, calls: int) -> list[LayerTime]:
        if self._provider == _CUDA and not os.environ.items() >= PROFILE_ENV.items():
            return []
        self._close()
        # In fp32 on a CPU, `inspect` needs no kernel's FLOPs, and so no session of its own.
        enough = self._provider == _CPU and self._request.settings.precision == "fp32"
        events, layouts = self._profiled_calls(self._options(), 1 + calls, with_layouts=enough)
        warm_up = min((x for x in events if x["name"] == "model_run"), key=lambda x: x["ts"])
        timed_from = warm_up["ts"] + warm_up["dur"]
        timed = [x for x in events if x["ts"] >= timed_from]
        if enough:
            first = (x["args"] for x in events if _is_kernel(x) and x["ts"] < timed_from)
            self._seen = [_kernel(x, weighed=False) for x in first], layouts
        return with_layer_names(_kernel_times(timed, calls), self._graph)

    def inspect(self) -> Findings:
        request, precision = self._request, self._request.settings.precision
        options = self._provider_options
        self._close()
        with _attention_log(request.job.scratch / f"attention-{os.getpid()}") as log:
            kernels, layouts = self._profile()
        # On a GPU the operator falls back on separate matmuls, as for a short sequence in fp32.
        unfused = log.read_text(errors="replace").count("SdpaKernel=MATH")
        attention = (k for k in kernels if k.operator.endswith("Attention"))
        total = sum(kernel.flops for kernel in kernels)
        elsewhere = sum(kernel.flops for kernel in kernels if kernel.provider != self._provider)
        if elsewhere > total / 2:
            raise TargetError(
                f"ONNX Runtime ran {elsewhere / total:.0%} of the FLOPs on the CPU, because its "
                f"CUDA provider lacks their {precision} kernels"
            )
        placement: dict[str, Counter[str]] = {}
        for kernel in kernels:
            placement.setdefault(kernel.provider, Counter())[kernel.operator] += 1
        copies = [k for k in kernels if k.operator.startswith("Memcpy")]
        copied = any(kernel.elements > _LARGE_COPY for kernel in copies)
        findings = Findings(
            flags=["cpu-fallback"] if elsewhere or copied else [],
            evidence={
                "provider": self._provider,
                "node_placement": placement,
                "threads": self._threads,
                "provider_options": options,
                "tf32": options.get("use_tf32") == "1",
                "conv_layouts": layouts,
                "fused_attention": sum(k.provider == self._provider for k in attention) - unfused,
            },
        )
        if precision == "int8":
            in_int8 = sum(kernel.flops for kernel in kernels if kernel.types & {"int8", "uint8"})
            findings.metrics |= share_of(in_int8, request)
            imitated = in_int8 == 0
            if imitated and total and not any("Quantize" in k.operator for k in kernels):
                require_share("int8", 0, "its ONNX graph")  # The branch that ran has none.
        elif wanted := _KERNEL_TYPES.get(precision):
            # Where nothing has FLOPs to weigh it by, each kernel counts the same.
            weighed = [(k, k.flops if total else k.operator != "Cast") for k in kernels]
            native = sum(weight for kernel, weight in weighed if wanted in kernel.types)
            imitated = native < sum(weight for _, weight in weighed) / 2
        else:
            imitated = False
        return findings | Findings(flags=["emulated"] if imitated else [])

    def _run_with(self, options: ort.RunOptions) -> Tensors:
        if not self._request.shapes_vary:
            self._session.run_with_iobinding(self._binding, options)
            return self._outputs
        self._unbind_outputs(self._session, self._binding)
        self._session.run_with_iobinding(self._binding, options)
        on_host = self._provider == _CPU
        values = self._binding.get_outputs()
        return tuple(
            torch.from_numpy(x.numpy()) if on_host else torch.from_dlpack(x) for x in values
        )

    def _unbind_outputs(self, session: ort.InferenceSession, binding: ort.IOBinding) -> None:
        """Have the next call allocate its outputs, whose sizes only it can know."""
        place = self._request.device.place
        binding.clear_binding_outputs()
        for value in session.get_outputs():
            binding.bind_output(value.name, place.type, place.index or 0)

    def _options(self) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.intra_op_num_threads = self._request.threads
        options.graph_optimization_level = LEVELS[self._request.settings.optimization]
        if self._provider == _CPU:
            return options
        # Told the inputs' sizes, as TensorRT is, it folds the arithmetic on shapes that it would
        # leave to the CPU. For a CPU that backfires: a transformer's int8 matmuls become float.
        graph = onnx.load(self._graph, load_external_data=False).graph
        sizes = {
            axis.dim_param: size
            for value, tensor in zip(graph.input, self._request.inputs, strict=False)
            for axis, size in zip(value.type.tensor_type.shape.dim, tensor.shape, strict=False)
            if axis.dim_param
        }
        for name, size in sizes.items():
            options.add_free_dimension_override_by_name(name, size)
        return options

    def _open(self, options: ort.SessionOptions, cuda_graph: bool) -> ort.InferenceSession:
        request = self._request
        settings: dict[str, str] = {}
        if self._provider == _CUDA:
            device = request.device
            settings = cuda_options(request.settings, device.place.index, device.stream)
            settings["enable_cuda_graph"] = str(int(cuda_graph))
        try:
            session = ort.InferenceSession(
                self._graph,
                options,
                [(self._provider, settings)],
                enable_fallback=False,
                disabled_optimizers=OFF_ON_A_GPU if self._provider == _CUDA else [],
            )
        except NoKernel as error:
            if request.settings.precision not in _KERNEL_TYPES:
                raise
            raise Skipped(
                f"ONNX Runtime lacks a {request.settings.precision} kernel: {error}"
            ) from None
        # Even with fallback off, a provider that cannot load leaves a CPU session and no error.
        if session.get_providers()[0] != self._provider:
            raise TargetError(
                f"ONNX Runtime could not start its {self._provider}, and would have run on the "
                "CPU; `benchmill doctor` checks its libraries"
            )
        return session

    def _buffers(self, examples: Tensors, values: list[Any], side: str) -> Tensors:
        if len(examples) != len(values):
            raise TargetError(f"the graph has {len(values)} {side}, and the model {len(examples)}")
        names = [_element_type(value) for value in values]
        return tuple(
            buffer_like(
                tensor, _TORCH_TYPES.get(name) or getattr(torch, name), self._request.device
            )
            for tensor, name in zip(examples, names, strict=True)
        )

    def _bind(self, session: ort.InferenceSession) -> ort.IOBinding:
        binding = session.io_binding()
        for output in self._outputs:
            output.zero_()  # They start as copies of the reference, which would pass any check.
        self._request.device.synchronize()
        for bind, values, buffers in (
            (binding.bind_input, session.get_inputs(), self.inputs),
            (binding.bind_output, session.get_outputs(), self._outputs),
        ):
            for value, buffer in zip(values, buffers, strict=True):
                self._bind_one(bind, value, buffer)
        if self._request.shapes_vary:
            self._unbind_outputs(session, binding)
        return binding

    def _bind_one(self, bind: Callable[..., None], value: Any, buffer: torch.Tensor) -> None:
        place = self._request.device.place
        kind = TensorProto.DataType.Value(_element_type(value).upper())
        bind(value.name, place.type, place.index or 0, kind, list(buffer.shape), address_of(buffer))

    def _inputs_on_host(self) -> list[tuple[Any, torch.Tensor]]:
        """An input that a CPU kernel reads is copied when it is bound, and not again in a call."""
        if self._provider == _CPU:
            return []
        places = self._session.get_input_memory_infos()
        inputs = zip(self._session.get_inputs(), self.inputs, places, strict=True)
        return [(value, buffer) for value, buffer, place in inputs if place.name == "Cpu"]

    def _profile(self) -> tuple[list[_Kernel], Counter[str]]:
        """Return the kernels of one call of the optimised graph, and its convolutions' layouts."""
        if self._seen:
            return self._seen
        options = self._options()
        # The profile leaves out the shapes of packed weights.
        options.add_session_config_entry("session.disable_prepacking", "1")
        events, layouts = self._profiled_calls(options, 1, with_layouts=True)
        return [_kernel(event["args"]) for event in events if _is_kernel(event)], layouts

    def _profiled_calls(
        self, options: ort.SessionOptions, calls: int, with_layouts: bool
    ) -> tuple[list[dict[str, Any]], Counter[str]]:
        optimized = self._request.job.scratch / f"optimized-{os.getpid()}.onnx"
        weights, facts = optimized.with_suffix(".data"), self._request.facts
        # Saving the graph writes all of its weights, which a transformer's one Conv is not worth.
        if saved := with_layouts and facts.convolution_flops > facts.flops * _MIN_CONV_SHARE:
            options.optimized_model_filepath = str(optimized)
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", weights.name
            )
        options.enable_profiling = True
        options.profile_file_prefix = str(self._request.job.scratch / f"profile-{os.getpid()}")
        session = self._open(options, cuda_graph=False)  # A replay runs no node.
        binding = self._bind(session)
        for _ in range(calls):
            session.run_with_iobinding(binding)
        weights.unlink(missing_ok=True)
        events = json.loads(Path(session.end_profiling()).read_text())
        return events, _conv_layouts(optimized) if saved else Counter()


@contextmanager
def _attention_log(path: Path) -> Iterator[Path]:
    """Have new sessions name each attention kernel that they run, and keep that output."""
    variable, stdout = "ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO", os.dup(1)
    os.environ[variable] = "1"
    try:
        with path.open("w") as file:
            os.dup2(file.fileno(), 1)
        yield path
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
        del os.environ[variable]


def _kernel_times(events: list[dict[str, Any]], calls: int) -> Iterator[LayerTime]:
    totals: Counter[tuple[str, str]] = Counter()
    for event in events:
        name, operator = event["name"], event.get("args", {}).get("op_name")
        # The time of a branch or a loop is that of the kernels inside it.
        if _is_kernel(event) and operator not in ("If", "Loop", "Scan"):
            totals[name.removesuffix("_kernel_time"), operator] += event["dur"]
    for (name, operator), microseconds in (+totals).items():
        yield LayerTime(layer=name, operator=operator, ms=microseconds / 1e3 / calls)


def _conv_layouts(path: Path) -> Counter[str]:
    layouts: Counter[str] = Counter()
    for node in onnx.load(path, load_external_data=False).graph.node:
        if "Conv" in node.op_type:
            last = any(item.name == "channels_last" and item.i for item in node.attribute)
            nhwc = last or node.op_type.startswith("Nhwc")
            layouts["nhwc" if nhwc else _LAYOUTS.get(node.domain, "nchw")] += 1
    return layouts


def _is_kernel(event: dict[str, Any]) -> bool:
    return event["name"].endswith("_kernel_time")


def _element_type(value: Any) -> str:
    return value.type.removeprefix("tensor(").removesuffix(")")


def _kernel(event: dict[str, Any], weighed: bool = True) -> _Kernel:
    inputs, outputs = (
        [pair for typed in event[side] for pair in typed.items()]
        for side in ("input_type_shape", "output_type_shape")
    )
    output = outputs[0][1] if outputs else []
    shapes = [shape for _, shape in inputs]
    flops = operator_flops(event["op_name"], shapes, output) if weighed else 0
    types = {kind for kind, _ in inputs[:2]}
    return _Kernel(event["op_name"], event["provider"], types, flops, math.prod(output))


open_session = OrtSession
