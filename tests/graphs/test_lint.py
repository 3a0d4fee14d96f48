"""TensorRT's rules for Q/DQ graphs, on graphs that break one each and on the ones we make."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from benchmill.graphs.files import save_graph
from benchmill.graphs.flops import graph_work
from benchmill.graphs.lint import lint_for_tensorrt
from tests.doubles.tensorrt_target import Target

CONSTANTS = {
    "x_scale": np.float32(0.1),
    "x_zero": np.int8(0),
    "w": np.ones((4, 3), np.int8),
    "w_scale": np.full(3, 0.1, np.float32),
    "w_zero": np.zeros(3, np.int8),
}


def product(folder, opset=20, axis=1, extra=(), fed=(), as_nodes=False, **changes):
    """A quantized x @ w. A constant changed to None is left out; one in `fed` is an input."""
    values = {name: x for name, x in (CONSTANTS | changes).items() if x is not None}
    tensors = {name: numpy_helper.from_array(np.asarray(x), name) for name, x in values.items()}
    x, w = ([name for name in (f"{of}_scale", f"{of}_zero") if name in tensors] for of in "xw")
    nodes = [
        helper.make_node("QuantizeLinear", ["x", *x], ["xq"], "x"),
        helper.make_node("DequantizeLinear", ["xq", *x], ["xd"], "x_back"),
        helper.make_node("DequantizeLinear", ["w", *w], ["wd"], "w", axis=axis),
        helper.make_node("MatMul", ["xd", "wd"], ["y"]),
        *extra,
    ]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [2, 4])]
    inputs += [helper.make_tensor_value_info(n, tensors.pop(n).data_type, []) for n in fed]
    if as_nodes:
        nodes[:0] = [helper.make_node("Constant", [], [n], value=t) for n, t in tensors.items()]
        tensors = {}
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, [2, 3])]
    graph = helper.make_graph(nodes, "product", inputs, outputs, tensors.values())
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return save_graph(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder)


def on_x(problem):
    return [f"QuantizeLinear x {problem}", f"DequantizeLinear x_back {problem}"]


def on_w(problem):
    return [f"DequantizeLinear w {problem}"]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"as_nodes": True},
        {"axis": -1},
        {"opset": 24},
        {"w_zero": None},
        {"w_scale": np.float32(0.1), "w_zero": np.int8(0)},
    ],
)
def test_a_sound_graph_passes(tmp_path, changes):
    assert lint_for_tensorrt(product(tmp_path, **changes)) == []


BAD_SCALE = "has a scale that is not positive and finite"


@pytest.mark.parametrize(
    ("changes", "problems"),
    [
        ({"opset": 25}, ["opset 25 is outside 9 to 24"]),
        ({"x_zero": np.uint8(0)}, on_x("works on uint8, not int8 or fp8")),
        ({"x_zero": None}, on_x("works on uint8, not int8 or fp8")),
        ({"w": np.ones((4, 3), np.int32), "w_zero": None}, on_w("works on int32, not int8 or fp8")),
        ({"x_zero": np.int8(3)}, on_x("has a zero point other than 0")),
        ({"w_zero": np.int8([0, 0, 1]), "as_nodes": True}, on_w("has a zero point other than 0")),
        ({"w_zero": np.int8(0)}, on_w("has a zero point that is not shaped like its scale")),
        ({"x_scale": np.float32(0)}, on_x(BAD_SCALE)),
        ({"w_scale": np.float32([1, -1, 1])}, on_w(BAD_SCALE)),
        ({"w_scale": np.float32([1, np.inf, 1])}, on_w(BAD_SCALE)),
        ({"x_scale": np.float16(1)}, on_x("has a scale of another type than its input")[:1]),
        ({"fed": ["x_scale"]}, on_x("has a scale or zero point that is not a constant")),
        (
            {"x_scale": np.ones(4, np.float32), "x_zero": np.zeros(4, np.int8)},
            on_x("quantizes an activation by channel"),
        ),
        ({"axis": 0}, on_w("has 3 scales for an axis of 4")),
        ({"axis": 2}, on_w("has scales for axis 2, which its weight lacks")),
    ],
)
def test_each_broken_rule_is_named(tmp_path, changes, problems):
    assert lint_for_tensorrt(product(tmp_path, **changes)) == problems


@pytest.mark.parametrize(
    ("operator", "inputs", "domain"),
    [
        ("MatMulInteger", ["xq", "w"], ""),
        ("DynamicQuantizeLinear", ["x"], ""),
        ("QuantizeLinear", ["x", "x_scale", "x_zero"], "com.microsoft"),
    ],
)
def test_operators_that_tensorrt_lacks(tmp_path, operator, inputs, domain):
    outputs = ["a", "b", "c"] if operator.startswith("Dynamic") else ["a"]
    node = helper.make_node(operator, inputs, outputs, "odd", domain=domain)
    assert lint_for_tensorrt(product(tmp_path, extra=[node])) == [
        f"{operator} odd is not supported"
    ]


def test_scales_are_read_from_the_weights_file(tmp_path):
    scale = np.ones(1024, np.float32)
    scale[-1] = 0
    path = product(tmp_path, w=np.ones((4, 1024), np.int8), w_scale=scale, w_zero=None)
    stored = {x.name: x for x in onnx.load(path, load_external_data=False).graph.initializer}
    assert stored["w_scale"].data_location == TensorProto.EXTERNAL
    assert lint_for_tensorrt(path) == on_w(BAD_SCALE)


def test_onnx_runtimes_default_quantization_is_rejected(tmp_path, tmp_path_factory):
    from onnxruntime.quantization import quantize_static  # After benchmill turned telemetry off.

    class Reader:
        batches = iter([{"x": np.random.default_rng(0).random((2, 3, 16, 16), np.float32)}])

        def get_next(self):
            return next(self.batches, None)

    source = save_graph(onnx.load(Target(tmp_path_factory).job.graph), tmp_path)
    quantize_static(
        source, tmp_path / "default.onnx", Reader(), calibration_providers=["CPUExecutionProvider"]
    )
    problems = " ".join(lint_for_tensorrt(tmp_path / "default.onnx"))
    assert "works on int32, not int8 or fp8" in problems
    assert "has a zero point other than 0" in problems


@pytest.mark.parametrize(("model", "smoke"), [("nets:convnet", False), ("bert-base", True)])
def test_our_recipe_passes_with_fp16_scales(tmp_path_factory, model, smoke):
    path = Target(tmp_path_factory, model, smoke, precision="int8").job.graph
    assert lint_for_tensorrt(path) == []
    onnx.checker.check_model(path, full_check=True)

    graph = onnx.load(path, load_external_data=False).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    scales = [
        node.input[1] for node in graph.node if node.op_type.lower().endswith("quantizelinear")
    ]
    assert {types[name] for name in scales} == {TensorProto.FLOAT16}
    restored = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    quantized = {node.name for node in graph.node if len(restored & set(node.input[:2])) == 2}
    work = graph_work(path, 1)
    assert sum(x.flops for x in work if x.node in quantized) > 0.95 * sum(x.flops for x in work)
    assert len({x.node for x in work} - {""}) == len(work)  # The int8 share traces them by name.
