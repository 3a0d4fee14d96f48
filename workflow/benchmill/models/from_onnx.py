"""A model given as an ONNX file. Its reference is its own fp32 run, with no optimisation."""

import json
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort
import torch
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from benchmill.models.flops import Count
from benchmill.models.inputs import Named
from benchmill.models.onnx_header import read_header
from benchmill.models.onnx_nodes import graphs_in, inlined, name_nodes, nodes_in
from benchmill.models.operator_flops import constants_of, has_flops, node_work
from benchmill.models.tensors import Tensors
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelInstance

_LOAD_ERRORS = (errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.NotImplemented)
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class OnnxModel(Named):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.header, self._path = read_header(path), path
        self.input_names = tuple(item.name for item in self.header.inputs)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        return self._run(self._session, inputs)

    def count(self, inputs: Tensors) -> tuple[list[torch.Tensor], Count]:
        """Run the file once, and count the FLOPs of the nodes that really ran.

        So it does not matter how the exporter wrote its shapes, branches and loops.
        """
        model = inlined(onnx.load(self._path, format="protobuf", load_external_data=False))
        name_nodes(model.graph)
        options = ort.SessionOptions()
        options.enable_profiling = True
        options.add_session_config_entry(_DATA_FOLDER, str(self._path.parent))
        # The profile leaves out the shapes of packed weights.
        options.add_session_config_entry("session.disable_prepacking", "1")
        with tempfile.TemporaryDirectory() as folder:
            options.profile_file_prefix = str(Path(folder, "profile"))
            session = self._open(model.SerializeToString(), options)
            try:
                outputs = self._run(session, inputs)
            finally:
                events = json.loads(Path(session.end_profiling()).read_text())
        return outputs, _count(model.graph, events)

    @cached_property
    def _session(self) -> ort.InferenceSession:
        return self._open(self._path, ort.SessionOptions())

    def _open(self, model: Path | bytes, options: ort.SessionOptions) -> ort.InferenceSession:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = False  # It takes axes of one name, even `?`, to be equal.
        try:
            return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        except _LOAD_ERRORS as error:
            raise TargetError(
                f"ONNX Runtime {ort.__version__} cannot load {self._path}; export it again, with "
                f"an older opset if the cause is its version: {error}"
            ) from error

    def _run(self, session: ort.InferenceSession, inputs: Tensors) -> list[torch.Tensor]:
        feed = {name: x.numpy() for name, x in zip(self.input_names, inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]


def build(model: ModelInstance) -> torch.nn.Module:
    return OnnxModel(Path(str(model.spec.path)))


def _count(graph: onnx.GraphProto, events: list[dict[str, Any]]) -> Count:
    nodes = {f"{node.name}_kernel_time": node for node in nodes_in(graph) if has_flops(node)}
    weights = {name for each in graphs_in(graph) for name in constants_of(each)}
    work = []
    for event in events:
        if (node := nodes.get(event["name"])) is None:
            continue
        inputs, outputs = (
            [shape for typed in event["args"][side] for shape in typed.values()]
            for side in ("input_type_shape", "output_type_shape")
        )
        if (item := node_work(node, inputs, outputs[0], weights)) is None:
            return Count(0, 0, 0, 0, uncounted=node.op_type)
        work.append(item)
    convolutions = sum(item.flops for item in work if "Conv" in item.operator)
    return Count(sum(x.flops for x in work), convolutions, sum(x.min_flops for x in work), 0)
