"""Hold one GPU of a pool, with CPUs of its own, while other jobs use the pool's other GPUs."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from benchmill.machine import affinity, nvml
from benchmill.machine.gpus import Gpu, ask_torch
from benchmill.machine.lock import machine_lock, note_wait, try_gpu_lock
from benchmill.results.files import write_text
from benchmill.results.status import TargetError
from benchmill.spec.hashing import digest
from benchmill.spec.jobs import GpuPool

# The leased GPU's index on the machine. It is the only one that the job's processes see.
LEASED_GPU = "BENCHMILL_LEASED_GPU"
_POLL_SECONDS = 0.5


class Lease:
    def __init__(self, pool: GpuPool, cpus: Sequence[set[int]]) -> None:
        self._pool, self._cpus = pool, dict(zip(pool.gpus, cpus, strict=True))
        self._held = ExitStack()
        self._gpu: Gpu | None = None

    def acquire(self) -> None:
        """Wait for a GPU, unless one is held. Raise `TargetError` if all have failed."""
        if self._gpu:
            return
        while not (gpu := self._take()):
            time.sleep(_POLL_SECONDS)
        self._gpu = gpu
        self._held.enter_context(_confined(gpu, self._cpus[gpu]))

    def release(self) -> None:
        self._gpu = None
        self._held.close()

    def drop_if_broken(self) -> bool:
        """After a failure, test the GPU. If it is the cause, the run uses it no more."""
        assert self._gpu
        # Twice, since a killed process may not have let go of an exclusive GPU yet.
        if ask_torch().usable or (found := ask_torch()).usable:
            return False
        problem = found.problem or "CUDA no longer finds it"
        write_text(self._pool.failures / self._gpu.uuid, problem)
        print(
            f"note: cuda:{self._gpu.index} has failed, and is left out: {problem}", file=sys.stderr
        )
        self.release()
        return True

    def _take(self) -> Gpu | None:
        pool = self._pool
        if not (sound := [gpu for gpu in pool.gpus if not self._has_failed(gpu)]):
            problem = (pool.failures / pool.gpus[0].uuid).read_text()
            raise TargetError(f"every GPU has failed in this run: {problem}")
        wanted = [gpu for gpu in sound if gpu.uuid == pool.home] or sound
        # A GPU that another program uses is the last resort.
        idle = [gpu for gpu in wanted if not nvml.process_count(gpu.uuid)]
        if not idle and not all(map(_is_free, wanted)):
            return None
        for gpu in sorted(idle or wanted, key=lambda gpu: gpu.uuid in pool.reserved):
            if self._held.enter_context(try_gpu_lock(gpu.uuid)) and not self._has_failed(gpu):
                return gpu
            self._held.close()
        return None

    def _has_failed(self, gpu: Gpu) -> bool:
        return (self._pool.failures / gpu.uuid).exists()


@contextmanager
def lease_from(pool: GpuPool, purpose: str) -> Iterator[Lease]:
    """Share the machine with the jobs that divide it in the same way, and with no other."""
    cpus = affinity.own_cpus([gpu.pci_address for gpu in pool.gpus])
    party = digest([[gpu.uuid for gpu in pool.gpus], list(map(sorted, cpus))])
    lease = Lease(pool, cpus)
    with machine_lock(purpose, False, note_wait, party):
        try:
            yield lease
        finally:
            lease.release()


def _is_free(gpu: Gpu) -> bool:
    with try_gpu_lock(gpu.uuid) as free:
        return free


@contextmanager
def _confined(gpu: Gpu, cpus: set[int]) -> Iterator[None]:
    """Hide the other GPUs, since one that has fallen off the bus keeps CUDA from starting."""
    variables = {"CUDA_VISIBLE_DEVICES": gpu.uuid, LEASED_GPU: str(gpu.index)}
    before = {name: os.environ[name] for name in variables if name in os.environ}
    allowed = os.sched_getaffinity(0)
    os.environ.update(variables)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
