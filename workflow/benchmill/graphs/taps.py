"""Read and replace the tensors inside a graph, as ONNX Runtime runs it unoptimised on the CPU."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch

from benchmill.graphs.files import load_inferred, save_graph
from benchmill.graphs.layers import layer_names
from benchmill.graphs.placement import LAYERS
from benchmill.models.taps import Layer, Values
from benchmill.models.tensors import Tensors

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
# The quantizer drops these, since rounding to the range of their output clips too.
_CLIPPING = ("Clip", "Relu")


def taps_of(exact: Path, rounded: Path, scratch: Path) -> tuple["GraphTap", "GraphTap"]:
    """Tap an fp32 graph, and one that was made from it, at the tensors that both have."""
    first, second = (_load(path, scratch) for path in (exact, rounded))
    ours, theirs = (_written(ir.load(path).graph) for path in (first, second))
    graph = next(iter(ours.values()))[0].graph if ours else None
    names = layer_names(graph) if graph else {}
    shared = {name for name in ours.keys() & theirs.keys() if _same(name, ours, theirs)}
    layers, clipped = {}, set()
    for name, (node, _) in ours.items():
        if name in shared:
            writer = _layer_behind(node, shared)
            layers[name] = Layer(names[writer], writer.op_type)
            if node.op_type in _CLIPPING and theirs[name][0].op_type != node.op_type:
                clipped.add(name)
    return GraphTap(first, layers), GraphTap(second, layers, frozenset(clipped))


class GraphTap:
    def __init__(
        self, path: Path, layers: dict[str, Layer], unclipped: frozenset[str] = frozenset()
    ) -> None:
        self.layers, self.unclipped = layers, unclipped
        model = ir.load(path)
        graph = model.graph
        self._inputs = {str(x.name): x.dtype.numpy() for x in graph.inputs if x.dtype}
        self._outputs = [str(value.name) for value in graph.outputs]
        self._types = {}
        for name, (node, value) in _written(graph).items():
            if name in layers and value.dtype:
                self._types[name] = value.dtype.numpy()
                _add_switch(graph, node, value)
        ir.save(model, tapped := path.with_name("tapped.onnx"))
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 3
        self._session = ort.InferenceSession(tapped, options, providers=["CPUExecutionProvider"])

    def run(self, inputs: Tensors, given: Values, record: bool) -> tuple[Tensors, Values]:
        pairs = zip(self._inputs.items(), inputs, strict=True)
        feed = {name: x.numpy().astype(kind) for (name, kind), x in pairs}
        for name, kind in self._types.items():
            feed[f"{name}:replace"] = np.array(name in given)
            with np.errstate(over="ignore"):
                feed[f"{name}:given"] = np.asarray(given.get(name, 0.0)).astype(kind)
        recorded = list(self._types) if record else []
        arrays = self._session.run([*self._outputs, *(f"{x}:own" for x in recorded)], feed)
        tensors, count = list(map(torch.from_numpy, arrays)), len(self._outputs)
        values = {name: x.float() for name, x in zip(recorded, tensors[count:], strict=True)}
        return tuple(tensors[:count]), values


def _load(path: Path, scratch: Path) -> Path:
    model: onnx.ModelProto = load_inferred(path)
    return save_graph(model, Path(tempfile.mkdtemp(dir=scratch)))


Written = Mapping[str, tuple[ir.Node, ir.Value]]


def _written(graph: ir.Graph) -> Written:
    """Return the float tensors that depend on an input, by name."""
    live: set[ir.Value | None] = set(graph.inputs)
    written: dict[str, tuple[ir.Node, ir.Value]] = {}
    for node in graph:
        if not live.isdisjoint(node.inputs):
            live.update(node.outputs)
            written |= {x.name: (node, x) for x in node.outputs if x.name and x.dtype in _FLOATS}
    return written


def _same(name: str, ours: Written, theirs: Written) -> bool:
    """The exporter only numbers the tensors inside an operator, and in each export anew."""
    first, second = ours[name][0], theirs[name][0]
    same_node = first.op_type == second.op_type and first.name == second.name
    return same_node or not name.startswith("val_")


def _layer_behind(node: ir.Node, shared: set[str]) -> ir.Node:
    """Return the layer, if any, that lies between a node and the shared tensors before it."""
    pending, seen = [node], {node}
    for current in pending:
        if current.op_type in LAYERS:
            return current
        writers = (x.producer() for x in current.inputs if x and x.name not in shared)
        new = [each for each in writers if each is not None and each not in seen]
        seen.update(new)
        pending += new
    return node


def _add_switch(graph: ir.Graph, node: ir.Node, value: ir.Value) -> None:
    """Let two new inputs put another tensor in a value's place, and make its own an output."""
    name = str(value.name)
    replace = ir.val(f"{name}:replace", ir.DataType.BOOL, [])
    given = ir.val(f"{name}:given", value.dtype)
    passed_on = ir.val(f"{name}:passed", value.dtype)
    value.replace_all_uses_with(passed_on, replace_graph_outputs=True)
    value.name, passed_on.name = f"{name}:own", name
    node.append(ir.node("Where", [replace, given, value], outputs=[passed_on]))
    graph.inputs.extend([replace, given])
    graph.outputs.append(value)
