"""perftest's command lines and its output."""

import re
from typing import NamedTuple

from benchmill.machine.adapters import Port
from benchmill.tasks.rdma.spec import RdmaSettings

# Its "MB" is 2**20 bytes, and newer releases say so.
_BYTES_PER_SECOND = {"MB/sec": 2**20, "MiB/sec": 2**20, "Gb/sec": 1e9 / 8}
_COLUMN = re.compile(r"#bytes|#iterations|\S[^\[]*\[([^\]]+)\]")
_NUMBERS = re.compile(r"\s*\d+\s+\d+(\s+\d+\.\d+)+\s*")


class Result(NamedTuple):
    iterations: int
    seconds: float
    """The mean time for each message: its latency, or its bytes over the bandwidth."""


def command(
    settings: RdmaSettings, port: Port, tcp_port: int, gpu: int | None, dmabuf: bool = False
) -> list[str]:
    """Return the server's command. The client's has the server's address after it."""
    size = settings.message_size
    return [
        settings.program,
        f"--ib-dev={port.adapter}",
        f"--ib-port={port.number}",
        f"--port={tcp_port}",
        f"--iters={settings.iterations}",
        "--all" if size == "all" else f"--size={size}",
        "--CPU-freq",  # Or it complains wherever a core's clock is below its maximum.
        *["--bidirectional"] * settings.bidirectional,
        *([] if settings.gid_index is None else [f"--gid-index={settings.gid_index}"]),
        *([] if gpu is None else [f"--use_cuda={gpu}", *["--use_cuda_dmabuf"] * dmabuf]),
    ]


def read_results(output: str) -> dict[int, Result]:
    """Return the results by message size. The output may have the server's lines mixed in."""
    results: dict[int, Result] = {}
    titles: list[re.Match[str]] = []
    for line in output.splitlines():
        if line.split()[:1] == ["#bytes"]:
            titles = list(_COLUMN.finditer(line))
        elif _NUMBERS.fullmatch(line):
            size, iterations = map(int, line.split()[:2])
            for title, cell in zip(titles, map(float, line.split()), strict=False):
                if title[0].startswith("BW average") and title[1] in _BYTES_PER_SECOND and cell:
                    results[size] = Result(iterations, size / cell / _BYTES_PER_SECOND[title[1]])
                elif title[0] == "t_avg[usec]" and cell:
                    results[size] = Result(iterations, cell / 1e6)
    return results
