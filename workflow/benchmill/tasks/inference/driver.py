"""The `server` scenario: search for the highest rate of Poisson arrivals that holds the bound."""

import os
import time
from collections import deque
from concurrent.futures import Future
from functools import cache
from typing import Any, cast

import numpy as np

from benchmill.results.samples import CaseSamples, Series, Trial
from benchmill.runner.deadline import pulsing
from benchmill.runner.drivers.closed_loop import Round
from benchmill.runner.drivers.workload import Loaded, inspect, load, time_workload
from benchmill.runtimes.pipeline import MAX_QUEUE
from benchmill.tasks.inference.arrivals import Arrivals, OneWorker, Serve, Submit, one_at_a_time
from benchmill.tasks.inference.raw import RawInference
from benchmill.tasks.inference.spec import InferenceSettings
from benchmill.timing import rate_search
from benchmill.timing.intervals import MIN_SAMPLES, nearest_rank
from benchmill.timing.loop import Loop

__all__ = ["inspect", "run_round"]

# A pipeline's capacity is timed for so long, with so many batches waiting for each stream.
_SATURATED_SECONDS, _BATCHES_WAITING = 0.5, 4
_SINGLE_CALLS = 20
# Below this share of the capacity, a trial mostly waits for its next arrival.
_MOSTLY_IDLE = 0.3


class _NoRate(Exception):
    """No rate of arrivals holds the bound. Its arguments are why, and the least p99 in ns."""


def run_round(turn: Round) -> dict[str, CaseSamples]:
    """A round in which no rate holds counts as a rate of 0, and keeps the reason."""
    loaded = load(turn)
    case = _time_singly(turn, loaded)
    alone_ns, case.series, case.energy = case.series["calls"].values, {}, None
    start = time.perf_counter()
    try:
        with pulsing(turn.job, loaded.loop) as loop:
            case.rate, latencies = _serve(turn, loaded, loop, alone_ns, case.trials)
        case.series = {"calls": Series.of(latencies)}
    except _NoRate as error:
        case.rate, case.reason = 0.0, error.args[0]
        case.findings.metrics["latency_p99"] = error.args[1] / 1e6
    turn.seconds += time.perf_counter() - start
    case.ended = time.time()
    case.findings.metrics |= loaded.workload.check()
    if isinstance(raw := loaded.workload, RawInference) and not turn.gpu:
        # A runtime keeps kernels for each shape, and only the trials have met most of them.
        case.findings.metrics.pop("peak_memory", None)
        loaded.measure_peak(turn, case, raw.heaviest_call)
    return {"": case}


def _time_singly(turn: Round, loaded: Loaded) -> CaseSamples:
    """These calls only guide the search, so few will do where `steps` counts a trial's queries."""
    job, effort = turn.job, turn.job.target.effort
    few = effort.model_copy(update={"steps": effort.steps and min(effort.steps, _SINGLE_CALLS)})
    turn.job = job.model_copy(update={"target": job.target.model_copy(update={"effort": few})})
    try:
        return time_workload(turn, loaded)
    finally:
        turn.job = job


def _serve(
    turn: Round, loaded: Loaded, loop: Loop, alone_ns: list[int], trials: list[Trial]
) -> tuple[float, list[int]]:
    """Return the highest rate that held the bound, and its latencies. Fill in `trials`."""
    job, settings = turn.job, cast("InferenceSettings", turn.job.target.settings)
    effort, bound_ms = job.target.effort, settings.max_latency or 0
    # A smoke run on a slow machine must still reach LoadGen.
    bound_ns = float("inf") if job.target.smoke else bound_ms * 1e6
    if (alone := nearest_rank(alone_ns, 50)) > bound_ns:
        why = f"no rate holds max_latency: {bound_ms:g} ms, since one call takes"
        raise _NoRate(f"{why} {alone / 1e6:.3g} ms", nearest_rank(alone_ns, 99))
    deadline = time.perf_counter() + rate_search.allowed_seconds(effort)
    (folder := job.scratch / f"loadgen-{os.getpid()}").mkdir()
    worker, most = OneWorker(loop), rate_search.capacity(alone_ns)
    submit: Submit = worker.submit
    serve: Serve = worker.serve
    if isinstance(raw := loaded.workload, RawInference):
        serve = Future.result

        def submit(number: int) -> Future[Any]:
            loop.stage()  # It shows that the job is alive.
            return raw.submit(number)

        waiting = _BATCHES_WAITING * settings.batch_size * settings.streams
        seconds = 0 if job.target.smoke else _SATURATED_SECONDS
        # The first of these meets each size of batch for the first time.
        most = max(_saturated(submit, waiting, seconds) for _ in range(2))
    latencies: dict[float, list[int]] = {}

    @cache
    def require_held_alone(queries: int) -> None:
        if not (found := one_at_a_time(submit, queries, bound_ns, serve)).held:
            p99 = nearest_rank(found.ns, 99)
            why = f"no rate holds max_latency: {bound_ms:g} ms; even one query at a time,"
            raise _NoRate(f"{why} p99 was {p99 / 1e6:.3g} ms", p99)

    def holds(rate: float, queries: int = effort.steps or 0) -> bool:
        if rate < _MOSTLY_IDLE * most and not any(trial.held for trial in trials):
            require_held_alone(effort.steps or MIN_SAMPLES[99])
        # Each trial has arrivals of its own, or one lucky schedule would decide them all.
        seed = settings.seed + 1000 * turn.number + len(trials)
        latencies[rate], held = Arrivals(submit, rate, queries, bound_ns).run(seed, folder, serve)
        trials.append(Trial(rate=rate, p99_ns=int(nearest_rank(latencies[rate], 99)), held=held))
        return held

    def out_of_time() -> bool:
        return time.perf_counter() > deadline

    # The guess is for one worker of the same capacity. The rest of a request's time is a delay.
    service_ns = np.multiply(alone_ns, min(rate_search.capacity(alone_ns) / most, 1))
    guess = rate_search.first_guess(service_ns.tolist(), bound_ns - alone + np.median(service_ns))
    if effort.steps:
        rate = rate_search.highest_rate(holds, guess, most, out_of_time)
    else:
        rate = rate_search.lasting_rate(holds, guess, most, bound_ms / 1000, out_of_time)
    if rate is None:
        raise _NoRate(
            f"no rate holds max_latency: {bound_ms:g} ms; even at {trials[-1].rate:.3g} queries a "
            f"second, p99 was {trials[-1].p99_ns / 1e6:.3g} ms",
            trials[-1].p99_ns,
        )
    return rate, latencies[rate]


def _saturated(submit: Submit, waiting: int, seconds: float) -> float:
    """Return the requests that a pipeline answers each second, when its queue is never empty."""
    futures, sent, start = deque[Future[Any]](), 0, time.perf_counter()
    while sent < 2 * waiting or time.perf_counter() < start + seconds:
        futures.append(submit(sent))
        sent += 1
        if len(futures) >= min(waiting, MAX_QUEUE):
            futures.popleft().result()
    for future in futures:
        future.result()
    return sent / (time.perf_counter() - start)
