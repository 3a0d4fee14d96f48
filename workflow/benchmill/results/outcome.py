"""status.json: how a job ended. Unlike result.csv, it is there after a failure too."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from benchmill.results.files import write_text
from benchmill.results.rows import Row
from benchmill.results.status import Cause, Status

STATUS_FILE = "status.json"
RESULT_FILE = "result.csv"
LOG_FILE = "log"
# Copies of the status and the log of a failure in this run. Each run starts without them.
FAILED_STATUS_FILE, FAILED_LOG_FILE = "failed-attempt.json", "failed-attempt.log"


class Outcome(BaseModel):
    status: Status
    reason: str = ""
    cause: Cause | None = None
    started: float | None = None
    """In seconds since the epoch. It is None while the job waits for another run."""
    ended: float | None = None
    """It is None while the job runs, and after it was killed."""
    node: str = ""
    sizes: dict[str, int] = Field(default_factory=dict)
    """The size in bytes of each file that the job made."""
    summarised_by: str = ""
    """A hash of the code that computed its result.csv from its samples."""
    rows: list[Row] = Field(default_factory=list)
    """The rows of a failed target, which has no result.csv."""

    def save(self, folder: Path) -> None:
        write_text(folder / STATUS_FILE, self.model_dump_json(indent=1))


def read_outcome(folder: Path, name: str = STATUS_FILE) -> Outcome | None:
    """Read a job's status.json. Return None if it is missing or damaged."""
    try:
        return Outcome.model_validate_json((folder / name).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def is_whole(folder: Path, names: Iterable[str]) -> bool:
    """Check that a job made these files, and that all its files still have their sizes."""
    outcome = read_outcome(folder)
    return bool(outcome and set(names) <= set(outcome.sizes) and have_sizes(folder, outcome.sizes))


def have_sizes(folder: Path, sizes: dict[str, int]) -> bool:
    try:
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except FileNotFoundError:
        return False
