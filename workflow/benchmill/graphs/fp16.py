"""Convert a graph that has no PyTorch model behind it to fp16, but for what would overflow."""

from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path

import onnx
from onnx import TensorProto
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from benchmill.graphs.files import load_inferred, save_graph
from benchmill.graphs.overflow import Feed, large_values, norm_nodes
from benchmill.models.onnx_nodes import constant_tensor, name_nodes

_REFERENCE_BATCHES = 4
# Their scales must be constants of their input's type, with no cast between.
_QDQ = ("QuantizeLinear", "DequantizeLinear")


def to_fp16(source: Path, feeds: Iterable[Feed], folder: Path) -> Path:
    """Save the graph in a folder. `feeds` are the inputs of a run that shows what overflows.

    Inputs and outputs that fit become fp16 too, as they do in an export of `model.half()`.
    """
    model = load_inferred(source)
    graph = model.graph
    name_nodes(graph)
    large = large_values(model, source, islice(feeds, _REFERENCE_BATCHES))
    touching = (x for x in graph.node if not large.isdisjoint([*x.input, *x.output]))
    kept = norm_nodes(graph) | {node.name for node in touching if node.op_type not in _QDQ}
    _give_own_constants(graph, kept)
    # The converter would declare a weight as fp16 there, even if it leaves it in fp32.
    weights = {tensor.name for tensor in graph.initializer}
    computed = [value for value in graph.value_info if value.name not in weights]
    graph.ClearField("value_info")
    graph.value_info.extend(computed)
    own = {node.name for node in graph.node}
    converted = OnnxModel(
        convert_float_to_float16(
            model, keep_io_types=list(large), disable_shape_infer=True, node_block_list=list(kept)
        )
    )
    _skip_round_trips(converted.graph(), own)
    # The converter appends its casts at the end, which the ONNX checker and TensorRT reject.
    converted.topological_sort()
    return save_graph(converted.model, folder)


def _give_own_constants(graph: onnx.GraphProto, kept: Collection[str]) -> None:
    """The converter rounds a constant for all of its readers if one of them is in fp16."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: x for node in graph.node if (x := constant_tensor(node))}
    shared = {name for node in graph.node if node.name not in kept for name in node.input}
    shared |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    copies = {}
    for node in (node for node in graph.node if node.name in kept):
        for index, name in enumerate(node.input):
            if name in shared and name in constants:
                node.input[index] = f"{name}_fp32"
                copies[node.input[index]] = constants[name]
    for name, tensor in copies.items():
        graph.initializer.append(tensor)
        graph.initializer[-1].name = name


def _skip_round_trips(graph: onnx.GraphProto, own: Collection[str]) -> None:
    """The converter casts to fp16 and back between two nodes that both stay in fp32."""
    casts = [node for node in graph.node if node.op_type == "Cast" and node.name not in own]
    narrowed = {x.output[0]: x.input[0] for x in casts if x.attribute[0].i == TensorProto.FLOAT16}
    for cast in (cast for cast in casts if cast.input[0] in narrowed):
        cast.op_type, cast.input[0] = "Identity", narrowed[cast.input[0]]
        del cast.attribute[:]
