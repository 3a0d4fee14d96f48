"""What a run asks of a scheduler that it knows only by its commands, and how its jobs ended."""

import json
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from benchmill.config import ConfigError
from benchmill.machine.fingerprint import Machine, this_machine
from benchmill.machine.gpus import Gpus
from benchmill.machine.variables import speed_variables
from benchmill.pipeline import queued
from benchmill.pipeline.compat import DagJob, Snakemake
from benchmill.pipeline.environments import last_line
from benchmill.pipeline.generic.commands import JobIds, SchedulerCommands, wait_for
from benchmill.planning.devices import device_of, gpus_needed
from benchmill.planning.plan import Plan
from benchmill.planning.state import State
from benchmill.results.files import write_text
from benchmill.results.outcome import Outcome, read_outcome
from benchmill.results.status import Cause, Status
from benchmill.runner.lifetime import PARENT
from benchmill.spec.jobs import Job, MeasureJob
from benchmill.spec.target import Suite
from benchmill.spec.text import print_note

REQUESTED = ("runtime", "mem_mb", "cpus_per_task", "gpu", "queue", "scheduler_extra", "log_folder")
# Some schedulers pass on no variable unless asked. A job cannot do without these.
_EXPORTED = re.compile(r"BENCHMILL_(RUN_\w+|LOCK_DIR)|HF_(HOME|HUB_(CACHE|OFFLINE))|(PYTHON)?PATH")
_SECRET = re.compile(r"TOKEN|KEY|SECRET|PASS")
_MAX_POLL_SECONDS = 15.0
# A job that names no count may be confined to one core, with its two threads.
_ONE_CORE = 2


