"""Made-up layers, spelt as TensorRT 10 and 11 spell theirs, and real reports of TensorRT 8."""

import json
import re

import pytest

from benchmill.models.operator_flops import Work
from benchmill.runtimes.tensorrt.layers import read_layers
from tests.config.foreign import sample

WORK = [Work("a", "Conv", 750), Work("b", "MatMul", 250)]


def layer(kind, types, *nodes, key="Format/Datatype", **more):
    metadata = "\x1f".join(f"[ONNX Layer: {node}]" for node in nodes)
    inputs = [{key: text} for text in types]
    return {"Name": "layer", "LayerType": kind, "Inputs": inputs, "Metadata": metadata, **more}


def read(*layers, work=WORK):
    return read_layers(json.dumps({"Layers": layers}), work)


def share(*layers, work=WORK):
    return read(*layers, work=work).metrics.get("int8_share")


A_IN_INT8 = layer("CaskConvolution", ["Int8"], "a")


@pytest.mark.parametrize("key", ["Format/Datatype", "Datatype"])
@pytest.mark.parametrize(
    ("text", "precision"),
    [
        ("Thirty-two wide channel vectorized row major Int8 format", "int8"),
        ("Channel major FP16 format where channel % 8 == 0", "fp16"),
        ("Row major linear FP32", "fp32"),
        ("Int8", "int8"),
        ("Half", "fp16"),
        ("BFloat16", "bf16"),
        ("Float", "fp32"),
        ("UInt8", "other"),
        ("Int64", "other"),
    ],
)
def test_spellings_of_types(key, text, precision):
    assert read(layer("gemm", [text], key=key)).evidence["layer_precisions"] == {precision: 1}


@pytest.mark.parametrize(
    ("for_b", "expected"),
    [
        ([layer("gemm", ["Int8", "Float", "Half"], "b")], 1.0),
        ([layer("gemm", ["Half"], "b", TacticName="sm80_xmma_gemm_f16f16_f16f32_f32")], 0.75),
        ([layer("kgen", ["Int8"] * 3, "softmax", "b", TacticName="_gemm_mha_v2_0x1")], 1.0),
        ([layer("fusion", ["Int8"], "b", TacticName="sm80_xmma_gemm_i8f32_i8i32_f32")], 1.0),
        ([layer("gemm", ["Int8"], Name="q+b+v_myl0_9")], 1.0),
        ([layer("CaskGemmConvolution", ["Int8"], Name="w + b + relu || c")], 1.0),
        # Helpers that bear the node's name do not decide its precision.
        (
            [
                layer("kgen", ["Int8"], "b", TacticName="__myl_Tran_0xfc"),
                layer("gemm", ["Half"], "b"),
            ],
            0.75,
        ),
        ([layer("Reformat", ["Half"], "b"), layer("gemm", ["Int8"], "b")], 1.0),
    ],
)
def test_the_share_weighs_products_by_their_flops(for_b, expected):
    assert share(A_IN_INT8, *for_b) == expected


@pytest.mark.parametrize(
    "for_b",
    [
        [],
        [layer("Myelin", ["Half"], "b", Name="{ForeignNode[b...c]}")],
        [layer("Myelin", ["Int8"], "b", Name="{ForeignNode[b...c]}")],
        [layer("Reformat", ["Half"], "b")],
        [layer("gemm", ["Int8"], "bb")],
        [layer("gemm", [], "b")],
        [layer("gemm", ["N/A due to dynamic shapes"], "b")],
        [layer("gemm", ["Half", "Int8"], "b")],
        [layer("CaskConvolution", ["Half"], "b", Weights={"Type": "Int8", "Count": 9})],
        [layer("fusion", ["Half"], "b", TacticName="sm80_xmma_gemm_i8f32_i8i32_f32")],
        [layer("gemm", ["Int8"], "b"), layer("gemm", ["Half"], "b")],
    ],
)
def test_there_is_no_share_when_a_products_precision_is_in_doubt(for_b):
    assert share(A_IN_INT8, *for_b) is None


@pytest.mark.parametrize(("flops", "expected"), [(5, 0.995), (50, None)])
def test_only_a_sliver_of_the_work_may_go_untraced(flops, expected):
    work = [Work("a", "Conv", 1000 - flops), Work("b", "Gemm", flops)]
    assert share(A_IN_INT8, work=work) == expected


@pytest.mark.parametrize("separator", ["", "\x1e", "\x1f"])
def test_fused_names_may_hold_brackets_and_bare_control_characters(separator):
    fused = layer("gemm", ["Int8"], "a[0]", "b")
    information = json.dumps({"Layers": [fused]}).replace("\\u001f", separator)
    work = [Work("a[0]", "Gemm", 1), Work("b", "Gemm", 1)]
    assert read_layers(information, work).metrics == {"int8_share": 1.0}


def test_a_node_without_a_name_matches_no_layer():
    assert share(layer("gemm", ["Int8"], Name=""), work=[Work("", "Gemm", 1)]) is None


@pytest.mark.parametrize("information", [None, "", "{", "{}", '{"Layers": ["a", "b"]}'])
def test_an_unreadable_report_gives_no_figure(information):
    assert read_layers(information, WORK).metrics == {}


@pytest.mark.parametrize(
    ("layers", "fused"),
    [
        ([layer("kgen", ["Half"], TacticName="_gemm_mha_v2_0x7daddb35")] * 2, 2),
        ([layer("gemm", ["Half"], Name="/mha/q_proj/MatMul_myl0_3", TacticName="sm80_xmma")], 0),
        ([layer("Myelin", ["Half"], Name="{ForeignNode[b...c]}")], None),
    ],
)
def test_fused_attention_is_counted_by_its_kernels(layers, fused):
    assert read(*layers).evidence.get("fused_attention") == fused


@pytest.mark.parametrize(
    ("name", "precision", "tf32", "share"),
    [
        ("fp32", "fp32", True, 0),  # NVIDIA built it with the builder's default, which is TF32.
        ("fp16", "fp16", False, 0),
        ("int8-float-shortcuts", "int8", False, 1),
        ("int8-quantized-shortcuts", "int8", False, 1),
    ],
)
def test_the_real_inspectors_reports_of_resnet18(name, precision, tf32, share):
    text = sample(f"tensorrt-inspector/resnet18-{name}.json").read_text()
    nodes = set(re.findall(r"(?<!:)\b(?:Conv|Gemm)_\d+", text))
    assert len(nodes) == 21  # Twenty convolutions and the head.
    found = read_layers(text, [Work(node, "Conv", 1) for node in nodes])
    assert found.metrics["int8_share"] == share
    assert found.evidence["layer_precisions"][precision] >= 21
    assert bool(found.evidence["tf32_layers"]) == tf32
    assert found.evidence["fused_attention"] == 0
    layouts = found.evidence["conv_layouts"]
    assert layouts.total() == 21 and "other" not in layouts
    assert layouts.most_common(1)[0][0] == ("nchwc" if share else "nhwc")
