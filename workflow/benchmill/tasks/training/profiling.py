"""What `benchmill profile` finds out about a training target."""

from typing import cast

from torch.nn import Module

from benchmill.machine import ranks
from benchmill.machine.device import Device
from benchmill.results.profile import TRACE_FILE, Profile
from benchmill.runtimes.pytorch.profile import time_layers
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.running import Workload
from benchmill.tasks.training.spec import TrainingSettings

# The first update makes the optimizer's state, and DDP orders its buckets in the second.
_WARMUP_UPDATES, _PROFILED_UPDATES = 2, 3


def profile_updates(job: MeasureJob, training: Workload, module: Module, device: Device) -> Profile:
    """Every rank calls this. The first also leaves a trace in the job's folder."""
    compiled = cast(TrainingSettings, job.target.settings).compile

    def update() -> None:
        training.call()
        device.synchronize()
        training.after()

    for _ in range(_WARMUP_UPDATES):
        update()
    trace = None if ranks.rank() else job.folder / TRACE_FILE
    on_gpu = device.place.type == "cuda"
    times = time_layers(update, None if compiled else module, _PROFILED_UPDATES, on_gpu, trace)
    notes = ["A compiled model has no layers left; `compile: false` shows them."] * compiled
    if ranks.count() > 1:
        notes.append(f"This is the first of {ranks.count()} ranks. Its waits are in the trace.")
    return Profile(times=times, notes=notes)
