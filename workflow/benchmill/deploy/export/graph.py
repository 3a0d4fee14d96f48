"""Ship an ONNX graph, and read its inputs and outputs."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import helper

from benchmill.deploy.export.manifest import Tensor
from benchmill.models.tensors import Tensors
from benchmill.runtimes.session import Request
from benchmill.spec.jobs import GRAPH_FILE, WEIGHTS_FILE


def copy_graph(graph: Path, folder: Path) -> str:
    shutil.copyfile(graph, folder / GRAPH_FILE)
    if (weights := graph.with_name(WEIGHTS_FILE)).stat().st_size:
        shutil.copyfile(weights, folder / WEIGHTS_FILE)
    return GRAPH_FILE


def interface_of(request: Request) -> tuple[list[Tensor], list[Tensor]]:
    """Return the inputs and the outputs of a target's graph."""
    graph = onnx.load(Path(str(request.job.graph)), load_external_data=False).graph
    return _tensors(graph.input, request.inputs), _tensors(graph.output, request.outputs)


def _tensors(values: Sequence[onnx.ValueInfoProto], examples: Tensors) -> list[Tensor]:
    tensors = []
    for value, example in zip(values, examples, strict=True):
        kind = value.type.tensor_type
        shape: list[int | str] = [
            axis.dim_value or axis.dim_param or f"{value.name}[{index}]"
            for index, axis in enumerate(kind.shape.dim)
        ]
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type).name
        tensors.append(Tensor.of(value.name, dtype, shape, list(example.shape)))
    return tensors
