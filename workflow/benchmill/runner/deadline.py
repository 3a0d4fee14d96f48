"""End a job that has used up its `timeout`, or that has hung."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import psutil

from benchmill.results.files import write_text
from benchmill.results.outcome import Outcome
from benchmill.results.status import Cause, Status
from benchmill.spec.jobs import HANG_SECONDS, Job, MeasureJob

if TYPE_CHECKING:
    from benchmill.timing.loop import Loop

# The name of a process whose work is no sign of the job's life.
MONITOR_NAME = "benchmill-watch"
# While calls are made, this file in the scratch folder holds the seconds of the longest so far.
_PULSE_FILE = "pulse"
_POLL_SECONDS = 2.0
# Compiling and tuning kernels look like an endless loop, so a busy job gets this many times longer.
_BUSY_FACTOR = 12
# A job is busy if it uses this share of a CPU, or wakes this often in a second, as for a lock.
_BUSY_CPU, _BUSY_WAKES = 0.01, 5
# Moving this much data, as a download does, is a sign of life. A few lines in a log are none.
_PROGRESS_BYTES = 2**20


def hung(how: str) -> Outcome:
    reason = f"{how}; raise `hang_timeout` if it is only slow"
    return Outcome(status=Status.TIMEOUT, reason=reason, cause=Cause.HANG)


def _hang_seconds(job: Job) -> float:
    if not isinstance(job, MeasureJob):
        return job.hang_timeout or HANG_SECONDS
    return job.target.effort.hang_timeout or HANG_SECONDS


@contextmanager
def pulsing(job: MeasureJob, loop: "Loop") -> Iterator["Loop"]:
    """Make a loop show its `Deadline` that its calls end. That is done outside their time."""
    path, interval = job.scratch / _PULSE_FILE, _hang_seconds(job) / 10
    last, longest, due = math.inf, 0.0, -math.inf

    def stage() -> None:
        nonlocal last, longest, due
        now = time.monotonic()
        longest, last = max(longest, now - last), now
        if longest and now >= due:  # The first call may compile.
            with suppress(OSError):  # Ranks on several nodes may replace it at once.
                write_text(path, str(longest))
            due = now + interval
        loop.stage()

    try:
        yield replace(loop, stage=stage)
    finally:
        path.unlink(missing_ok=True)


class Activity(NamedTuple):
    """A process's counters."""

    cpu_seconds: float = 0.0
    wakes: float = 0
    bytes: float = 0


def activity_below(guard: int) -> dict[int, Activity]:
    found = {}
    with suppress(psutil.Error):
        for process in psutil.Process(guard).children(recursive=True):
            with suppress(psutil.Error):
                if process.name() != MONITOR_NAME:
                    found[process.pid] = _activity(process)
    return found


def _activity(process: psutil.Process) -> Activity:
    moved = 0
    with suppress(AttributeError, psutil.AccessDenied):  # Some kernels do not count it.
        io = process.io_counters()
        moved = io.read_chars + io.write_chars + io.read_bytes
    return Activity(sum(process.cpu_times()[:4]), process.num_ctx_switches().voluntary, moved)


class Deadline:
    """Counts only the time that is spent in `wait`, and not stopped by Ctrl-Z."""

    def __init__(
        self,
        job: Job,
        activity: Callable[[], dict[int, Activity]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._job, self._activity, self._clock = job, activity, clock
        self.timeout, self.spent = job.timeout or math.inf, 0.0
        self._patience, self._elsewhere = _hang_seconds(job), False
        if isinstance(job, MeasureJob):
            target = job.target
            remote = target.settings.remote or target.placement.ray_address is not None
            self._elsewhere = remote or job.node_count > 1
            if target.settings.launch.launched or (job.device == "cuda" and target.gpus != 1):
                self._patience = 2 * self._patience + 60  # The job itself can name the culprit.

    def wait(self, has_ended: Callable[[float], bool]) -> Outcome | None:
        """Poll `has_ended`, which may wait for the seconds that it is given.

        Return None once it is true, or else why the job must be ended.
        """
        self._note_life(None)
        while True:
            poll = max(min(_POLL_SECONDS, self._patience / 4, self.timeout - self.spent), 0)
            start = self._clock()
            ended = has_ended(poll)
            seconds = min(self._clock() - start, 1.5 * poll)  # If more, this process was stopped.
            self.spent += seconds
            if ended:
                return None
            if self.spent >= self.timeout - 1e-3:
                late = f"still running after {self.timeout:g} s; raise `timeout` if it is only slow"
                return Outcome(status=Status.TIMEOUT, reason=late)
            if how := self._hang(seconds):
                return hung(f"it hung: {how}")

    def _note_life(self, stamp: int | None) -> None:
        self._stamp, self._silent = stamp, 0.0
        self._looked = self._last_busy = self._moved = 0.0
        self._counters: dict[int, Activity] = {}

    def _hang(self, seconds: float) -> str | None:
        self._silent += seconds
        with suppress(OSError):
            if (stamp := self._job.scratch.stat().st_mtime_ns) != self._stamp:
                self._note_life(stamp)
        # Looking costs CPU time, and so waits until the pulse of timed calls would have come.
        if self._silent - self._looked < self._patience / 5:
            return None
        self._look()
        if self._silent - self._last_busy >= self._patience:
            return f"it did nothing for {self._patience:g} s"
        with suppress(OSError):
            longest = float((self._job.scratch / _PULSE_FILE).read_text())
            if self._silent >= (limit := max(self._patience, 3 * longest)):
                return f"a call did not end in {limit:.0f} s"
        if self._silent >= (limit := _BUSY_FACTOR * self._patience):
            return f"it ended no call, and read and wrote next to nothing, in {limit:g} s"
        return None

    def _look(self) -> None:
        before, self._counters = self._counters, self._activity()
        seconds, self._looked = self._silent - self._looked, self._silent
        if not before:
            self._last_busy = self._silent
            return
        cpu = wakes = 0.0
        for pid, now in self._counters.items():
            then = before.get(pid, Activity())
            cpu += now.cpu_seconds - then.cpu_seconds
            wakes += now.wakes - then.wakes
            self._moved += now.bytes - then.bytes
        if self._moved >= _PROGRESS_BYTES:
            self._silent = self._looked = self._last_busy = self._moved = 0.0
        elif self._elsewhere or cpu > _BUSY_CPU * seconds or wakes > _BUSY_WAKES * seconds:
            self._last_busy = self._silent
