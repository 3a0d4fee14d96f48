"""Run functions in throwaway processes, forked from a parent that has only imported."""

import gc
import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

from benchmill.machine import host
from benchmill.results.outcome import Outcome
from benchmill.results.status import TargetError
from benchmill.runner import failures
from benchmill.runner.barrier import Barrier
from benchmill.runner.deadline import MONITOR_NAME
from benchmill.runner.hangs import HangWatch
from benchmill.runner.lifetime import die_with_parent, kill_descendants
from benchmill.runner.startup import cuda_started

T = TypeVar("T")

# A process that is stuck in the driver outlives SIGKILL, so it is not waited for to the end.
_DYING_SECONDS = 10
START_METHOD = "BENCHMILL_START_METHOD"


class Children:
    """Make this after the imports. One forward pass in the parent would hang every fork."""

    def __init__(self) -> None:
        self.start_method = os.environ.get(START_METHOD) or ("spawn" if cuda_started() else "fork")
        if self.start_method not in ("fork", "spawn"):
            raise TargetError(f"{START_METHOD} must be fork or spawn, not {self.start_method!r}")
        self._context: Any = multiprocessing.get_context(self.start_method)
        gc.freeze()  # Or each child's first collection would copy the pages of every import.

    def barrier(self, count: int) -> Barrier:
        return Barrier.of(self._context, count)

    def run(
        self,
        calls: Sequence[Callable[[], T]],
        on_failure: Callable[[], None] | None = None,
        watch: HangWatch | None = None,
    ) -> list[T | Outcome]:
        """Run all calls at once, each in a new process. A failure's result is its Outcome."""
        oom_kills = host.oom_kills()
        running = {}
        for index, call in enumerate(calls):
            reader, writer = self._context.Pipe(duplex=False)
            process = self._context.Process(target=_answer, args=(call, writer, os.getpid()))
            process.start()
            writer.close()
            running[reader] = index, process
        results: dict[int, T | Outcome] = {}
        while running:
            # A dead child's own children can hold its pipe open, so its exit is polled for too.
            wait(list(running), timeout=1)
            for reader in [r for r, (_, p) in running.items() if r.poll() or not p.is_alive()]:
                index, process = running.pop(reader)
                with suppress(EOFError, OSError), reader:
                    if reader.poll():
                        results[index] = reader.recv()
                process.join()
                if index not in results:
                    kills = host.oom_kills() - oom_kills
                    results[index] = failures.from_exit_code(process.exitcode, kills)
                if isinstance(results[index], Outcome) and on_failure:
                    on_failure()
                elif watch and not isinstance(results[index], Outcome):
                    watch.finished(index)
            readers = {index: reader for reader, (index, _) in running.items()}
            for index, outcome in watch.hung(readers).items() if watch else ():
                _, process = running.pop(readers[index])
                kill_descendants(process.pid)
                process.kill()
                process.join(_DYING_SECONDS)
                readers[index].close()
                results[index] = outcome
                if on_failure:
                    on_failure()
        return [results[index] for index in range(len(calls))]

    @contextmanager
    def beside(self, call: Callable[[Callable[[float], bool]], None]) -> Iterator[None]:
        """Keep `call` running for the block. It is given a sleep that returns True at the end."""
        reader, writer = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_until, args=(call, reader, os.getpid()))
        process.start()
        try:
            yield
        finally:
            writer.send(None)
            process.join(10)
            process.kill()


def _answer(call: Callable[[], object], pipe: Connection, parent: int) -> None:
    die_with_parent(parent)
    try:
        result = call()
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        result = failures.from_exception(error)
    pipe.send(result)
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(0)  # Without waiting for threads that a user's model left running.


def _until(call: Callable[[Callable[[float], bool]], None], stop: Connection, parent: int) -> None:
    die_with_parent(parent)
    with suppress(OSError):
        Path("/proc/self/comm").write_text(MONITOR_NAME)
    call(stop.poll)
