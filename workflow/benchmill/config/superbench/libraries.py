"""SuperBench's cublas-function and cudnn-function: its calls as our shapes, and their names."""

import math
import shlex
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field

from benchmill.config.document import ConfigError, Node
from benchmill.config.fields import record_of
from benchmill.config.reading import parse_document
from benchmill.config.superbench.entry import Entry, Tool, Unsupported, steps_for
from benchmill.spec.values import Count, Frozen, Index, Positive, Text
from benchmill.tasks.conv_shapes.spec import ConvShape, ConvShapesSettings
from benchmill.tasks.gemm_shapes.spec import DEFAULT_GEMMS, GemmShape

Call = TypeVar("Call", bound=BaseModel)
Sides = Annotated[tuple[Count, ...], Field(min_length=3, max_length=5)]
Flag = Annotated[Index, Field(le=1)]

# The function behind each of DEFAULT_GEMMS, and `use_tensor_core` for those that take it.
_FUNCTIONS = [
    *[("cublasCgemm", None)] * 5,
    *[("cublasCgemm3mStridedBatched", None)] * 5,
    *[("cublasGemmStridedBatchedEx", True)] * 2,
    *(("cublasGemmEx", cores) for cores in (False, True, False, False)),
    ("cublasSgemm", None),
    *[("cublasSgemmStridedBatched", None)] * 2,
]
_DIRECTIONS = {
    "cudnnConvolutionForward": "forward",
    "cudnnConvolutionBackwardData": "backward-data",
    "cudnnConvolutionBackwardFilter": "backward-filter",
}
# The algorithm in the name of each default case is 1, but for the first layer in float32.
_FIRST_ALGORITHMS = {"forward": 6, "backward-data": 4, "backward-filter": 0}
_CUDNN_TYPES = {0: "fp32", 1: "fp64", 2: "fp16", 9: "bf16"}


class _FunctionTool(Tool):
    num_steps: Count = 100
    num_in_step: Count = 1000
    random_seed: Index = 33931
    config_json_str: tuple[Text, ...] = ()


class _Cublas(_FunctionTool):
    num_warmup: Index = 8000
    correctness: bool = False
    eps: Positive | None = None
    random_data: bool = False


class _Cudnn(_FunctionTool):
    num_warmup: Index = 8
    enable_auto_algo: bool = False


class _GemmCall(Frozen):
    name: Literal[
        "cublasSgemm", "cublasSgemmStridedBatched", "cublasCgemm", "cublasCgemm3mStridedBatched",
        "cublasGemmEx", "cublasGemmStridedBatchedEx",
    ]  # fmt: skip
    m: Count
    n: Count
    k: Count
    transa: Flag
    transb: Flag
    batchCount: Count | None = None
    datatype: Literal["float", "half"] | None = None
    use_tensor_core: bool | None = None


class _ConvCall(Frozen):
    name: Literal[
        "cudnnConvolutionForward", "cudnnConvolutionBackwardData", "cudnnConvolutionBackwardFilter"
    ]
    inputDims: Sides
    filterDims: Sides
    outputDims: Sides
    padA: tuple[Index, ...]
    filterStrideA: tuple[Count, ...]
    dilationA: tuple[Count, ...]
    inputType: Index
    inputStride: Sides | None = None
    outputStride: Sides | None = None
    algo: Index | None = None
    arrayLength: Count | None = None
    convType: Index | None = None
    mode: Flag | None = None
    tensorOp: bool | None = None


def cublas(entry: Entry) -> None:
    given = entry.read(_Cublas)
    entry.ignore(eps="each precision has its own limit on the error")
    if given.correctness:
        entry.note("the summary gets no `_error_rate`", at="correctness")
    listed = [call for call, _ in _calls(entry, _GemmCall)]
    calls = listed or list(map(_default_gemm, DEFAULT_GEMMS, _FUNCTIONS))
    if any("3m" in call.name for call in calls):
        entry.note(f"{entry.key}: the 3m cases run as ordinary complex matmuls")
    keys = {"task": "gemm-shapes", "warmup_steps": steps_for(given.num_warmup, given.num_in_step)}
    shapes = [(_gemm_shape(call), _name(call)) for call in calls]
    _add_shapes(entry, given, keys, shapes, {"correctness": given.correctness})


def cudnn(entry: Entry) -> None:
    given = entry.read(_Cudnn)
    if not given.enable_auto_algo:
        entry.note(f"{entry.key}: cuDNN picks each algorithm, whatever `algo` says")
    shapes = [(_conv_shape(call, node), _name(call)) for call, node in _calls(entry, _ConvCall)]
    shapes = shapes or [(s, _name(_default_conv(s))) for s in ConvShapesSettings().cases().values()]
    keys = {"task": "conv-shapes", "autotune": given.enable_auto_algo}
    _add_shapes(entry, given, keys | {"warmup_steps": given.num_warmup}, shapes, {})


