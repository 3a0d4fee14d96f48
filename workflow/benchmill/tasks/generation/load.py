"""Put a load on a server: users who each wait for their reply, Poisson arrivals, or a trace.

Requests before and after the timed ones keep the load up, so that all timed ones meet it in full.
"""

import asyncio
import math
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import perf_counter_ns

from benchmill.tasks.generation.stream import Reply

Ask = Callable[[int | None, bool], Awaitable[Reply]]
"""Sends a request, which counts from the time given, or else from now. True is a timed one."""
GiveUp = Callable[[Reply], bool]
"""It is shown each timed reply, and says whether there is no point in sending more."""

_MIN_TIMED, _MIN_ARRIVALS = 4, 16
_LAG_INTERVAL_NS = 5_000_000
_RESOLUTION = 0.05


@dataclass(frozen=True)
class Extent:
    """How long a load lasts. The counts are over all users."""

    seconds: float
    lone_ns: int
    """The latency of a request on the idle server."""
    requests: int | None = None
    """Timed requests, in place of as many as start within `seconds`."""
    warmups: int | None = None


@dataclass
class Load:
    """What happened under one load."""

    replies: list[Reply] = field(default_factory=list)
    timed: list[Reply] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    """For each timed request, the requests a second that it stands for."""
    window: tuple[int, int] | None = None
    """Under arrivals, the time in which the timed requests were scheduled."""
    kept_up: float | None = None
    """For a trace, the time that its schedule takes over the time that the server took."""
    lags_ns: list[int] = field(default_factory=list)
    """How late the client's event loop woke, each time that it was tested."""


async def closed_loop(ask: Ask, users: int, extent: Extent, give_up: GiveUp | None = None) -> Load:
    """Each user sends a request as soon as their last one has ended."""
    warmups = 1 if extent.warmups is None else math.ceil(extent.warmups / users)
    quota = math.ceil((extent.requests or _MIN_TIMED) / users)
    seconds = 0 if extent.requests else extent.seconds
    load, unfinished = Load(), set(range(users))

    async def request(timed: bool = False) -> Reply:
        load.replies.append(reply := await ask(None, timed))
        if reply.error and not reply.finished:  # Or refusals, being quick, would drown the rest.
            await _sleep_until(reply.sent + extent.lone_ns)
        return reply

    async def user(number: int) -> None:
        if warmups:  # Users who start together stay in step, and all prefill at once.
            await asyncio.sleep(number / users * extent.lone_ns / 1e9)
        for _ in range(warmups):
            await request()
        start, own = perf_counter_ns(), list[Reply]()
        while len(own) < quota or perf_counter_ns() - start < seconds * 1e9:
            own.append(await request(True))
            if give_up and give_up(own[-1]):
                break
        load.timed += own
        load.weights += [1e9 / (perf_counter_ns() - start)] * len(own)
        unfinished.remove(number)
        while unfinished and warmups:
            await request()

    async with _watching_lag(load):
        await asyncio.gather(*map(user, range(users)))
    return load


class _Sender:
    """Sends requests on a schedule, whatever the server does, until it gives up."""

    def __init__(self, give_up: GiveUp | None) -> None:
        self._give_up, self._given_up = give_up, False

    async def send(
        self, due: Iterable[tuple[int, Ask]], timed: bool, until: Callable[[], bool] = bool
    ) -> list[asyncio.Future[Reply]]:
        def go_on() -> bool:
            return not (self._given_up or until())

        sent: list[asyncio.Future[Reply]] = []
        for time, ask in due:
            await _sleep_until(time, go_on)
            if not go_on():
                break
            sent.append(asyncio.ensure_future(self._request(ask, time, timed)))
            await asyncio.sleep(0)  # It must not wait for the prompts of the rest of its burst.
        return sent

    async def _request(self, ask: Ask, time: int, timed: bool) -> Reply:
        reply = await ask(time, timed)
        self._given_up |= bool(timed and self._give_up and self._give_up(reply))
        return reply


async def arrivals(
    ask: Ask, rate: float, extent: Extent, seed: int, give_up: GiveUp | None = None
) -> Load:
    """Requests arrive at random, and count from their schedule."""
    count = extent.requests or max(math.ceil(rate * extent.seconds), _MIN_ARRIVALS)
    warmups = (
        math.ceil(2 * rate * extent.lone_ns / 1e9) if extent.warmups is None else extent.warmups
    )
    chance, load, sender = random.Random(seed), Load(), _Sender(give_up)

    def due(start: int, count: int) -> list[tuple[int, Ask]]:
        # Given their count, Poisson arrivals are uniform. So each round has exactly the rate.
        offsets = sorted(chance.uniform(0, count / rate) for _ in range(count))
        return [(start + round(offset * 1e9), ask) for offset in offsets]

    async with _watching_lag(load):
        begin = perf_counter_ns()
        start, end = (begin + round(n / rate * 1e9) for n in (warmups, warmups + count))
        schedule = due(start, count)  # Drawn first, so that a seed has the same bursts at any rate.
        before = await sender.send(due(begin, warmups), False)
        timed = asyncio.gather(*await sender.send(schedule, True))
        later = due(end, max(count, warmups) if warmups else 0)
        after = await sender.send(later, False, timed.done)
        load.timed = await timed
        load.replies = [*await asyncio.gather(*before), *load.timed, *await asyncio.gather(*after)]
    load.window, load.weights = (start, end), [rate / count] * len(load.timed)
    return load


async def replay(requests: Iterable[tuple[float, Ask]], give_up: GiveUp | None = None) -> Load:
    """Send each request so many seconds after the start. All are timed."""
    load = Load()
    async with _watching_lag(load):
        start = perf_counter_ns()
        due = ((start + round(seconds * 1e9), ask) for seconds, ask in requests)
        load.replies = load.timed = await asyncio.gather(*await _Sender(give_up).send(due, True))
    span = max(reply.ended for reply in load.timed) - start
    load.weights = [1e9 / span] * len(load.timed)
    load.kept_up = (load.timed[-1].sent - start) / span
    return load


async def most_held(
    holds: Callable[[int], Awaitable[bool]],
    limit: int,
    first: int = 1,
    within: float = 0.0,
    factor: float = 2.0,
) -> int:
    """Bracket the highest load that holds, then bisect. Return 0 if not even 1 is held.

    The first step from `first` is by `factor`, and the steps grow until they double or halve.
    """
    held, missed, resolution = 0, None, 1 + max(within, _RESOLUTION)
    load, factor = min(first, limit), max(factor, resolution)
    while True:
        if await holds(load):
            held = load
        else:
            missed = load
        if held == limit or (missed and missed <= max(held + 1, held * resolution)):
            return held
        if missed is None:
            load = min(max(int(held * factor), held + 1), limit)
        elif held:
            load = math.ceil((held + missed) / 2)
        else:
            load = min(math.ceil(missed / factor), missed - 1)
        factor = min(factor**2, 2)


async def _sleep_until(time_ns: int, go_on: Callable[[], bool] = lambda: True) -> None:
    while (left := time_ns - perf_counter_ns()) > 0 and go_on():
        await asyncio.sleep(min(left / 1e9, 0.1))


@asynccontextmanager
async def _watching_lag(load: Load) -> AsyncIterator[None]:
    async def watch() -> None:
        due = perf_counter_ns()
        while True:
            due += _LAG_INTERVAL_NS  # On a fixed schedule, so that a long stall counts many times.
            await _sleep_until(due)
            load.lags_ns.append(perf_counter_ns() - due)

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
