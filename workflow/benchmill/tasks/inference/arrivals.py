"""One trial of the `server` scenario: MLPerf LoadGen sends Poisson arrivals at one rate."""

import json
import math
import queue
import random
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlperf_loadgen as loadgen

from benchmill.results.status import TargetError
from benchmill.timing.intervals import nearest_rank
from benchmill.timing.loop import Loop

Submit = Callable[[int], Future[Any]]
"""Given a sample's number, it queues that request, or raises `queue.Full`."""
Serve = Callable[[Future[Any]], object]
"""It has the calling thread until the future that it is given is done."""

# LoadGen draws the samples' numbers below this, and each server takes them modulo its own count.
_NUMBERS = 2**16


class Latencies(NamedTuple):
    ns: list[int]
    """Of a trial that ended early, those of the queries that were answered until then."""
    held: bool


class OneWorker:
    """Answers in turn on the thread that calls `serve`, where the model's session was opened."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._waiting = loop, queue.SimpleQueue[Future[Any] | None]()

    def submit(self, number: int) -> Future[Any]:
        self._waiting.put(future := Future[Any]())
        return future

    def serve(self, until: Future[Any]) -> None:
        loop = self._loop
        until.add_done_callback(lambda _: self._waiting.put(None))
        with loop.mode():
            while future := self._waiting.get():
                if future.set_running_or_notify_cancel():
                    try:
                        loop.stage()
                        loop.call()
                        future.set_result(loop.synchronize())
                    except Exception as error:  # The trial raises it, once LoadGen has ended.
                        future.set_exception(error)


def one_at_a_time(submit: Submit, queries: int, bound_ns: float, serve: Serve) -> Latencies:
    """A trial with no queue and no idle time. What misses the bound here does so at any rate."""

    def ask() -> Latencies:
        latencies, allowed = list[int](), _allowed_late(queries)
        for number in random.Random(0).choices(range(_NUMBERS), k=queries):
            start = time.perf_counter_ns()
            submit(number).result()
            latencies.append(time.perf_counter_ns() - start)
            if (allowed := allowed - (latencies[-1] > bound_ns)) < 0:
                break
        return Latencies(latencies, held=allowed >= 0)

    with ThreadPoolExecutor(1) as thread:
        serve(asking := thread.submit(ask))
        return asking.result()


def _allowed_late(queries: int) -> int:
    return queries - math.ceil(0.99 * queries)


class Arrivals:
    """A trial ends as soon as so many queries were late that its p99 must miss the bound."""

    def __init__(self, submit: Submit, rate: float, queries: int, bound_ns: float) -> None:
        self._submit, self._rate, self._queries, self._bound_ns = submit, rate, queries, bound_ns
        self._allowed = _allowed_late(queries)
        self._own: list[int] = []
        """Latencies from the time of sending, which is no earlier than the scheduled one."""
        self._late: list[int] = []
        self._errors: list[BaseException] = []
        self._open: set[Future[Any]] = set()
        self._unsent: list[int] = []
        self._missed = False

    def run(self, seed: int, folder: Path, serve: Serve) -> Latencies:
        with ThreadPoolExecutor(1) as thread:
            serve(test := thread.submit(self._test, seed, folder))
            test.result()
        if self._errors:
            raise self._errors[0]
        if self._missed or len(self._own) < self._queries:
            return Latencies(self._own, held=False)
        # Line by line, since LoadGen leaves quotes unescaped in some of its other events.
        lines = (folder / "mlperf_log_trace.json").read_text(errors="replace").splitlines()
        events = (json.loads(x.rstrip(",")) for x in lines if x.startswith('{"name":"Sample"'))
        scheduled = [event["args"]["complete_ns"] for event in events if "args" in event]
        if len(scheduled) < self._queries:
            raise TargetError(f"LoadGen reported {len(scheduled)} of {self._queries} queries")
        return Latencies(scheduled, nearest_rank(scheduled, 99) <= self._bound_ns)

    def _test(self, seed: int, folder: Path) -> None:
        settings = loadgen.TestSettings()
        settings.scenario = loadgen.TestScenario.Server
        settings.mode = loadgen.TestMode.PerformanceOnly
        settings.server_target_qps = self._rate
        settings.server_target_latency_ns = 2**62  # We judge the latencies ourselves.
        settings.min_query_count, settings.min_duration_ms = self._queries, 0
        settings.schedule_rng_seed = settings.sample_index_rng_seed = seed
        # LoadGen stops when so many have no answer. Far fewer arrive within the bound.
        if math.isfinite(within := self._rate * self._bound_ns / 1e9):
            most = within + 5 * math.sqrt(within) + self._allowed + 2
            settings.server_max_async_queries = math.ceil(most)
        log = loadgen.LogSettings()
        log.log_output.outdir = str(folder)
        log.log_output.copy_summary_to_stdout = False
        log.log_mode = loadgen.LoggingMode.EndOfTestOnly
        log.enable_trace = True  # The only place where it reports single queries.
        system = loadgen.ConstructSUT(self._send, self._flush)
        library = loadgen.ConstructQSL(_NUMBERS, _NUMBERS, lambda _: None, lambda _: None)
        try:
            # The last argument keeps it from obeying an audit.config in the working folder.
            loadgen.StartTestWithLogSettings(system, library, settings, log, str(folder / "none"))
        finally:
            loadgen.DestroyQSL(library)
            loadgen.DestroySUT(system)

    def _send(self, arrived: list[Any]) -> None:
        for query in arrived:
            start = time.perf_counter_ns()
            try:
                future = None if self._missed else self._submit(query.index)
            except Exception as error:  # LoadGen would wait for ever for a query left unanswered.
                self._missed, future = True, None
                self._errors += [] if isinstance(error, queue.Full) else [error]
            if future is None:
                self._unsent.append(query.id)
                continue
            self._open.add(future)
            future.add_done_callback(partial(self._done, query.id, start))

    def _done(self, query: int, start: int, future: Future[Any]) -> None:
        self._open.discard(future)
        if not future.cancelled():
            self._own.append(latency := time.perf_counter_ns() - start)
            if latency > self._bound_ns:
                self._late.append(latency)
            if error := future.exception():
                self._errors.append(error)
            if error or len(self._late) > self._allowed:
                self._missed = True
        loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query, 0, 0)])

    def _flush(self) -> None:
        """LoadGen has sent its last query."""
        for future in self._open.copy() if self._missed else ():
            future.cancel()
        if self._unsent:
            responses = [loadgen.QuerySampleResponse(query, 0, 0) for query in self._unsent]
            loadgen.QuerySamplesComplete(responses)
