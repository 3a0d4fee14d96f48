"""A package's predict.py in a fresh process, behind the interface of a runtime's session."""

import os
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import torch

from benchmill.models.tensors import Tensors
from benchmill.results.samples import Findings
from benchmill.results.status import TargetError
from benchmill.runner.lifetime import die_with_parent
from benchmill.runtimes.session import Request
from benchmill.spec.jobs import MeasureJob

_SERVE = """
import sys
import time
from functools import cache
from itertools import cycle, islice
from multiprocessing.connection import Connection
sys.modules["benchmill"] = None
sys.path.insert(0, sys.argv[1])
from predict import Prepared, encode, load, load_pipeline, load_streams
link, calls = Connection(int(sys.argv[2])), {"encode": encode, "predict": load()}

def timed(name, batches, seconds, least):
    call, times, end = calls[name], [], time.monotonic() + seconds
    for batch in cycle(batches):
        start = time.perf_counter_ns()
        call(**batch)
        times.append(time.perf_counter_ns() - start)
        if len(times) >= least and time.monotonic() >= end:
            return times

streams = cache(load_streams)

def streamed(batches, count, keep):
    predict_all, start = streams(), time.perf_counter_ns()
    outputs = [x for x in predict_all(islice(cycle(batches), count)) if keep]
    return time.perf_counter_ns() - start, outputs

pipeline = cache(load_pipeline)

def replies(samples, how):
    if how == "prepared":
        return list(pipeline().replies(Prepared(*x) for x in samples))
    if how == "alone":
        return [next(pipeline().replies([x])) for x in samples]
    return [future.result() for future in [pipeline().submit(x) for x in samples]]

def listed(samples, seconds):
    answer, start, count = pipeline(), time.perf_counter(), 0
    while not count or time.perf_counter() < start + seconds:
        count += len(next(iter(answer(samples).values())))
    return count / (time.perf_counter() - start)

calls |= {"timed": timed, "streamed": streamed, "replies": replies, "listed": listed}
while True:
    name, arguments = link.recv()
    try:
        link.send(calls[name](**arguments))
    except Exception as error:
        link.send(f"{type(error).__name__}: {error}")
"""
# These say which libraries and which GPU were measured.
_KEPT = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES")


def users_environment(job: MeasureJob) -> dict[str, str]:
    """A user's process has neither the target's `env` nor a worker's settings for malloc."""
    ours = {*job.target.placement.env, "GLIBC_TUNABLES"} - {*_KEPT}
    return {k: v for k, v in os.environ.items() if k not in ours and k[:7] != "MALLOC_"}


class PackageSession:
    """The process starts with the first call."""

    def __init__(self, request: Request, folder: Path) -> None:
        self.inputs = tuple(tensor.clone() for tensor in request.inputs)
        self._job, self._names, self._folder = request.job, request.facts.input_names, folder
        self._log = request.job.scratch / "predict.log"
        self._started: tuple[subprocess.Popen[bytes], Connection] | None = None

    def run(self) -> Tensors:
        return self.predict(self.arrays(self.inputs))

    def arrays(self, inputs: Tensors) -> dict[str, Any]:
        return {name: x.numpy() for name, x in zip(self._names, inputs, strict=True)}

    def predict(self, arrays: dict[str, Any]) -> Tensors:
        return tuple(map(torch.tensor, self.call("predict", **arrays).values()))

    def call(self, function: str, /, **arguments: Any) -> Any:
        """Call one of the process's `calls`."""
        process, link = self._started = self._started or self._start()
        try:
            link.send((function, arguments))
            if not isinstance(answer := link.recv(), str):
                return answer
        except (EOFError, OSError):
            code, lines = process.wait(), self._log.read_text(errors="replace").splitlines()
            answer = next((x for x in reversed(lines) if "Error" in x), f"it ended with {code}")
        raise TargetError(f"its predict.py fails: {answer}")

    def inspect(self) -> Findings:
        return Findings()

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        near, far = socket.socketpair()
        with far, self._log.open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-B", "-c", _SERVE, self._folder, str(far.fileno())],
                pass_fds=[far.fileno()],
                env=users_environment(self._job),
                stdout=log,
                stderr=log,
                preexec_fn=die_with_parent,
            )
        return process, Connection(near.detach())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._started:
            process, link = self._started
            process.kill()
            process.wait()
            link.close()
