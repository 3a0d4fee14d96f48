"""Tell from the kernel's accounting how much CPU time other programs took from a benchmark."""

import math
import os
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

# The time that a span may lose on one CPU: this share of it, and at least what the rounding of
# /proc/stat to 10 ms can fake. Both grow with the root of the count of CPUs.
_TOLERATED_SHARE, _TOLERATED_SECONDS = 0.04, 0.015


@dataclass
class Account:
    """The kernel's counters at one moment, in seconds."""

    time: float
    unused: float = 0.0
    """The time in which the CPUs were idle or served interrupts, which may be our own devices'."""
    stolen: float = 0.0
    """The time in which a hypervisor ran other machines on them."""
    used: dict[int, float] = field(default_factory=dict)
    """The CPU time of each of our processes, with the children that it has reaped."""
    waited: dict[int, float] = field(default_factory=dict)
    """How long each of our threads was ready to run, and had no CPU."""


def disturbance_between(before: Account, after: Account, cpus: int) -> float:
    """Return the time lost to neighbours, over the most that is tolerated.

    Our threads also wait for each other. So a wait counts only as far as other programs ran.
    """
    span, stolen = after.time - before.time, after.stolen - before.stolen
    ours = _rise(before.used, after.used)
    theirs = max(cpus * span - (after.unused - before.unused) - stolen - ours, 0.0)
    our_share = ours / (ours + theirs) if ours else 0.0
    lost = min(_rise(before.waited, after.waited), theirs) + our_share * stolen
    return lost / (math.sqrt(cpus) * max(_TOLERATED_SHARE * span, _TOLERATED_SECONDS))


def _rise(before: dict[int, float], after: dict[int, float]) -> float:
    return sum(max(value - before.get(key, 0.0), 0.0) for key, value in after.items())


class Neighbours:
    """Watches these CPUs. All but `root` and the processes below it are neighbours."""

    def __init__(self, root: int, cpus: Collection[int]) -> None:
        self._root, self._cpus = psutil.Process(root), {f"cpu{number}" for number in cpus}
        self._ours: list[psutil.Process] = []

    def start(self) -> None:
        self._ours = self._ours or self._list()
        self._before = self._account()

    def disturbance(self) -> float:
        if (found := self._since_start()) <= 1:
            return found
        # Listing is slow on a large host, and matters only if the neighbour is a new child of ours.
        listed, self._ours = self._ours, self._list()
        return found if set(self._ours) <= set(listed) else self._since_start()

    def _since_start(self) -> float:
        return disturbance_between(self._before, self._account(), len(self._cpus))

    def _list(self) -> list[psutil.Process]:
        return [self._root, *self._root.children(recursive=True)]

    def _account(self) -> Account:
        account, tick = Account(time.monotonic()), 1 / os.sysconf("SC_CLK_TCK")
        # Idle time is exact on a tickless kernel, where user and system time are only sampled.
        for name, *ticks in map(str.split, Path("/proc/stat").read_text().splitlines()):
            if name in self._cpus:
                account.unused += sum(map(int, ticks[3:7])) * tick
                account.stolen += int(ticks[7]) * tick
        for process in self._ours:
            with suppress(psutil.NoSuchProcess, OSError):
                times = process.cpu_times()
                reaped = times.children_user + times.children_system
                account.used[process.pid] = _cpu_seconds(process.pid) + reaped
        for process in self._ours:
            account.waited |= _waits(process.pid)
        return account


def _cpu_seconds(pid: int) -> float:
    """Read the clock that `clock_getcpuclockid` names, which unlike /proc is not rounded."""
    return time.clock_gettime(~pid << 3 | 2)


def _waits(pid: int) -> dict[int, float]:
    waits = {}
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                waits[int(thread.name)] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return waits
