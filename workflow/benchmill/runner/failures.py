"""Turn an exception or an exit code into a status and a reason."""

import errno
import re
import signal
import traceback
from pathlib import Path

from benchmill.results.files import is_full
from benchmill.results.outcome import Outcome, read_outcome
from benchmill.results.status import Cause, Status, TargetError
from benchmill.spec.secrets import masked
from benchmill.spec.text import printable

_OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|can(no|')t allocate memory|failed to allocate|unable to allocate|bad_alloc"
    r"|_ALLOC_FAILED|allocation failed",
    re.IGNORECASE,
)
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_MAX_REASON_LENGTH = 600
DISK_FULL = "the disk is full"
# Torch's writer drops the error number, and says only this.
_TORCH_WRITE = re.compile(r"PytorchStreamWriter failed writing|unexpected pos \d+ vs \d+")


def from_exception(error: BaseException, smaller: str = "batch_size") -> Outcome:
    """Describe an exception. `smaller` is the config key to lower if memory has run out."""
    if isinstance(error, SystemExit):
        return Outcome(status=Status.FAILED, reason=_one_line(_describe_exit(error)))
    if isinstance(error, TargetError) and error.status != Status.FAILED:
        return Outcome(status=error.status, reason=_one_line(str(error)))
    reason = str(error) if isinstance(error, TargetError) else f"{type(error).__name__}: {error}"
    # Exporters and compilers wrap the error that matters in pages of advice.
    root = error
    while root.__cause__ is not None:
        root = root.__cause__
    if root is not error and not isinstance(error, TargetError):
        reason = f"{type(root).__name__}: {root} (inside {type(error).__name__})"
    if isinstance(root, MemoryError) or _OUT_OF_MEMORY.search(reason):
        reason = f"out of memory; try a smaller {smaller}. {reason}"
        return Outcome(status=Status.OOM, reason=_one_line(reason))
    if isinstance(root, OSError) and root.errno in (errno.ENOSPC, errno.EDQUOT):
        return _disk_full(f"{DISK_FULL}. {reason}")
    if _TORCH_WRITE.search(reason):
        return _disk_full(f"a write failed, as it does when {DISK_FULL}. {reason}")
    return Outcome(status=Status.FAILED, reason=_one_line(reason))


def _disk_full(reason: str) -> Outcome:
    return Outcome(status=Status.FAILED, reason=_one_line(reason), cause=Cause.DISK_FULL)


def from_exit_code(code: int, new_oom_kills: int) -> Outcome:
    """Describe the end of a process that saved no status."""
    if code == -signal.SIGKILL and new_oom_kills > 0:
        reason = "the kernel killed it when the host ran out of memory; try a smaller batch_size"
        return Outcome(status=Status.OOM, reason=reason)
    if code < 0:
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        return Outcome(status=Status.FAILED, reason=f"killed by {name} ({signal.strsignal(-code)})")
    return Outcome(status=Status.FAILED, reason=f"it exited with code {code} and no result")


def on_full_disk(outcome: Outcome, folder: Path) -> Outcome:
    """Add a full disk to the reason, since a worker can then neither log nor record it."""
    if outcome.status != Status.FAILED or outcome.cause or not is_full(folder):
        return outcome
    return _disk_full(f"{DISK_FULL}; {outcome.reason}")


def from_missing_input(path: Path) -> Outcome:
    """Describe a job that was started although one of its inputs was not built."""
    build = read_outcome(path.parent)
    if build and build.status == Status.NOT_RUN:
        return Outcome(status=Status.NOT_RUN, reason=build.reason)
    why = f"its build ended as {build.status}: {build.reason}" if build else "it was not built"
    return Outcome(status=Status.NOT_RUN, reason=f"it needs {path.parent.name}, but {why}")


def _describe_exit(error: SystemExit) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    callers = [frame for frame in frames if Path(frame.filename).name != "argparse.py"]
    place = f"{callers[-1].filename}:{callers[-1].lineno}" if callers else "the model"
    if len(callers) == len(frames):
        return f"SystemExit: {place} called sys.exit({error.code!r})"
    return (
        f"SystemExit: {place} parses the command line, which in a job is benchmill's own; move "
        'that call under `if __name__ == "__main__":`'
    )


def _one_line(text: str) -> str:
    line = printable(" ".join(_COLOURS.sub("", masked(text)).split()))
    return line if len(line) <= _MAX_REASON_LENGTH else f"{line[:_MAX_REASON_LENGTH]}..."
