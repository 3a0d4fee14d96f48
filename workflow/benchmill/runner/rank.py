"""One rank of a launched run. torchrun starts this module; Ray calls `run_rank`."""

import os
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist

from benchmill.machine import affinity, host, nccl, ranks
from benchmill.machine.cuda_probe import describe
from benchmill.machine.gpus import Gpu
from benchmill.results.files import write_text
from benchmill.results.samples import CaseSamples, Findings, Place, Repeat
from benchmill.results.status import TargetError
from benchmill.runner import failures
from benchmill.runner.barrier import Barrier
from benchmill.runner.lease import LEASED_GPU
from benchmill.runner.lifetime import die_with_starter
from benchmill.runner.repeat import profile, repeat
from benchmill.spec.jobs import MeasureJob, patience, read_job
from benchmill.spec.task import Launch
from benchmill.tasks.running import preload

RESULT_FILE = "repeat.json"
# In each rank's folder.
PLACE_FILE, NCCL_LOG = "place.json", "nccl.log"
_LEAVING_SECONDS = 30


def rank_folder(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}"


def place_of(gpu: Gpu | None) -> Place:
    if gpu is None:
        return Place(node=host.node_name(), device="cpu", name=host.cpu_name())
    known = gpu.model_dump(include={"name", "uuid", "serial", "pci_address"})
    index = os.environ.get(LEASED_GPU, gpu.index)
    return Place(node=host.node_name(), device=f"cuda:{index}", **known)


def run_rank(
    job: MeasureJob, folder: Path, number: int, rank: int, join: Callable[[], tuple[int, int]]
) -> Repeat:
    """`join` enters the process group, and returns the local rank and the index of its GPU."""
    own = rank_folder(folder, rank)
    try:
        own.mkdir(exist_ok=True)
        ranks.record_progress(own / "progress", min(patience(job) / 20, 1.0))
        if job.device == "cuda":
            nccl.log_to(own / NCCL_LOG)
        preload(job)
        return _measure(job, own, number, *join())
    except Exception as error:
        traceback.print_exc()
        failures.from_exception(error).model_copy(update={"ended": time.time()}).save(own)
        raise


def _measure(job: MeasureJob, own: Path, number: int, local_rank: int, index: int) -> Repeat:
    launch = job.target.settings.launch
    gpu = describe(index) if job.device == "cuda" else None
    if launch.gpu_affinity != "none":
        affinity.bind(launch.gpu_affinity, gpu.uuid if gpu else None, local_rank, launch.per_node)
    write_text(own / PLACE_FILE, place_of(gpu).model_dump_json())
    places, ready = ranks.gather(place_of(gpu)), time.time()
    require_layout(launch, places)
    if job.profiles:
        profile(job, gpu)
        return Repeat(pid=os.getpid(), measuring_seconds=0, cases={"": CaseSamples()})
    if job.nodes:  # Rows name a group as the plan does, whichever node has rank 0.
        places.sort(key=lambda place: job.nodes.index(place.node))
    result = _combine(ranks.gather(repeat(job, gpu, number, Barrier.alone())), places, ready)
    network = Findings()
    if gpu and dist.get_backend() == "nccl":  # It connects on first use, so the log is whole now.
        used = ranks.gather(nccl.transports(nccl.read_log(own / NCCL_LOG)))
        network = nccl.findings_of(used, launch.nodes)
    result.findings = (result.findings or Findings()) | network
    result.whole.findings.texts |= network.texts
    for case in result.cases.values():  # Only the first repeat's own findings are kept.
        case.findings.flags += network.flags
    return result


def require_layout(launch: Launch, places: list[Place]) -> None:
    """A metric from other ranks than those asked for would be filed under the wrong name."""
    found = list(Counter(place.node for place in places).values())
    if found != [launch.ranks] * launch.nodes:
        raise TargetError(
            f"{launch.ranks} ranks on each of {launch.nodes} nodes were asked for, but the "
            f"nodes have {found}"
        )


def _combine(repeats: list[Repeat], places: list[Place], ready: float) -> Repeat:
    """Times and losses are already agreed. What each rank read off its own device is not."""
    result = repeats[0].model_copy(update={"places": places, "ready": ready})
    result.readings = [reading for repeat in repeats for reading in repeat.readings]
    wholes = [repeat.whole for repeat in repeats]
    for name in {"load_time", "peak_memory"} & result.whole.findings.metrics.keys():
        result.whole.findings.metrics[name] = max(x.findings.metrics.get(name, 0) for x in wholes)
    energies = [whole.energy for whole in wholes if whole.energy]
    if result.whole.energy and len(energies) == len(repeats):
        result.whole.energy.joules = sum(energy.joules for energy in energies)
    else:
        result.whole.energy = None
    return result


def _main(job_file: str, folder: str, number: str) -> None:
    die_with_starter()  # torchrun puts each rank in a session of its own.
    job = cast(MeasureJob, read_job(Path(job_file)))
    rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])

    def join() -> tuple[int, int]:
        timeout = timedelta(seconds=patience(job))
        if job.device == "cpu":
            dist.init_process_group("gloo", timeout=timeout)
        else:
            place = torch.device("cuda", local_rank)
            torch.cuda.set_device(place)
            dist.init_process_group("nccl", timeout=timeout, device_id=place)
        return local_rank, local_rank

    try:
        result = run_rank(job, Path(folder), int(number), rank, join)
    except Exception:
        os._exit(1)  # Leaving the group in order would wait for the other ranks.
    if rank == 0:
        write_text(Path(folder) / RESULT_FILE, result.model_dump_json())
    # The result is saved, so nothing that goes wrong from here on may cost it.
    threading.Timer(_LEAVING_SECONDS, os._exit, [0]).start()
    try:
        dist.barrier()  # Or rank 0 could close connections that another is still reading from.
        dist.destroy_process_group()  # Or NCCL could cut off the barrier's last message.
    finally:
        os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
