"""Measure a target: prepare once, check on each device, then add processes until it is enough."""

import importlib
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from benchmill.machine import host, monitor
from benchmill.machine.cuda_probe import list_gpus
from benchmill.machine.gpus import Gpu, Gpus
from benchmill.machine.software import loaded_versions
from benchmill.results.outcome import Outcome
from benchmill.results.rows import now
from benchmill.results.samples import MONITOR_FILE, DeviceSamples, Samples
from benchmill.results.status import TargetError
from benchmill.runner import repeat
from benchmill.runner.children import Children
from benchmill.runner.hangs import HangWatch
from benchmill.runner.peer import Peer
from benchmill.runner.rank import place_of
from benchmill.runner.rounds import Rounds, Slot, columns_of, fail
from benchmill.runner.startup import importing
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.running import preload, run_module


def import_for(job: MeasureJob) -> None:
    """Import once what each of the job's forks would."""
    if job.device == "cpu" and job.stored and not job.graph:  # For counting FLOPs and profiling.
        importlib.import_module("torch._inductor")
    preload(job)


def measure(job: MeasureJob) -> Samples:
    with importing():
        import_for(job)
    driver = repeat.driver_of(job)
    software = loaded_versions(job.software, job.device == "cuda", job.target.placement.env)
    children, peer = Children(), Peer.inherited()
    if peer:
        peer.device = job.device
        peer.ask("setup")
    os.environ[repeat.OUR_PROCESSES] = str(_root_process(job, peer) or "")
    settings = job.target.settings
    launched = settings.launch.launched
    remote = launched and job.target.placement.ray_address is not None
    gpus = _gpus_of(job, children) if job.device == "cuda" and not remote else Gpus()
    local: Sequence[Gpu | None] = [None] if job.device == "cpu" else gpus.usable
    slots: list[Slot] = [(gpu, DeviceSamples(**columns_of([place_of(gpu)]))) for gpu in local]
    if settings.remote:
        slots = [(None, DeviceSamples.model_validate(job.target.server_columns))]
    if launched or settings.starts_server:
        slots = [(None, DeviceSamples(**columns_of([] if remote else list(map(place_of, local)))))]
    samples = Samples(
        node=host.node_name(),
        measured_at=now(),
        start_method=children.start_method,
        software=software,
        driver=gpus.driver,
        group_size=peer.group_size if peer else 1,
        devices=[record for _, record in slots],
    )
    prepares = hasattr(run_module(job), "prepare")
    (prepared,) = children.run([partial(repeat.prepare, job)]) if prepares else [None]
    if isinstance(prepared, Outcome):
        for _, record in slots:
            fail(record, prepared)
        return samples
    batches = [[slot] for slot in slots] if job.target.gpus_take_turns else [slots]
    with _monitored(job, children, gpus, peer):
        for batch in batches:
            if hasattr(driver, "inspect") and not launched:
                _inspect(job, children, batch, len(batches))
            for _ in () if peer else Rounds(job, children, [batch], len(batches)).alone():
                samples.save(job.folder)
        for _ in Rounds(job, children, batches).in_turns(peer) if peer else ():
            samples.save(job.folder)
    return samples


def first_gpu(job: MeasureJob) -> Gpu | None:
    return _gpus_of(job, Children()).usable[0] if job.device == "cuda" else None


def _gpus_of(job: MeasureJob, children: Children) -> Gpus:
    (found,) = children.run([list_gpus])
    if isinstance(found, Outcome):
        raise TargetError(f"looking for GPUs failed: {found.reason}")
    wanted = job.target.gpus
    count = max(len(found.usable), 1) if wanted == "all" else wanted
    if len(found.usable) < count:
        raise TargetError(found.problem or f"needs {count} GPUs, and found {len(found.usable)}")
    return Gpus(usable=found.usable[:count], driver=found.driver)


def _root_process(job: MeasureJob, peer: Peer | None) -> int | None:
    """Return the process that all of a CPU target's own descend from, if there is one."""
    # Ranks that srun or a Ray cluster starts are not our descendants, and would count as others.
    if job.device != "cpu" or job.node_count > 1 or job.target.placement.ray_address is not None:
        return None
    return peer.coordinator if peer else os.getpid()


def _monitored(
    job: MeasureJob, children: Children, gpus: Gpus, peer: Peer | None
) -> AbstractContextManager[None]:
    if job.monitor_interval is None:
        return nullcontext()
    uuids = [gpu.uuid for gpu in gpus.usable]
    path = job.folder / MONITOR_FILE
    # Together, the monitors of a group cost no more than that of one target.
    interval = job.monitor_interval * (peer.group_size if peer else 1)
    return children.beside(
        partial(monitor.watch, path, uuids, interval, worker=_root_process(job, peer))
    )


def _inspect(job: MeasureJob, children: Children, group: list[Slot], turns: int) -> None:
    watch = HangWatch(job, children.barrier(len(group)), turns)
    results = children.run([partial(repeat.inspect, job, gpu) for gpu, _ in group], watch=watch)
    for (_, record), result in zip(group, results, strict=True):
        if isinstance(result, Outcome):
            fail(record, result)
        else:
            record.findings = result
