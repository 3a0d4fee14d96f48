"""The FLOPs of an ONNX graph, from its shapes alone."""

from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from benchmill.graphs.axes import input_shapes
from benchmill.models.onnx_nodes import nodes_in, subgraphs
from benchmill.models.operator_flops import (
    OPERATORS,
    Shape,
    Work,
    constants_of,
    has_flops,
    node_work,
)


def graph_work(path: Path, batch: int, like: Sequence[Shape] | None = None) -> list[Work] | None:
    """The matmuls and convolutions of one call, or None if only a run could count them.

    `like` is as for `input_shapes`.
    """
    model = onnx.load(path, load_external_data=False)
    branches = (graph for node in model.graph.node for graph in subgraphs(node))
    if any(has_flops(node) for graph in branches for node in nodes_in(graph)):
        return None
    _fix_inputs(model, input_shapes(model, batch, like))
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
    shapes = _known_shapes(inferred.graph)
    counted = [node for node in model.graph.node if has_flops(node)]
    if not all(name in shapes for node in counted for name in _needed(node)):
        shapes |= _folded_shapes(inferred, path.parent)
    weights, work = constants_of(model.graph), []
    for node in counted:
        if not all(name in shapes for name in _needed(node)):
            return None
        inputs = [shapes.get(name, ()) for name in node.input]
        if (item := node_work(node, inputs, shapes.get(node.output[0], ()), weights)) is None:
            return None
        work.append(item)
    return work


def _needed(node: onnx.NodeProto) -> Sequence[str]:
    recurrent = node.op_type in OPERATORS and OPERATORS[node.op_type][0] == "recurrent"
    return node.input[:3] if recurrent else [*node.input[:2], node.output[0]]


def _fix_inputs(model: onnx.ModelProto, shapes: dict[str, list[int]]) -> None:
    graph, sizes = model.graph, {}
    for value in graph.input:
        for axis, size in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=True):
            sizes[axis.dim_param] = size
            axis.dim_value = size
    for value in (*graph.value_info, *graph.output):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param and axis.dim_param in sizes:
                axis.dim_value = sizes[axis.dim_param]


def _known_shapes(graph: onnx.GraphProto) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {tensor.name: tensor.dims for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        axes = value.type.tensor_type.shape.dim
        if axes and all(axis.HasField("dim_value") and axis.dim_value >= 0 for axis in axes):
            shapes[value.name] = [axis.dim_value for axis in axes]
    return shapes


def _folded_shapes(model: onnx.ModelProto, folder: Path) -> dict[str, Shape]:
    """Work out the arithmetic on shapes, which ONNX's own inference follows only in part."""
    from onnxscript.optimizer import fold_constants  # It is slow to import, and rarely needed.

    folded = ir.from_proto(model)
    ir.external_data.set_base_dir(folded.graph, folder)
    values = {value.name: value for node in folded.graph for value in node.outputs}
    fold_constants(folded, onnx_shape_inference=True)
    values |= {value.name: value for node in folded.graph for value in node.outputs}
    values |= {value.name: value for value in folded.graph.initializers.values()}
    return {
        name: value.shape.numpy()
        for name, value in values.items()
        if name and value.shape is not None and value.shape.is_static()
    }
