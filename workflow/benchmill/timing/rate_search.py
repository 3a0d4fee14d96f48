"""Find the highest arrival rate at which a server holds a bound on p99 latency."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from benchmill.spec.settings import Effort
from benchmill.timing.intervals import MIN_SAMPLES, nearest_rank
from benchmill.timing.stopping import MIN_REPEATS

# Shares of the server's capacity. Near 1 the queue grows without end, which a short trial cannot
# show. Below the least, one trial of a slow model would take hours.
MIN_LOAD = 0.01
MAX_LOAD = 0.95
RESOLUTION = 1.05
# A step too far down is costly, since a trial that holds runs to its end.
_FIRST_STEP, _LARGEST_STEP = 1.1, 1.6
# Past its time, the search still narrows a bracket that is wider than this.
_COARSEST = 1.25
# In a trial of so many times the bound, 5% more than the capacity builds a queue that misses it.
_BOUNDS_IN_A_TRIAL = 20
_MOST_QUERIES = 20_000
# Late queries come in bursts. At the true rate, there is one in about so many times the bound, so
# a shorter trial often holds a rate that is 5 to 10% too high. Where far more queries than these
# would arrive, p99 climbs so steeply with the rate that a short trial is right.
_BOUNDS_TO_CONFIRM, _MOST_TO_CONFIRM = 100, 5_000
_SIMULATED_QUERIES = 20_000
# What a search typically takes, in whole trials at its final rate. Those that miss end early.
_FEWEST_TRIALS, _MOST_TRIALS, _MOST_CONFIRMATIONS = 1.7, 3.5, 1.5
# Where so many queries arrive within the bound, the rate is near MAX_LOAD, and soon found.
_NEAR_CAPACITY = 30


def capacity(service_ns: Sequence[int]) -> float:
    return 1e9 / float(np.mean(service_ns))


def trial_queries(rate: float, bound_seconds: float) -> int:
    """Return enough queries for a p99, and to show a queue that keeps growing."""
    lasting = min(rate * bound_seconds * _BOUNDS_IN_A_TRIAL, _MOST_QUERIES)
    return max(MIN_SAMPLES[99], math.ceil(lasting))


def confirming_queries(rate: float, bound_seconds: float) -> int:
    """Return enough queries to meet the bursts that a trial misses, or 0 if a trial has them."""
    lasting = math.ceil(min(rate * bound_seconds * _BOUNDS_TO_CONFIRM, _MOST_TO_CONFIRM))
    return lasting if lasting > 1.5 * trial_queries(rate, bound_seconds) else 0


def search_seconds(rate: float, bound_seconds: float, effort: Effort, pipeline: bool) -> float:
    """Estimate the trials of one process's search that ends at this rate.

    The first guess is poor for a `pipeline`, whose search then takes many trials at any budget.
    """
    short = (effort.steps or trial_queries(rate, bound_seconds)) / rate
    long = 0 if effort.steps else confirming_queries(rate, bound_seconds) / rate
    if pipeline:
        return _MOST_TRIALS * short + _MOST_CONFIRMATIONS * long
    trials = min(max(allowed_seconds(effort) / short + 0.5, _FEWEST_TRIALS), _MOST_TRIALS)
    return (_FEWEST_TRIALS if rate * bound_seconds > _NEAR_CAPACITY else trials) * short + long


def allowed_seconds(effort: Effort) -> float:
    """Return the time after which one process's search settles for a coarser rate."""
    return effort.budget / effort.repeats_or(MIN_REPEATS)


def first_guess(service_ns: Sequence[int], bound_ns: float) -> float:
    """The rate that a simulated queue holds. It only saves trials: a real one has to confirm it."""
    random = np.random.default_rng(0)
    # One stray slow call among a few would otherwise send the search to its slowest trials.
    typical = np.minimum(service_ns, nearest_rank(service_ns, 90))
    service = random.choice(typical, _SIMULATED_QUERIES)
    gaps = random.exponential(1e9, _SIMULATED_QUERIES)
    low, high = MIN_LOAD * capacity(service_ns), MAX_LOAD * capacity(service_ns)
    for _ in range(16):
        rate = math.sqrt(low * high)
        drift = np.concatenate([[0.0], np.cumsum(service[:-1] - gaps[1:] / rate)])
        waits = drift - np.minimum.accumulate(drift)
        low, high = (rate, high) if nearest_rank(waits + service, 99) <= bound_ns else (low, rate)
    return low


def highest_rate(
    holds: Callable[[float], bool], guess: float, most: float, out_of_time: Callable[[], bool]
) -> float | None:
    """Bracket the rate, then bisect. `most` is the server's capacity.

    The search goes on past its time until a rate has held, near one that missed. It returns None
    if none holds.
    """
    floor, ceiling = MIN_LOAD * most, MAX_LOAD * most
    held: float | None = None
    missed: float | None = None
    rate, step = min(max(guess, floor), ceiling), _FIRST_STEP
    while True:
        if holds(rate):
            held = rate
        else:
            missed = rate
        if held is None:
            if rate <= floor:
                return None
            rate = max(rate / step, floor)
        elif held * RESOLUTION >= (missed or ceiling) or (
            out_of_time() and held * _COARSEST >= (missed or held)
        ):
            return held
        elif missed is None:
            rate = min(rate * step, ceiling)
        else:
            rate = math.sqrt(held * missed)
        step = min(step * step, _LARGEST_STEP)


def lasting_rate(
    holds: Callable[[float, int], bool],
    guess: float,
    most: float,
    bound_seconds: float,
    out_of_time: Callable[[], bool],
) -> float | None:
    """Search with short trials, then step down until a long one holds. `holds` takes its count."""

    def briefly(rate: float) -> bool:
        return holds(rate, trial_queries(rate, bound_seconds))

    rate, step = highest_rate(briefly, guess, most, out_of_time), RESOLUTION
    if rate is None or not confirming_queries(rate, bound_seconds):
        return rate
    while rate >= MIN_LOAD * most:
        count = confirming_queries(rate, bound_seconds) or trial_queries(rate, bound_seconds)
        if holds(rate, count):
            return rate
        rate, step = rate / step, min(step * RESOLUTION, _LARGEST_STEP)
    return None
