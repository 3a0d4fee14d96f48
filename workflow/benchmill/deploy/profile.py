"""Profile a target of a finished run, in a process of its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmill.config import ConfigError
from benchmill.machine.lock import machine_lock
from benchmill.plan.restore import restored_job
from benchmill.results.csvfile import ResultsError
from benchmill.results.files import mask_log, write_text
from benchmill.results.outcome import read_outcome
from benchmill.results.profile import PROFILE_FILE, Profile
from benchmill.results.status import TargetError
from benchmill.runner import failures
from benchmill.runner.environment import worker_environment
from benchmill.runner.lifetime import PARENT
from benchmill.spec.jobs import JOB_FILE, MeasureJob
from benchmill.table.sources import Source

_LOG_FILE = "profile.log"
_MAX_NAMES = 10


def job_of(source: Source, part: str) -> MeasureJob:
    """Return the job of the one target that has `part` in its name, with its builds in place."""
    if source.run is None or source.folder is None:
        raise ResultsError(f"{source.file}: has no run.json beside it; name the run's folder")
    targets = source.run.targets
    names = [part] if part in targets else [name for name in targets if part in name]
    if len(names) != 1:
        problem = f"{len(names)} targets have" if names else "no target has"
        listed = "".join(f"\n  {name}" for name in (names or list(targets))[:_MAX_NAMES])
        raise ResultsError(f"{problem} {part!r} in the name; choose one, such as:{listed}")
    try:
        return restored_job(source.folder / targets[names[0]].folder)
    except ConfigError as error:
        raise ResultsError(str(error)) from None


def profile_job(job: MeasureJob, seconds: float | None = None) -> Profile:
    """Profile a job on this machine, and save the result and a log in the job's folder.

    Raise `ResultsError` if it cannot be profiled, and `TargetError` if the attempt fails or
    takes longer than `seconds`.
    """
    _require_runnable(job)
    log = job.folder / _LOG_FILE
    with (
        tempfile.TemporaryDirectory(prefix=".profile-", dir=job.folder) as folder,
        machine_lock(f"profiles {job.target.name}", True, _say_waiting),
        log.open("wb") as output,
    ):
        own = job.model_copy(update={"folder": Path(folder)})
        write_text(file := own.folder / JOB_FILE, own.model_dump_json())
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", "benchmill.runner.profile", file],
                env=worker_environment(own) | {PARENT: str(os.getpid())},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            raise TargetError(f"profiling took longer than {seconds:.0f} s") from None
        finally:
            mask_log(log)
        if done.returncode:
            outcome = read_outcome(own.folder) or failures.from_exit_code(done.returncode, 0)
            raise TargetError(f"{outcome.reason} (log: {log})")
        saved = (own.folder / PROFILE_FILE).replace(job.folder / PROFILE_FILE)
    return Profile.model_validate_json(saved.read_bytes())


def _require_runnable(job: MeasureJob) -> None:
    name = job.target.name
    if not job.target.settings.has_profile:
        raise ResultsError(f"{name} cannot be profiled, since it is no inference target")
    if job.skip:
        raise ResultsError(f"{name} was skipped: {job.skip}")


def _say_waiting(holder: str) -> None:
    print(f"note: waiting for {holder}", file=sys.stderr)
