"""Refuse a results folder in which a run would replace files that benchmill did not write."""

from pathlib import Path

from benchmill.config import ConfigError
from benchmill.planning.state import State
from benchmill.results.files import may_replace
from benchmill.results.run import RUN_FILE
from benchmill.spec.jobs import JOB_FILE
from benchmill.spec.target import Suite
from benchmill.table.wide import TABLES_FOLDER, is_table, table_of

_RUN_START = rb'\s*\{\s*"format":\s*\d+,\s*"name":'
_REPORT_STARTS = {".html": rb".*<title>benchmill: ", ".md": rb"# benchmill: "}
_ELSEWHERE = "choose another folder with `--set name=NAME` or `--set results=FOLDER`"


def require_own_folder(suite: Suite) -> None:
    """Call this before anything is written to the suite's folder."""
    folder = suite.folder
    try:
        if folder.exists() and not _is_ours_or_empty(folder):
            raise ConfigError(f"{folder} holds files that benchmill did not write; {_ELSEWHERE}")
        tasks = sorted({target.settings.task for target in suite.targets})
        tables = (table_of(folder / TABLES_FOLDER, task) for task in tasks)
        foreign = [
            *foreign_reports(folder),
            *([] if may_replace(folder / RUN_FILE, _RUN_START) else [folder / RUN_FILE]),
            *(path for path in tables if path.exists() and not is_table(path)),
        ]
    except OSError as error:
        raise ConfigError(f"results cannot be written to {folder}: {error.strerror}") from None
    if foreign:
        raise ConfigError(
            f"benchmill did not write {foreign[0]}, and a run would replace it; move it, or "
            + _ELSEWHERE
        )


def foreign_reports(folder: Path) -> list[Path]:
    """Return the files that have a report's name, and are none of benchmill's."""
    return [x for x in State(folder).reports if not may_replace(x, _REPORT_STARTS[x.suffix])]


def _is_ours_or_empty(folder: Path) -> bool:
    """A copy of a run may lack the hidden folder, and one that was stopped has no run.json."""
    state, run = State(folder), folder / RUN_FILE
    return folder.is_dir() and (
        state.lock_file.exists()
        or state.manifest.exists()
        or (run.is_file() and run.stat().st_size > 0 and may_replace(run, _RUN_START))
        or any(folder.glob(f"targets/*/*/{JOB_FILE}"))
        or all(path.is_dir() and not path.is_symlink() for path in folder.rglob("*"))
    )
