"""Where an int8 graph has its Q/DQ pairs."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from benchmill.graphs.qdq import quantized_share
from benchmill.graphs.traversal import is_op, made_by
from tests.support import build_for, job_for

MODELS = Path(__file__).with_name("models.py")


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("placement")

    def make(name, device="cuda", precision="int8"):
        keys = {"model": name, "smoke": True, "hidden_size": 192}
        if "bert" not in name:
            keys = {"model": "m", "models": {"m": {"factory": f"{MODELS}:{name}"}}}
        runtime = "tensorrt" if precision == "fp8" else "onnxruntime"
        plan, job = job_for(folder, device, runtime=runtime, precision=precision, **keys)
        build_for(plan, job.model_copy(update={"engines": {}}))
        return ir.load(job.graph).graph, job.graph, plan.jobs[job.graph.parent].graph

    return make


def in_int8(node):
    return [bool(is_op(value, "DequantizeLinear")) for value in node.inputs[:2]]


def of(graph, *operators):
    return [node for node in graph if node.op_type in operators]


def test_a_resnets_shortcuts_and_last_pooling_are_quantized(quantized):
    graph, path, source = quantized("resnet")
    assert all(in_int8(node) == [True, True] for node in of(graph, "Conv", "Gemm"))
    adds = of(graph, "Add")
    assert [sorted(in_int8(node)) for node in adds] == [[False, True]] * 5
    # The 3x3 branch stays in float, and so the 1x1 convolution is the quantized shortcut.
    branches = [node.inputs[in_int8(node).index(False)].producer() for node in adds]
    assert {tuple(node.attributes.get_ints("pads")) for node in branches} == {(1, 1, 1, 1)}
    (pool,) = of(graph, "ReduceMean", "GlobalAveragePool")
    assert in_int8(pool)[0]
    assert quantized_share(path, 4) == 1
    assert 1e-3 < error_in_real_fp16(path, source) < 0.05


def error_in_real_fp16(path, source):
    pixels = np.random.default_rng(0).standard_normal((2, 3, 64, 64))
    # Not ONNX Runtime: on a CPU, 1.26's QuantizeLinear truncates fp16 where it should round.
    exact, rounded = (
        ReferenceEvaluator(onnx.load(file)).run(None, {"x": pixels.astype(kind)})[0]
        for file, kind in ((source, np.float32), (path, np.float16))
    )
    return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)


def test_fp8_has_the_places_of_int8_but_for_a_resnets_first_layer(quantized):
    graph, path, source = quantized("resnet", precision="fp8")
    first, *others = map(in_int8, of(graph, "Conv", "Gemm"))
    assert (first, others) == ([False, False], [[True, True]] * len(others))
    assert [sorted(in_int8(node)) for node in of(graph, "Add")] == [[False, True]] * 5
    restoring = of(graph, "DequantizeLinear")
    assert {node.inputs[2].dtype for node in restoring} == {ir.DataType.FLOAT8E4M3FN}
    assert 0.01 < error_in_real_fp16(path, source) < 0.1


def test_fp8_leaves_out_grouped_and_unaligned_layers(quantized):
    graph, *_ = quantized("mobilenet", precision="fp8")
    kept = [node.inputs[1].shape[:2] for node in of(graph, "Conv") if all(in_int8(node))]
    assert kept == [(64, 16)]


def test_a_mobilenets_thin_layers_stay_in_float(quantized):
    graph, path, _ = quantized("mobilenet")
    gate, last = of(graph, "ReduceMean", "GlobalAveragePool")
    squeeze = [node for node in of(graph, "Conv") if node.outputs[0].shape[2:] == (1, 1)]
    assert [in_int8(node) for node in squeeze] == [[False, False]] * 2
    assert all(all(in_int8(node)) for node in of(graph, "Conv") if node not in squeeze)
    assert (in_int8(gate)[0], in_int8(last)[0]) == (False, True)
    assert [sorted(in_int8(node)) for node in of(graph, "Add")] == [[False, True]]
    assert [all(in_int8(node)) for node in of(graph, "Gemm")] == [True, False]  # 10 classes.
    assert 0.99 < quantized_share(path, 1) < 1


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_transformers_residual_stream_and_attention_stay_in_float(quantized, device):
    graph, path, _ = quantized("bert-base", device)
    residuals = [node.inputs[0].producer() for node in of(graph, "LayerNormalization")]
    assert [in_int8(node) for node in residuals] == [[False, False]] * 3
    assert sorted(map(in_int8, of(graph, "MatMul"))) == [[False] * 2] * 2 + [[True] * 2] * 6
    (softmax,) = of(graph, "Softmax")
    assert not made_by(softmax.inputs[0], ["DequantizeLinear"], through=["MatMul", "Mul"])
    assert quantized_share(path, 1) > 0.95
