"""The record of what a model's code has read, and the check that it is all still the same.

What a build reads is known only afterwards, so it cannot be in the key of the first build. The
record is kept beside that key, and a change to anything in it leads on to another key.
"""

import os
import stat
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from benchmill.machine.fingerprint import content_digest
from benchmill.results.files import write_text
from benchmill.spec.hashing import digest
from benchmill.spec.values import Frozen

READS_FILE = "reads.json"
"""In a target's folder, the record as it was when the target had been measured."""
ABSENT, NO_FILE = "absent", "no file"


class Read(Frozen):
    kind: Literal["file", "listing", "variable", "working folder"]
    name: str
    value: str
    """A hash of what was read, or `ABSENT`."""
    stamp: str = ""
    """For a file that is known by its content, a cheap hash that changes with any write."""

    def now(self) -> "Read":
        """Return the same read as it would be now."""
        match self.kind:
            case "file":
                path = Path(self.name)
                if self.stamp and self.stamp == _stamp(_stat(path)):
                    return self
                return file_read(path, bool(self.stamp) or self.value == ABSENT)
            case "listing":
                return listing_read(Path(self.name), names_in(Path(self.name)))
            case "variable":
                return variable_read(self.name, os.environ.get(self.name))
        return working_folder_read()

    def __str__(self) -> str:
        named = {"listing": "the list of files in ", "variable": "the environment variable "}
        if self.kind == "working folder":
            return f"the working folder (it was {self.value})"
        return named.get(self.kind, "") + self.name


_RECORD = TypeAdapter(list[Read])


def file_read(path: Path, by_content: bool = True) -> Read:
    """Of a folder, this reads only that it is there."""
    found, stamp = _stat(path), ""
    if found is None or not stat.S_ISREG(found.st_mode):
        value = NO_FILE if found else ABSENT
    elif by_content and os.access(path, os.R_OK):
        value = _content(path, stamp := _stamp(found))
    else:
        value = digest([found.st_size, found.st_mtime_ns, found.st_ctime_ns])
    return Read(kind="file", name=str(path), value=value, stamp=stamp)


def listing_read(folder: Path, names: Iterable[str]) -> Read:
    kept = (name for name in names if not (name[0] == "." or _is_output(folder / name)))
    return Read(kind="listing", name=str(folder), value=digest(sorted(kept)))


def variable_read(name: str, value: str | None) -> Read:
    return Read(kind="variable", name=name, value=digest([name, value]))


def working_folder_read() -> Read:
    return Read(kind="working folder", name="", value=str(Path.cwd()))


def names_in(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except OSError:
        return []


def _is_output(path: Path) -> bool:
    """Check for a folder that running benchmill makes: a run, the cache, a package or bytecode."""
    names = set(names_in(path))
    is_cache = path.name == "cache" and "models" in names
    is_package = {"manifest.json", "predict.py"} <= names
    return is_cache or is_package or ".state" in names or path.name == "__pycache__"


def record_of(folder: Path) -> Path:
    """Return where the record of a model or a graph is. It outlives them, as their results do."""
    return folder.parents[1] / "reads" / f"{folder.name}.json"


def load_record(record: Path) -> list[Read]:
    try:
        return _RECORD.validate_json(record.read_bytes())
    except FileNotFoundError:
        return []
    except ValidationError:  # Nothing that was built with a damaged record can be trusted.
        return [Read(kind="file", name=str(record), value="damaged")]


def add_to_record(record: Path, reads: Iterable[Read]) -> None:
    """Add what is new. An earlier value stays, since what is in the cache was made with it."""
    if new := {(read.kind, read.name): read for read in reads}:
        record.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(record.with_suffix(".lock")):
            merged = new | {(read.kind, read.name): read for read in load_record(record)}
            write_text(record, _RECORD.dump_json(list(merged.values()), indent=1).decode())


def copy_record(record: Path, target_folder: Path) -> None:
    """Keep a record with a result, which may be copied elsewhere or outlive the whole cache."""
    (target_folder / READS_FILE).unlink(missing_ok=True)
    if record.exists():
        write_text(target_folder / READS_FILE, record.read_text(encoding="utf-8"))


def changed(reads: Iterable[Read]) -> list[Read]:
    """Return the reads that would now give something else, as they were recorded."""
    return [read for read in reads if read.now().value != read.value]


def current_folder(folder: Path) -> Path:
    """Given the folder of a first build, return the one for what its code would read now.

    The name depends on the new values, so undoing an edit finds the earlier results again.
    """
    label = folder.name.rpartition("-")[0]
    while differing := changed(load_record(record_of(folder))):
        values = sorted((read.kind, read.name, read.now().value) for read in differing)
        folder = folder.with_name(f"{label}-{digest([folder.name, values])}")
    return folder


def _stat(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None


def _stamp(found: os.stat_result | None) -> str:
    return digest(found and [found.st_ino, found.st_size, found.st_ctime_ns])


@cache
def _content(path: Path, stamp: str) -> str:
    return content_digest([path])
