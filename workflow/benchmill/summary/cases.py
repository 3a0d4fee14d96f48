"""Compute each case's metrics from its rounds. docs/measuring.md gives the formulas."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from benchmill.results.samples import CaseSamples, Repeat, Series
from benchmill.results.status import Status
from benchmill.spec.metrics import Metric
from benchmill.timing.intervals import MIN_SAMPLES, Estimate, nearest_rank, pooled, student

_MS = 1e-6
_TAILS = ("latency_p99", "ttft_p99", "tpot_p99")
_LOADER_BOUND = 0.1
# The energy counter moves in steps of up to a tenth of a second.
_MIN_ENERGY_SECONDS = 5


@dataclass
class Summary:
    status: Status = Status.OK
    reason: str = ""
    estimates: dict[str, Estimate] = field(default_factory=dict)
    flags: set[str] = field(default_factory=set)
    texts: dict[str, str] = field(default_factory=dict)


def summarise_cases(repeats: Sequence[Repeat], metrics: Mapping[str, Metric]) -> dict[str, Summary]:
    """`metrics` are those that the task declares. The case with no name is the whole target."""
    cases = {
        name: _summarise([repeat.cases[name] for repeat in repeats], metrics)
        for name in repeats[0].cases
    }
    # A case with no calls of its own, such as an epoch, is as doubtful as the calls behind it.
    doubts = {flag for case in cases.values() for flag in case.flags}
    for name, case in repeats[0].cases.items():
        if case.status == Status.OK and not case.series and cases[name].estimates:
            cases[name].flags = doubts
    return cases


def _summarise(rounds: Sequence[CaseSamples], metrics: Mapping[str, Metric]) -> Summary:
    if ended := [case for case in rounds if case.status != Status.OK]:
        return _failure(ended, len(rounds))
    if all(case.rate == 0 for case in rounds):
        # The tails at the lightest load say how near it came.
        names = set.intersection(*({*case.findings.metrics} for case in rounds))
        tails = {x: student([c.findings.metrics[x] for c in rounds]) for x in names if x in _TAILS}
        return Summary(Status.FAILED, rounds[0].reason, tails)
    summary = Summary(flags={flag for case in rounds for flag in case.findings.flags})
    summary.texts = rounds[0].findings.texts.copy()
    if len({case.findings.texts.get("output_hash") for case in rounds}) > 1:
        return Summary(Status.INVALID, "the same inputs gave other bits in another process")
    estimates = summary.estimates
    for name in {name for case in rounds for name in case.findings.metrics}:
        values = [case.findings.metrics[name] for case in rounds if name in case.findings.metrics]
        if (combine := metrics.get(name, Metric()).combine) == "max":
            estimates[name] = Estimate(max(values))
        elif len(values) == len(rounds) or combine == "some":
            estimates[name] = student(values)
    if not (timed := [case for case in rounds if case.series]):
        return summary
    estimates |= _speeds(rounds, timed, metrics)
    if "latency_p50" in metrics:
        estimates |= _tail("latency", [case.series["calls"] for case in timed], metrics)
    for name in {name for case in timed for name in case.series if f"{name}_mean" in metrics}:
        series = [case.series[name] for case in timed if name in case.series]
        estimates |= {f"{name}_mean": _mean(series).times(_MS)} | _tail(name, series, metrics)
    if "first_call_time" in metrics:
        estimates["first_call_time"] = student([case.first_call_ns * _MS for case in rounds])
    if all("device" in case.series for case in timed) and "device_time" in metrics:
        estimates["device_time"] = _mean([case.series["device"] for case in timed]).times(_MS)
    if "energy" in metrics and (joules := _energy(timed)):
        estimates["energy"] = joules
    if "data_time" in estimates:
        waits, calls = [x.findings.metrics["data_time"] for x in timed], [x.calls for x in timed]
        rest = [max(x.call_ns * _MS - wait, 0.0) for x, wait in zip(timed, waits, strict=True)]
        estimates["data_time"] = waited = pooled(waits, calls)
        estimates["compute_time"] = pooled(rest, calls)
        if waited.value > _LOADER_BOUND * (waited.value + estimates["compute_time"].value):
            summary.flags.add("loader-bound")
    if remeasured := sum(case.remeasured for case in rounds):
        estimates["remeasured"] = Estimate(remeasured)
    spans = [max(case.series["calls"].total, 1) for case in timed]
    if fmean([case.disturbance for case in timed], spans) > 1:
        summary.flags.add("shared-device")
    if sum(not case.steady for case in rounds) > len(rounds) / 2:
        summary.flags.add("unsteady")
    return summary


def _failure(ended: Sequence[CaseSamples], rounds: int) -> Summary:
    final = (Status.OOM, Status.SKIPPED)
    worst = max(ended, key=lambda case: case.status not in final)
    if worst.status in final and len(ended) < rounds:  # It can run here, so this is no answer.
        return Summary(Status.FAILED, f"in {len(ended)} of {rounds} processes: {worst.reason}")
    return Summary(worst.status, worst.reason)


def _speeds(
    rounds: Sequence[CaseSamples], timed: Sequence[CaseSamples], metrics: Mapping[str, Metric]
) -> dict[str, Estimate]:
    """Turn the work of a call into times and rates. Under arrivals, the rate was searched for."""
    seconds = pooled([case.call_ns / 1e9 for case in timed], [case.calls for case in timed])
    served = [case.rate for case in rounds if case.rate is not None]
    calls = student(served) if served else seconds.rate(1)
    speeds = {}
    for name in (name for name in timed[0].work if all(name in case.work for case in timed)):
        # Processes that time other samples, such as shorter texts, do other work in a call.
        amounts = [case.work[name] for case in timed]
        amount = fmean(amounts, [x.calls for x in timed]) if len(set(amounts)) > 1 else amounts[0]
        metric = metrics.get(name, Metric())
        lower = metric.better == "lower"
        speed = seconds.times(1 / amount) if lower else calls.times(amount)
        speeds[name] = speed.times(1 / metric.scale)
    return speeds


def _tail(
    name: str, series: Sequence[Series], metrics: Mapping[str, Metric]
) -> dict[str, Estimate]:
    """Give a time such as `ttft` its percentiles and its maximum, where they are declared."""
    values = [each.values for each in series]
    tail = {f"{name}_p{p}": percentile(values, p) for p in MIN_SAMPLES if f"{name}_p{p}" in metrics}
    tail[f"{name}_max"] = Estimate(max(each.longest for each in series))
    return {key: time.times(_MS) for key, time in tail.items() if time and key in metrics}


def _energy(timed: Sequence[CaseSamples]) -> Estimate | None:
    energies = [case.energy for case in timed if case.energy and case.energy.joules > 0]
    if len(energies) < len(timed) or sum(x.seconds for x in energies) < _MIN_ENERGY_SECONDS:
        return None
    samples = timed[0].work.get("throughput", 1)
    each = [energy.joules / energy.calls / samples for energy in energies]
    return pooled(each, [energy.calls for energy in energies])


def _mean(series: Sequence[Series]) -> Estimate:
    return pooled([each.mean for each in series], [each.count for each in series])


def percentile(processes: Sequence[Sequence[float]], percent: int) -> Estimate | None:
    """Return a percentile of all single calls, or None if there are too few of them.

    One process seldom has enough calls for a tail of its own, so the interval is a jackknife:
    the spread of the percentile when each process in turn is left out.
    """
    arrays = [np.asarray(calls) for calls in processes]
    if sum(map(len, arrays)) < MIN_SAMPLES[percent]:
        return None
    value = nearest_rank(np.concatenate(arrays), percent)
    count = len(arrays)
    if count == 1:
        return Estimate(value)
    without = [
        nearest_rank(np.concatenate(arrays[:index] + arrays[index + 1 :]), percent)
        for index in range(count)
    ]
    jackknife = student(without).times(count - 1).half_width
    # Where processes differ by more than their calls do, the jackknife sees only the one or two
    # that lie next to the percentile. The spread of the processes' medians is then the floor.
    medians = student([float(np.median(calls)) for calls in arrays]).half_width
    return Estimate(value, max(jackknife or 0.0, medians or 0.0))
