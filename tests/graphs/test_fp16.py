"""Converted graphs in real fp16 arithmetic. ONNX Runtime's CPU provider would compute in fp32."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from benchmill.graphs.fp16 import to_fp16
from tests.models.onnx_files import parse, saved
from tests.support import build_for, job_for

RMS_NORM = """
m (float[batch, 8] x) => (float[batch, 8] y) {
    two = Constant <value = float {2}> ()
    square = Pow(x, two)
    mean = ReduceMean <axes = [-1]> (square)
    variance = Add(mean, epsilon)
    root = Sqrt(variance)
    inverse = Reciprocal(root)
    normed = Mul(x, inverse)
    y = MatMul(normed, w)
}"""
LAYER_NORM = """
m (float[batch, 8] x) => (float[batch, 8] y) {
    mean = ReduceMean <axes = [-1]> (x)
    centred = Sub(x, mean)
    square = Mul(centred, centred)
    variance = ReduceMean <axes = [-1]> (square)
    padded = Add(variance, epsilon)
    root = Sqrt(padded)
    normed = Div(centred, root)
    y = MatMul(normed, w)
}"""


def error_of(exact, converted, x):
    model = onnx.load(converted)
    onnx.checker.check_model(model, full_check=True)
    kind = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    (expected,) = ReferenceEvaluator(exact).run(None, {"x": x})
    (found,) = ReferenceEvaluator(model).run(None, {"x": x.astype(kind)})
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def types_of(path, operator):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.value_info, *graph.output)}
    return [types[node.output[0]] for node in graph.node if node.op_type == operator]


@pytest.mark.parametrize("text", [RMS_NORM, LAYER_NORM])
def test_a_norm_is_right_on_activations_that_the_conversion_never_saw(tmp_path, text):
    model = parse(text, w=(8, 8), epsilon=np.array(1e-6, "f"))
    keys = saved(tmp_path, model) | {"runtime": "onnxruntime", "precision": "fp16"}
    plan, job = job_for(tmp_path, "cuda", **keys)
    build_for(plan, job)
    x = np.array([[300, 1, 2, 3, -4, 5, 6, 7]], "f")
    assert error_of(model, job.graph, x) < 2e-3
    assert types_of(job.graph, "MatMul") == [onnx.TensorProto.FLOAT16]


@pytest.mark.parametrize(
    "body",
    [
        "h = MatMul(x, w) large = Mul(h, big) small = Div(large, big) y = MatMul(small, w)",
        "h = MatMul(x, w) y = Mul(h, big)",
    ],
)
def test_what_overflows_in_a_reference_run_stays_in_fp32(tmp_path, body):
    text = f"m (float[batch, 8] x) => (float[batch, 8] y) {{ {body} }}"
    onnx.save(model := parse(text, w=(8, 8), big=np.array(1e6, "f")), tmp_path / "m.onnx")
    x = np.random.default_rng(0).normal(size=(2, 8)).astype("f")
    converted = to_fp16(tmp_path / "m.onnx", [{"x": x}], tmp_path / "fp16")
    assert error_of(model, converted, x) < 3e-3
    assert set(types_of(converted, "MatMul")) == {onnx.TensorProto.FLOAT16}


def test_an_attention_mask_stays_in_fp16(tmp_path):
    text = "m (float[1, 4] x) => (float[1, 4] y) { masked = Add(x, mask) y = Softmax(masked) }"
    model = parse(text, mask=np.array([0, 0, -3e38, -1e9], "f"))
    onnx.save(model, tmp_path / "m.onnx")
    x = np.array([[1, 2, 3, 4]], "f")
    converted = to_fp16(tmp_path / "m.onnx", [{"x": x}], tmp_path / "fp16")
    assert error_of(model, converted, x) < 2e-3
    assert types_of(converted, "Cast") == []
