"""Put a package into its folder whole, or not at all, whatever ends the process."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from benchmill.config import ConfigError
from benchmill.deploy.export.manifest import MANIFEST_FILE
from benchmill.results.files import write_text

# It is inside the package's folder, so that the files are moved and not copied again.
_WORK = ".benchmill-export"
_MOVING = "moving.json"


def require_empty(output: Path) -> None:
    """Refuse a folder that holds anything but what a killed export left."""
    try:
        if output.exists() and not (output.is_dir() and _names(output) <= _leftovers(output)):
            raise ConfigError(f"{output} is not an empty folder; remove it, or name another")
    except OSError as error:
        raise ConfigError(f"{output} cannot be read: {error.strerror}") from None
    parent = next(path for path in (output, *output.absolute().parents) if path.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise ConfigError(f"{output} cannot be made, since {parent} cannot be written to")


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yield a folder to fill, whose parent is scratch space. Its files then go to `output`."""
    require_empty(output)
    new, work = not output.exists(), output.absolute() / _WORK
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work / "lock").acquire(blocking=False)
    except Timeout:
        raise ConfigError(f"another export is writing to {output}") from None
    with lock:
        try:
            _remove_leftovers(output)
            require_empty(output)  # Another export may have ended since the first look.
            shutil.rmtree(work / "job", ignore_errors=True)
            yield (package := work / "job" / "package")
            names = sorted(_names(package), key=lambda name: name == MANIFEST_FILE)
            write_text(work / _MOVING, json.dumps(names))
            for name in names:
                (package / name).rename(output / name)
            (work / _MOVING).unlink()
        finally:
            _remove_leftovers(output)
            shutil.rmtree(work, ignore_errors=True)
            if new:
                with suppress(OSError):  # It holds the package.
                    output.rmdir()


def _names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()}


def _leftovers(output: Path) -> set[str]:
    moving = output / _WORK / _MOVING
    return {_WORK, *(json.loads(moving.read_bytes()) if moving.exists() else ())}


def _remove_leftovers(output: Path) -> None:
    for name in _names(output) & _leftovers(output) - {_WORK}:
        (output / name).unlink()
    (output / _WORK / _MOVING).unlink(missing_ok=True)
