"""Say what a run's pending jobs wait for, and decide when to give up on one."""

import re
import time
from collections.abc import Callable, Sequence

from benchmill.machine import slurm
from benchmill.planning.bounds import format_duration
from benchmill.spec.text import print_note
from benchmill.table.measurements import group_by, list_text

DEFAULT_MAX_WAIT = 600.0
# The names are those of Slurm's job_state_reason.c. No other job's end can clear these.
_HOPELESS = re.compile(
    r"Partition(Down|Inactive|Config|TimeLimit|NodeLimit)|PerJob|PerNode|^QOSMin|NotAllowed"
    r"|BadConstraints|DependencyNeverSatisfied|MaxMemPerLimit|Reservation(Deleted|Invalid)"
    r"|not permitted to use this partition"
)
# These clear only if someone steps in. Slurm also shows InvalidAccount for a moment by mistake.
_HELD = re.compile(r"Held|Hold|held|^Invalid|Reserved for maintenance")
# One of the user's other jobs may be using up the limit. If none runs, the job alone exceeds it.
_PER_USER = re.compile(r"^QOSMax\w+PerUser")
_ADVICE = {
    "maintenance": "; with a lower `max_job_time` it may end before that",
    "WallDuration": "; lower `max_job_time`",
    "TimeLimit": "; lower `max_job_time`",
}
# Slurm has no reason for a job until its scheduler has looked at it.
_UNEXPLAINED_SECONDS = 30
_SECONDS_BETWEEN_NOTES = 60
_SECONDS_TO_REMINDER = 1800
_LONG_WAIT = ". To go on without jobs that wait this long, set `max_wait`"


class Waiting:
    """A job that only waits its turn is given up at `max_wait`, and by default never.

    Time counts only while none of the run's jobs is running, since they wait for each other.
    """

    def __init__(self, max_wait: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._max_wait, self._clock = max_wait, clock
        self._idle_since: dict[str, float] = {}
        self._said: dict[str, tuple[set[str], float]] = {}

    def review(
        self, jobs: Sequence[slurm.QueuedJob], nodes_of: Callable[[slurm.QueuedJob], Sequence[str]]
    ) -> dict[str, str]:
        """Return the jobs to cancel, by id, each with why. `nodes_of` are those that it names."""
        now, pending = self._clock(), [job for job in jobs if job.pending]
        if any(job.state in ("RUNNING", "CONFIGURING") for job in jobs):
            self._idle_since = {}
        self._idle_since = {job.id: self._idle_since.get(job.id, now) for job in pending}
        self._report(pending, nodes_of, now)
        given_up = {}
        for job in pending:
            advice = next((text for word, text in _ADVICE.items() if word in job.reason), "")
            if _HOPELESS.search(job.reason):
                given_up[job.id] = f"can never start: Slurm's reason is {job.reason}{advice}"
            elif self._is_overdue(job, now - self._idle_since[job.id]):
                limit = format_duration(self._max_wait or DEFAULT_MAX_WAIT)
                given_up[job.id] = (
                    f"did not start in {limit} (`max_wait`): Slurm's reason is {job.reason}{advice}"
                )
        return given_up

    def _is_overdue(self, job: slurm.QueuedJob, seconds: float) -> bool:
        if seconds < (self._max_wait or DEFAULT_MAX_WAIT):
            return False
        if self._max_wait or _HELD.search(job.reason):
            return True
        return bool(_PER_USER.search(job.reason)) and not slurm.user_has_running_jobs()

    def _report(
        self,
        pending: Sequence[slurm.QueuedJob],
        nodes_of: Callable[[slurm.QueuedJob], Sequence[str]],
        now: float,
    ) -> None:
        explained = (
            job
            for job in pending
            if job.reason != "None" or now - self._idle_since[job.id] >= _UNEXPLAINED_SECONDS
        )
        for reason, jobs in group_by(explained, lambda job: job.reason).items():
            ids = {job.id for job in jobs}
            said, when = self._said.get(reason, (set(), now - _SECONDS_BETWEEN_NOTES))
            if now - when >= (_SECONDS_BETWEEN_NOTES if ids != said else _SECONDS_TO_REMINDER):
                self._said[reason] = ids, now
                nodes = list_text((node for job in jobs for node in nodes_of(job)), most=8)
                which = f"job{'s' * (len(jobs) > 1)} {list_text(job.id for job in jobs)}"
                where = f" on {nodes}" if nodes else ""
                longest = max(now - self._idle_since[id] for id in ids)
                advice = _LONG_WAIT if longest >= DEFAULT_MAX_WAIT else ""
                print_note(f"waiting for {which}{where}: {reason}{advice}")
