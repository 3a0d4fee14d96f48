"""Make a finished target runnable again, for `export` and `profile`, without measuring it."""

from pathlib import Path
from typing import Any

from benchmill.config import ConfigError
from benchmill.machine import reads, software
from benchmill.machine.sources import SourceChanged, require_same_content
from benchmill.results.outcome import LOG_FILE
from benchmill.runner import execute
from benchmill.spec.jobs import JOB_FILE, BuildJob, FetchJob, MeasureJob, needs, read_job
from benchmill.spec.secrets import missing_secret
from benchmill.spec.text import print_note

_AGAIN = "run the config again"


def restored_job(folder: Path, build: bool = True) -> MeasureJob:
    """Return the job of a target's folder, with its weights, graph and engines in the cache.

    Raise `ConfigError` if what would be built or run is no longer what was measured. Without
    `build`, only check that.
    """
    folder = folder.resolve()
    try:
        job = read_job(folder / JOB_FILE)
    except (OSError, ValueError):
        raise ConfigError(f"{folder / JOB_FILE} cannot be read; {_AGAIN}") from None
    lists_builds = "builds" in job.model_fields_set
    # The folder of all results may have been moved since.
    job = _moved(job, job.folder.parents[3], folder.parents[3]).model_copy(
        update={"folder": folder}
    )
    assert isinstance(job, MeasureJob)
    if job.skip or job.stored is None:
        return job
    if missing := missing_secret(job.target.placement.env):
        raise ConfigError(missing)
    builds = _missing_builds(job)
    _require_unchanged(job, runs_its_code=bool(builds) or not job.graph)
    # An earlier release did not record all that a build read, so a new one may be another model.
    if not lists_builds and (builds or not all(path.exists() for path in needs(job))):
        raise ConfigError(f"{job.target.name} is no longer in the cache; {_AGAIN}")
    if builds:
        _require_same_software(job)
        if not build:
            return job
        print_note(f"building {job.target.name} again, as it was cleaned away")
    for each in builds:
        if (outcome := execute.build(each)).status.fails:
            cause = f"{outcome.reason} (log: {each.folder / LOG_FILE})"
            raise ConfigError(f"{job.target.name} cannot be built again: {cause}")
    return job


def _missing_builds(job: MeasureJob) -> list[BuildJob]:
    builds: list[BuildJob] = []
    if not all(path.exists() for path in needs(job)):
        builds += (each for each in job.builds if not (each.folder / each.products[0]).exists())
    # An export builds its model too, but perhaps at another length.
    if not any(job.model.folder.glob("facts*.json")):
        builds.append(FetchJob(folder=job.model.folder, model=job.model))
    return builds


def _require_unchanged(job: MeasureJob, runs_its_code: bool) -> None:
    """A finished graph does not depend on the variables and the working folder of this command."""
    recorded = reads.load_record(job.folder / reads.READS_FILE)
    differing = reads.changed(read for read in recorded if runs_its_code or read.kind == "file")
    subject = str(differing[0]) if differing else None
    try:
        require_same_content(job.model.sources)
    except SourceChanged as error:
        subject = error.subject
    if subject:
        raise ConfigError(f"{subject} has changed since {job.target.name} was measured; {_AGAIN}")


def _require_same_software(job: MeasureJob) -> None:
    if "PYTHONPATH" in job.target.placement.env:
        return
    for name, number in software.versions(job.software.keys() & set(software.SOFTWARE)).items():
        if number != job.software.get(name, number):
            raise ConfigError(
                f"{job.target.name} is no longer in the cache, and was built with {name} "
                f"{job.software[name]}, not {number}; {_AGAIN}"
            )


def _moved(item: Any, old: Path, new: Path) -> Any:
    """Return a job, or a part of one, with its paths under `old` put under `new`."""
    if isinstance(item, Path):
        ours = item.is_relative_to(old) and not item.exists()
        return new / item.relative_to(old) if ours else item
    if isinstance(item, dict):
        return {key: _moved(value, old, new) for key, value in item.items()}
    if type(item) is tuple:
        return tuple(_moved(value, old, new) for value in item)
    if hasattr(item, "model_copy"):
        return item.model_copy(update=_moved(dict(item), old, new))
    return item