class Scheduler:
    def __init__(self, commands: SchedulerCommands, suite: Suite, given: Mapping[str, Any]) -> None:
        """`given` are the user's resources."""
        queued.require_stated_devices(suite)
        for name in given.keys() & {"gpu", "cpus_per_task"}:
            if not (isinstance(given[name], int) and given[name] >= 0):
                raise ConfigError(f"the resource {name} must be a count, not {given[name]!r}")
        self.commands, self._suite, self._given = commands, suite, given
        self._state = State(suite.folder.absolute())
        self._ids, self._logs = JobIds(self._state), self._state.folder / "jobs"
        self._gpus = max(given.get("gpu", 0), gpus_needed(suite.selected, Gpus()))
        self.limits = queued.TimeLimits(int((suite.max_job_time or 0) / 60) or None, self._gpus)

    def survey(self, python: Sequence[str] | None) -> Machine:
        """Describe a node, by a job that runs `python`. Without that, use the last answer."""
        saved = self._state.folder / "node.json"
        if python is None:
            with suppress(FileNotFoundError, ValidationError):
                return Machine.model_validate_json(saved.read_bytes())
            return this_machine(look_for_gpus=False)
        for target in () if "gpu" in self._given else self._suite.selected:
            if target.gpus == "all" and device_of(target, Gpus()) == "cuda":
                raise ConfigError(
                    f"{target.name} uses all of a node's GPUs; say how many to ask for, with "
                    "--default-resources gpu=N"
                )
        machine = self._probe(python)
        if not self.commands.status_command:
            print_note("with no --cluster-generic-status-cmd, a deleted job is waited for in vain")
        write_text(saved, machine.model_dump_json())
        return machine

    def request(self, plan: Plan, jobs: Sequence[Job]) -> queued.Resources:
        """Return the resources of one build, or of the targets that share a job."""
        minutes, mib = self.limits.minutes_for(jobs), plan.machine.memory_mib
        if jobs[0].kind in ("measure", "engine"):
            return self._like_probe(minutes, mib)
        cpus = min(queued.BUILD_CPUS, self._given.get("cpus_per_task") or 1)
        build = self._like_probe(minutes, min(plan.host_mib(jobs), mib))
        return build | {"cpus_per_task": cpus, "gpu": 0}

    def follow(
        self, plan: Plan, snakemake: Snakemake, jobs: Mapping[DagJob, tuple[Path, Sequence[Job]]]
    ) -> None:
        """Prepare Snakemake's jobs, each of which has a folder and its work."""
        for folder, work in jobs.values():
            write_text(folder / queued.REQUEST_FILE, json.dumps(self.request(plan, work)))

        def on_end(job: DagJob | None, job_id: str | None, submitted: bool) -> bool:
            ours = job and jobs.get(job)
            passed = not ours or self._conclude(plan, ours[1], job_id, submitted)
            self._ids.remove(job_id)
            return passed

        snakemake.follow_generic_jobs(_exports(), self._ids.add, on_end)

    def _conclude(self, plan: Plan, work: Sequence[Job], job: str | None, submitted: bool) -> bool:
        """Say whether a job passed. Many schedulers only tell that it has left their queue."""

        def ended() -> list[Outcome]:
            return [found for each in work if (found := read_outcome(each.folder)) and found.ended]

        if submitted and wait_for(lambda: len(ended()) == len(work), self.commands.latency_seconds):
            # Where targets share jobs, a build's job succeeds whatever became of the build.
            only_tried = plan.shares_jobs and not isinstance(work[0], MeasureJob)
            return only_tried or not any(outcome.status.fails for outcome in ended())
        if submitted:
            self.commands.cancel(*filter(None, [job]))  # One that cannot start stays in the queue.
            name = f"its job {job}" if job else "its job"
            reason = f"{name} was deleted, reached a limit or could not start; see {self._logs}"
        else:
            reason = "the submit command refused its job; Snakemake's log has its answer"
        folders = [each.folder for each in work]
        queued.record_ending(folders, Status.FAILED, reason, reason, Cause.INTERRUPTED)
        return False

    def _like_probe(self, minutes: int, mib: int) -> queued.Resources:
        """Jobs that time anything all ask for the same, so that they get the same kind of node."""
        return {
            "runtime": minutes,
            "mem_mb": mib,
            "cpus_per_task": self._given.get("cpus_per_task") or 1,
            "gpu": self._gpus,
            "queue": str(self._given.get("queue") or ""),
            "scheduler_extra": str(self._given.get("scheduler_extra") or ""),
            "log_folder": str(self._logs),
        }

    def _probe(self, python: Sequence[str]) -> Machine:
        folder = self._state.folder / "probes"
        shutil.rmtree(folder, ignore_errors=True)
        self._logs.mkdir(exist_ok=True)
        answer, size, log = (folder / name for name in ("node.json", "size", "log"))
        look = any(target.sees_gpus for target in self._suite.targets)
        gpus = "expect" if self._gpus else "look" if look else "none"
        program = ["-m", "benchmill.machine.probe", answer, gpus, self._state.lock_file]
        lines = [
            f"cd {shlex.quote(str(Path.cwd()))} && {_exports()}",
            f"unset {PARENT}",
            f"{shlex.join(map(str, [*python, '-P', *program]))} >{shlex.quote(str(log))} 2>&1",
            # The whole node's, whatever this small job is confined to.
            "echo $(getconf _NPROCESSORS_ONLN) $(($(getconf _PHYS_PAGES) * $(getconf PAGESIZE)))"
            f" >{shlex.quote(str(size))}",
        ]
        minutes = min(queued.PROBE_MINUTES, self.limits.longest or queued.PROBE_MINUTES)
        resources = {**self._given, **self._like_probe(minutes, queued.PROBE_MIB)}
        job = self.commands.submit(folder / "probe.sh", "\n".join(lines), resources)
        self._wait_for_probe(job, size)
        if not (answer.exists() and size.exists()):
            said = last_line(log.read_text(errors="replace")) if log.exists() else ""
            cause = said or f"it left no log; can the node write to {folder}?"
            raise ConfigError(f"the probe job {job} failed: {cause}")
        queued.note_unshared_locks(folder, self._state.run)
        machine = Machine.model_validate_json(answer.read_bytes())
        cpus, memory = map(int, size.read_text().split())
        if machine.cpus <= _ONE_CORE < cpus and "cpus_per_task" not in self._given:
            raise ConfigError(
                f"a job gets {machine.cpus} of the {cpus} CPUs of {machine.node}; say how many to "
                "ask for, with --default-resources cpus_per_task=N"
            )
        # Less is Snakemake's own default, in which torch would not load.
        if (mib := self._given.get("mem_mb") or 0) < queued.PROBE_MIB:
            mib = int(memory / 2**20 * queued.USABLE_MEMORY)
        return machine.model_copy(update={"memory_mib": mib})

    def _wait_for_probe(self, job: str, last_file: Path) -> None:
        def answered() -> bool:
            # Listing the folder makes NFS forget that the file was missing.
            return last_file in last_file.parent.iterdir() and last_file.stat().st_size > 0

        print(f"Probing a node; waiting for job {job}", file=sys.stderr)
        self._ids.add(job)
        pause = 0.5
        try:
            while not answered():
                if self.commands.status_command and not self.commands.is_running(job):
                    wait_for(answered, self.commands.latency_seconds)
                    break
                time.sleep(pause := min(pause * 1.2, _MAX_POLL_SECONDS))
        finally:
            if not answered():
                self.commands.cancel(job)
            self._ids.remove(job)


def _exports() -> str:
    """Return the shell command that gives a job the variables of its plan. It holds no secret."""
    variables = {name: os.environ[name] for name in os.environ if _EXPORTED.fullmatch(name)}
    variables |= {k: value for k, value in speed_variables().items() if not _SECRET.search(k)}
    return shlex.join(["export", *(f"{name}={value}" for name, value in variables.items())])
