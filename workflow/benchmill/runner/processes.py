"""Start a module's `main` in a process of its own: a new interpreter, or a fork of this one."""

import importlib
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

import psutil

from benchmill.runner.lifetime import die_with_parent

_library_descriptors: set[int] = set()


class Process:
    """A child that is sent `ending` when this process ends, even by kill -9.

    It runs `python -P -m module`, which keeps the working folder's files from hiding a module.
    With no `python` it is a fork, which has this process's imports. `streams` are the descriptors
    of its input, output and errors, where None is the null device.
    """

    def __init__(
        self,
        python: Sequence[str] | None,
        module: str,
        arguments: Sequence[object],
        environment: Mapping[str, str],
        streams: Sequence[int | None] = (None, 1, 2),
        *,
        passed: Collection[int] = (),
        ending: signal.Signals = signal.SIGTERM,
        setup: Callable[[], object] = lambda: None,
    ) -> None:
        words, parent = list(map(str, arguments)), os.getpid()

        def begin() -> int:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            die_with_parent(parent, ending)
            _redirect(streams, {*passed, *(() if python else _library_descriptors)})
            for descriptor in passed:
                os.set_inheritable(descriptor, True)
            setup()
            if python:
                os.execvpe(python[0], [*python, "-P", "-m", module, *words], environment)
            return run_main(module, words, environment)

        self.returncode: int | None = None
        # Or our own handlers would take a signal that reaches the child before it has reset them.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
        try:
            self.pid = os.fork()
            if not self.pid:
                exit_with(begin)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def has_ended(self, seconds: float | None = None) -> bool:
        """Wait for this long, or for the end."""
        if self.returncode is None:
            with suppress(psutil.TimeoutExpired):
                self.returncode = psutil.Process(self.pid).wait(seconds) or 0
        return self.returncode is not None

    def terminate(self) -> None:
        if self.returncode is None:
            os.kill(self.pid, signal.SIGTERM)


def keep_open_files(but: int) -> None:
    """Leave the files that are open now, which are those of libraries, open in all later forks."""
    _library_descriptors.update(_open_descriptors() - {but})


def _redirect(streams: Sequence[int | None], keep: Collection[int]) -> None:
    """Replace the standard streams, and close the other files, such as the parent's locks."""
    null = partial(os.open, os.devnull, os.O_RDWR)
    for number, copy in enumerate([null() if x is None else os.dup(x) for x in streams]):
        os.dup2(copy, number)
    for descriptor in _open_descriptors() - {0, 1, 2, *keep}:
        os.close(descriptor)


def run_main(module: str, arguments: Sequence[str], environment: Mapping[str, str]) -> int:
    """Call a module's `main` as a new interpreter with this environment would."""
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir, sys.argv = None, [module, *arguments]
    result = importlib.import_module(module).main(*arguments)
    if isinstance(result, str):  # As for `sys.exit`, this is the message of a failure.
        print(result, file=sys.stderr)
    return 1 if isinstance(result, str) else result or 0


def exit_with(function: Callable[[], int]) -> NoReturn:
    """End this process with the function's result, and without the second that unloading takes."""
    code = 1
    try:
        code = function()
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _open_descriptors() -> set[int]:
    listed = os.listdir("/proc/self/fd")  # noqa: PTH208  The listing's own is closed by now.
    return {int(name) for name in listed if os.path.lexists(f"/proc/self/fd/{name}")}
