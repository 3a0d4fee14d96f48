"""What a user's ONNX file says about itself, read without torch or its external weights."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto
from onnx.external_data_helper import ExternalDataInfo, _get_all_tensors, uses_external_data

from benchmill.models.onnx_nodes import constant_tensor, graphs_in, inlined, nodes_in
from benchmill.models.signature import BATCH, Input, Signature
from benchmill.results.status import TargetError

_QUANTIZED = re.compile(r"[Qq]uantize|^QLinear|^QGemm|^QAttention|^QMoE|Integer|NBits|Bnb4")
_NARROW_FLOATS = re.compile(r"B?FLOAT\d")
_NARROW_INTEGERS = re.compile(r"U?INT[248]")
_DOMAINS = ("ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc", "")
# What exporters write for an axis that has no name.
_PLACEHOLDERS = {"", "?", "*", "-1", "none", "unk", "unknown", "dynamic"}
# The values of these operators' first input come out unchanged, though maybe not all of them.
_KEEP_VALUES = {
    "Cast", "Clip", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split",
    "Squeeze", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip
_TYPES = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    **{name.upper(): name for name in ("bool", "uint8", "uint16", "uint32", "uint64")},
    **{f"INT{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
_type_name = TensorProto.DataType.Name


@dataclass(frozen=True)
class Header(Signature):
    outputs: tuple[str, ...] = ()
    shapeless: tuple[str, ...] = ()
    """The inputs of which the file does not even give the number of axes."""
    parameters: int = 0


def read_header(path: Path) -> Header:
    return _read_header(path, path.stat().st_mtime_ns)


@lru_cache
def _read_header(path: Path, _modified: int) -> Header:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise TargetError(f"{path} is not an ONNX file: {error}") from error
    if not model.graph.output:
        raise TargetError(f"{path} is not an ONNX model: it has no graph with an output")
    external = filter(uses_external_data, _get_all_tensors(model))
    files = sorted({path.parent / ExternalDataInfo(tensor).location for tensor in external})
    graph = inlined(model).graph
    weights = dict(_weights(graph))
    values = [value for value in graph.input if value.name not in weights]
    elements: Counter[str] = Counter()
    for tensor in weights.values():
        elements[_type_name(tensor.data_type)] += math.prod(tensor.dims)
    _require_fp32(path, graph, weights, elements)
    _require_runnable(path, graph, values)
    rows = _table_rows(graph, weights)
    return Header(
        tuple(_input(value, rows.get(value.name)) for value in values),
        outputs=tuple(value.name for value in graph.output),
        shapeless=tuple(x.name for x in values if not x.type.tensor_type.HasField("shape")),
        data_files=tuple(files),
        parameters=elements["FLOAT"] + elements["DOUBLE"],
    )


def _weights(graph: onnx.GraphProto) -> Iterator[tuple[str, TensorProto]]:
    """Yield the stored tensors. A Constant of one number is part of a formula, and no weight."""
    for each in graphs_in(graph):
        yield from ((tensor.name, tensor) for tensor in each.initializer)
        yield from ((sparse.values.name, sparse.values) for sparse in each.sparse_initializer)
        for node in each.node:
            if (tensor := constant_tensor(node)) is not None and math.prod(tensor.dims) > 1:
                yield node.output[0], tensor


def _require_fp32(
    path: Path, graph: onnx.GraphProto, weights: Collection[str], elements: Counter[str]
) -> None:
    signs = [f"the operator {x.op_type}" for x in nodes_in(graph) if _QUANTIZED.search(x.op_type)]
    for kind, count in elements.items():
        other = kind == "DOUBLE" or _NARROW_INTEGERS.fullmatch(kind)
        if _NARROW_FLOATS.match(kind) or (other and count > max(elements["FLOAT"], 256)):
            signs.append(f"{kind.lower()} weights")
    # An export under autocast stores fp32 weights, and casts each one before it is used.
    casts = (x for x in nodes_in(graph) if x.op_type == "Cast" and x.input[0] in weights)
    kinds = {item.i for node in casts for item in node.attribute if item.name == "to"}
    kinds |= {value.type.tensor_type.elem_type for value in graph.input}
    narrow = kinds & {TensorProto.FLOAT16, TensorProto.BFLOAT16}
    signs += [f"{_type_name(kind).lower()} tensors" for kind in sorted(narrow)]
    if signs:
        raise TargetError(
            f"{path} is not in fp32, since it has {signs[0]}; give the fp32 graph, and `precision` "
            "makes the others from it"
        )


def _require_runnable(
    path: Path, graph: onnx.GraphProto, inputs: list[onnx.ValueInfoProto]
) -> None:
    for side, values in (("input", inputs), ("output", graph.output)):
        for value in values:
            kind = (value.type.WhichOneof("value") or "tensor").removesuffix("_type")
            element = _type_name(value.type.tensor_type.elem_type)
            if kind == "tensor" and (element in _TYPES or element == "UNDEFINED"):
                continue
            what = f"holds {element.lower()}s" if kind == "tensor" else f"is a {kind}"
            advice = f"export the model without that {side}, or with a tensor in its place"
            if any(node.op_type == "ZipMap" for node in graph.node) and kind != "tensor":
                advice = "export it without ZipMap, as skl2onnx does with options={'zipmap': False}"
            raise TargetError(
                f"the {side} {value.name!r} of {path.name} {what}, and only tensors of numbers are "
                f"supported; {advice}"
            )
    for node in nodes_in(graph):
        if node.domain not in _DOMAINS:
            raise TargetError(
                f"{path.name} has the custom operator {node.domain}.{node.op_type}, which ONNX "
                "Runtime lacks; export the model with standard operators"
            )


def _table_rows(graph: onnx.GraphProto, weights: Mapping[str, TensorProto]) -> dict[str, int]:
    """Return, for each input that indexes tables, the rows of the smallest of them."""
    origin: dict[str, str] = {}
    rows: dict[str, int] = {}
    for node in nodes_in(graph):
        sources = [origin.get(name, name) for name in node.input]
        if node.op_type == "Gather" and sources[0] in weights:
            axis = next((item.i for item in node.attribute if item.name == "axis"), 0)
            count = weights[sources[0]].dims[axis]
            rows[sources[1]] = min(count, rows.get(sources[1], count))
        elif node.op_type == "EmbedLayerNormalization":
            for ids, table in zip(sources[:2], (sources[2], *sources[4:5]), strict=False):
                if table in weights:
                    rows[ids] = weights[table].dims[0]
        elif node.op_type in _KEEP_VALUES and (
            sources[0] not in weights or node.op_type in ("Cast", "Identity")
        ):
            origin |= dict.fromkeys(node.output, sources[0])
    return rows


def _input(value: onnx.ValueInfoProto, rows: int | None) -> Input:
    tensor = value.type.tensor_type
    labels = tuple(axis.dim_param for axis in tensor.shape.dim)
    axes: list[int | str] = []
    for index, (axis, label) in enumerate(zip(tensor.shape.dim, labels, strict=True)):
        # One name for the first axis and for another says only that neither is known.
        unnamed = label.lower() in _PLACEHOLDERS or (index > 0 and label == labels[0])
        name = (f"{value.name}[{index}]" if index else BATCH) if unnamed else label
        axes.append(axis.dim_value if axis.dim_value > 0 else name)
    dtype = _TYPES.get(_type_name(tensor.elem_type), "float32")
    return Input(value.name, dtype, tuple(axes), rows, labels)
