"""Time a served model under one load, or search for the most users that it holds."""

import asyncio
import time
from dataclasses import replace

from benchmill.results.samples import CaseSamples
from benchmill.results.status import TargetError
from benchmill.runner.drivers.closed_loop import Round
from benchmill.tasks.generation import replies
from benchmill.tasks.generation.client import RATE_LIMITED
from benchmill.tasks.generation.load import Extent, Load, arrivals, closed_loop, most_users
from benchmill.tasks.generation.served import Server
from benchmill.timing.stopping import USUAL_REPEATS

# A search tries several loads, and each gets this part of the time that a fixed load would.
_TRIAL_SHARE = 0.5
# Any one request may fail. So many in a row, with no other load, mean that the server is down.
_ATTEMPTS = 3


def run_round(turn: Round) -> dict[str, CaseSamples]:
    started, server = time.time(), Server(turn.job)
    try:
        case = asyncio.run(_round(turn, server))
    finally:
        if server.own_prompts:
            server.own_prompts.save()
    case.started, case.ended = started, time.time()
    turn.seconds = case.ended - started
    return {"": case}


async def _round(turn: Round, server: Server) -> CaseSamples:
    effort, settings = turn.job.target.effort, server.settings
    share = effort.budget / (USUAL_REPEATS if effort.repeats == "auto" else effort.repeats)
    async with server.client:
        extent = Extent(share / 2, await _lone_ns(server), effort.steps, effort.warmup_steps)
        if settings.concurrency == "search":
            return await _search(server, extent, turn.job.target.smoke)
        if settings.request_rate:
            seed = settings.seed + turn.number
            load = await arrivals(server.ask, settings.request_rate, extent, seed)
        else:
            load = await closed_loop(server.ask, settings.concurrency or 1, extent)
        await _require_alive(server, load)
        if all(reply.error for reply in load.timed):
            raise TargetError(f"every request failed: {replies.failure_of(load.timed)}")
        return _case_of(server, load)


async def _search(server: Server, extent: Extent, smoke: bool) -> CaseSamples:
    """The case is that of the highest load that held. Where none did, its rate is 0."""
    settings, extent = server.settings, replace(extent, seconds=_TRIAL_SHARE * extent.seconds)
    best, trials, flags = CaseSamples(), [], set()

    async def holds(users: int) -> bool:
        nonlocal best
        server.client.peak_in_flight = 0
        load = await closed_loop(server.ask, users, extent)
        await _require_alive(server, load)
        if all(reply.error for reply in load.timed) and users == 1:
            raise TargetError(f"every request failed: {replies.failure_of(load.timed)}")
        _count_tokens(server, load)
        # A smoke run on a slow server must still go through the search.
        good = sum(not x.error if smoke else replies.is_good(x, settings) for x in load.timed)
        failed = sum(bool(reply.error) for reply in load.replies) / len(load.replies)
        held = 100 * good >= settings.percentile * len(load.timed)
        held &= failed <= settings.max_error_rate
        trial = {"users": users, "requests": len(load.timed), "good": good, "held": held}
        trials.append({**trial, "error": replies.failure_of(load.replies)})
        if held:
            best = _case_of(server, load)
        else:  # The client may be what broke the bounds.
            flags.update(replies.client_flags(load))
        if users == 1 and not held:
            best.reason = _why_not_one(load, good)
        return held

    best.rate = await most_users(holds, settings.max_concurrency)
    best.work["users"] = 1
    if best.rate == settings.max_concurrency:
        flags.add("still-rising")
    best.findings.flags = sorted({*best.findings.flags, *flags})
    best.findings.evidence["trials"] = trials
    return best


def _why_not_one(load: Load, good: int) -> str:
    served = [reply for reply in load.timed if not reply.error]
    ttft, tpot = max(x.ttft for x in served) / 1e6, max(x.tpot_at_most for x in served) / 1e6
    failure = replies.failure_of(load.replies)
    return (
        f"not even one user is held: {good} of {len(load.timed)} requests met the bounds, with "
        f"TTFT up to {ttft:.4g} ms and TPOT up to {tpot:.4g} ms{failure and f'; {failure}'}"
    )


def _case_of(server: Server, load: Load) -> CaseSamples:
    _count_tokens(server, load)
    case = replies.case_of(load, server.settings, server.dialect)
    told = any(reply.cached_tokens is not None for reply in load.timed)
    if server.own_prompts and server.own_prompts.repeated and not told:
        case.findings.flags.append("unverified-cache")
    case.findings.metrics["peak_concurrency"] = server.client.peak_in_flight
    return case


def _count_tokens(server: Server, load: Load) -> None:
    """Tokenise each reply whole, and only once the load is over."""
    for reply in load.replies:
        if server.count_tokens and not (reply.counted_tokens or reply.retokenized):
            reply.retokenized = server.count_tokens("".join(reply.pieces))


async def _lone_ns(server: Server, context: str = "") -> int:
    """Return the latency of a request with no other load, or raise if the server is down."""
    for _ in range(_ATTEMPTS):
        if not (reply := await server.ask_patiently()).error:
            return reply.latency
        if reply.status == RATE_LIMITED:
            raise TargetError(f"the server's rate limit outlasts `stall_timeout`: {reply.error}")
    raise TargetError(context + reply.error)


async def _require_alive(server: Server, load: Load) -> None:
    """A server that died must not pass for one that only refused too high a load."""
    if first := next((reply.error for reply in load.replies if reply.error), None):
        await _lone_ns(server, f"the server stopped answering. First, {first}; then, ")
