"""OpenVINO on a CPU, reading its inputs from buffers that it shares with torch."""

import copy
import math
from collections import Counter
from typing import Any, NamedTuple

import torch

from benchmill.machine import host
from benchmill.models.tensors import Tensors
from benchmill.results.profile import LayerTime
from benchmill.results.samples import Findings
from benchmill.results.status import Skipped, TargetError
from benchmill.runtimes.openvino.library import import_openvino, shared_core
from benchmill.runtimes.session import Request, buffer_like
from benchmill.runtimes.shares import require_share, share_of

ov = import_openvino()
_Request = ov._pyopenvino.InferRequest

_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "int8": "f32"}
_INTEGERS = {"i8", "u8"}


class _CompiledNode(NamedTuple):
    """A node of the compiled model."""

    kind: str
    precision: str
    flops: int
    fused: set[str]
    """The nodes of the source graph that it stands for, if it is generated from several."""


def compile_options(precision: str, threads: int, streams: int = 1) -> dict[str, Any]:
    """`threads` are those of each stream."""
    return {
        "PERFORMANCE_HINT": "LATENCY" if streams == 1 else "THROUGHPUT",
        "NUM_STREAMS": str(streams),
        "INFERENCE_NUM_THREADS": threads * streams,
        # Left to itself, it computes in bf16 on a CPU that has it, and in fp16 on Arm.
        "INFERENCE_PRECISION_HINT": _TYPES[precision],
        # The other runtimes also use as many threads as they are told to, on any core.
        "ENABLE_HYPER_THREADING": True,
        # Streams keep to their own cores, as they do by default.
        "ENABLE_CPU_PINNING": streams > 1,
    }


class OpenVinoSession:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._softmaxes: set[str] = set()
        self._compiled = self._compile()
        self._streams = request.settings.streams
        if (made := int(self._compiled.get_property("NUM_STREAMS"))) < self._streams:
            raise Skipped(f"OpenVINO makes only {made} of {self._streams} streams on these CPUs")
        self._start()

    def another(self, request: Request) -> "OpenVinoSession":
        """Share the compiled model, and have an infer request of its own."""
        other = copy.copy(self)
        other._start()
        return other

    def _start(self) -> None:
        request = self._request
        # Torch only stages inputs here, and its idle threads would spin against OpenVINO's.
        torch.set_num_threads(1)
        self.inputs = tuple(buffer_like(x, x.dtype, request.device) for x in request.inputs)
        self._call = self._bound(self._compiled)
        self._outputs: Tensors = ()
        self._static = all(x.get_partial_shape().is_static for x in self._compiled.outputs)

    def run(self) -> Tensors:
        # The base class's methods skip the conversion of arguments, which takes microseconds.
        if self._streams == 1:
            _Request.infer(self._call, {}, True, False)
        else:  # Only an asynchronous call runs on one of OpenVINO's own streams.
            _Request.start_async(self._call, {}, None)
            self._call.wait()
        if not (self._static and self._outputs):
            self._outputs = tuple(torch.from_numpy(x.data) for x in self._call.output_tensors)
        return self._outputs

    def profile(self, calls: int) -> list[LayerTime]:
        call = self._bound(self._compile(PERF_COUNT=True))
        for _ in range(calls + 1):
            call.infer(share_outputs=True)
        return [
            LayerTime(layer=x.node_name, operator=x.node_type, ms=1e3 * x.real_time.total_seconds())
            for x in call.profiling_info  # Each time is the mean over the calls.
            if x.real_time
        ]

    def inspect(self) -> Findings:
        request, precision = self._request, self._request.settings.precision
        layers = list(map(_layer, self._compiled.get_runtime_model().get_ordered_ops()))
        flops: Counter[str] = Counter()
        for layer in layers:
            flops[layer.precision] += layer.flops
        findings = Findings(
            evidence={
                "provider": "OpenVINO CPU",
                "threads": self._compiled.get_property("INFERENCE_NUM_THREADS") // self._streams,
                "flops_by_precision": +flops,
                "node_placement": Counter(f"{x.kind} {x.precision}" for x in layers),
                "fused_attention": sum(map(self._is_attention, layers)),
            }
        )
        chosen = self._compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        narrow = flops["f16"] + flops["bf16"]
        if _TYPES[precision] == "f32" and (narrow or chosen != "f32"):
            raise TargetError(f"OpenVINO computed in 16 bits, although {precision} was asked for")
        if precision == "int8":
            findings.metrics |= share_of(sum(flops[name] for name in _INTEGERS), request)
            if "int8_share" in findings.metrics:
                require_share("int8", findings.metrics["int8_share"], "the kernels that it chose")
        elif chosen != _TYPES[precision] or flops[chosen] < flops.total() / 2:
            raise Skipped(f"OpenVINO has no {precision} kernels for this CPU, and would run fp32")
        elif not host.cpu_computes_in(precision):
            findings.flags.append("emulated")
        return findings

    def _is_attention(self, layer: _CompiledNode) -> bool:
        return layer.kind == "ScaledDotProductAttention" or bool(layer.fused & self._softmaxes)

    def _bound(self, compiled: Any) -> Any:
        call = compiled.create_infer_request()
        for index, buffer in enumerate(self.inputs):
            if buffer.numel():
                call.set_input_tensor(index, ov.Tensor(buffer.numpy(), shared_memory=True))
        return call

    def _compile(self, **more: object) -> Any:
        request, core = self._request, shared_core()
        model = core.read_model(str(request.job.graph))
        if len(model.inputs) != len(request.inputs):
            raise TargetError(
                f"the graph has {len(model.inputs)} inputs, and the model {len(request.inputs)}"
            )
        softmaxes = (node for node in model.get_ops() if node.get_type_name() == "Softmax")
        self._softmaxes = {node.get_friendly_name() for node in softmaxes}
        # As for a TensorRT engine, kernels are chosen for the one shape that is measured.
        model.reshape({n: ov.PartialShape(list(x.shape)) for n, x in enumerate(request.inputs)})
        settings = request.settings
        options = compile_options(settings.precision, request.threads, settings.streams)
        return core.compile_model(model, "CPU", options | more)


def _layer(node: Any) -> _CompiledNode:
    facts = {name: value.astype(str) for name, value in node.get_rt_info().items()}
    kind = facts["layerType"]
    several = kind == "Subgraph" and len(node.inputs()) >= 3
    fused = set(facts["originalLayersNames"].split(",") if several else ())
    return _CompiledNode(kind, facts["runtimePrecision"], _flops(kind, node), fused)


def _flops(kind: str, node: Any) -> int:
    """Count a convolution or a matmul, whose weights OpenVINO may have reordered."""
    if kind not in ("Convolution", "Deconvolution", "FullyConnected", "MatMul"):
        return 0
    shapes = [port.get_partial_shape() for port in (*node.inputs()[:2], node.output(0))]
    if any(shape.is_dynamic for shape in shapes):
        return 0
    data, weights, output = (list(shape.to_shape()) for shape in shapes)
    if kind.endswith("onvolution"):
        positions = data if kind == "Deconvolution" else output
        return 2 * math.prod(positions) // positions[1] * math.prod(weights)
    return 2 * math.prod(data) * output[-1]


open_session = OpenVinoSession
