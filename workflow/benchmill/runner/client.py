"""Have the run's fork server call a module's `main`, or call it here if there is no such server.

python -m benchmill.runner.client MODULE ARGUMENT...
"""

import importlib
import json
import os
import signal
import socket
import struct
import sys
from contextlib import suppress
from typing import Any

from benchmill.runner.lifetime import die_with_starter
from benchmill.runner.startup import importing

# The variable that holds the server's address. It is an abstract socket's, and so leaves no file.
SERVER = "BENCHMILL_FORK_SERVER"
ACCEPTED = b"+"


def main(module: str, *arguments: str) -> Any:
    die_with_starter(signal.SIGTERM)
    with socket.socket(socket.AF_UNIX) as link:
        if _is_accepted(link, module, arguments):
            for number in (signal.SIGTERM, signal.SIGINT):  # The fork gets SIGTERM when we hang up.
                signal.signal(number, lambda *_: link.shutdown(socket.SHUT_WR))
            with suppress(OSError, IndexError):
                return link.recv(1)[0]
            return "the job's process was killed"
    with importing():
        loaded = importlib.import_module(module)
    return loaded.main(*arguments)


def is_same_user(link: socket.socket) -> bool:
    """Anyone on the machine can connect to an abstract socket, or take its name once it is free."""
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return struct.unpack("iII", credentials)[1] == os.getuid()


def interpreter() -> list[object]:
    """Return what a fork has from the server, and so must be the same for its client."""
    return [sys.executable, sorted(os.sched_getaffinity(0))]


def _is_accepted(link: socket.socket, module: str, arguments: tuple[str, ...]) -> bool:
    if SERVER not in os.environ:
        return False
    os.umask(umask := os.umask(0))
    request = [interpreter(), module, arguments, dict(os.environ), os.getcwd(), umask]  # noqa: PTH109
    with suppress(OSError):
        link.connect(f"\0{os.environ[SERVER]}")
        if is_same_user(link):
            socket.send_fds(link, [b" "], [0, 1, 2])
            link.sendall(json.dumps(request).encode() + b"\n")
            return link.recv(1) == ACCEPTED
    return False


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
