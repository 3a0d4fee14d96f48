"""Quantization to int8 or fp8, with a recipe for each consumer of the graph."""

import importlib
import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static

from benchmill.graphs import float_nodes
from benchmill.graphs.calibration import Reader, calibrate
from benchmill.graphs.files import load_inferred, publish, save_graph
from benchmill.graphs.flops import graph_work
from benchmill.graphs.fp16 import to_fp16
from benchmill.graphs.layers import inherit_modules
from benchmill.graphs.lint import require_valid_qdq
from benchmill.graphs.placement import LAYERS, place
from benchmill.graphs.qdq import insert_qdq
from benchmill.graphs.smoothing import smooth
from benchmill.graphs.traversal import add_constant, constant_of, is_op
from benchmill.models import store
from benchmill.models.onnx_nodes import name_nodes
from benchmill.spec.jobs import GRAPH_FILE, WEIGHTS_FILE, QuantizeJob

# The channels that stand out are the same for every input.
_SMOOTHING_BATCHES = 4


def preload() -> None:
    importlib.import_module("benchmill.graphs.attention")  # `publish` imports it late.


def quantize(job: QuantizeJob) -> None:
    facts = store.ensure(job.model)
    source = _own_copy(job)
    tempfile.tempdir = str(job.scratch)  # The quantizer keeps whole copies of the weights there.
    if job.recipe.endswith("fp8"):  # Its steps shrink with the value, so it needs no smoothing.
        quantized = _for_gpu(job, source, facts.batch, "fp8")
    elif not job.recipe.startswith("cpu"):
        quantized = _for_gpu(job, _smoothed(job, source, facts.batch), facts.batch, "int8")
    elif job.quantization.method == "dynamic":
        quantized = _dynamic(job, source)
    else:
        quantized = _for_cpu(job, _smoothed(job, source, facts.batch), facts.batch)
    publish(quantized, job.folder, fuse=job.model.instance.spec.family != "onnx")


def _own_copy(job: QuantizeJob) -> Path:
    """Copy the graph, since the quantizer writes next to it while other jobs are reading it."""
    # Scales for each channel need opset 13, and scales in fp16 need 19.
    model = load_inferred(job.graph, 13 if job.recipe.startswith("cpu") else 19)
    name_nodes(model.graph)
    return save_graph(model, job.scratch / "source")


def _for_gpu(job: QuantizeJob, source: Path, batch: int, precision: str) -> Path:
    model, scratch = ir.load(source), job.scratch
    _fold_weights(model)
    ir.save(model, folded := scratch / "folded.onnx", external_data="folded.data")
    flops = {x.node: x.flops for x in graph_work(folded, batch) or []}
    named = float_nodes.named_nodes(model.graph, job.quantization.float_layers)
    placement = place(model.graph, flops, named, precision)
    operators = sorted({node.op_type for node, _ in placement.inputs})
    ranges = calibrate(job, folded, batch, operators) if operators else {}
    limits = {name: float(np.abs(x).max()) for name, x in ranges.items()}
    insert_qdq(model, placement, limits, precision)
    ir.save(model, scratch / GRAPH_FILE, external_data=WEIGHTS_FILE)
    # A strongly typed engine runs all that is not quantized in the graph's float type.
    feeds = iter(Reader(job, folded, batch).get_next, None)
    quantized = to_fp16(scratch / GRAPH_FILE, feeds, scratch / "fp16")
    require_valid_qdq(quantized)
    return quantized


def _fold_weights(model: ir.Model) -> None:
    """Store the weights that the graph only transposes or passes on, as it does tied ones."""
    for node in model.graph:
        weight = node.inputs[1] if node.op_type in LAYERS else None
        maker = is_op(weight, "Transpose") or is_op(weight, "Identity")
        if maker and (array := constant_of(maker.inputs[0])) is not None:
            if maker.op_type == "Transpose":
                array = np.ascontiguousarray(array.transpose(maker.attributes.get_ints("perm")))
            node.replace_input_with(1, add_constant(model.graph, f"{node.name}_folded", array))


