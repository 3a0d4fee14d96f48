"""Free the cache of weights, graphs and engines."""

import shutil
from contextlib import ExitStack
from pathlib import Path

from benchmill.config import ConfigError
from benchmill.planning.plan import Plan
from benchmill.planning.state import State
from benchmill.results.csvfile import RESULTS_FILE
from benchmill.spec.jobs import JOB_FILE, EngineJob, model_of

# Only what benchmill puts there: the folder that was named may not be ours at all.
_KINDS = ("models", "onnx", "int8", "engines", "timings")
_OURS = "*-" + "[0-9a-f]" * 12
_MARKS = (JOB_FILE, ".lock", ".build-lock", "genai_config.json")


def find_cache(results: Path) -> Path:
    """Return the cache's folder, given the folder of all runs or that of one."""
    if not results.is_dir():
        raise ConfigError(f"{results} is not a folder of results")
    is_run = State(results).folder.is_dir() or (results / RESULTS_FILE).exists()
    return (results.resolve().parent if is_run else results) / "cache"


def clean(cache: Path, dry_run: bool = False) -> int:
    """Remove the cached builds, and return how many bytes that frees."""
    with ExitStack() as locks:
        for folder in () if dry_run else sorted(cache.parent.glob("*/.state")):
            if (state := State(folder.parent)).lock_file.exists():
                locks.callback(state.lock().release)
        freed = 0
        for entry in (entry for kind in _KINDS for entry in (cache / kind).glob(_OURS)):
            names = {path.name for path in _contents(entry)}
            marked = entry.parent.name == "timings" or not names.isdisjoint(_MARKS)
            if marked and names.isdisjoint((RESULTS_FILE, ".state")):
                freed += sum(x.lstat().st_size for x in _contents(entry) if not x.is_dir())
                if not dry_run:
                    _remove(entry)
    return freed


def discard_distrusted(plan: Plan) -> None:
    """For `fresh`, remove the weights, references, graphs and engines of the selected targets."""
    if not plan.suite.fresh:
        return
    targets = [job for each in plan.selected for job in (each, each.baseline) if job]
    builds = [build for job in targets for build in job.builds]
    entries = {build.folder for build in builds}
    entries |= {build.timing_cache for build in builds if isinstance(build, EngineJob)}
    entries |= {model.folder for job in (*targets, *builds) if (model := model_of(job))}
    for entry in entries:
        if entry.exists() and any(map(plan.distrusts, _contents(entry))):
            _remove(entry)


def _is_folder(entry: Path) -> bool:
    return entry.is_dir() and not entry.is_symlink()


def _contents(entry: Path) -> list[Path]:
    return list(entry.rglob("*")) if _is_folder(entry) else [entry]


def _remove(entry: Path) -> None:
    shutil.rmtree(entry) if _is_folder(entry) else entry.unlink()
