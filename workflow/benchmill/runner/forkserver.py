"""Import torch and its libraries once for a whole local run, and fork each job from that process.

The server only imports: it runs no model, and starts no device and no thread pool. A job whose
environment could change what an import does starts a new interpreter, as all do on a cluster.
"""

import fcntl
import importlib
import json
import os
import secrets
import select
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from benchmill.machine.lock import machine_lock
from benchmill.machine.variables import is_set_for_each_job
from benchmill.runner import client, environment, processes
from benchmill.runner.startup import cuda_started, importing
from benchmill.spec.jobs import Job

_MODULE = "benchmill.runner.forkserver"
# In the server and its forks, the environment that the server started with. It is empty elsewhere,
# and also once an import has left the server unfit to fork, as by starting CUDA.
_started_with: dict[str, str] = {}
# The variables that libraries have set for themselves while they were imported.
_added: dict[str, str] = {}


@contextmanager
def serving(threads: int | None = None) -> Iterator[None]:
    """Keep a server for the block, unless the command that started this process has one.

    It serves the builds, and the targets with this many threads: by default, all CPUs.
    """
    if client.SERVER in os.environ:
        yield
        return
    address = f"benchmill-{secrets.token_hex(8)}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{address}")
        listener.listen()  # Its first clients wait here while it imports.
        number, variables = (
            listener.fileno(),
            environment.usual_environment(threads),
        )
        server = processes.Process(
            [sys.executable], _MODULE, [number], variables, (None, None, None), passed=[number]
        )
    os.environ[client.SERVER] = address
    try:
        yield
    finally:
        os.environ.pop(client.SERVER, None)
        server.terminate()
        server.has_ended()


def python_for(job: Job | None = None) -> list[str] | None:
    """Return the interpreter to start for a guard or a job's worker, or None if a fork will do."""
    settings = environment.import_settings(job) if job else {}
    same = _is_servers(os.environ) and settings.items() <= _started_with.items()
    return None if same else [sys.executable]


def library_variables() -> dict[str, str]:
    return _added


def _is_servers(variables: Mapping[str, str]) -> bool:
    """Check that a new interpreter with these variables would import what the server has."""
    inherited = dict(variables.items() - _added.items())
    return bool(_started_with) and deciding(inherited) == deciding(_started_with)


def deciding(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables in which a job may not differ from the server that forks it."""
    return {
        name: value
        for name, value in variables.items()
        if name.endswith("VISIBLE_DEVICES")
        or not (is_set_for_each_job(name) or name == "GLIBC_TUNABLES")
    }


def main(descriptor: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the jobs, which clean up.
    listener = socket.socket(fileno=int(descriptor))
    _started_with.update(os.environ)
    _import(partial(importlib.import_module, "benchmill.runner.measure"))
    while True:
        link, _ = listener.accept()
        with link, suppress(OSError, ValueError):
            if client.is_same_user(link):
                _answer(link, listener)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _answer(link: socket.socket, listener: socket.socket) -> None:
    _, streams, _, _ = socket.recv_fds(link, 1, 3)
    try:
        with link.makefile("rb") as file:
            interpreter, module, arguments, variables, folder, umask = json.loads(file.readline())
        if interpreter != client.interpreter() or not _is_servers(variables):
            return
        os.chdir(folder)
        _import(partial(preload_module, module, arguments))
        if _started_with and not os.fork():
            listener.close()
            os.umask(umask)
            work = partial(processes.run_main, module, arguments, variables)
            processes.exit_with(partial(_work_for, link, streams, work))
    finally:
        for stream in streams:
            os.close(stream)


def preload_module(module: str, arguments: Sequence[str]) -> None:
    """Import a module, and call its `preload` if it has one, which may only import too."""
    if preload := getattr(importlib.import_module(module), "preload", None):
        preload(*arguments)


def _import(load: Callable[[], object]) -> None:
    """What would run beside a measurement is left to the job that needs it."""
    from benchmill.models.tracing import users_modules

    def give_up(holder: str) -> None:
        raise TimeoutError(holder)

    before = users_modules()
    try:
        with suppress(TimeoutError), machine_lock("imports torch", False, give_up), importing():
            load()
        # A plugin's files would count among those of every later job's model.
        fit = users_modules() == before and not ("torch" in sys.modules and cuda_started())
    except Exception:  # A new interpreter will name the cause, which a second import would hide.
        fit = False
    _added.update({name: os.environ[name] for name in os.environ.keys() - _started_with.keys()})
    if not fit:
        _started_with.clear()


def _work_for(link: socket.socket, streams: list[int], work: Callable[[], int]) -> int:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    processes.keep_open_files(but=link.fileno())
    # The kernel sends SIGTERM as soon as the client hangs up or dies.
    fcntl.fcntl(link, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(link, fcntl.F_SETSIG, signal.SIGTERM)
    fcntl.fcntl(link, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([link], [], [], 0)[0]:
        return 1
    link.sendall(client.ACCEPTED)
    code = work()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    link.sendall(bytes([code]))
    return code


if __name__ == "__main__":  # Its forks import this module by name, and must find its state there.
    importlib.import_module(_MODULE).main(sys.argv[1])
