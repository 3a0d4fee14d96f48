"""Time the cases of a micro-benchmark, one after another. Each can fail alone."""

import gc
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TypeVar, cast

import torch

from benchmill.machine import host, ranks
from benchmill.machine.device import Device, open_device
from benchmill.results.outcome import Outcome
from benchmill.results.samples import CaseSamples
from benchmill.results.status import Invalid, Status, TargetError
from benchmill.runner import failures
from benchmill.runner.drivers.burn_in import OutputWatch
from benchmill.runner.drivers.closed_loop import Round, time_case
from benchmill.runner.synced import RankSyncedLoop
from benchmill.spec.settings import Effort
from benchmill.tasks.micro import Micro
from benchmill.tasks.running import run_module
from benchmill.tasks.sweep import Bench, Case, Operation, Sweep
from benchmill.timing.loop import Loop, nothing

T = TypeVar("T")

_USABLE_MEMORY = 0.8


class _CaseEnded(Exception):
    """All ranks know that the case is over, so the sweep can go on."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def run_round(turn: Round) -> dict[str, CaseSamples]:
    job, device = turn.job, open_device(turn.gpu)
    settings, effort = cast(Micro, job.target.settings), job.target.effort
    torch.manual_seed(settings.seed + ranks.rank())
    bench = Bench.of(device, turn.gpu, job.target.smoke, burn_in=effort.duration > 0)
    sweep: Sweep = run_module(job).sweep(settings, bench)
    if not (count := len(sweep.cases)) == len({case.name for case in sweep.cases}) > 0:
        raise TargetError("a sweep needs at least one case, and a different name for each")
    each = {"budget": effort.budget / count, "duration": effort.duration / count}
    timer = _CaseTimer(turn, settings, effort.model_copy(update=each), device)
    cases = {}
    for number, case in enumerate(sweep.cases):
        turn.case = case.name
        torch.manual_seed(settings.seed + ranks.rank())  # A case that failed shifts no operands.
        cases[case.name] = timer.run(case, number)
        gc.collect()
        device.reset_peak_memory()  # This gives the last case's memory back.
    if all(case.series for case in cases.values()):
        metrics = sweep.metrics({name: case.call_ns for name, case in cases.items()})
        cases.setdefault("", CaseSamples()).findings.metrics |= metrics
    return {**cases, "": cases.get("", CaseSamples())}


class _CaseTimer:
    def __init__(self, turn: Round, settings: Micro, effort: Effort, device: Device) -> None:
        self._turn, self._settings, self._effort, self._device = turn, settings, effort, device

    def run(self, case: Case, number: int) -> CaseSamples:
        try:
            with ExitStack() as cleanup:
                _on_all_ranks(partial(self._require_room, case))
                operation = _on_all_ranks(partial(case.build, cleanup))
                return self._time(operation, number)
        except _CaseEnded as ended:
            outcome = ended.outcome
        except Exception as error:
            if ranks.count() > 1:  # The others may be waiting for this one, so all must end.
                raise
            outcome = _outcome_of(error)
        return CaseSamples(status=outcome.status, reason=outcome.reason)

    def _require_room(self, case: Case) -> None:
        """The kernel grants more memory than there is, and then kills the whole sweep."""
        on_host = case.host_bytes + (case.bytes if self._device.place.type == "cpu" else 0)
        needed = on_host * self._settings.launch.per_node
        if needed > _USABLE_MEMORY * (free := host.free_bytes()):
            raise MemoryError(f"it takes {needed / 2**30:,.1f} GiB, of {free / 2**30:,.1f} free")

    def _time(self, operation: Operation, number: int) -> CaseSamples:
        effort, device = self._effort, self._device
        wait = operation.synchronize or device.synchronize
        stopwatch = device.stopwatch() if operation.by_events else None
        single = Loop(operation.call, operation.stage, nothing, wait, stopwatch)
        # Every process checks its last result. The first also does so before it spends any time.
        if operation.check and (effort.duration or not self._turn.number):
            self._check(operation)
        elif operation.check:
            single.run(1)  # This takes the tuning of kernels out of the budget.
        watch = OutputWatch(operation, self._limit(operation)) if effort.duration else None
        start = time.perf_counter()
        count = self._calls_per_step(single)
        step = self._step(operation.call, count)
        self._turn.seconds += time.perf_counter() - start
        loop = replace(single, call=step, after=watch.look if watch else nothing)
        case = time_case(self._turn, loop, effort, device.span, number)
        if watch:
            _on_all_ranks(watch.require_steady)
        case.findings, case.calls_per_step = operation.findings, count
        if watch and operation.exact and ranks.count() == 1:
            case.findings.texts |= watch.signature(self._turn.job)
        if operation.check:
            case.findings.metrics["output_error"] = self._check(operation)
        if operation.by_events:
            case.series = {"calls": case.series["device"], "host": case.series["calls"]}
        metrics = self._settings.metrics
        has_time = any(metrics[name].better == "lower" for name in operation.work.keys() & metrics)
        case.work = operation.work if has_time else operation.work | {"latency_mean": 1}
        return case

    def _step(self, call: Callable[[], object], count: int) -> Callable[[], object]:
        def in_a_row() -> None:
            for _ in range(count):
                call()

        step = call if count == 1 else in_a_row
        return self._device.capture(step) if self._turn.gpu and self._settings.captures else step

    def _calls_per_step(self, single: Loop) -> int:
        counted = self._effort.steps is not None or self._effort.warmup_steps is not None
        if self._settings.calls_per_step or counted:
            return self._settings.calls_per_step or 1
        count, least = 1, self._settings.min_step_ms * 1e6
        while True:
            loop = RankSyncedLoop.over(replace(single, call=self._step(single.call, count)))
            took = loop.run(1).host_ns[0]
            # A second look, since one stall would end the search too soon.
            if took >= 100 * least or (took >= least and loop.run(1).host_ns[0] >= least):
                return count
            count *= 2

    def _limit(self, operation: Operation) -> float:
        return self._effort.max_error or operation.limit

    def _check(self, operation: Operation) -> float:
        assert operation.check
        error, limit = operation.check(), self._limit(operation)

        def judge() -> None:
            if not error <= limit:
                raise Invalid(f"the result is wrong: its error is {error:.3g}, over {limit:g}")

        _on_all_ranks(judge)
        return max(ranks.gather(error))


def _on_all_ranks(action: Callable[[], T]) -> T:
    """Do something that involves no other rank. If it fails on one, the case ends on all."""
    outcome = None
    try:
        result = action()
    except Exception as error:
        outcome = _outcome_of(error)
    for rank, failure in enumerate(ranks.gather(outcome)):
        if failure:
            who = f"rank {rank}: " if ranks.count() > 1 else ""
            raise _CaseEnded(Outcome(status=failure.status, reason=who + failure.reason))
    return result


def _outcome_of(error: Exception) -> Outcome:
    outcome = failures.from_exception(error, smaller="size")
    if outcome.status == Status.FAILED and not isinstance(error, TargetError):
        traceback.print_exception(error)
    return outcome
