"""Measure a group of targets in turns, so that the host's drift stays out of their ratios.

Each member is an ordinary job under its own guard, in any interpreter. Only one works at a time.
"""

import json
import os
import random
import shutil
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate, pairwise
from multiprocessing.connection import Connection
from statistics import fmean
from typing import Any

import psutil

from benchmill.machine import host
from benchmill.machine.lock import machine_lock, note_wait
from benchmill.machine.neighbours import Neighbours
from benchmill.results.files import write_text
from benchmill.results.samples import Blocks, Paired
from benchmill.runner import forkserver
from benchmill.runner.deadline import Deadline, activity_below
from benchmill.runner.lease import LEASED_GPU
from benchmill.runner.members import STAND_IN
from benchmill.runner.peer import LINK, TIMED_OUT_FILE
from benchmill.runner.processes import Process
from benchmill.spec.jobs import JOB_FILE, MeasureJob
from benchmill.timing.remeasuring import MAX_ATTEMPTS, DisturbanceWatch, Remeasurer, Unwatched
from benchmill.timing.stopping import USUAL_REPEATS

_STOP_SECONDS = 1.0
_USABLE_MEMORY = 0.8
_AWAKE = (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING)


class Member:
    """One job of a group. `message` is what it last reported, and is empty once it has ended."""

    def __init__(self, job: MeasureJob, python: str = sys.executable) -> None:
        self.job, self._python = job, python
        self.message: dict[str, Any] = {}
        self.rounds, self.seconds = 0, 0.0
        self.pairs: dict[str, list[Paired]] = {}
        """Each round's times beside the baseline's, by `Blocks.key`."""
        self.slots: dict[str, list[tuple[int, int]]] = {}
        """When each case's blocks ran in this round."""
        self.too_large: set[str] = set()
        """The cases that are out of memory even when it runs alone."""
        self.stands_in = job.folder.name == STAND_IN
        """It runs only for the others to be paired with, and leaves nothing."""
        self.dismissed = False
        """It was told to stop, and so has not failed."""

    @contextmanager
    def running(self, group_size: int, quiet: bool) -> Iterator[None]:
        write_text(self.job.folder / JOB_FILE, self.job.model_dump_json(indent=1))
        ours, theirs = socket.socketpair()
        with theirs:
            link = {LINK: f"{theirs.fileno()},{os.getpid()},{group_size}"}
            guard = Process(
                forkserver.python_for() if self._python == sys.executable else [self._python],
                "benchmill.runner.entry",
                [self.job.folder / JOB_FILE],
                os.environ | link,
                (None, 1, None if quiet or self.stands_in else 2),
                passed=[theirs.fileno()],
            )
        self._link = Connection(ours.detach())
        self.deadline = Deadline(self.job, partial(activity_below, guard.pid))
        try:
            yield
        except BaseException:
            guard.terminate()
            raise
        finally:
            guard.has_ended()
            self._link.close()
            if self.stands_in:
                shutil.rmtree(self.job.folder, ignore_errors=True)

    def at(self, *kinds: str) -> bool:
        return self.message.get("kind") in kinds

    def order(self, **order: Any) -> None:
        """Let it work until its next report."""
        self._signal(psutil.Process.resume)
        order |= {"to": self.message["kind"], "spent": self.deadline.spent}
        with suppress(OSError):
            self._link.send_bytes(json.dumps(order).encode())
        self.receive()

    def receive(self) -> None:
        if overdue := self.deadline.wait(self._link.poll):
            with suppress(OSError):
                write_text(self.job.scratch / TIMED_OUT_FILE, overdue.model_dump_json())
        try:
            self.message = json.loads(self._link.recv_bytes())
        except (EOFError, OSError):
            self.message = {}
        self._signal(_stop)  # Idle thread pools spin, and would slow the others.

    def _signal(self, send: Callable[[psutil.Process], None]) -> None:
        if "pid" in self.message:
            with suppress(psutil.NoSuchProcess):
                send(psutil.Process(self.message["pid"]))


def _stop(process: psutil.Process) -> None:
    """On a busy machine the signal takes a while. A thread in a driver's call stops only later."""
    process.suspend()
    deadline = time.monotonic() + _STOP_SECONDS
    while process.status() in _AWAKE and time.monotonic() < deadline:
        time.sleep(_STOP_SECONDS / 10_000)