def _add_shapes(
    entry: Entry,
    given: _FunctionTool,
    keys: Mapping[str, Any],
    shapes: list[tuple[Any, str]],
    record: Mapping[str, Any],
) -> None:
    cases: dict[str, list[str]] = {}
    for shape, name in shapes:
        cases.setdefault(shape.case, []).append(name)
    listed = [
        shape.model_dump(exclude_defaults=True) for shape, _ in shapes if given.config_json_str
    ]
    more = {
        "shapes": listed or None,
        "seed": given.random_seed,
        "calls_per_step": given.num_in_step,
    }
    entry.add(
        {**keys, "steps": given.num_steps, **more, **entry.mode.each_gpu()},
        {"names": "library", "cases": cases, **record},
        {"shapes": "config_json_str", "seed": "random_seed"},
    )


def _calls(entry: Entry, kind: type[Call]) -> Iterator[tuple[Call, Node]]:
    for item in entry.given["config_json_str"].each() if "config_json_str" in entry.given else []:
        text = item.name("config_json_str")
        try:  # SuperBench needs the JSON quoted for a shell.
            texts = [text] if text.startswith(("{", "[")) else shlex.split(text)
        except ValueError as error:
            raise ConfigError(f"{item.where}: config_json_str: {error}") from None
        for node in (n for t in texts for n in parse_document(t, item.where, False).each()):
            yield record_of(kind, "config_json_str", node), node


def _name(call: BaseModel) -> str:
    keys = call.model_dump(exclude_none=True)
    words = [f"name_{keys.pop('name')}"]
    for key, value in sorted(keys.items()):
        text = f"[{'_'.join(map(str, value))}]" if isinstance(value, tuple) else value
        words.append(f"{key}_{text}")
    return "_".join(words).lower()


def _gemm_shape(call: _GemmCall) -> GemmShape:
    half = call.name.endswith("Ex") and call.datatype == "half"
    if call.name.endswith("Ex") and call.use_tensor_core and not half:
        raise Unsupported("torch cannot have cuBLAS round float32 to half for its tensor cores")
    return GemmShape(
        m=call.m,
        n=call.n,
        k=call.k,
        batch=(call.batchCount or 1) if "Batched" in call.name else 1,
        trans_a=bool(call.transa),
        trans_b=bool(call.transb),
        precision="complex64" if "Cgemm" in call.name else "fp16" if half else "fp32",
    )


def _default_gemm(shape: GemmShape, function: tuple[str, bool | None]) -> _GemmCall:
    name, cores = function
    keys = shape.model_dump(include={"m", "n", "k"}) | {"name": name, "use_tensor_core": cores}
    keys |= {"transa": int(shape.trans_a), "transb": int(shape.trans_b)}
    keys |= {"batchCount": shape.batch} if "Batched" in name else {}
    keys |= {"datatype": "half" if shape.precision == "fp16" else "float"} if "Ex" in name else {}
    return _GemmCall.model_validate(keys)


def _conv_shape(call: _ConvCall, node: Node) -> ConvShape:
    if call.inputType not in _CUDNN_TYPES:
        raise Unsupported(f"benchmill has no convolutions of inputType {call.inputType}")
    for sides, strides in (
        (call.inputDims, call.inputStride),
        (call.outputDims, call.outputStride),
    ):
        if strides not in (None, _strides(sides)):
            raise Unsupported("benchmill's convolutions take contiguous NCHW tensors only")
    direction = _DIRECTIONS[call.name]
    # For backward-data, SuperBench's input is the gradient of the output.
    before, after = (call.inputDims, call.outputDims)[:: -1 if direction == "backward-data" else 1]
    keys = {"input": before, "filter": call.filterDims, "direction": direction}
    keys |= {"stride": call.filterStrideA, "padding": call.padA, "dilation": call.dilationA}
    keys |= {"precision": _CUDNN_TYPES[call.inputType]}
    shape = record_of(ConvShape, "config_json_str", Node.of(keys, node.where))
    if problem := shape.problem() or (shape.output != after and f"its output is {shape.output}"):
        raise node.error(f"config_json_str: this convolution does not add up: {problem}")
    return shape


def _default_conv(shape: ConvShape) -> _ConvCall:
    before, after = (shape.input, shape.output)[:: -1 if shape.direction == "backward-data" else 1]
    half, first = shape.precision == "fp16", shape.input[1] == 128
    return _ConvCall.model_validate(
        {
            "name": next(name for name, way in _DIRECTIONS.items() if way == shape.direction),
            "algo": _FIRST_ALGORITHMS[str(shape.direction)] if first and not half else 1,
            "inputDims": before,
            "inputStride": _strides(before),
            "outputDims": after,
            "outputStride": _strides(after),
            "filterDims": shape.filter,
            "padA": shape.each_side("padding"),
            "filterStrideA": shape.each_side("stride"),
            "dilationA": shape.each_side("dilation"),
            "inputType": 2 if half else 0,
            "tensorOp": half,
            "arrayLength": 2,
            "convType": 0,
            "mode": 1,
        }
    )


def _strides(sides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(sides[index + 1 :]) for index in range(len(sides)))
