"""Time a served model under one load, or search for the most users or arrivals that it holds."""

import asyncio
import gc
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

from benchmill.machine.cuda_probe import list_gpus
from benchmill.machine.gpus import Gpu
from benchmill.results.samples import CaseSamples, Energy, Findings
from benchmill.results.status import TargetError
from benchmill.runner.drivers.closed_loop import Round
from benchmill.runner.servers import StartedServer, started
from benchmill.spec.endpoint import LOOPBACK, PORT
from benchmill.tasks.generation import replies, served, served_check
from benchmill.tasks.generation.client import RATE_LIMITED
from benchmill.tasks.generation.load import (
    Ask,
    Extent,
    GiveUp,
    Load,
    arrivals,
    closed_loop,
    most_held,
    replay,
)
from benchmill.tasks.generation.served import Server
from benchmill.tasks.generation.served_check import Probe, ProbeTotals
from benchmill.tasks.generation.spec import MAX_USERS, MIN_TRIAL_REQUESTS
from benchmill.tasks.generation.stream import Reply
from benchmill.timing.rate_search import MAX_LOAD
from benchmill.timing.stopping import USUAL_REPEATS

# A search tries several loads, and each gets this part of the time that a fixed load would.
_TRIAL_SHARE = 0.5
# Any one request may fail. So many in a row, with no other load, mean that the server is down.
_ATTEMPTS = 3
# The search for a rate starts at one request for each lone latency, and goes by this part of that.
_RATE_STEPS = 32
# A queue takes time to grow, so a trial lasts at least so many lone latencies.
_MIN_TRIAL_LATENCIES = 8
# Shorter trials only choose where the search starts, to within this share.
_ROUGH_REQUESTS, _ROUGH_LATENCIES, _ROUGH_RESOLUTION = 8, 4, 0.25
# Under so many requests for each lone latency, most of a trial is spent waiting for an arrival.
_MOSTLY_IDLE = 0.4


class _LoadResult(NamedTuple):
    case: CaseSamples
    probes: Sequence[Probe] = ()


def run_round(turn: Round) -> dict[str, CaseSamples]:
    job, gpus = turn.job, list[Gpu]()
    (model, settings), tally = served.parts(job), ProbeTotals.read(job.scratch)
    assert model.endpoint
    endpoint = model.endpoint
    if endpoint.command:
        if job.device == "cuda":
            gpus += list_gpus().usable[: None if job.target.gpus == "all" else job.target.gpus]

        def command(port: int) -> list[str]:
            return endpoint.command_with({**(settings.serve_args or {}), PORT: port})

        assert endpoint.folder
        with started(job, command, endpoint.folder, gpus, served.log_filter(job)) as process:
            case, probes = _measure(turn, process, tally)
    else:
        case, probes = _measure(turn, None, tally)
    if model.reference and probes:  # By now the server has left its GPUs.
        from benchmill.tasks.generation.served_reference import score

        gpu = gpus[0].index if len(gpus) == 1 else None
        scored = list(score(model.reference, probes, settings.api, gpu, turn.threads))
        limit = job.target.effort.max_error or served_check.LIMITS[settings.precision]
        case.findings |= served_check.judge_scores(scored, limit, tally)
    loaded = case.findings.metrics.get("peak_concurrency", 0) > 1
    if (model.reference or loaded) and not (tally.tokens or tally.compared):
        case.findings.flags.append("unchecked-output")
    tally.save(job.scratch)
    return {"": case}


def _measure(turn: Round, process: StartedServer | None, tally: ProbeTotals) -> _LoadResult:
    """Return the case, and the probes that are left for a reference."""
    url = f"http://{LOOPBACK}:{process.port}/v1" if process else ""
    server, has_reference = Server(turn.job, url, turn.number), served.parts(turn.job)[0].reference

    async def measure() -> _LoadResult:
        async with server.client:
            began = time.time()
            case, probes = await _Loads(turn, server, process).run()
            case.started, case.ended = began, time.time()
            turn.seconds = case.ended - began
            if process:
                case.findings.metrics["load_time"] = process.load_seconds
                if memory := process.memory_mib():
                    case.findings.metrics["peak_memory"] = memory
            if case.findings.metrics.get("peak_concurrency", 0) > 1:
                others = [x for x in probes if not (has_reference and x.is_plain)]
                ask = partial(server.client.generate_patiently, **server.dialect.greedy)
                case.findings |= await served_check.compare_with_idle(others, ask, tally)
            return _LoadResult(case, [probe for probe in probes if probe.is_plain])

    gc.freeze()  # A collection that went through the user's file would stall the client.
    try:
        return asyncio.run(measure())
    finally:
        if server.own_prompts:
            server.own_prompts.save()