Rule = Callable[[Sequence[Member]], dict[Member, str]]
"""Given the members that wait for a round, it returns those that are to stop, and why."""


def own_rules(members: Sequence[Member]) -> dict[Member, str]:
    """While others go on, so does a member that has its answer, within its budget: the first for
    as long as they need it, and the rest for the usual number of rounds."""
    reasons = {member: member.message["reason"] for member in members}
    if all(why or member.stands_in for member, why in reasons.items()):
        return {member: why or "repeats" for member, why in reasons.items()}
    going_on = [members[0], *(member for member in members if member.rounds < USUAL_REPEATS)]
    return {
        member: why
        for member, why in reasons.items()
        if why and not (why == "tolerance" and member in going_on)
    }


def take_turns(members: Sequence[Member], rule: Rule = own_rules, quiet: bool = False) -> None:
    """Measure the members. The first that works is the baseline. `quiet` hides their statuses."""
    with ExitStack() as held:
        if not (members[0].job.owns_nodes or LEASED_GPU in os.environ):
            purpose = f"measures the group of {members[0].job.folder}"
            held.enter_context(machine_lock(purpose, True, note_wait))
        # All imports end before anything is timed. More at once would use up the first's timeout.
        for first in range(0, len(members), at_once := host.usable_cpus()):
            for member in members[first : first + at_once]:
                held.enter_context(member.running(len(members), quiet))
            for member in members[first : first + at_once]:
                member.receive()
        for member in members:
            if member.at("setup"):
                member.order()
        group = _Group(members)
        while waiting := [member for member in members if member.at("round")]:
            stopping = {m: why for m, why in rule(waiting).items() if m.rounds or m.stands_in}
            for member, why in stopping.items():
                member.dismissed = True
                member.order(stop=why)
            if not stopping:
                group.run_round(waiting)


