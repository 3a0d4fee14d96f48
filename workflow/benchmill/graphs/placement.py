"""Choose where a graph for a GPU gets its Q/DQ pairs, after NVIDIA's advice for TensorRT."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import onnx_ir as ir

from benchmill.graphs.traversal import made_by

LAYERS = ("Conv", "Gemm", "MatMul")
# int8 tensor cores work on tiles that are this wide. A narrower layer is mostly padding.
_MIN_WIDTH = 16
_ALIGNMENT = 8
# TensorRT's fp8 convolutions take kernels of at most this many positions.
_MAX_FP8_KERNEL = 32
# A layer that sees one vector for each sample, and has under this share of the FLOPs, spends
# longer on quantizing its input than int8 saves. Squeeze-and-excite layers are such.
_MIN_VECTOR_SHARE = 0.005
_POOLS = ("AveragePool", "GlobalAveragePool", "ReduceMean")
_FUSED_INTO_CONV = ("Add", "Clip", "HardSigmoid", "HardSwish", "Mul", "Relu", "Sigmoid")
_RESHAPES = ("Dropout", "Flatten", "Identity", "Reshape", "Squeeze")


class QdqPlan(NamedTuple):
    layers: list[ir.Node]
    """The convolutions and matmuls whose input and weight are quantized."""
    inputs: list[tuple[ir.Node, int]]
    """Every quantized activation, as the node that reads it and the input's position."""


def place(
    graph: ir.Graph, flops: Mapping[str, int], in_float: Collection[ir.Node], precision: str
) -> QdqPlan:
    """`flops` gives each layer's FLOPs by name, and is empty where they are unknown."""
    depth = _depths(graph)
    pools = _last_pools(graph, depth)
    least = _MIN_VECTOR_SHARE * sum(flops.values())

    def worthwhile(node: ir.Node) -> bool:
        if precision == "fp8" and not _has_fp8_kernel(node):
            return False
        small = _sees_vectors(node) and flops.get(node.name or "", math.inf) < least
        after_pool = pools.intersection(made_by(node.inputs[0], _POOLS, through=_RESHAPES))
        return node not in in_float and not _is_thin(node) and (bool(after_pool) or not small)

    layers = [node for node in graph if weight_shape(node) and worthwhile(node)]
    inputs = [(node, 0) for node in layers]
    convolutions = {node for node in layers if node.op_type == "Conv"}
    for node in graph:
        # With these quantized too, the convolution before them can write 8 bits and not 16.
        if node in pools and convolutions.intersection(
            made_by(node.inputs[0], ("Conv",), through=_FUSED_INTO_CONV)
        ):
            inputs.append((node, 0))
        elif node.op_type == "Add" and (index := _shortcut(node, convolutions, depth)) is not None:
            inputs.append((node, index))
    return QdqPlan(layers, [pair for pair in inputs if pair[0] not in in_float])


def weight_shape(node: ir.Node) -> tuple[int, ...]:
    """Return the shape of a layer's fp32 weight. It is empty for attention's own two matmuls,
    which stay in float: in a long sequence most attention weights would round to zero."""
    weight = node.inputs[1] if node.op_type in LAYERS else None
    tensor = ir.convenience.get_const_tensor(weight) if weight else None
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or len(tensor.shape) < 2:
        return ()
    return tuple(tensor.shape.numpy())


def _is_thin(node: ir.Node) -> bool:
    shape = weight_shape(node)
    if node.op_type != "Conv":
        return min(shape[-2:]) < _MIN_WIDTH
    outputs, inputs, *kernel = shape
    if min(outputs, inputs) >= _MIN_WIDTH:
        return False
    # TensorRT has int8 kernels of its own for depthwise layers, and for a first layer on RGB.
    if node.attributes.get_int("group", 1) > 1:
        return outputs % _ALIGNMENT != 0 or min(kernel) < 3
    return max(outputs, inputs) < _MIN_WIDTH or 0 not in (outputs % _ALIGNMENT, inputs % _ALIGNMENT)


def _has_fp8_kernel(node: ir.Node) -> bool:
    """Any other layer would run in 16 bits, and pay for its rounding as well."""
    shape = weight_shape(node)
    if node.op_type != "Conv":
        return shape[-1] % _MIN_WIDTH == shape[-2] % _MIN_WIDTH == 0
    outputs, inputs, *kernel = shape
    aligned = outputs % _MIN_WIDTH == inputs % _MIN_WIDTH == 0
    grouped = node.attributes.get_int("group", 1) > 1
    return aligned and not grouped and math.prod(kernel) <= _MAX_FP8_KERNEL


def _sees_vectors(node: ir.Node) -> bool:
    shape = node.outputs[0].shape
    if shape is None:
        return False
    positions = shape[2:] if node.op_type == "Conv" else shape[1:-1]
    return all(size == 1 for size in positions)


def _depths(graph: ir.Graph) -> dict[ir.Node | None, int]:
    """Count the convolutions on the longest path to each node."""
    depth: dict[ir.Node | None, int] = {None: 0}
    for node in graph:
        above = (depth[value.producer()] for value in node.inputs if value)
        depth[node] = max(above, default=0) + (node.op_type == "Conv" and not _sees_vectors(node))
    return depth


def _last_pools(graph: ir.Graph, depth: Mapping[ir.Node | None, int]) -> set[ir.Node]:
    """Return the poolings of feature maps that no further convolution of a map follows."""
    feeding: set[ir.Node] = set()
    for node in reversed(graph):
        if node in feeding or (node.op_type == "Conv" and not _sees_vectors(node)):
            feeding.update(node.predecessors())
    pools = (node for node in graph if node.op_type in _POOLS and node not in feeding)
    return {node for node in pools if depth[node] and _rank(node.inputs[0]) >= 4}


def _shortcut(
    add: ir.Node, convolutions: set[ir.Node], depth: Mapping[ir.Node | None, int]
) -> int | None:
    """Return which input of a residual Add is the shortcut. The other must stay in float, so that
    its convolution can take the Add in. A transformer's Adds follow no convolution."""
    makers = [value.producer() if value else None for value in add.inputs]
    if not all(depth[maker] for maker in makers) or _rank(add.inputs[0]) != _rank(add.inputs[1]):
        return None
    branch = max((0, 1), key=lambda index: depth[makers[index]])
    return 1 - branch if makers[branch] in convolutions else None


def _rank(value: ir.Value | None) -> int:
    return len(value.shape) if value and value.shape is not None else 0
