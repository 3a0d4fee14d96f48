"""What the timing loop adds to a bare loop."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from benchmarks.targets import alternate, bare_loop, job_for, load, our_loop
from benchmill.machine.device import Cpu
from benchmill.models import store
from benchmill.models.reference import Reference
from benchmill.tasks.inference.boundary import Feeder
from benchmill.timing.loop import Loop, nothing


def report() -> None:
    for model, rounds, calls in (("spinner", 20, 25), ("resnet50", 60, 3)):
        job = job_for(model=model, memory_format="contiguous")  # As the bare module is.
        workload = load(job)
        bare = partial(store.load_module(job.model), *Reference(job.model, 1, None).inputs(0))
        timers = {"ours": our_loop(workload), "bare": torch.inference_mode()(bare_loop(bare))}
        found = alternate(timers, rounds, calls)
        print(
            f"{model}: {np.median(found['ours']):.3f} ms in our loop, "
            f"{np.median(found['bare']):.3f} ms in a bare one; "
            f"median ratio of {rounds} rounds {np.median(found['ours'] / found['bare']):.4f}"
        )

    session: Any = SimpleNamespace(inputs=(torch.zeros(1),), run=nothing)
    device = Cpu()
    feeder = Feeder(session, [(torch.ones(1),)], "device", device)
    loop = Loop(feeder.call, feeder.stage, nothing, device.synchronize)
    timers = {"ours": lambda count: loop.run(count).host_ns.tolist(), "bare": bare_loop(nothing)}
    found = alternate(timers, rounds=20, calls=10_000)
    added = np.median(found["ours"] - found["bare"]) * 1000
    print(f"an empty call reads {added:.3f} microseconds longer than in a bare loop")
