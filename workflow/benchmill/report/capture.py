"""Divert what Snakemake and its jobs print into a log file, and keep the terminal for ourselves."""

import io
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_STDOUT, _STDERR = 1, 2
_TAIL_LINES = 20
_DRAIN_SECONDS = 2


class _LossyFile(io.FileIO):
    """A file that drops what it cannot write. A closed pipe or a full disk must not end a run."""

    def write(self, data: object) -> int:
        view = memoryview(data)  # type: ignore[arg-type]
        with suppress(OSError):
            return super().write(view)
        return len(view)


def _lossy_text(file: int | Path, encoding: str) -> io.TextIOWrapper:
    buffer = io.BufferedWriter(_LossyFile(file, "w"))
    return io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True)


class Capture:
    """Until `close`, pass each line that is written to descriptors 1 and 2 to `on_line`."""

    def __init__(self, on_line: Callable[[str], None]) -> None:
        self.stdout = _lossy_text(os.dup(_STDOUT), sys.stdout.encoding)
        self.stderr = _lossy_text(os.dup(_STDERR), sys.stderr.encoding)
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._log: io.TextIOBase = io.StringIO()
        self._lock = threading.Lock()
        self._inner = sys.stdout, sys.stderr
        reader, writer = os.pipe()
        self._redirect(writer, writer)
        os.close(writer)
        self._thread = threading.Thread(target=self._read, args=(reader, on_line), daemon=True)
        self._thread.start()

    def log_to(self, path: Path) -> None:
        """Save what has been captured so far, and all that follows."""
        with self._lock, suppress(OSError):
            assert isinstance(self._log, io.StringIO)
            earlier, self._log = self._log.getvalue(), _lossy_text(path, "utf-8")
            self._log.write(earlier)

    def close(self) -> None:
        self._redirect(self.stdout.fileno(), self.stderr.fileno())
        self._thread.join(_DRAIN_SECONDS)  # A process that was left behind may hold the pipe open.

    def _redirect(self, stdout: int, stderr: int) -> None:
        for stream in self._inner:
            stream.flush()
        os.dup2(stdout, _STDOUT)
        os.dup2(stderr, _STDERR)

    def _read(self, descriptor: int, on_line: Callable[[str], None]) -> None:
        with os.fdopen(descriptor, errors="replace") as pipe:
            for line in pipe:
                with self._lock:
                    self._log.write(line)
                self.tail.append(line)
                on_line(line)
