"""The machine-wide lock that keeps runs, of any user or folder, from disturbing each other."""

import fcntl
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from benchmill.results.status import TargetError

LOCK_DIR = "BENCHMILL_LOCK_DIR"
_NOTE_BYTES, _PARTY_BYTES = 512, 64
_POLL_SECONDS = 0.25


@contextmanager
def machine_lock(
    purpose: str, exclusive: bool, on_wait: Callable[[str], None], party: str = "builds"
) -> Iterator[None]:
    """Hold the lock. If another job has it, pass its description to `on_wait`, and wait.

    Unless it is `exclusive`, jobs of the same `party` hold it together. The kernel releases the
    lock with its process, so a killed run leaves nothing to unlock.
    """
    file = _open("benchmill.lock")
    take = partial(_try, file, fcntl.LOCK_EX) if exclusive else partial(_join, file, party)
    try:
        if not take():
            time.sleep(_POLL_SECONDS)  # The first of a party has the lock alone for a moment.
            if not take():
                note = os.pread(file, _NOTE_BYTES, 0).decode(errors="replace")
                on_wait("".join(filter(str.isprintable, note)).strip() or "another benchmill job")
                if exclusive:
                    fcntl.flock(file, fcntl.LOCK_EX)
                while not take():
                    time.sleep(_POLL_SECONDS)
        holder = f"process {os.getpid()} of {psutil.Process().username()}, which {purpose}"
        with suppress(OSError):  # The lock works on a full disk too.
            os.pwrite(file, os.fsencode(holder)[:_NOTE_BYTES].ljust(_NOTE_BYTES), 0)
        yield
    finally:
        os.close(file)


@contextmanager
def try_gpu_lock(uuid: str) -> Iterator[bool]:
    """Hold a GPU's lock if no other job does, and yield whether that is so."""
    file = _open(f"benchmill-{uuid}.lock")
    try:
        yield _try(file, fcntl.LOCK_EX)
    finally:
        os.close(file)


def note_wait(holder: str) -> None:
    print(f"note: waiting for {holder}", file=sys.stderr)


def _try(file: int, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _join(file: int, party: str) -> bool:
    """Share the lock with a party. Its name, after the note, changes only under the whole lock."""
    name = party.encode().ljust(_PARTY_BYTES)
    if _try(file, fcntl.LOCK_EX):
        try:
            os.pwrite(file, name, _NOTE_BYTES)
        except OSError:  # On a full disk it keeps the whole lock.
            return True
    if _try(file, fcntl.LOCK_SH) and os.pread(file, _PARTY_BYTES, _NOTE_BYTES) == name:
        return True
    fcntl.flock(file, fcntl.LOCK_UN)
    return False


def _open(name: str) -> int:
    # Not TMPDIR, which often differs between users.
    path = Path(os.environ.get(LOCK_DIR) or "/tmp") / name
    umask = os.umask(0)  # Every user must be able to open it.
    try:
        path.parent.mkdir(mode=0o1777, parents=True, exist_ok=True)
        with suppress(FileExistsError):  # In /tmp, Linux refuses O_CREAT on another user's file.
            return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    except OSError as error:
        raise TargetError(
            f"the machine's lock {path} cannot be opened: {error.strerror}; set {LOCK_DIR} to a "
            "folder that all of this machine's users can write to"
        ) from None
    finally:
        os.umask(umask)
