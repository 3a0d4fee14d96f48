"""Statistics of two targets that took turns. The round is the unit of replication."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmill.results.samples import Blocks, Paired

# The precision of the normal prior on the effect, in standard deviations. Any value is valid; this
# one gives nearly the narrowest intervals from 5 to 30 rounds.
_PRIOR = 0.25
# A stall is a call that takes over this many times as long as its side's typical one.
_STALL_FACTORS = (2, 4, 8, 16, 32)
STALL_ALPHA = 0.01


def log_speedups(rounds: Sequence[Paired]) -> list[float]:
    """Return each round's median over its blocks, which a burst of other load hardly moves."""
    return [float(np.median(np.log(np.divide(old.ns, new.ns)))) for old, new in _sides(rounds)]


def mean_log_speedups(rounds: Sequence[Paired]) -> list[float]:
    """Return each round's ratio of mean times, in which stalls count in full."""
    return [math.log(old.mean_ns / new.mean_ns) for old, new in _sides(rounds)]


def sequential_half_width(values: Sequence[float], alpha: float) -> float:
    """Return the half-width of an interval for the mean that holds however often it is looked at.

    It inverts the t-test's mixture martingale (Lai 1976; Wang and Ramdas 2023).
    """
    count = len(values)
    shrunk = (count + _PRIOR) * (1 - (alpha**2 * _PRIOR / (count + _PRIOR)) ** (1 / count))
    if shrunk >= count:
        return math.inf
    return float(np.std(values)) * math.sqrt(shrunk / (count - shrunk))


def sequential_p_value(values: Sequence[float], mean: float) -> float:
    """Return the least `alpha` at which that interval leaves out `mean`."""
    errors, count = np.subtract(values, mean), len(values)
    if not (squares := float(errors @ errors)):
        return 1.0
    share = 1 - float(errors.sum()) ** 2 / ((count + _PRIOR) * squares)
    return min(1.0, math.sqrt((count + _PRIOR) / _PRIOR) * share ** (count / 2))


class Stalls(NamedTuple):
    """How many blocks of each side had a call of over `factor` times its typical one."""

    factor: int
    own: int
    baseline: int
    p_value: float
    """That of so many more stalls than the baseline's, corrected for the choice of `factor`."""


def stalls(rounds: Sequence[Paired]) -> Stalls:
    """Count blocks rather than calls, since the calls of one block meet the same disturbance."""
    from scipy.special import bdtrc  # It is slow to import.

    sides = list(zip(*_sides(rounds), strict=True))
    (old, old_time), (new, new_time) = map(_slowest_over_typical, sides)
    # A disturbance is likelier to hit the side that runs for longer.
    share = max(new_time / (old_time + new_time), 0.5)
    counts = []
    for factor in _STALL_FACTORS:
        own, other = int((new > factor).sum()), int((old > factor).sum())
        p_value = float(bdtrc(own - 1, own + other, share)) if own else 1.0
        counts.append(Stalls(factor, own, other, min(1.0, p_value * len(_STALL_FACTORS))))
    return min(counts, key=lambda count: (count.p_value, count.baseline - count.own, -count.factor))


def _slowest_over_typical(rounds: Sequence[Blocks]) -> tuple[np.ndarray, float]:
    """Return that ratio for each block, and the time that the blocks would take without stalls."""
    typical = float(np.median(np.concatenate([blocks.median_ns for blocks in rounds])))
    longest = np.concatenate([blocks.longest_ns for blocks in rounds])
    return longest / typical, typical * sum(sum(blocks.calls) for blocks in rounds)


def _sides(rounds: Sequence[Paired]) -> list[tuple[Blocks, Blocks]]:
    return [(pair.baseline, pair.own) for pair in rounds if pair.baseline]