class _Loads:
    """The loads of one repeat."""

    def __init__(self, turn: Round, server: Server, process: StartedServer | None) -> None:
        self._server, self._settings, self._process = server, server.settings, process
        self._target, self._seed = turn.job.target, server.settings.seed + turn.number
        self._energy: Energy | None = None

    async def run(self) -> _LoadResult:
        effort, settings = self._target.effort, self._settings
        share = effort.budget / effort.repeats_or(USUAL_REPEATS)
        extent = Extent(share / 2, await self._lone_ns(), effort.steps, effort.warmup_steps)
        brief = replace(extent, seconds=_TRIAL_SHARE * extent.seconds)
        if settings.concurrency == "search":
            trial = partial(self._users, extent=brief)
            return await self._search(trial, "users", 1, settings.max_concurrency)
        if settings.request_rate == "search":
            return await self._highest_rate(brief)
        if settings.concurrency:
            load = await self._users(settings.concurrency, extent)
        else:
            load = await self._arrivals(settings.request_rate, extent)
        _require_a_reply(load)
        return self._measured(load)

    async def _users(self, users: float, extent: Extent) -> Load:
        return await self._under(closed_loop(self._server.ask, round(users), extent))

    async def _arrivals(
        self, rate: float | None, extent: Extent, give_up: GiveUp | None = None
    ) -> Load:
        if self._settings.trace:
            return await self._under(replay(self._server.traced(extent.requests, rate), give_up))
        assert rate
        return await self._under(arrivals(self._server.ask, rate, extent, self._seed, give_up))

    async def _highest_rate(self, extent: Extent) -> _LoadResult:
        """A full trial at a low rate is slow, so short ones find about where the bounds break."""
        extent = replace(extent, lone_ns=await self._lone_ns())  # The first met a cold server.
        lone, smoke = extent.lone_ns / 1e9, self._target.smoke
        step = 1 / lone / _RATE_STEPS
        most = _RATE_STEPS if smoke else math.ceil(MAX_USERS / step)
        for_percentile = round(100 / (100 - self._settings.percentile or 1))
        least = extent.requests or max(for_percentile, MIN_TRIAL_REQUESTS)
        seconds = max(_MIN_TRIAL_LATENCIES * lone, 0 if extent.requests else extent.seconds)
        alone: Load | None = None

        async def holds_briefly(steps: int) -> bool:
            if steps * step * lone < _MOSTLY_IDLE:  # That is left to `trial`.
                return True
            count = max(_ROUGH_REQUESTS, math.ceil(_ROUGH_LATENCIES * steps / _RATE_STEPS))
            short, give_up = replace(extent, requests=count), self._giving_up(count)
            # A few requests of a trace may be one burst, so these are always Poisson arrivals.
            loading = arrivals(self._server.ask, steps * step, short, self._seed, give_up)
            return self._holds(await self._under(loading))

        async def trial(rate: float) -> Load:
            nonlocal alone
            count = least if smoke else max(least, math.ceil(rate * seconds))
            full = replace(extent, requests=count)
            if rate * lone < _MOSTLY_IDLE:  # If requests miss one at a time, they do at any rate.
                one_user = partial(closed_loop, self._asking(count), 1, replace(full, warmups=0))
                alone = alone or await self._under(one_user(self._giving_up(count)))
                if not self._holds(alone):
                    return alone
            return await self._arrivals(rate, full, self._giving_up(count))

        near = _RATE_STEPS
        if not smoke:
            near = await most_held(holds_briefly, most, near, _ROUGH_RESOLUTION)
        # So few requests cannot tell closer rates apart.
        within = 0.5 / math.sqrt(extent.requests) if extent.requests else 0.0
        how = {"first": near or 1, "within": within, "factor": 1 + _ROUGH_RESOLUTION}
        found = await self._search(trial, "throughput", step, most, **how)
        if found.case.rate:
            await self._keep_to_capacity(found.case, found.case.rate, extent)
        return found

    def _giving_up(self, count: int) -> GiveUp:
        """A trial of `count` requests ends once too many have missed the bounds."""
        missed = 0

        def give_up(reply: Reply) -> bool:
            nonlocal missed
            missed += not self._is_good(reply)
            return 100 * (count - missed) < self._settings.percentile * count

        return give_up

    async def _keep_to_capacity(self, case: CaseSamples, rate: float, extent: Extent) -> None:
        """A trial can end before a slowly growing queue breaks the bounds. So the rate must also be
        under what the server completes with as many requests always in flight as it had at most."""
        metrics, count = case.findings.metrics, len(case.series["calls"].values)
        ask = self._asking(count)
        full = replace(extent, requests=count, warmups=None)
        load = await self._under(closed_loop(ask, int(metrics["peak_concurrency"]), full))
        _require_a_reply(load)
        done = sum(x for reply, x in zip(load.timed, load.weights, strict=True) if not reply.error)
        case.rate = min(rate, MAX_LOAD * done)
        case.findings.evidence["completed_rate"] = done
        settled = {"overloaded", *["still-rising"] * (case.rate < rate)}
        case.findings.flags = [flag for flag in case.findings.flags if flag not in settled]
        metrics["goodput"] *= case.rate / rate
        metrics["token_throughput"] = case.rate * metrics["output_tokens"]

    def _asking(self, count: int) -> Ask:
        """Send the traffic's requests with no schedule. Of a trace, `count` go round and round."""
        if not self._settings.trace:
            return self._server.ask
        requests = chain.from_iterable(self._server.traced(count, 1) for _ in repeat(None))

        async def ask(scheduled: int | None, timed: bool) -> Reply:
            return await next(requests)[1](scheduled, timed)

        return ask

    async def _under(self, loading: Awaitable[Load]) -> Load:
        server, joules = self._server, self._process.joules if self._process else lambda: None
        server.begin_load()
        before, start = joules(), time.perf_counter()
        load = await loading
        after, seconds = joules(), time.perf_counter() - start
        for reply in load.replies:  # Each reply is tokenised whole, and only now.
            if server.count_tokens and not reply.counted_tokens:
                reply.retokenized = server.count_tokens("".join(reply.pieces))
        tokens = sum(reply.tokens for reply in load.replies)
        if before is not None and after is not None and tokens:
            self._energy = Energy(joules=after - before, seconds=seconds, calls=tokens)
        # A server that died must not pass for one that only refused too high a load.
        if first := next((reply.error for reply in load.replies if reply.error), None):
            await self._lone_ns(f"the server stopped answering. First, {first}; then, ")
        return load

    async def _search(
        self,
        trial: Callable[[float], Awaitable[Load]],
        metric: str,
        step: float,
        most: int,
        **how: Any,
    ) -> _LoadResult:
        """Try loads of so many `step`s, in the order of `most_held`, to which `how` goes.

        The case is that of the highest that held. Where none did, it is that of the lightest, and
        its rate is 0.
        """
        best, trials, flags = _LoadResult(CaseSamples()), [], set()

        async def holds(steps: int) -> bool:
            nonlocal best
            load = await trial(steps * step)
            if steps == 1:
                _require_a_reply(load)
            good, held = sum(map(self._is_good, load.timed)), self._holds(load)
            found = {metric: steps * step, "requests": len(load.timed), "good": good, "held": held}
            trials.append({**found, "error": replies.failure_of(load.replies)})
            if held or steps == 1:
                best = self._measured(load)
            if not held:  # The client may be what broke the bounds.
                flags.update(replies.client_flags(load))
            if steps == 1 and not held:
                lightest = "one user" if metric == "users" else f"{step:.3g} requests/s"
                best.case.reason = f"not even {lightest} is held: {_why_not(load, good)}"
            return held

        steps = await most_held(holds, most, **how)
        best.case.rate, best.case.work[metric] = steps * step, 1
        flags |= {"still-rising"} if steps == most else set()
        best.case.findings |= Findings(flags=sorted(flags), evidence={"trials": trials})
        return best

    def _holds(self, load: Load) -> bool:
        good = sum(map(self._is_good, load.timed))
        failed = sum(bool(reply.error) for reply in load.replies) / len(load.replies)
        return (
            100 * good >= self._settings.percentile * len(load.timed)
            and failed <= self._settings.max_error_rate
            and (self._target.smoke or not replies.is_overloaded(load, beyond_chance=True))
        )

    def _is_good(self, reply: Reply) -> bool:
        """A smoke run on a slow server must still go through the search."""
        return not reply.error if self._target.smoke else replies.is_good(reply, self._settings)

    def _measured(self, load: Load) -> _LoadResult:
        case = replies.case_of(load, self._settings, self._server.dialect)
        case.findings.metrics["peak_concurrency"] = self._server.client.peak_in_flight
        case.energy = self._energy
        return _LoadResult(case, self._server.probes)

    async def _lone_ns(self, context: str = "") -> int:
        """Return the latency of a request with no other load, or raise if the server is down."""
        for _ in range(_ATTEMPTS):
            if not (reply := await self._server.ask_patiently()).error:
                return reply.latency
            if reply.status == RATE_LIMITED:
                raise TargetError(
                    f"the server's rate limit outlasts `stall_timeout`: {reply.error}"
                )
        raise TargetError(context + reply.error)


def _require_a_reply(load: Load) -> None:
    if all(reply.error for reply in load.timed):
        raise TargetError(f"every request failed: {replies.failure_of(load.timed)}")


def _why_not(load: Load, good: int) -> str:
    answered = [reply for reply in load.timed if not reply.error]
    ttft, tpot = max(x.ttft for x in answered) / 1e6, max(x.tpot_at_most for x in answered) / 1e6
    failure = replies.failure_of(load.replies)
    return (
        f"{good} of {len(load.timed)} requests met the bounds, with TTFT up to {ttft:.4g} ms and "
        f"TPOT up to {tpot:.4g} ms{failure and f'; {failure}'}"
    )
