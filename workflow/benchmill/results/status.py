"""How a target can end, and the errors that say so."""

from enum import StrEnum


class Status(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    INVALID = "invalid"
    OOM = "oom"
    TIMEOUT = "timeout"
    FAILED = "failed"
    NOT_RUN = "not_run"
    UNSUPPORTED = "unsupported"

    @property
    def fails(self) -> bool:
        return self not in (Status.OK, Status.SKIPPED)


class Cause(StrEnum):
    """Why a job failed, where the code that reads its outcome acts on that."""

    HANG = "hang"
    DISK_FULL = "disk-full"
    INTERRUPTED = "interrupted"
    """A person or the scheduler ended it."""


class TargetError(Exception):
    """Ends a target. The message is the `reason` that a person reads."""

    status = Status.FAILED


class Skipped(TargetError):
    status = Status.SKIPPED


class Invalid(TargetError):
    status = Status.INVALID
