"""Profile a target of a finished run, in a process of its own."""

import tempfile
from contextlib import suppress
from pathlib import Path

from benchmill.config import ConfigError
from benchmill.planning.restore import restored_job
from benchmill.results.csvfile import ResultsError
from benchmill.results.outcome import LOG_FILE
from benchmill.results.profile import PROFILE_FILE, TRACE_FILE, Profile
from benchmill.results.status import Status, TargetError
from benchmill.runner import execute
from benchmill.spec.jobs import MeasureJob
from benchmill.table.sources import Source
from benchmill.table.words import matching

_LOG_FILE = "profile.log"
_MAX_NAMES = 10


def job_of(source: Source, part: str) -> MeasureJob:
    """Return the job of the one target that has `part` in its name, with its builds in place."""
    if source.run is None or source.folder is None:
        raise ResultsError(f"{source.file}: has no run.json beside it; name the run's folder")
    targets = source.run.targets
    names = matching(part, targets)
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
    with tempfile.TemporaryDirectory(prefix=".profile-", dir=job.folder) as folder:
        on_ranks = job.target.settings.launch.launched
        own = job.model_copy(
            update={"folder": Path(folder), "timeout": seconds, "profiles": on_ranks}
        )
        purpose = f"profiles {job.target.name}"
        outcome = execute.call("benchmill.runner.profile:profile", own, purpose=purpose)
        with suppress(FileNotFoundError):
            (own.folder / LOG_FILE).replace(log)
        if seconds and outcome.status == Status.TIMEOUT:
            raise TargetError(f"profiling took longer than {seconds:.0f} s")
        if outcome.status != Status.OK:
            raise TargetError(f"{outcome.reason} (log: {log})")
        with suppress(FileNotFoundError):
            (own.folder / TRACE_FILE).replace(job.folder / TRACE_FILE)
        saved = (own.folder / PROFILE_FILE).replace(job.folder / PROFILE_FILE)
    return Profile.model_validate_json(saved.read_bytes())


def _require_runnable(job: MeasureJob) -> None:
    name = job.target.name
    if not job.target.settings.has_profile:
        raise ResultsError(f"{name} cannot be profiled, as it is neither inference nor training")
    if job.node_count > 1:
        raise ResultsError(f"{name} needs {job.node_count} nodes; profile it with `nodes: 1`")
    if job.skip:
        raise ResultsError(f"{name} was skipped: {job.skip}")
