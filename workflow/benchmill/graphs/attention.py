"""Leave a graph's attention in the form that the runtimes fuse into one kernel."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes.common import ShapeInferencePass
from onnxscript.optimizer import optimize
from onnxscript.rewriter.ort_fusions import sdpa, sdpa_via_mha, shape_optimization

from benchmill.graphs.traversal import (
    add_constant,
    attention_softmaxes,
    constant_of,
    is_op,
    made_by,
)

Shapes = Sequence[Sequence[int]]
"""The shape of each input."""

# Softmax gives no weight at all to a score that is this far below the others.
_MASKED = -1e4
_ATTENTION_BIAS = 5


def simplify_attention(model: ir.Model, examples: Sequence[Shapes]) -> None:
    """Remove the masks and NaN guards that do nothing. `examples` are at two batch sizes."""
    if not (softmaxes := attention_softmaxes(model.graph)):
        return
    for softmax in softmaxes:
        if (add := is_op(softmax.inputs[0], "Add")) is None:
            continue
        scores, mask = add.inputs
        fill = _fill_of(mask)
        if fill is not None and np.isfinite(fill):
            _remove_guard(softmax)
            _keep_sum_finite(model.graph, mask, fill)
        fixed = _fixed_mask(model, mask, examples) if mask else None
        if fixed is not None and not fixed.any() and _covers(scores, fixed):
            softmax.replace_input_with(0, scores)
        elif fixed is not None and mask and mask.producer():
            mask.replace_all_uses_with(add_constant(model.graph, f"{mask.name}_fixed", fixed))
    # The exporter transposes the keys by arithmetic on their shape, which hides the pattern.
    _fold_shapes(model)


def fuse_for_onnx_runtime(source: Path) -> ir.Model:
    """Return the graph with its attention as ONNX Runtime's MultiHeadAttention operator.

    A session fuses only the patterns of older exporters.
    """
    model = ir.load(source)
    softmaxes = attention_softmaxes(model.graph)
    if softmaxes and not any(list(_guards(softmax)) for softmax in softmaxes):
        _fold_shapes(model)
        sdpa.fuse_sdpa(model)
        for softmax in attention_softmaxes(model.graph):
            _transpose_keys_last(model.graph, softmax)
        sdpa.fuse_sdpa(model)
        # Not onnxscript's `fuse_mha`, which drops the last reshape and so breaks GPT-2.
        sdpa_via_mha.replace_sdpa_by_mha(model)
        for node in model.graph:
            if node.op_type == "MultiHeadAttention":
                _mark_causal(node)
        optimize(model)
        if any(node.op_type == "SDPA" for node in model.graph):
            # No runtime knows that operator. The rows of the plain graph say `unfused-attention`.
            model = ir.load(source)
    return model


def _fold_shapes(model: ir.Model) -> None:
    ShapeInferencePass()(model)
    optimize(model)
    for node in model.graph:
        if node.op_type == "Shape" and (transpose := is_op(node.inputs[0], "Transpose")):
            _spell_out_sizes(model.graph, is_op(transpose.inputs[0], "Reshape"))
    shape_optimization.rules.apply_to_model(model)
    optimize(model)


def _spell_out_sizes(graph: ir.Graph, reshape: ir.Node | None) -> None:
    """onnxscript reads a tensor's sizes off the Reshape that made it, even a size of -1."""
    if reshape is None or (concat := is_op(reshape.inputs[1], "Concat")) is None:
        return
    sizes, shape = list(concat.inputs), reshape.outputs[0].shape
    free = [n for n, x in enumerate(map(constant_of, sizes)) if x is not None and -1 in x]
    if not free or any(size is None or size.shape != ir.Shape([1]) for size in sizes):
        return
    if shape is not None and isinstance(known := shape[free[0]], int):
        size = add_constant(graph, f"{reshape.name}_size", np.array([known]))
    else:
        steps = [ir.node("Size", [reshape.inputs[0]])]
        for other in sizes[: free[0]] + sizes[free[0] + 1 :]:
            steps.append(ir.node("Div", [steps[-1].outputs[0], other]))
        for number, step in enumerate(steps):
            step.name = step.outputs[0].name = f"{reshape.name}_size_{number}"
        reshape.prepend(steps)
        size = steps[-1].outputs[0]
    size.dtype, size.shape = ir.DataType.INT64, ir.Shape([1])
    sizes[free[0]] = size
    name = f"{reshape.name}_sizes"
    spelled = ir.node("Concat", sizes, {"axis": 0}, name=name, outputs=[ir.val(name)])
    reshape.prepend(spelled)
    reshape.replace_input_with(1, spelled.outputs[0])