def _dynamic(job: QuantizeJob, source: Path) -> Path:
    """Convolutions stay in float, where they are faster than with dynamic scales."""
    graph, quantized = ir.load(source).graph, job.scratch / GRAPH_FILE
    named = _names(float_nodes.named_nodes(graph, job.quantization.float_layers))
    quantize_dynamic(
        source,
        quantized,
        op_types_to_quantize=["MatMul", "LSTM"],
        # The quantizer first splits each Gemm into a MatMul and an Add.
        nodes_to_exclude=[*named, *(f"{name}_MatMul" for name in named)],
        per_channel=True,
        reduce_range=job.recipe == "cpu-7bit",
        weight_type=QuantType.QInt8,
        use_external_data_format=True,
    )
    model = ir.load(quantized)
    inherit_modules(model.graph, graph)
    ir.save(model, quantized)
    return quantized


def _for_cpu(job: QuantizeJob, source: Path, batch: int) -> Path:
    graph, quantized = ir.load(source).graph, job.scratch / GRAPH_FILE
    # The CPU's int8 convolution needs an int8 output, and is fast when the next layer takes it.
    # Its int8 matmul can return floats, which is what softmax, GELU and layer norm need.
    convnet = _is_convnet(graph)
    operators = [*LAYERS, *(float_nodes.BETWEEN_CONVOLUTIONS if convnet else [])]
    named = float_nodes.named_nodes(graph, job.quantization.float_layers)
    readers, writers = float_nodes.with_feeders(named)
    in_float = float_nodes.attention_matmuls(graph) | float_nodes.fragile_nodes(graph)
    options: dict[str, Any] = {}
    if not convnet:
        options["OpTypesToExcludeOutputQuantization"] = ["Gemm", "MatMul"]
    if job.quantization.calibrator != "minmax":  # The quantizer would use too few bins.
        ranges = calibrate(job, source, batch, operators)
        options["TensorQuantOverrides"] = {
            name: [{"rmin": np.asarray(low, np.float32), "rmax": np.asarray(high, np.float32)}]
            for name, (low, high) in ranges.items()
        }
    quantize_static(
        source,
        quantized,
        Reader(job, source, batch),
        quant_format=QuantFormat.QDQ,
        op_types_to_quantize=operators,
        nodes_to_exclude=_names(readers | writers | in_float),
        per_channel=True,
        reduce_range=job.recipe == "cpu-7bit",
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
        use_external_data_format=True,
        calibration_providers=["CPUExecutionProvider"],
        extra_options=options,
    )
    model, unrounded = ir.load(quantized), set(_names(readers))
    for node in model.graph:
        residual = node.op_type == "Add" and not convnet
        if residual or node.name in unrounded:
            float_nodes.read_unrounded(node)
    RemoveUnusedNodesPass()(model)
    _hide_float_relus(model.graph)
    ir.save(model, quantized)
    return quantized


def _is_convnet(graph: ir.Graph) -> bool:
    present = [node.op_type for node in graph]
    return present.count("Conv") > present.count("MatMul")


def _smoothed(job: QuantizeJob, source: Path, batch: int) -> Path:
    model = ir.load(source)
    if _is_convnet(model.graph):
        return source
    named = float_nodes.named_nodes(model.graph, job.quantization.float_layers)
    feeds = islice(iter(Reader(job, source, batch).get_next, None), _SMOOTHING_BATCHES)
    if not smooth(model, feeds, named, job.scratch):
        return source
    RemoveUnusedNodesPass()(model)
    ir.save(model, path := job.scratch / "smoothed.onnx", external_data="smoothed.data")
    return path


def _hide_float_relus(graph: ir.Graph) -> None:
    """ONNX Runtime runs a matmul in float if a Relu follows whose output is not quantized."""
    for node in graph:
        source = node.inputs[0] if node.op_type == "Relu" else None
        layer = is_op(source, "Gemm") or is_op(source, "MatMul")
        quantized = {each.op_type for each in node.successors()} == {"QuantizeLinear"}
        if layer and is_op(layer.inputs[1], "DequantizeLinear") and not quantized:
            node.op_type = "Max"
            node.resize_inputs(2)
            zero = add_constant(graph, f"{node.name}_zero", np.zeros((), np.float32))
            node.replace_input_with(1, zero)


def _names(nodes: Iterable[ir.Node]) -> list[str]:
    return [str(node.name) for node in nodes]
