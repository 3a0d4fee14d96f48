"""Write symmetric Q/DQ pairs into a graph, and find out how much of a graph has them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from benchmill.graphs.flops import graph_work
from benchmill.graphs.placement import QdqPlan
from benchmill.graphs.traversal import add_constant, constant_of

_DYNAMIC = ("DynamicQuantizeLSTM", "MatMulInteger")
# Each precision's type, and the largest magnitude that it holds.
_TYPES = {"int8": (ir.DataType.INT8, 127), "fp8": (ir.DataType.FLOAT8E4M3FN, 448)}
# TensorRT refuses a scale of 0, and this is the smallest number above it in fp16.
_MIN_SCALE = 2**-24


def insert_qdq(
    model: ir.Model, placement: QdqPlan, limits: Mapping[str, float], precision: str
) -> None:
    """`limits` gives the largest magnitude of each activation. Only the chosen readers of a tensor
    get its rounded values, so a residual stream stays in float."""
    graph = model.graph
    restored: dict[ir.Value, ir.Value] = {}
    position = {node: index for index, node in enumerate(graph)}
    for node, index in sorted(placement.inputs, key=lambda pair: position[pair[0]]):
        value = node.inputs[index]
        assert value is not None and value.name
        if value not in restored:
            scale = _scale(graph, value.name, np.asarray(limits[value.name]), precision)
            rounded = _before(node, "QuantizeLinear", f"{value.name}_quantized", value, *scale)
            restored[value] = _before(
                node, "DequantizeLinear", f"{value.name}_dequantized", rounded, *scale
            )
        node.replace_input_with(index, restored[value])
    for node in placement.layers:
        node.replace_input_with(1, _quantized_weight(graph, node, precision))
    RemoveUnusedNodesPass()(model)


def quantized_share(
    path: Path, batch: int, like: Sequence[Sequence[int]] | None = None
) -> float | None:
    """Return the share of a graph's FLOPs whose two operands have 8 bits, if they are known."""
    graph = onnx.load(path, load_external_data=False).graph
    restored = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    quantized = {node.name for node in graph.node if restored.issuperset(node.input[:2])}
    quantized |= {node.name for node in graph.node if node.op_type in _DYNAMIC}
    if not (work := graph_work(path, batch, like)):
        return None
    return sum(x.flops for x in work if x.node in quantized) / sum(x.flops for x in work)


def _quantized_weight(graph: ir.Graph, node: ir.Node, precision: str) -> ir.Value:
    """Give a layer's weight one scale for each output channel."""
    weight, name = constant_of(node.inputs[1]), f"{node.name}_weight"
    assert weight is not None
    by_row = node.op_type == "Conv" or node.attributes.get_int("transB")
    axis = 0 if by_row else weight.ndim - 1
    others = tuple(each for each in range(weight.ndim) if each != axis)
    scale, zero = _scale(graph, name, np.abs(weight).max(others), precision)
    steps = weight / np.expand_dims(np.asarray(constant_of(scale)), others)
    kind, largest = _TYPES[precision]
    steps = steps.round() if kind.is_integer() else steps  # A cast to fp8 rounds by itself.
    rounded = add_constant(graph, name, steps.clip(-largest, largest).astype(kind.numpy()))
    return _before(node, "DequantizeLinear", f"{name}_dequantized", rounded, scale, zero, axis=axis)


def _scale(
    graph: ir.Graph, name: str, limit: np.ndarray, precision: str
) -> tuple[ir.Value, ir.Value]:
    kind, largest = _TYPES[precision]
    # Rounded to fp16 now, so that the weights are quantized by the scale that will restore them.
    scale = np.asarray(np.maximum(limit / largest, _MIN_SCALE), np.float16).astype(np.float32)
    zero = np.zeros(scale.shape, kind.numpy())
    return add_constant(graph, f"{name}_scale", scale), add_constant(graph, f"{name}_zero", zero)


def _before(node: ir.Node, operator: str, name: str, *inputs: ir.Value, **options: int) -> ir.Value:
    new = ir.node(operator, inputs, options, name=name, outputs=[ir.val(name)])
    node.prepend(new)
    return new.outputs[0]
