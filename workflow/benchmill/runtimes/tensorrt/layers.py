"""Read what TensorRT's inspector says about an engine's layers."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchmill.models.operator_flops import Work
from benchmill.results.profile import LayerTime
from benchmill.results.samples import Findings
from benchmill.results.status import TargetError

Layer = dict[str, Any]

_TYPES = {
    "int8": "int8",
    "fp8": "fp8",
    "fp16": "fp16",
    "half": "fp16",
    "bf16": "bf16",
    "bfloat16": "bf16",
    "fp32": "fp32",
    "float": "fp32",
}
# In a layer's type or kernel. Copies and pointwise kernels can bear a matmul's name too, and the
# inputs of an undivided "Myelin" layer say nothing about the matmuls inside it.
_MATMUL = re.compile(r"(?i:conv|correlation|gem[mv]|mha|matrixmultiply)|Fc|MulSum")
_CONVOLUTION = re.compile(r"conv|correlation", re.IGNORECASE)
_ATTENTION = re.compile(r"(?<![a-z])f?mha(?![a-z])", re.IGNORECASE)
_LAYOUTS = {"channel major": "nhwc", "channel vectorized": "nchwc", "row major": "nchw"}
_SIGNS = {"int8": re.compile(r"(?i)i(nt)?8"), "fp8": re.compile(r"(?i)fp8|e4m3")}
_ONNX_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\[ONNX|$)")
# The share of FLOPs whose precision may be unknown, which is the most that the metric is too low.
_MAX_UNKNOWN = 0.01


def read_layers(
    information: str | None, work: Sequence[Work] | None, kind: str = "int8"
) -> Findings:
    """Count layers by precision. Given the graph's work, find the share that ran in `kind`."""
    if (layers := _parse(information)) is None:
        return Findings()  # NVIDIA may change this report, and the timings hold without it.
    kernels = [str(layer.get("TacticName", "")) for layer in layers]
    convolutions = [layer for layer in layers if _CONVOLUTION.search(str(layer.get("LayerType")))]
    findings = Findings(
        evidence={
            "layer_precisions": Counter(map(_precision, layers)),
            "tf32_layers": sum("tf32" in kernel.lower() for kernel in kernels),
            "conv_layouts": Counter(map(_layout, convolutions)),
        }
    )
    fused = sum(map(_is_fused_attention, layers))
    # Attention may be fused inside a layer that the inspector does not divide.
    if fused or (layers and not any(layer.get("LayerType") == "Myelin" for layer in layers)):
        findings.evidence["fused_attention"] = fused
    if work and (share := _share(layers, work, kind)) is not None:
        findings.metrics[f"{kind}_share"] = share
    return findings


def layer_times(information: str | None, times: Mapping[str, float]) -> Iterator[LayerTime]:
    """Name each of the profiler's layers by the first ONNX node that was fused into it."""
    layers = {layer.get("Name"): layer for layer in _parse(information) or []}
    for name, ms in times.items():
        layer = layers.get(name, {})
        nodes = _ONNX_NODE.findall(layer.get("Metadata", ""))
        operator = "attention" if _is_fused_attention(layer) else layer.get("LayerType", "unknown")
        yield LayerTime(layer=nodes[0] if nodes else name, operator=operator, ms=ms)


def refuse_tf32(findings: Findings, precision: str) -> None:
    """TF32 would make an fp32 row look faster than fp32 is."""
    if precision == "fp32" and (count := findings.evidence.get("tf32_layers")):
        raise TargetError(f"fp32 was asked for, but {count} layers of the engine run in TF32")


def _parse(information: str | None) -> list[Layer] | None:
    try:
        # Not strict: control characters separate the names of fused nodes.
        listed = json.loads(information or "", strict=False)["Layers"]
    except (ValueError, KeyError):
        return None
    return [layer for layer in listed if isinstance(layer, dict)]


def _is_fused_attention(layer: Layer) -> bool:
    """Go by the kernel. A layer's name can be that of a user's module, such as `mha`."""
    kernel = f"{layer.get('TacticName')} {layer.get('LayerType')}"
    return bool(_ATTENTION.search(kernel)) or str(layer.get("Name")).startswith("_gemm_mha")


def _layout(layer: Layer) -> str:
    tensor: Layer = next(iter(layer.get("Inputs", [])), {})
    text = f"{tensor.get('Format')} {tensor.get('Format/Datatype')}".lower()
    by_kernel = (name for name in ("nhwc", "nchw") if name in str(layer.get("TacticName")))
    return next(
        (name for words, name in _LAYOUTS.items() if words in text), next(by_kernel, "other")
    )


def _share(layers: Sequence[Layer], work: Sequence[Work], kind: str) -> float | None:
    verdicts: defaultdict[str, set[bool | None]] = defaultdict(set)
    for layer in layers:
        if _MATMUL.search(f"{layer.get('LayerType')} {layer.get('TacticName')}"):
            for node in _nodes(layer):
                verdicts[node].add(_computes_in(layer, kind))
    total = sum(item.flops for item in work)
    narrow = sum(item.flops for item in work if verdicts[item.node] == {True})
    wide = sum(item.flops for item in work if verdicts[item.node] == {False})
    known = total and total - narrow - wide <= _MAX_UNKNOWN * total
    return narrow / total if known else None


def _computes_in(layer: Layer, kind: str) -> bool | None:
    """None where the signs disagree, as for a float matmul with an int8 residual or weight."""
    if (precision := _precision(layer)) == kind:
        return True
    others = f"{_input_types(layer)} {layer.get('Weights')} {layer.get('TacticName')}"
    return None if precision == "other" or _SIGNS[kind].search(others) else False


def _precision(layer: Layer) -> str:
    """That of the first input. Later ones can be scales, biases, masks and residuals."""
    return next(iter(_input_types(layer)), "other")


def _input_types(layer: Layer) -> list[str]:
    """10 has one key for a tensor's type and format, and 11 has two."""
    described = (x.get("Datatype") or x.get("Format/Datatype", "") for x in layer.get("Inputs", []))
    words = (re.findall(r"[a-z0-9]+", text.lower()) for text in described)
    return [next((_TYPES[word] for word in text if word in _TYPES), "other") for text in words]


def _nodes(layer: Layer) -> set[str]:
    """The ONNX nodes that were fused into a layer."""
    name = re.sub(r"_myl\d+_\d+$", "", layer.get("Name", ""))
    parts = re.split(r" ?\+ ?| \|\| ", name)
    return {*_ONNX_NODE.findall(layer.get("Metadata", "")), *parts} - {""}
