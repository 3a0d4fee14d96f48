"""Make SIGTERM, and a SIGINT that reaches only this process, stop a run as Ctrl-C does."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import psutil

from benchmill.pipeline.resources import workflow_folder

_RESEND_SECONDS = 0.2


@contextmanager
def stop_jobs_on_signal(on_signal: Callable[[], None]) -> Iterator[None]:
    """Replace Snakemake's handler, which would wait for the running jobs however long they take."""
    over = threading.Event()

    def stop_jobs() -> None:
        on_signal()
        scripts = str(workflow_folder() / "scripts")
        while not over.is_set():  # A job may have been scheduled, but not yet started.
            for child in psutil.Process().children():
                with suppress(psutil.Error):
                    if any(scripts in word for word in child.cmdline()):
                        child.terminate()
            over.wait(_RESEND_SECONDS)

    def interrupt(number: int, frame: FrameType | None) -> None:
        for each in previous:  # A second signal must not cut the clean-up short.
            signal.signal(each, lambda number, frame: None)
        threading.Thread(target=stop_jobs, daemon=True).start()
        raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, interrupt) for number in heeded}
    try:
        yield
    finally:
        over.set()
        for number, handler in previous.items():
            signal.signal(number, handler)