class _Group:
    def __init__(self, members: Sequence[Member]) -> None:
        self._random = random.Random(members[0].job.target.settings.seed)
        # On a GPU in the exclusive compute mode, whole processes take turns.
        self._alternates = all(m.job.alternates and not m.message.get("exclusive") for m in members)
        self._baseline: Member | None = None
        self._size = self._room = len(members)
        """`_room` is how many are loaded at once. At 1, whole processes take turns."""
        if (room := _fitting([member for member in members if member.at("round")])) is not None:
            self._room = room
        self._cases = 0

    def run_round(self, members: list[Member]) -> None:
        if self._baseline and not (self._baseline.message or self._baseline.dismissed):
            self._baseline = None  # It has failed, and the next member takes its place.
        baseline = self._baseline or members[0]
        others = [member for member in members if member is not baseline]
        step = self._room - 1 or self._size
        for start in range(0, max(len(others), 1), step):
            part = [m for m in (baseline, *others[start : start + step]) if m.at("round")]
            together = self._alternates and self._room > 1
            self._run(part, together)
            if together and len(part) > 1 and (short := _out_of_memory(part)):
                self._make_room(part, short)
                return
            self._keep(part, baseline if start else None)

    def _run(self, members: Sequence[Member], together: bool) -> None:
        for member in self._shuffled(members):
            member.slots = {}
            member.order(stop="", together=together)
        watch = _watch_over([member for member in members if member.at("ready")])
        while ready := [member for member in members if member.at("ready")]:
            case = min(ready, key=lambda member: member.message["index"]).message["case"]
            self._alternate([m for m in ready if m.message["case"] == case], case, watch)

    def _alternate(self, members: Sequence[Member], case: str, watch: DisturbanceWatch) -> None:
        """The first member has a block in every slot, and a slower one in only some of them."""
        self._cases += 1
        slot_count, blocks = members[0].message["blocks"], {}
        for member in members:
            count = min(member.message["blocks"], slot_count)
            slots = sorted(self._random.sample(range(slot_count), count))
            each, extra = divmod(member.message["calls"], count)
            blocks[member] = {slot: (n, each + (n < extra)) for n, slot in enumerate(slots)}
            member.slots[case] = [(self._cases, slot) for slot in slots]

        def run(slots: range) -> None:
            for slot in slots:
                for member in self._shuffled(members):
                    if slot in blocks[member] and member.message.get("case") == case:
                        number, calls = blocks[member][slot]
                        member.order(block=number, calls=calls)

        # Each stretch lasts about as long as a lone target's calls, and is measured again whole.
        count = min(len(members), slot_count)
        stretches = list(pairwise(slot_count * n // count for n in range(count + 1)))
        spare = [member.message["spare"] for member in members]
        counted = any(member.job.target.effort.counts_every_call for member in members)
        remeasurer = Remeasurer(watch, 0.0 if counted else sum(spare), time.monotonic_ns)
        for _ in range(MAX_ATTEMPTS):
            disturbances, seconds = [], []
            for stretch in stretches:
                remeasurer.run(partial(run, range(*stretch)))
                disturbances.append(remeasurer.disturbance)
                seconds.append(remeasurer.seconds)
            # A member whose calls got much faster had not ended its warm-up.
            if not (any(m.message.get("fell") for m in members) and remeasurer.spend(sum(seconds))):
                break
        disturbance = fmean(disturbances, seconds)
        for member in members:
            if member.at("block"):
                member.order(calls=0, remeasured=remeasurer.remeasured, disturbance=disturbance)

    def _make_room(self, members: Sequence[Member], short: Sequence[Member]) -> None:
        """Drop a round that ran out of memory, and find out whether the others were the cause."""
        for member in members:
            if member.at("ended"):
                member.order(keep=member.message["failed"] and member not in short, pairs={})
        for member in (member for member in short if member.at("round")):
            expected = set(member.message["oom"])
            self._run([member], together=False)
            if member.at("ended"):
                member.too_large |= set(member.message["oom"])
                member.order(keep=member.message["failed"], pairs={})
                if expected - member.too_large:
                    self._room = min(self._room, (len(members) + 1) // 2)

    def _keep(self, members: Sequence[Member], measured: Member | None) -> None:
        """`measured` is a baseline that has had its repeat of this round already."""
        ended = [member for member in members if member.at("ended")]
        self._baseline = self._baseline or next((m for m in ended if m.message["blocks"]), None)
        baseline = self._baseline if self._baseline in ended else None
        pairs = {member: _pairs(member, baseline) if baseline else {} for member in ended}
        for member in ended:
            keep = member is not measured or member.message["failed"]
            member.rounds += keep
            member.seconds += member.message["seconds"]
            for key, pair in pairs[member].items():
                member.pairs.setdefault(key, []).append(pair)
            saved = {key: pair.model_dump() for key, pair in pairs[member].items()}
            member.order(keep=keep, pairs=saved, split=self._room < self._size)

    def _shuffled(self, members: Sequence[Member]) -> list[Member]:
        return self._random.sample(members, len(members))


def _fitting(members: Sequence[Member]) -> int | None:
    """Return how many can be loaded at once, by what their checks took, unless all can."""
    sizes = [member.message["bytes"] for member in members]
    free = _USABLE_MEMORY * host.free_bytes()
    totals = accumulate([*sizes[:1], *sorted(sizes[1:], reverse=True)])
    room = max(sum(total <= free for total in totals), 1)
    return room if room < len(members) else None


def _watch_over(ready: Sequence[Member]) -> DisturbanceWatch:
    if not ready or ready[0].job.device != "cpu":
        return Unwatched()
    cpus: set[int] = set()
    for member in ready:
        with suppress(OSError):
            cpus |= os.sched_getaffinity(member.message["pid"])
    return Neighbours(os.getpid(), cpus or os.sched_getaffinity(0))


def _out_of_memory(members: Sequence[Member]) -> list[Member]:
    return [m for m in members if m.at("ended") and set(m.message["oom"]) - m.too_large]


def _pairs(member: Member, baseline: Member) -> dict[str, Paired]:
    """Put each of a member's blocks beside the baseline's block of the same slot."""
    pairs = {}
    for key in member.message["blocks"].keys() & baseline.message["blocks"].keys():
        own, other = (Blocks.model_validate(m.message["blocks"][key]) for m in (member, baseline))
        mine, theirs = (m.slots.get(Blocks.case_of(key), [(0, 0)]) for m in (member, baseline))
        if set(mine) <= set(theirs):
            pairs[key] = Paired(
                against=baseline.job.target.name,
                own=own,
                baseline=None if member is baseline else other.only(map(theirs.index, mine)),
            )
    return pairs
