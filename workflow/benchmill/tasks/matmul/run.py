"""`matmul`: one large matmul, in each precision."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from timeit import timeit
from typing import Any

import torch

from benchmill.machine import host
from benchmill.results.samples import Findings
from benchmill.spec.cases import case_name
from benchmill.tasks.matmul.spec import MatmulSettings
from benchmill.tasks.micro import matmul_bytes
from benchmill.tasks.operands import LIMITS, matmul_error, random
from benchmill.tasks.sweep import Bench, Case, Operation, Sweep

_SIZES = (128, 512, 2048, 8192, 16384)
_TRIAL_SIDE, _TRIALS, _MIN_GAIN = 768, 5, 1.1
_RESULT_TYPES = {"int8": torch.int32, "fp8": torch.bfloat16}
# Sums keep about 14 bits, which costs up to 2% at k = 4,096 (DeepSeek-V3's report). The check takes
# the worst row, which is about four times the typical one.
_FAST_ACCUMULATION_LIMIT = 0.25


def sweep(settings: MatmulSettings, bench: Bench) -> Sweep:
    if settings.m and settings.n and settings.k:
        sides = settings.m, settings.n, settings.k
        shapes = {case_name(m=settings.m, n=settings.n, k=settings.k): sides}
    else:
        usual = _SIZES if bench.gpu else _SIZES[: 2 if _emulated(bench, settings.precision) else 3]
        sizes = (settings.size,) if settings.size else usual
        shapes = {case_name(size=size): (size, size, size) for size in sizes}
    cases = []
    for name, shape in shapes.items():
        needed = matmul_bytes(*shape, settings.precision)
        cases.append(Case(name, partial(_build, bench, settings, *shape), needed))
    return Sweep(cases)


def _emulated(bench: Bench, precision: str) -> bool:
    """Torch then runs a plain loop, tens of times slower than its fp32."""
    if precision == "int8":
        return bench.gpu is None and "avx512_vnni" not in host.cpu_features()
    return bench.gpu is None and not host.cpu_computes_in(precision)


def _build(
    bench: Bench, settings: MatmulSettings, m: int, n: int, k: int, _: ExitStack
) -> Operation:
    precision, fast = settings.precision, settings.fast_accumulation
    findings, place = bench.compute_in(precision), bench.device.place
    findings |= Findings(flags=["emulated"] if _emulated(bench, precision) else [])
    a = random((m, k), precision, place, settings.fp8_format)
    # cuBLAS runs 8-bit matmuls on tensor cores only if the second matrix is column-major.
    eight_bit = precision in _RESULT_TYPES
    b = random((n, k), precision, place).T if eight_bit else random((k, n), precision, place)
    out = torch.empty((m, n), dtype=_RESULT_TYPES.get(precision, a.dtype), device=place)
    call: Callable[[], object]
    if precision == "int8":
        call = partial(torch._int_mm, a, b, out=out)
    elif precision == "fp8":
        one = torch.ones((), device=place)
        call = partial(
            torch._scaled_mm, a, b, one, one, out_dtype=out.dtype, use_fast_accum=fast, out=out
        )
    else:
        call = partial(torch.mm, a, b, out=out)
    if bench.gpu is None and precision == "fp32" and not bench.burn_in:
        library = _fastest_library(a[:_TRIAL_SIDE, :_TRIAL_SIDE], b[:_TRIAL_SIDE, :_TRIAL_SIDE])
        findings |= Findings(evidence={"library": library})
        call = _cpu_calls(a, b, out)[library]
    operation = checked_matmul(call, a, b, out, precision, findings)
    return replace(operation, limit=_FAST_ACCUMULATION_LIMIT) if fast else operation


def _cpu_calls(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> dict[str, Callable[[], Any]]:
    """Return a call for each library in torch that multiplies fp32 matrices on a CPU."""
    calls: dict[str, Callable[[], Any]] = {"BLAS": partial(torch.mm, a, b, out=out)}
    if torch.backends.mkldnn.is_available():
        linear, weight = torch.ops.mkldnn._linear_pointwise, b.T.contiguous()
        # It allocates its result, which `out` takes over without a copy.
        calls["oneDNN"] = lambda: out.set_(linear(a, weight, None, "none", [], ""))
    return calls


def _fastest_library(a: torch.Tensor, b: torch.Tensor) -> str:
    """MKL leaves out AVX-512 on AMD's CPUs, where the models' own kernels are twice as fast."""
    calls = _cpu_calls(a.contiguous(), b.contiguous(), torch.empty(len(a), b.shape[1]))
    times = [{name: timeit(call, number=1) for name, call in calls.items()} for _ in range(_TRIALS)]
    best = {name: min(each[name] for each in times) for name in calls}
    # A near tie always goes to the same one, so that the repeats of a target agree.
    return min(best, key=lambda name: best[name] * (1 if name == "BLAS" else _MIN_GAIN))


def checked_matmul(
    call: Callable[[], object],
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    precision: str,
    findings: Findings,
) -> Operation:
    """The operation in which `call` writes `a` times `b` to `out`."""

    def check() -> float:
        out.zero_()
        call()
        return matmul_error(a, b, out)

    # A complex multiply-add is four real ones.
    flops = (8 if out.is_complex() else 2) * out.numel() * a.shape[-1]
    return Operation(
        call, {"flops": flops}, check, LIMITS[precision], lambda: out, findings=findings, exact=True
    )
