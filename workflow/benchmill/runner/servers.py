"""Start a user's server on a loopback port, wait until it is ready, and end it."""

import os
import re
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from ipaddress import ip_address
from pathlib import Path
from typing import IO

import psutil

from benchmill.machine.gpus import Gpu
from benchmill.machine.nvml import Sensor
from benchmill.results.files import write_text
from benchmill.results.status import TargetError
from benchmill.runner import keeper
from benchmill.runner.environment import worker_settings
from benchmill.runner.lifetime import kill_descendants
from benchmill.runner.processes import Process
from benchmill.spec.endpoint import LOOPBACK, NO_TELEMETRY
from benchmill.spec.jobs import HANG_SECONDS, MeasureJob
from benchmill.spec.secrets import masked
from benchmill.spec.text import printable

SERVER_LOG = "server.log"
_POLL_SECONDS, _ANSWER_SECONDS = 0.1, 5
_KEPT_BYTES, _KEPT_LINES = 2**20, 200
_QUOTED_LINES, _QUOTED_LENGTH = 3, 600
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class StartedServer:
    """`safe` takes what may not be saved out of a line that was logged after the start."""

    def __init__(
        self, job: MeasureJob, gpus: Sequence[Gpu], output: IO[bytes], safe: Callable[[str], str]
    ) -> None:
        self._job, self._gpus, self._output, self._safe = job, gpus, output, safe
        self._sensors = [Sensor(gpu.uuid) for gpu in gpus]
        self._ready_at: int | None = None
        """How many bytes it had logged when it was ready."""
        with socket.create_server((LOOPBACK, 0)) as unused:
            self.port: int = unused.getsockname()[1]
        self.load_seconds = 0.0

    @contextmanager
    def running(self, command: Sequence[str], folder: Path) -> Iterator[None]:
        streams = None, self._output.fileno(), self._output.fileno()
        self._keeper = Process(
            None, keeper.__name__, [folder, *command], self._environment(), streams
        )
        try:
            self._wait_until_ready()
            self._require_loopback()
            yield
        except TargetError as error:
            if self._ready_at is None or not self._keeper.has_ended(1):
                raise
            raise TargetError(f"the server died {self._ending()}") from error
        finally:
            self._keeper.terminate()
            if not self._keeper.has_ended(2 * keeper.GRACE_SECONDS):
                kill_descendants(self._keeper.pid)
            self._save_log()

    def joules(self) -> float | None:
        """Return the sum of its GPUs' energy counters. A CPU's can be read only by root."""
        counters = [x for sensor in self._sensors if (x := sensor.joules()) is not None]
        return sum(counters) if counters and len(counters) == len(self._sensors) else None

    def memory_mib(self) -> float | None:
        """On GPUs, what is in use now. Otherwise its processes' share of memory, or their peak."""
        if self._gpus:
            used = [mib for x in self._sensors if (now := x.read()) and (mib := now.memory_mib)]
            return sum(used) if len(used) == len(self._sensors) else None
        shares, peaks = 0, [0]
        for process in psutil.Process(self._keeper.pid).children(recursive=True):
            with suppress(psutil.Error, OSError):
                shares += process.memory_full_info().pss
                status = Path(f"/proc/{process.pid}/status").read_text()
                peaks += (1024 * int(kib) for kib in re.findall(r"VmHWM:\s*(\d+)", status))
        return max(shares, *peaks) / 2**20

    def _environment(self) -> dict[str, str]:
        """The user's own, as the server will have when it is deployed, and the target's GPUs."""
        ours = worker_settings(self._job)
        inherited = {name: value for name, value in os.environ.items() if name not in ours}
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [listed.split(",")[x.index] if listed else str(x.index) for x in self._gpus]
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(names)}
        return inherited | NO_TELEMETRY | self._job.target.placement.env | visible

    def _wait_until_ready(self) -> None:
        patience = self._job.target.effort.hang_timeout or HANG_SECONDS
        began = heard = time.monotonic()
        logged = 0
        while not self._answers():
            if self._keeper.has_ended(_POLL_SECONDS):
                raise TargetError(f"the server did not start: it ended {self._ending()}")
            if logged != (logged := self._logged()):
                heard = time.monotonic()
                self._save_log()
            elif time.monotonic() - heard > patience:
                raise TargetError(
                    f"the server is not ready on port {self.port}, and has logged nothing for "
                    f"{patience:g} s (`hang_timeout`). {self._end_of_log()}"
                )
        self.load_seconds, self._ready_at = time.monotonic() - began, self._logged()
        self._save_log()

    def _answers(self) -> bool:
        """A server that is loading answers 503, and one that has no such route 404."""
        connection = HTTPConnection(LOOPBACK, self.port, timeout=_ANSWER_SECONDS)
        with suppress(OSError, HTTPException), closing(connection):
            connection.request("GET", "/health")
            return connection.getresponse().status < 500
        return False

    def _require_loopback(self) -> None:
        for each in psutil.net_connections("tcp"):
            ours = each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == self.port
            if ours and each.laddr and not ip_address(each.laddr.ip).is_loopback:
                raise TargetError(
                    f"the server listens on {each.laddr.ip}, where other machines could use it; "
                    f"add --host {LOOPBACK} to `serve`"
                )

    def _logged(self) -> int:
        return os.fstat(self._output.fileno()).st_size

    def _lines(self) -> list[str]:
        def read(start: int, end: int) -> list[str]:
            start = max(start, end - _KEPT_BYTES)
            text = os.pread(self._output.fileno(), end - start, start).decode(errors="replace")
            return masked(_COLOUR.sub("", text)).splitlines()

        end = self._logged()
        ready = end if self._ready_at is None else self._ready_at
        return [*read(0, ready), *map(self._safe, read(ready, end)[-_KEPT_LINES:])]

    def _save_log(self) -> None:
        write_text(self._job.folder / SERVER_LOG, "".join(f"{line}\n" for line in self._lines()))

    def _ending(self) -> str:
        return f"with code {self._keeper.returncode}. {self._end_of_log()}"

    def _end_of_log(self) -> str:
        last = [" ".join(x.split()) for x in self._lines() if re.search(r"\w", x)][-_QUOTED_LINES:]
        quoted = printable(" / ".join(last)[-_QUOTED_LENGTH:])
        return f"{SERVER_LOG} ends: {quoted}" if last else "It logged nothing"


@contextmanager
def started(
    job: MeasureJob,
    command: Callable[[int], Sequence[str]],
    folder: Path,
    gpus: Sequence[Gpu],
    safe: Callable[[str], str],
) -> Iterator[StartedServer]:
    """Run the `command` for a port in `folder`, for the block."""
    # Its output may hold prompts, so it goes to a file with no name, which no kill leaves behind.
    with tempfile.TemporaryFile("a+b", dir=job.scratch) as output:
        server = StartedServer(job, gpus, output, safe)
        with server.running(command(server.port), folder):
            yield server
