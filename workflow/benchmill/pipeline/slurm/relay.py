"""Run Slurm's commands on the host, for a job in a container, and start srun's tasks in it again.

An image's own Slurm would have to match the site's version, plugins and authentication.
"""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmill.runner.client import is_same_user

_COMMANDS = ("scancel", "scontrol", "squeue", "srun")
_ADDRESS = "BENCHMILL_SLURM_RELAY"
_SCRIPT = '#!/bin/sh\nexec python3 -P -m benchmill.pipeline.slurm.relay "${0##*/}" "$@"\n'
# These say where software is, and so differ between the host and the image.
_SEARCH_PATHS = re.compile(r"PATH|PYTHON(HOME|PATH|NOUSERSITE)|LD_(LIBRARY_PATH|PRELOAD)")
_OF_APPTAINER = re.compile(r"(APPTAINER|SINGULARITY)\w*")


def write_commands(folder: Path) -> None:
    """Write the commands that the container has in place of Slurm's."""
    from benchmill.results.files import write_text

    for path in (folder / name for name in _COMMANDS):
        if not os.access(path, os.X_OK):
            write_text(path, _SCRIPT)
            path.chmod(0o755)


@contextmanager
def serving(entering: Sequence[str]) -> Iterator[dict[str, str]]:
    """Serve for the block, and yield the container's variables. `entering` starts a container."""
    if "SLURM_JOB_ID" not in os.environ:
        yield {}
        return
    address = f"benchmill-{secrets.token_hex(8)}"

    def accept() -> None:
        with suppress(OSError):
            while True:
                link, _ = listener.accept()
                threading.Thread(target=_answer, args=(link, entering), daemon=True).start()

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{address}")
        listener.listen()
        threading.Thread(target=accept, daemon=True).start()
        yield {_ADDRESS: address}


def _answer(link: socket.socket, entering: Sequence[str]) -> None:
    with link, suppress(OSError):
        if not is_same_user(link):
            return
        _, (stdin, stdout, stderr), _, _ = socket.recv_fds(link, 1, 3)
        try:
            command, inside = json.loads(link.makefile().readline())
            command, variables = _on_host(command, inside, entering)
            process = subprocess.Popen(
                command, env=variables, stdin=stdin, stdout=stdout, stderr=stderr
            )
        finally:
            for each in (stdin, stdout, stderr):
                os.close(each)

        def end_with_caller() -> None:
            with suppress(OSError):
                link.recv(1)
            process.kill()

        threading.Thread(target=end_with_caller, daemon=True).start()
        link.sendall(bytes([process.wait() % 256]))


def _on_host(
    command: list[str], inside: dict[str, str], entering: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """Return the command and its variables, as they must be outside the container."""

    def differs(name: str) -> bool:
        return bool(_SEARCH_PATHS.fullmatch(name) or _OF_APPTAINER.fullmatch(name))

    if command[0] == "srun":
        program = next(at for at, word in enumerate(command) if at and not word.startswith("--"))
        paths = [f"{name}={inside[name]}" for name in filter(_SEARCH_PATHS.fullmatch, inside)]
        command = [*command[:program], *entering, "env", *paths, *command[program:]]
    variables = {name: value for name, value in inside.items() if not differs(name)}
    return command, variables | {name: os.environ[name] for name in filter(differs, os.environ)}


def _call(*command: str) -> int | str:
    with socket.socket(socket.AF_UNIX) as link, suppress(KeyError, OSError, IndexError):
        link.connect(f"\0{os.environ[_ADDRESS]}")
        if is_same_user(link):
            socket.send_fds(link, [b" "], [0, 1, 2])
            link.sendall(json.dumps([command, dict(os.environ)]).encode() + b"\n")
            return link.recv(1)[0]
    return f"{command[0]} could not be run on the host"


if __name__ == "__main__":
    sys.exit(_call(*sys.argv[1:]))
