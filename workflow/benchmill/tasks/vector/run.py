"""`vector`: a vector times a scalar, into another. Past the caches, this is the speed of memory."""

import math
from contextlib import ExitStack
from functools import partial

import torch

from benchmill.results.samples import Findings
from benchmill.spec.cases import case_name
from benchmill.tasks.operands import LIMITS, TYPES, random
from benchmill.tasks.sweep import PAST_CACHE, Bench, Case, Operation, Sweep
from benchmill.tasks.vector.spec import VectorSettings

_SCALAR = 1.2
_FIRST_SIZE = 2**16
# The operand repeats after this many elements. It is prime, so a wrong address bit shows.
_PERIOD = 65521


def default_sizes(width: int, last_cache: int) -> list[int]:
    """Two sizes are past the cache, so that it shows whether the speed has levelled off."""
    sizes = [_FIRST_SIZE]
    while 2 * width * sizes[-1] < PAST_CACHE * last_cache:
        sizes.append(sizes[-1] * 4)
    return [*sizes, sizes[-1] * 2]


def sweep(settings: VectorSettings, bench: Bench) -> Sweep:
    width = TYPES[settings.precision].itemsize
    sizes = [settings.size] if settings.size else default_sizes(width, bench.last_cache)
    build = partial(_build, bench, settings.precision)
    return Sweep([Case(case_name(size=n), partial(build, n), 2 * width * n) for n in sizes])


def _build(bench: Bench, precision: str, size: int, _: ExitStack) -> Operation:
    # Drawing and checking each element by itself would take far longer than the timed calls.
    period = min(size, _PERIOD)
    pattern = random((period,), precision, bench.device.place)
    x = pattern.repeat(math.ceil(size / period))[:size]
    out = torch.empty_like(x)
    call = partial(torch.mul, x, _SCALAR, out=out)

    def check() -> float:
        out.zero_()
        call()
        whole = size - size % period
        rows = out[:whole].view(-1, period)
        found = torch.cat([rows.amin(0), rows.amax(0), out[whole:]])
        expected = (pattern.double() * _SCALAR).repeat(3)[: len(found)]
        return float((found - expected).abs().max())

    moved = x.nbytes + out.nbytes
    findings = bench.compute_in(precision) | Findings(
        flags=bench.cache_flags(moved), evidence={"last_cache_bytes": bench.last_cache}
    )
    work = {"flops": float(size), "bandwidth": moved}
    return Operation(
        call, work, check, LIMITS[precision], lambda: out, findings=findings, exact=True
    )
