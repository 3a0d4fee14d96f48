"""Check a graph against TensorRT's rules for explicit quantization, without TensorRT."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from benchmill.graphs.files import opset
from benchmill.models.onnx_nodes import constant_tensor
from benchmill.results.status import TargetError

_OPSETS = range(9, 25)
_UNSUPPORTED = {
    "ConvInteger",
    "DynamicQuantizeLinear",
    "MatMulInteger",
    "QLinearConv",
    "QLinearMatMul",
}


def require_valid_qdq(path: Path) -> None:
    if problems := lint_for_tensorrt(path):
        raise TargetError(f"TensorRT would reject this graph: {'; '.join(problems[:3])}")


def lint_for_tensorrt(path: Path) -> list[str]:
    """One sentence for each broken rule."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False))
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: x for node in graph.node if (x := constant_tensor(node))}
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    types |= {name: tensor.data_type for name, tensor in constants.items()}

    problems = []
    if opset(model) not in _OPSETS:
        problems.append(f"opset {opset(model)} is outside {_OPSETS[0]} to {_OPSETS[-1]}")
    weights = set(constants)
    for node in graph.node:
        label = f"{node.op_type} {node.name or node.output[0]}"
        if node.op_type in _UNSUPPORTED or node.domain == "com.microsoft":
            problems.append(f"{label} is not supported")
        elif node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            if node.input[0] in weights:
                weights.add(node.output[0])
            broken = _check(node, constants, types, node.input[0] in weights, path.parent)
            problems += [f"{label} {problem}" for problem in broken]
    return problems


def _check(
    node: onnx.NodeProto,
    constants: dict[str, TensorProto],
    types: dict[str, int],
    of_weight: bool,
    folder: Path,
) -> Iterator[str]:
    data, *parameters = [name for name in node.input if name]
    if not all(name in constants for name in parameters):
        yield "has a scale or zero point that is not a constant"
        return
    scale, *zero = [numpy_helper.to_array(constants[name], str(folder)) for name in parameters]
    quantizes = node.op_type == "QuantizeLinear"
    stored = types.get(parameters[1] if zero else node.output[0] if quantizes else data)
    if stored not in (TensorProto.INT8, TensorProto.FLOAT8E4M3FN):
        yield f"works on {TensorProto.DataType.Name(stored or 0).lower()}, not int8 or fp8"
    if zero and zero[0].any():
        yield "has a zero point other than 0"
    if zero and zero[0].shape != scale.shape:
        yield "has a zero point that is not shaped like its scale"
    if not (np.isfinite(scale).all() and (scale > 0).all()):
        yield "has a scale that is not positive and finite"
    if quantizes and types.get(data, types[parameters[0]]) != types[parameters[0]]:
        yield "has a scale of another type than its input"
    if scale.size > 1 and not of_weight:
        yield "quantizes an activation by channel"
    elif scale.size > 1 and data in constants:
        axis = next((item.i for item in node.attribute if item.name == "axis"), 1)
        sizes = constants[data].dims
        if not -len(sizes) <= axis < len(sizes):
            yield f"has scales for axis {axis}, which its weight lacks"
        elif sizes[axis] != scale.size:
            yield f"has {scale.size} scales for an axis of {sizes[axis]}"
