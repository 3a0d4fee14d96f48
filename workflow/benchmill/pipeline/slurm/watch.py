"""Follow a run's Slurm jobs. A job that Slurm ends cannot say why itself."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmill.config import ConfigError
from benchmill.machine import slurm
from benchmill.pipeline.queued import record_ending
from benchmill.pipeline.slurm.requests import SlurmRequest
from benchmill.pipeline.slurm.waiting import Waiting
from benchmill.planning.site import Site
from benchmill.results.status import Cause, Status
from benchmill.spec.text import print_note

# Our name for the state of a job that Slurm dropped from its lists between two polls.
FORGOTTEN = "FORGOTTEN"
# In seconds. A job stays COMPLETING for as long as a hung driver keeps its processes alive.
_MAX_COMPLETING = 600
_ENDINGS = {
    "TIMEOUT": (Status.TIMEOUT, "reached its time limit; raise `timeout`, or the rule's runtime"),
    "DEADLINE": (Status.TIMEOUT, "reached its deadline"),
    "OUT_OF_MEMORY": (Status.OOM, "ran out of host memory; try a smaller batch_size"),
    "CANCELLED": (Status.FAILED, "was cancelled"),
    "NODE_FAIL": (Status.FAILED, "lost its node"),
    "PREEMPTED": (Status.FAILED, "was preempted"),
    "COMPLETING": (Status.FAILED, "has processes that Slurm cannot end"),
    FORGOTTEN: (Status.FAILED, "left Slurm's queue, which no longer says why"),
}
# These say nothing about the node.
_INTERRUPTIONS = ("CANCELLED", "DEADLINE", "PREEMPTED", FORGOTTEN)


@dataclass(frozen=True)
class Submission:
    """A Slurm job of this run: what it asked for, and the folders of the work that it does."""

    request: SlurmRequest
    folders: Sequence[Path]


class Watcher:
    """Polls the queue from a thread, for as long as the run lasts."""

    def __init__(
        self,
        name: str,
        submissions: Mapping[str, Submission],
        logs: Path,
        site: Site,
        waiting: Waiting,
    ) -> None:
        """All the run's jobs are called `name`, and `submissions` is keyed by their comments."""
        self._name, self._submissions, self._logs = name, dict(submissions), logs
        self._site, self._waiting = site, waiting
        self.ended: dict[str, str] = {}
        """The last state of each job that is over, by its id."""
        self._live: dict[str, slurm.QueuedJob] = {}
        self._completing: dict[str, float] = {}
        self._stranded: dict[str, str] = {}
        self._given_up: dict[str, str] = {}
        self._own: set[str] = set()
        self._stop, self._polling = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self, seconds: float, on_poll: Callable[[], None]) -> None:
        def follow() -> None:
            while not self._stop.wait(seconds):
                self.poll()
                on_poll()

        self._thread = threading.Thread(target=follow, daemon=True)
        self._thread.start()

    def succeeded(self, job: str) -> bool | None:
        """Return None for a live job. Where Slurm does not say, its files are left to decide."""
        state = self.ended.get(job)
        return None if state is None else state in ("COMPLETED", "COMPLETING", FORGOTTEN)

    def interrupt(self) -> None:
        self._stop.set()

    def stop(self, last_poll: bool) -> None:
        self.interrupt()
        if self._thread:
            self._thread.join()
        if last_poll:
            self.poll()

    def submit(self, comment: str, work: Submission, command: str, options: list[str]) -> None:
        """Submit a job that Snakemake does not know of, and follow it like the others."""
        with self._polling:
            self._submissions[comment] = work
            try:
                job = slurm.submit(
                    command, *options, f"--job-name={self._name}", f"--comment={comment}"
                )
            except slurm.SlurmError as error:
                record_ending(work.folders, Status.FAILED, "", f"Slurm refused its job: {error}")
                return
            self._own.add(job)
            self._live[job] = slurm.QueuedJob(id=job, state="PENDING", nodes="", comment=comment)

    def wait_for_own_jobs(self) -> None:
        while not (self._own <= self.ended.keys() or self._stop.wait(0.2)):
            pass

    def poll(self) -> None:
        """Ask Slurm about the jobs, and save the reason for each one that it has ended."""
        with self._polling:
            try:
                jobs = [job for job in slurm.jobs([self._name]) if job.comment in self._submissions]
                self._record_endings(jobs)
                self._cancel_hopeless(jobs)
            except (slurm.SlurmError, ConfigError, OSError) as error:  # The next may do better.
                print_note(f"could not follow the run's Slurm jobs: {error}")

    def _record_endings(self, jobs: list[slurm.QueuedJob]) -> None:
        now, listed = time.monotonic(), {job.id for job in jobs}
        self._completing = {
            job.id: self._completing.get(job.id, now) for job in jobs if job.state == "COMPLETING"
        }
        stuck = {id for id, since in self._completing.items() if now - since > _MAX_COMPLETING}
        gone = [job for job in self._live.values() if job.id not in listed]
        known = [*jobs, *(job.model_copy(update={"state": FORGOTTEN}) for job in gone)]
        latest = {job.comment: job for job in sorted(known, key=lambda job: int(job.id))}
        for job in known:
            if job.id not in self.ended and (job.ended or job.id in stuck or job.id not in listed):
                if latest[job.comment] is job:  # Otherwise Snakemake is retrying it.
                    self._record_failure(job)
                self.ended[job.id] = job.state
        self._live = {job.id: job for job in jobs if job.id not in self.ended}

    def _cancel_hopeless(self, jobs: list[slurm.QueuedJob]) -> None:
        """Cancel the jobs that would wait for a repair, or for ever."""
        given_up = self._waiting.review(jobs, lambda j: self._submissions[j.comment].request.nodes)
        if not (pending := [job for job in jobs if job.pending]):
            return
        problems = {name: node.problem for name, node in self._site.partition().nodes.items()}
        for job in pending:
            request = self._submissions[job.comment].request
            lacking = [problems[name] for name in request.nodes if problems.get(name)]
            if request.among and all(problems.get(name) for name in request.among):
                lacking.append(problems[request.among[0]])
            if lacking:
                self._stranded[job.id] = lacking[0]
            elif job.id in given_up:
                self._given_up[job.id] = given_up[job.id]
            else:
                continue
            slurm.ask("scancel", "--quiet", "--state=PENDING", job.id)

    def _record_failure(self, job: slurm.QueuedJob) -> None:
        if job.state == "COMPLETED":
            return
        unknown = (Status.FAILED, f"ended as {job.state}; its log is in {self._logs}")
        status, what = _ENDINGS.get(job.state, unknown)
        unstarted = f"before its turn, its Slurm job {job.id} {what}"
        if job.id in self._stranded:  # Slurm puts a failed node's job back in the queue.
            what, unstarted = f"lost its node: {self._stranded[job.id]}", self._stranded[job.id]
        elif job.id in self._given_up:
            what = self._given_up[job.id]
            unstarted = f"its Slurm job {job.id} {what}"
        folders = self._submissions[job.comment].folders
        interrupted = job.state in _INTERRUPTIONS and job.id not in self._stranded
        cause = Cause.INTERRUPTED if interrupted else None
        record_ending(folders, status, f"its Slurm job {job.id} {what}", unstarted, cause)
