"""Run a TensorRT engine through the Python API, on torch's buffers and stream."""

import copy
from collections import defaultdict
from pathlib import Path
from typing import Any

import onnx
import torch

from benchmill.graphs.flops import graph_work
from benchmill.graphs.layers import with_layer_names
from benchmill.models.tensors import Tensors
from benchmill.results.files import write_text
from benchmill.results.profile import LayerTime
from benchmill.results.samples import Findings
from benchmill.results.status import TargetError
from benchmill.runtimes.session import Request, address_of, buffer_like
from benchmill.runtimes.tensorrt.build import BuildRecord
from benchmill.runtimes.tensorrt.layers import layer_times, read_layers, refuse_tf32
from benchmill.runtimes.tensorrt.library import import_tensorrt, load_library
from benchmill.spec.jobs import BUILD_FILE, MeasureJob
from benchmill.spec.quantization import EIGHT_BIT

LAYERS_FILE = "layers.json"
_TORCH_TYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}


def preload(job: MeasureJob) -> None:
    import_tensorrt()


class TrtSession:
    def __init__(self, request: Request) -> None:
        assert request.job.graph is not None
        self._graph = request.job.graph
        self._path = request.job.engines[request.device.name]
        self._library = library = load_library()
        self._runtime = library.start(library.trt.Runtime)
        loaded = self._runtime.deserialize_cuda_engine(self._path.read_bytes())
        self._engine = library.need(loaded, f"load {self._path}")
        self._start(request)

    def another(self, request: Request) -> "TrtSession":
        """Share the engine, and have a context, buffers and a graph of its own."""
        other = copy.copy(self)
        other._start(request)
        return other

    def _start(self, request: Request) -> None:
        self._request, device = request, request.device
        library, engine = self._library, self._engine
        self._context = context = library.need(engine.create_execution_context(), "make a context")
        # An engine that was built for inspection would otherwise trace each layer of each call.
        context.nvtx_verbosity = library.trt.ProfilingVerbosity.NONE

        inputs, outputs = _names(self._graph)
        names = sorted(engine.get_tensor_name(index) for index in range(engine.num_io_tensors))
        if names != sorted(inputs + outputs):
            raise TargetError(f"the engine has the tensors {names}, its graph {inputs + outputs}")
        if len(inputs) != len(request.inputs):
            raise TargetError(
                f"the engine has {len(inputs)} inputs, the model {len(request.inputs)}"
            )
        self.inputs = tuple(
            buffer_like(tensor, self._type(name), device)
            for name, tensor in zip(inputs, request.inputs, strict=True)
        )
        for name, buffer in zip(inputs, self.inputs, strict=True):
            library.need(context.set_input_shape(name, tuple(buffer.shape)), f"size {name}")
        self._outputs = tuple(self._output(name) for name in outputs)
        for name, buffer in zip(inputs + outputs, self.inputs + self._outputs, strict=True):
            library.need(context.set_tensor_address(name, address_of(buffer)), f"bind {name}")
        self.run = device.capture(self._launch) if request.settings.cuda_graph else self._launch

    def profile(self, calls: int) -> list[LayerTime]:
        trt, totals = self._library.trt, defaultdict[str, float](float)

        class Profiler(trt.IProfiler):  # type: ignore[name-defined]
            def __init__(self) -> None:
                trt.IProfiler.__init__(self)

            def report_layer_time(self, layer_name: str, ms: float) -> None:
                totals[layer_name] += ms / calls

        # The context keeps a bare pointer to it. A launch now waits, and then reports.
        self._context.profiler = self._profiler = Profiler()
        for _ in range(calls):
            self._launch()
        return with_layer_names(layer_times(self._layers(), totals), self._graph)

    def inspect(self) -> Findings:
        settings, layers = self._request.settings, self._layers()
        quantized = settings.precision in EIGHT_BIT
        shapes = [buffer.shape for buffer in self.inputs]
        work = graph_work(self._graph, settings.batch_size, shapes) if quantized else None
        write_text(self._path.with_name(LAYERS_FILE), layers or "")
        findings = read_layers(layers, work, settings.precision)
        refuse_tf32(findings, settings.precision)
        build = BuildRecord.model_validate_json(self._path.with_name(BUILD_FILE).read_bytes())
        return findings | Findings(
            metrics={"compile_time": build.seconds},
            evidence={"provider": "TensorRT", **build.model_dump(exclude={"seconds"})},
        )

    def _layers(self) -> str | None:
        inspector = self._library.need(self._engine.create_engine_inspector(), "inspect the engine")
        inspector.execution_context = self._context
        return inspector.get_engine_information(self._library.trt.LayerInformationFormat.JSON)

    def _launch(self) -> Tensors:
        if not self._context.execute_async_v3(self._request.device.stream):
            raise self._library.failure("run the engine")
        return self._outputs

    def _type(self, name: str) -> torch.dtype:
        if self._engine.get_tensor_location(name) != self._library.trt.TensorLocation.DEVICE:
            raise TargetError(f"the engine keeps {name} on the host, which cannot be bound")
        kind: Any = self._engine.get_tensor_dtype(name)
        if kind.name not in _TORCH_TYPES:
            raise TargetError(f"the engine's {name} is {kind.name}, which cannot be bound")
        return _TORCH_TYPES[kind.name]

    def _output(self, name: str) -> torch.Tensor:
        shape = tuple(self._context.get_tensor_shape(name))
        if -1 in shape:
            raise TargetError(
                f"the shape of the output {name} depends on the input's values, which benchmill "
                "cannot bind for TensorRT; return the tensors before that step"
            )
        return torch.zeros(shape, dtype=self._type(name), device=self._request.device.place)


def _names(path: Path) -> tuple[list[str], list[str]]:
    """Inputs and outputs in the model's order, which an engine does not promise to keep."""
    graph = onnx.load(path, load_external_data=False).graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value.name for value in graph.input if value.name not in weights]
    return inputs, [value.name for value in graph.output]


open_session = TrtSession
