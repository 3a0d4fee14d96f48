"""Find the nodes of an fp32 graph that would overflow in fp16."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

Feed = Mapping[str, np.ndarray]

# A quarter of fp16's largest value, since other inputs may go further than those that were run.
_LIMIT = 65504 / 4
# Values below this are an attention mask, which works as well when it is cut off at fp16's lowest.
_MASK = -1e8
_MEANS = ("ReduceMean", "ReduceSum")
_ON_THE_VARIANCE = (*_MEANS, "Add", "Cast", "Clip", "Expand", "Max", "Pow", "Reciprocal", "Sqrt")
_ZERO = "overflow:zero"


def large_values(model: onnx.ModelProto, path: Path, feeds: Iterable[Feed]) -> set[str]:
    """Name the tensors that come near fp16's limit. `model` is the graph at `path`, loaded."""
    floats = (x for x in model.graph.initializer if x.data_type == TensorProto.FLOAT)
    large = {x.name for x in floats if _is_large(numpy_helper.to_array(x))}
    names, tapped = _tap(path)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # In the graph's own order, each tensor is freed as soon as its extremes are known.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.log_severity_level = 3
    session = ort.InferenceSession(tapped, options, providers=["CPUExecutionProvider"])
    for feed in feeds if names else ():
        extremes = session.run([f"{name}:extremes" for name in names], dict(feed))
        large |= {name for name, x in zip(names, extremes, strict=True) if _is_large(x)}
    return large


def norm_nodes(graph: onnx.GraphProto) -> set[str]:
    """Name the nodes of each norm that is spelt out, from its square to its division.

    A square overflows from 256 on, which real inputs can reach where made-up ones do not.
    """
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    found = set()
    for node in graph.node:
        squares = node.op_type == "Pow" or (node.op_type == "Mul" and len(set(node.input)) == 1)
        summed = any(reader.op_type in _MEANS for reader in readers[node.output[0]])
        if not ((squares and summed) or node.op_type == "ReduceSumSquare"):
            continue
        chain = [node]
        for link in chain:
            found.add(link.name)
            for reader in readers[link.output[0]]:
                if reader.op_type in ("Div", "Mul"):
                    found.add(reader.name)
                elif reader.op_type in _ON_THE_VARIANCE and reader.name not in found:
                    chain.append(reader)
    return found


def _is_large(array: np.ndarray) -> bool:
    return bool(array.max(initial=0) > _LIMIT or _MASK < array.min(initial=0) < -_LIMIT)


def _tap(path: Path) -> tuple[list[str], Path]:
    """Write the graph with the highest and the lowest value of each float tensor as outputs."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False))
    graph = model.graph
    values = (*graph.input, *graph.value_info, *graph.output)
    floats = {x.name for x in values if x.type.tensor_type.elem_type == TensorProto.FLOAT}
    graph.initializer.append(numpy_helper.from_array(np.zeros((1, 1), np.float32), _ZERO))
    names = [value.name for value in graph.input if value.name in floats]
    nodes = [tap for name in names for tap in _extremes(name)]
    for node in graph.node:
        written = [x for x in node.output if x in floats and node.op_type != "DequantizeLinear"]
        names += written
        nodes += [node, *(tap for name in written for tap in _extremes(name))]
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.output.extend(helper.make_empty_tensor_value_info(f"{x}:extremes") for x in names)
    onnx.save(model, tapped := path.with_name("extremes.onnx"))
    return names, tapped


def _extremes(name: str) -> list[onnx.NodeProto]:
    """A zero is added, since an empty tensor has no maximum."""
    flat, row, high, low = (f"{name}:{part}" for part in ("flat", "row", "high", "low"))
    return [
        helper.make_node("Flatten", [name], [flat], axis=0),
        helper.make_node("Concat", [flat, _ZERO], [row], axis=1),
        helper.make_node("ReduceMax", [row], [high]),
        helper.make_node("ReduceMin", [row], [low]),
        helper.make_node("Concat", [high, low], [f"{name}:extremes"], axis=1),
    ]
