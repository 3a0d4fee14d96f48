"""What all schedulers share: a job's time limit, and the rows of a job that was ended for us."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmill.config import ConfigError
from benchmill.machine.gpus import Gpus
from benchmill.machine.probe import UNSHARED_LOCK
from benchmill.planning.bounds import measuring_seconds
from benchmill.planning.devices import device_of
from benchmill.results.outcome import RESULT_FILE, Outcome, read_outcome
from benchmill.results.status import Cause, Status
from benchmill.runner.members import with_baselines
from benchmill.spec.jobs import Job, MeasureJob, units
from benchmill.spec.target import Suite
from benchmill.spec.text import print_note
from benchmill.timing.stopping import USUAL_REPEATS

Resources = dict[str, int | str | None]

REQUEST_FILE = "request.json"
BUILD_CPUS = 4
# A node keeps some of its memory from jobs, and schedulers do not say how much.
USABLE_MEMORY = 0.9
PROBE_MINUTES, PROBE_MIB = 10, 4000
# Snakemake starts again on the node, and our own timeout should end a target before the job's does.
_MARGIN_SECONDS = 300
# Estimates of start-up with imports from a shared file system: of a target, of one repeat that is
# forked, and of one launch of all ranks, which also sets up NCCL.
_START_UP_SECONDS, _FORK_SECONDS, _LAUNCH_SECONDS = 90, 10, 60
_OVERRUN = 1.5
_WITHOUT_TIMEOUT = {"export": 3600, "quantize": 3600, "engine": 7200, "measure": 3600}
_UNBOUNDED_SECONDS = 24 * 3600


@dataclass(frozen=True)
class TimeLimits:
    longest: int | None
    """The most minutes that a job may ask for."""
    gpus: int = 1
    """How many a node has."""

    def minutes_for(self, jobs: Sequence[Job]) -> int:
        """Return the time to ask for: for one build, or for targets that share a job."""
        if measures := [job for job in jobs if isinstance(job, MeasureJob)]:
            seconds = sum(map(self._expected, with_baselines(measures))) + self._spare(measures)
        else:
            seconds = _allowed_seconds(jobs[0])
        minutes = math.ceil((seconds + _MARGIN_SECONDS) / 60)
        return min(minutes, self.longest or minutes)

    def split(self, jobs: list[MeasureJob]) -> Iterator[list[MeasureJob]]:
        """Divide targets into parts that each fit in one job."""
        room = self.longest * 60 - _MARGIN_SECONDS if self.longest else math.inf
        room -= min(self._spare(jobs), room / 4)  # More would make many jobs of one target each.
        part: list[MeasureJob] = []
        taken = 0.0
        for unit in units(jobs):
            seconds = sum(map(self._expected, with_baselines(unit)))
            if part and taken + seconds > room:
                yield part
                part, taken = [], 0.0
            part += unit
            taken += seconds
        yield part

    def _expected(self, job: MeasureJob) -> float:
        """Estimate how many seconds a sound target takes, erring on the long side."""
        target, effort = job.target, job.target.effort
        bound = effort.duration if target.smoke else measuring_seconds(target, self.gpus)
        if bound is None:
            return _allowed_seconds(job)
        repeats = effort.repeats_or(USUAL_REPEATS)
        each = _LAUNCH_SECONDS if target.settings.launch.launched else _FORK_SECONDS
        return min(_START_UP_SECONDS + repeats * each + _OVERRUN * bound, _allowed_seconds(job))

    def _spare(self, jobs: Sequence[MeasureJob]) -> float:
        """Return the time that lets any one of the targets run into its timeout."""
        return max(_allowed_seconds(job) - self._expected(job) for job in jobs)


def _allowed_seconds(job: Job) -> float:
    if job.timeout:
        return job.timeout
    bound = measuring_seconds(job.target) if isinstance(job, MeasureJob) else 0.0
    return _UNBOUNDED_SECONDS if bound is None else _WITHOUT_TIMEOUT[job.kind] + bound


def require_stated_devices(suite: Suite) -> None:
    assumed_gpus = Gpus(problem="unknown")
    for target in suite.selected:
        if target.placement.device == "auto" and device_of(target, assumed_gpus) == "cuda":
            raise ConfigError(
                f"{target.name} has `device: auto`, but a cluster's jobs must ask for their GPUs "
                "in advance; set `device` to cuda or cpu"
            )


def note_unshared_locks(probes: Path, run: Path) -> None:
    if any(probes.glob(f"*{UNSHARED_LOCK}")):
        print_note(
            f"the nodes do not see each other's locks on {run}, as on Lustre "
            "with `localflock`. Two nodes may build one model at once, and a second run from "
            "another login node is not turned away"
        )


def record_ending(
    folders: Sequence[Path], status: Status, reason: str, unstarted: str, cause: Cause | None = None
) -> None:
    """End the work that has no outcome yet. `unstarted` is the reason for what never began."""
    for folder in folders:
        before = read_outcome(folder)
        if (before and before.ended) or (folder / RESULT_FILE).exists():
            continue
        if before:
            after = before.model_copy(update={"status": status, "reason": reason, "cause": cause})
        else:
            after = Outcome(status=Status.NOT_RUN, reason=unstarted)
        after.ended = time.time()
        after.save(folder)
