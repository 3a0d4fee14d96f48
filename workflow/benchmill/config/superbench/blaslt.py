"""SuperBench's cublaslt-gemm and hipblaslt-gemm."""

import math
import re
from collections.abc import Mapping
from itertools import islice, product
from typing import Any, Literal

from benchmill.config.document import Node
from benchmill.config.superbench.entry import Entry, Tool, timed_together
from benchmill.spec.values import Count, Index, Text
from benchmill.tasks.gemm_shapes.spec import GemmShape

_MAX_SHAPES = 1000
_RANGE = re.compile(r"([0-9]{1,9})(?::([0-9]{1,9})(?::([x+]?)([0-9]{1,9}))?)?")
_EIGHT_BIT: dict[str, dict[str, Any]] = {
    "int8": {"precision": "int8"},
    "fp8": {"precision": "fp8"},
    "fp8e4m3": {"precision": "fp8", "fast_accumulation": True},
    "fp8e5m2": {"precision": "fp8", "fast_accumulation": True, "fp8_format": "e5m2"},
}


class _BlasLt(Tool):
    shapes: tuple[Text, ...] = ("2048,2048,2048", "4096,4096,4096", "8192,8192,8192")
    batch: Text = "0"
    num_warmup: Index = 20
    num_steps: Count = 50


class _CublasLt(_BlasLt):
    in_types: tuple[
        Literal["fp64", "fp32", "fp16", "bf16", "fp8e4m3", "fp8e5m2", "fp4e2m1", "int8"], ...
    ] = ("fp8e4m3",)
    enable_autotune: bool = False
    num_warmup_autotune: Index = 20
    num_steps_autotune: Index = 50


class _HipblasLt(_BlasLt):
    in_types: tuple[Literal["fp32", "fp16", "bf16", "fp8"], ...] = ("fp16",)
    initialization: Literal["trig_float", "rand_int", "hpl"] = "rand_int"
    transA: Literal["N", "T", "C"] = "N"
    transB: Literal["N", "T", "C"] = "N"


def cublaslt(entry: Entry) -> None:
    given = entry.read(_CublasLt)
    entry.ignore(enable_autotune="torch takes the algorithm that cuBLASLt suggests first")
    for name in dict.fromkeys(given.in_types):
        if name == "fp4e2m1":
            entry.unsupported("benchmill has no fp4 matmul")
        else:  # SuperBench asks for TF32 when it multiplies in float32.
            precision = "tf32" if name == "fp32" and entry.mode.tf32 is not False else name
            _add_matmuls(entry, given, name, precision, {"trans_a": True}, unbatched=0)


def hipblaslt(entry: Entry) -> None:
    given = entry.read(_HipblasLt)
    entry.ignore(initialization="operands are always random")
    layout = {"trans_a": given.transA != "N", "trans_b": given.transB != "N"}
    for name in dict.fromkeys(given.in_types):
        _add_matmuls(entry, given, name, name, layout, unbatched=1)


def _add_matmuls(
    entry: Entry,
    given: _BlasLt,
    name: str,
    precision: str,
    layout: Mapping[str, bool],
    unbatched: int,
) -> None:
    """`unbatched` is the batch in the name of a matmul that has none."""
    keys = entry.mode.each_gpu() | timed_together(given.num_warmup, given.num_steps)
    metrics = {
        (batch, m, n, k): f"{name}_{batch or unbatched}_{m}_{n}_{k}_flops"
        for batch, m, n, k in _shapes(entry, given)
    }
    if precision in _EIGHT_BIT:
        if any(batch > 1 for batch, *_ in metrics):
            entry.unsupported(f"torch has no batched matmul in {name}")
        for batch, m, n, k in (shape for shape in metrics if shape[0] <= 1):
            # BLAS is column-major, so its m by n result is torch's n by m.
            sides = {"size": m} if m == n == k else {"m": n, "n": m, "k": k}
            record = {"names": "blaslt", "metric": metrics[batch, m, n, k]}
            entry.add({"task": "matmul"} | _EIGHT_BIT[precision] | sides | keys, record)
        return
    shapes, cases = [], {}
    for (batch, m, n, k), metric in metrics.items():
        shapes.append({"m": m, "n": n, "k": k, "batch": batch or 1, **layout})
        cases[GemmShape.model_validate(shapes[-1] | {"precision": precision}).case] = metric
    keys |= {"precision": precision, "cuda_graph": False, "shapes": shapes}
    entry.add({"task": "gemm-shapes"} | keys, {"names": "blaslt", "cases": cases})


def _shapes(entry: Entry, given: _BlasLt) -> list[tuple[int, ...]]:
    """Return each batch, m, n and k."""
    nodes = {key: entry.given.get(key, Node(None, entry.where)) for key in ("batch", "shapes")}
    batches, shapes = _numbers(given.batch, nodes["batch"]), list[tuple[int, ...]]()
    for text in given.shapes:
        sides = [_numbers(side, nodes["shapes"]) for side in text.split(",")]
        if len(sides) != 3 or not all(side[0] for side in sides):
            raise nodes["shapes"].error(f"a shape is three sides above 0, as m,n,k, and not {text}")
        if len(shapes) + math.prod(map(len, [batches, *sides])) > _MAX_SHAPES:
            raise nodes["shapes"].error(f"these are over {_MAX_SHAPES:,} shapes; split the entry")
        shapes += product(batches, *sides)
    return shapes


def _numbers(text: str, node: Node) -> list[int]:
    """Expand `start[:stop[:factor]]`. The factor is 2 by default, and `+N` is a step."""
    if not (match := _RANGE.fullmatch(text)):
        raise node.error(f"{text!r} is neither a number nor a range, such as 16:128:2 or 16:64:+16")
    start, stop, step = int(match[1]), int(match[2] or 0), int(match[4] or 2)
    if match[3] == "+" and step:
        return list(islice(range(start, max(start, stop) + 1, step), _MAX_SHAPES + 1))
    numbers = [start]
    while numbers[-1] < numbers[-1] * step <= stop:
        numbers.append(numbers[-1] * step)
    return numbers