def _transpose_keys_last(graph: ir.Graph, softmax: ir.Node) -> None:
    """nn.MultiheadAttention transposes its keys before it splits the heads from the batch, and
    the fusion needs the other order."""
    for matmul in made_by(softmax.inputs[0], ("MatMul",), through=("Add", "Div", "Mul")):
        for split in made_by(matmul.inputs[1], ("Reshape",), through=("Mul",)):
            transpose, shape = is_op(split.inputs[0], "Transpose"), split.outputs[0].shape
            if not transpose or tuple(transpose.attributes.get_ints("perm") or ()) != (0, 2, 1):
                continue
            sizes, before = list(shape or ()), list(transpose.outputs[0].shape or ())
            if len(sizes) != 4 or before[1:] != sizes[2:]:
                continue
            if all(isinstance(size, int) for size in sizes[1:]):
                batch, heads, width, length = sizes
                target = add_constant(
                    graph, f"{split.name}_keys", np.array([-1, heads, length, width])
                )
                keys = ir.node("Reshape", [transpose.inputs[0], target])
                keys.outputs[0].shape = ir.Shape([batch, heads, length, width])
                keys.outputs[0].type = split.outputs[0].type
                last = ir.node("Transpose", keys.outputs, {"perm": [0, 1, 3, 2]})
                split.append([keys, last])
                split.outputs[0].replace_all_uses_with(last.outputs[0])


def _fill_of(mask: ir.Value | None) -> np.ndarray | None:
    """Return what a boolean mask adds to the scores that it hides."""
    where = is_op(mask, "Where")
    fill = constant_of(where.inputs[2]) if where else None
    return fill if fill is not None and fill.size == 1 else None


def _guards(softmax: ir.Node) -> Iterator[ir.Node]:
    """Yield each `Where(IsNaN(s), 0, s)` of a softmax `s`."""
    (weights,) = softmax.outputs
    for node in weights.consumers():
        test = is_op(node.inputs[0], "IsNaN") if node.op_type == "Where" else None
        if test and test.inputs[0] is node.inputs[2] is weights:
            yield node


def _remove_guard(softmax: ir.Node) -> None:
    for guard in list(_guards(softmax)):
        if not guard.outputs[0].is_graph_output():
            guard.outputs[0].replace_all_uses_with(softmax.outputs[0])


def _keep_sum_finite(graph: ir.Graph, mask: ir.Value | None, fill: np.ndarray) -> None:
    """In fp16, a score of -16 plus the type's minimum is infinite, which could give NaN."""
    if (where := is_op(mask, "Where")) and fill == np.finfo(np.float16).min:
        where.replace_input_with(2, add_constant(graph, f"{where.name}_fill", np.asarray(fill / 2)))


def _fixed_mask(model: ir.Model, mask: ir.Value, examples: Sequence[Shapes]) -> np.ndarray | None:
    """Return the mask of one sample, if it is the same whatever the inputs and the batch size."""
    if (constant := constant_of(mask)) is not None:
        return constant
    if (measured := _shape_sources(mask)) is None:
        return None
    graph = ir.convenience.extract(model.graph, measured, [mask])
    evaluator = ReferenceEvaluator(ir.to_proto(ir.Model(graph, ir_version=model.ir_version)))
    masks: list[Any] = []
    for shapes in examples:
        sizes = {
            axis: size
            for value, shape in zip(model.graph.inputs, shapes, strict=True)
            for axis, size in zip(value.shape or (), shape, strict=False)
        }
        wanted = {x.name: [sizes.get(axis, axis) for axis in x.shape or ()] for x in measured}
        if not all(isinstance(size, int) for shape in wanted.values() for size in shape):
            return None
        feed: Any = {name: np.broadcast_to(0, shape) for name, shape in wanted.items()}  # type: ignore[arg-type]
        masks += evaluator.run(None, feed)
    first, second = map(np.asarray, masks)
    if first.shape == second.shape:
        return first if np.array_equal(first, second) else None
    alike = first.shape[1:] == second.shape[1:]
    return first[:1] if alike and (np.concatenate([first, second]) == first[0]).all() else None


def _shape_sources(value: ir.Value) -> list[ir.Value] | None:
    """Return the tensors whose shapes decide a value, or None if any input's content does too."""
    pending, seen = [value], {value}
    measured: dict[ir.Value, None] = {}
    while pending:
        if (node := (current := pending.pop()).producer()) is None:
            if current.is_graph_input():
                return None
        elif node.op_type.startswith(("If", "Loop", "Scan", "Random", "Bernoulli")):
            return None
        elif node.op_type == "Shape" and (source := node.inputs[0]) and source.shape is not None:
            measured[source] = None
        else:
            new = {each for each in node.inputs if each is not None} - seen
            pending += new
            seen |= new
    return [source for source in measured if source not in seen]


def _covers(scores: ir.Value | None, mask: np.ndarray) -> bool:
    """Tell whether adding the mask leaves the scores' rank as it is."""
    return scores is not None and scores.shape is not None and len(scores.shape) >= mask.ndim


def _mark_causal(node: ir.Node) -> None:
    """Flash attention takes no mask, but it can be told that attention is causal."""
    bias = node.inputs[_ATTENTION_BIAS] if len(node.inputs) > _ATTENTION_BIAS else None
    while shaping := is_op(bias, "Expand") or is_op(bias, "Unsqueeze"):
        bias = shaping.inputs[0]
    mask = constant_of(bias)
    if mask is None or mask.ndim < 2 or not 1 < mask.shape[-1] == mask.shape[-2]:
        return
    seen = np.tri(mask.shape[-1], dtype=bool)
    if not mask[..., seen].any() and (mask[..., ~seen].astype(np.float32) <= _MASKED).all():
        node.replace_input_with(_ATTENTION_BIAS, None)
        node.attributes["unidirectional"] = ir.AttrInt64("unidirectional", 1)
