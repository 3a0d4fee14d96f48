"""What happens inside one measuring process, or inside each rank of a launch."""

import importlib
import os
from typing import Any

import torch

from benchmill.machine import host, ranks
from benchmill.machine.gpus import Gpu
from benchmill.machine.neighbours import Neighbours
from benchmill.machine.nvml import Sensor
from benchmill.models.tracing import record_imports
from benchmill.results.files import write_text
from benchmill.results.profile import PROFILE_FILE
from benchmill.results.samples import Findings, Repeat
from benchmill.results.status import TargetError
from benchmill.runner.barrier import Barrier
from benchmill.runner.drivers.closed_loop import Round
from benchmill.runner.peer import Peer
from benchmill.runner.synced import RankSyncedWatch
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.running import preload, run_module

# Where neighbours on the CPUs are watched for, the id of the process that all of ours descend from.
OUR_PROCESSES = "BENCHMILL_ROOT_PROCESS"


def driver_of(job: MeasureJob) -> Any:
    """Return the module that times a job. It has `run_round`, and may have `inspect`."""
    name = job.target.settings.driver
    return importlib.import_module(name if "." in name else f"benchmill.runner.drivers.{name}")


def prepare(job: MeasureJob) -> None:
    torch.set_num_threads(host.usable_cpus())
    run_module(job).prepare(job)


def inspect(job: MeasureJob, gpu: Gpu | None) -> Findings:
    """Check the workload at length, and say what really runs."""
    return driver_of(job).inspect(_round(job, gpu, 0, Barrier.alone()))


def profile(job: MeasureJob, gpu: Gpu | None) -> None:
    """Profile the target, and save what the first rank has found in the job's folder."""
    threads = _pin_cpus(job, gpu)
    found = run_module(job).profile(job, gpu, threads)
    if ranks.rank() == 0:
        write_text(job.folder / PROFILE_FILE, found.model_dump_json(indent=1))


def repeat(
    job: MeasureJob, gpu: Gpu | None, number: int, barrier: Barrier, peer: Peer | None = None
) -> Repeat:
    turn = _round(job, gpu, number, barrier)
    turn.peer = peer
    cases = driver_of(job).run_round(turn)
    barrier.leave()
    if job.stored:
        record_imports(job.stored.folder)
    return Repeat(
        pid=os.getpid(),
        measuring_seconds=turn.seconds,
        cases=cases,
        readings=turn.readings,
        findings=turn.findings,
    )


def _round(job: MeasureJob, gpu: Gpu | None, number: int, barrier: Barrier) -> Round:
    turn = Round(job, gpu, number, _pin_cpus(job, gpu), barrier, Sensor(gpu.uuid if gpu else ""))
    if root := os.environ.get(OUR_PROCESSES):
        turn.neighbours = RankSyncedWatch(Neighbours(int(root), os.sched_getaffinity(0)))
    return turn


def _pin_cpus(job: MeasureJob, gpu: Gpu | None) -> int:
    """Bind this process to its CPUs, and return its number of threads."""
    numa = job.target.placement.numa
    if isinstance(numa, tuple):
        index = gpu.index if gpu else 0
        if index >= len(numa):
            raise TargetError(f"numa lists a node for {len(numa)} GPUs, and this is cuda:{index}")
        numa = numa[index]
    if numa == "local" and gpu:
        numa = host.numa_node_of(gpu.pci_address)
    if isinstance(numa, int):
        host.bind_to_numa(numa)
    # The guard has shared the machine's CPUs out in this variable; a binding may leave fewer.
    share = int(os.environ.get("OMP_NUM_THREADS", host.usable_cpus()))
    threads = job.target.settings.threads or min(share, host.usable_cpus())
    torch.set_num_threads(threads)
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        # GPUs compile at the same time, and each `compile_time` must be from an empty cache.
        if gpu and name not in job.target.placement.env:
            os.environ[name] = str(job.scratch / f"{name.lower()}-{gpu.uuid}")
    preload(job)  # Done already, unless this is a fresh interpreter.
    return threads
