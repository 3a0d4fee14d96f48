"""The `server` scenario: MLPerf LoadGen sends Poisson arrivals, and one worker answers in turn."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import mlperf_loadgen as loadgen

from benchmill.results.samples import CaseSamples, Series, Trial
from benchmill.results.status import TargetError
from benchmill.runner.deadline import pulsing
from benchmill.runner.drivers.closed_loop import Round
from benchmill.runner.drivers.workload import inspect, load, time_workload
from benchmill.tasks.inference.spec import InferenceSettings
from benchmill.timing import rate_search
from benchmill.timing.intervals import MIN_SAMPLES, nearest_rank
from benchmill.timing.loop import Loop
from benchmill.timing.stopping import MIN_REPEATS

__all__ = ["inspect", "run_round"]


class _NoRate(Exception):
    """No rate of arrivals holds the bound."""


def run_round(turn: Round) -> dict[str, CaseSamples]:
    """A round in which no rate holds counts as a rate of 0, and keeps the reason."""
    loaded = load(turn)
    case = time_workload(turn, loaded)
    service_ns, case.series, case.energy = case.series["calls"].values, {}, None
    start = time.perf_counter()
    try:
        with pulsing(turn.job, loaded.loop) as loop, loaded.loop.mode():
            case.rate, latencies = _serve(turn, loop, service_ns, case.trials)
        case.series = {"calls": Series.of(latencies)}
    except _NoRate as error:
        case.rate, case.reason = 0.0, str(error)
    turn.seconds += time.perf_counter() - start
    case.ended = time.time()
    case.findings.metrics |= loaded.workload.check()
    return {"": case}


def _serve(
    turn: Round, loop: Loop, service_ns: list[int], trials: list[Trial]
) -> tuple[float, list[int]]:
    """Return the highest rate that held the bound, and its latencies. Fill in `trials`."""
    job, settings = turn.job, cast("InferenceSettings", turn.job.target.settings)
    effort, bound_ms = job.target.effort, settings.max_latency or 0
    seed = settings.seed + turn.number
    # A smoke run on a slow machine must still reach LoadGen.
    bound_ns = float("inf") if job.target.smoke else bound_ms * 1e6
    if (alone := nearest_rank(service_ns, 50)) > bound_ns:
        raise _NoRate(
            f"no rate holds max_latency: {bound_ms:g} ms, since one call takes {alone / 1e6:.3g} ms"
        )
    deadline = time.perf_counter() + effort.budget / (
        MIN_REPEATS if effort.repeats == "auto" else effort.repeats
    )
    folder = job.scratch / f"loadgen-{os.getpid()}"
    folder.mkdir()
    latencies: dict[float, list[int]] = {}

    def holds(rate: float) -> bool:
        latencies[rate] = _trial(loop, rate, effort.steps or MIN_SAMPLES[99], seed, folder)
        p99 = nearest_rank(latencies[rate], 99)
        trials.append(Trial(rate=rate, p99_ns=int(p99), held=p99 <= bound_ns))
        return trials[-1].held

    rate = rate_search.highest_rate(
        holds,
        rate_search.first_guess(service_ns, bound_ns),
        rate_search.capacity(service_ns),
        out_of_time=lambda: time.perf_counter() > deadline,
    )
    if rate is None:
        raise _NoRate(
            f"no rate holds max_latency: {bound_ms:g} ms; even at {trials[-1].rate:.3g} queries a "
            f"second, p99 was {trials[-1].p99_ns / 1e6:.3g} ms"
        )
    return rate, latencies[rate]


def _trial(loop: Loop, rate: float, queries: int, seed: int, folder: Path) -> list[int]:
    """Each query's latency in ns, counted from the time that it was scheduled to arrive."""
    errors: list[Exception] = []

    def attempt(*steps: Callable[[], object]) -> None:
        try:
            for step in () if errors else steps:
                step()
        except Exception as error:  # LoadGen would wait for ever for a query left unanswered.
            errors.append(error)

    def answer(arrived: list[Any]) -> None:
        for query in arrived:
            attempt(loop.stage, loop.call, loop.synchronize)
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query.id, 0, 0)])

    settings = loadgen.TestSettings()
    settings.scenario = loadgen.TestScenario.Server
    settings.mode = loadgen.TestMode.PerformanceOnly
    settings.server_target_qps = rate
    settings.server_target_latency_ns = 2**62  # We judge the latencies ourselves.
    settings.min_query_count = queries
    settings.min_duration_ms = 0
    settings.schedule_rng_seed = seed
    log = loadgen.LogSettings()
    log.log_output.outdir = str(folder)
    log.log_output.copy_summary_to_stdout = False
    log.log_mode = loadgen.LoggingMode.EndOfTestOnly
    log.enable_trace = True  # The only place where it reports single queries.

    system = loadgen.ConstructSUT(answer, lambda: None)
    library = loadgen.ConstructQSL(1, 1, lambda _: None, lambda _: None)
    try:
        # The last argument keeps it from obeying an audit.config in the working folder.
        loadgen.StartTestWithLogSettings(system, library, settings, log, str(folder / "none"))
    finally:
        loadgen.DestroyQSL(library)
        loadgen.DestroySUT(system)
    if errors:
        raise errors[0]
    # Line by line, since LoadGen leaves quotes unescaped in some of its other events.
    lines = (folder / "mlperf_log_trace.json").read_text(errors="replace").splitlines()
    events = [json.loads(line.rstrip(",")) for line in lines if line.startswith('{"name":"Sample"')]
    latencies = [event["args"]["complete_ns"] for event in events if "args" in event]
    if len(latencies) < queries:
        raise TargetError(f"LoadGen reported {len(latencies)} of {queries} queries")
    return latencies
