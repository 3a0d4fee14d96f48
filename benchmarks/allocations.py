"""The real peak of a training target's tensors, from the CPU allocator's own records.

python -m benchmarks.allocations JOB_FILE RANK
"""

import os
import sys
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist

from benchmill.machine.device import Cpu
from benchmill.spec.jobs import MeasureJob, read_job
from benchmill.tasks.training import run


def peak_bytes(build: Callable[[], Callable[[], object]]) -> int:
    """Return the most that is allocated during two calls of what `build` returns."""
    with torch.profiler.profile(profile_memory=True) as profile:
        update = build()
        with torch.profiler.record_function("updates"):
            update()
            update()
    events = cast(Any, profile.profiler).kineto_results.events()
    start = next(event.start_ns() for event in events if event.name() == "updates")
    changes = sorted((x.start_ns(), x.nbytes()) for x in events if x.name() == "[memory]")
    totals = accumulate(size for _, size in changes)
    return max(total for (time, _), total in zip(changes, totals, strict=True) if time >= start)


def _main(file: Path, rank: int) -> None:
    job = cast(MeasureJob, read_job(file))

    def build() -> Callable[[], object]:
        training = run.load(job, Cpu(), 1)

        def update() -> None:
            training.call()
            training.after()

        return update

    run.preload(job)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store, world = file.with_name("meeting").as_uri(), job.target.settings.launch.world
    dist.init_process_group("gloo", store, rank=rank, world_size=world)
    print(peak_bytes(build), flush=True)
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
