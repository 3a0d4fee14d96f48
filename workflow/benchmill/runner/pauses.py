"""Pass Ctrl-Z on to a run in another process group, and keep a clock that it stops."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_paused_seconds = 0.0


def active_time() -> float:
    """Return the monotonic clock, less the time for which Ctrl-Z has stopped this process."""
    return time.monotonic() - _paused_seconds


@contextmanager
def pausing(process_group: int | None = None) -> Iterator[None]:
    """Make Ctrl-Z stop `active_time` and that process group, until this process is resumed."""

    def signal_group(number: int) -> None:
        if process_group:
            with suppress(ProcessLookupError):
                os.killpg(process_group, number)

    def pause(number: int, frame: FrameType | None) -> None:
        global _paused_seconds
        signal_group(signal.SIGTSTP)
        start = time.monotonic()
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        try:
            signal.raise_signal(signal.SIGTSTP)
        finally:  # A shell's `kill` resumes a stopped job only to end it.
            _paused_seconds += time.monotonic() - start
            signal.signal(signal.SIGTSTP, pause)
            signal_group(signal.SIGCONT)

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTSTP) == signal.SIG_IGN:
        yield
        return
    previous = signal.signal(signal.SIGTSTP, pause)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, previous)
