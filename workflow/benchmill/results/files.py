"""Write files atomically, and cope with a full disk."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmill.spec.secrets import masked

_MIN_FREE_BYTES = 2**18
_START_BYTES = 1000


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a name to write to, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def may_replace(path: Path, start: bytes) -> bool:
    """Tell whether a file is absent or empty, or starts as ours do, by this regular expression."""
    if not path.exists():
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_START_BYTES)
    return not head.strip(b"\0") or bool(re.match(start, head, re.DOTALL))


def mask_log(path: Path) -> None:
    """Star out the secrets in a log, in place, so that its writers can go on appending."""
    with suppress(OSError), path.open("r+b") as log:
        text = log.read().decode(errors="surrogateescape")
        if (safe := masked(text)) != text:
            log.seek(0)
            log.write(safe.encode(errors="surrogateescape"))


def remove_partials(folder: Path) -> None:
    """Remove what killed writers left behind. Nothing may be writing to the folder."""
    for path in folder.glob(".*.[0-9]*.partial"):
        path.unlink(missing_ok=True)


@contextmanager
def reserved(folder: Path, size: int) -> Iterator[None]:
    """Reserve disk space during the block, so that a full disk can be reported after it."""
    path = folder / ".reserved"
    try:
        with suppress(OSError):
            size = min(size, shutil.disk_usage(folder).free // 2)  # Leave room for the work.
            path.write_bytes(os.urandom(size))  # A file system could compress zeros.
        yield
    finally:
        path.unlink(missing_ok=True)


def is_full(folder: Path) -> bool:
    """Check whether the disk that holds, or would hold, this folder has no useful space left."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    usage = shutil.disk_usage(existing)
    return usage.total > 0 and usage.free < _MIN_FREE_BYTES
