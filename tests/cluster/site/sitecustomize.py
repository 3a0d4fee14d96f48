"""Gives each node of the test cluster made-up GPUs of its own, in the processes that load torch."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

_USERS = {
    f"benchmill.{name}"
    for name in ("machine.cuda_probe", "runner.worker", "runner.node", "runner.rank")
}

# The nodes stand for separate machines, so each has its own lock.
if node := os.environ.get("SLURMD_NODENAME"):
    os.environ["BENCHMILL_LOCK_DIR"] = str(Path(os.environ["CARD_CONTEXTS"]).with_name(node))
    # Each job starts Snakemake twice, and this unused report would import pandas both times.
    unused = SimpleNamespace(create_efficiency_report=None)
    sys.modules["snakemake_executor_plugin_slurm.efficiency_report"] = unused

# This node's network is broken, for the ranks that have this variable.
if "benchmill.runner.rank" in sys.orig_argv and node == os.environ.get("BROKEN_NODE", ""):
    os.environ["GLOO_SOCKET_IFNAME"] = "missing0"

if _USERS & set(sys.orig_argv) and os.environ.get("CUDA_VISIBLE_DEVICES"):
    import torch

    from tests.doubles import cuda
    from tests.doubles.nvml import Card, Nvml

    cards = [
        Card(f"GPU-{node}-{index}", bus=index + 1, name=os.environ.get("CARD_NAME", "Fake A100"))
        for index in range(4)
    ]
    double = cuda.install(Nvml(cards, contexts=Path(os.environ["CARD_CONTEXTS"])))
    if "benchmill.machine.cuda_probe" in sys.orig_argv:
        torch.ones = double.ones
    if "benchmill.runner.rank" in sys.orig_argv:  # The doubles' tensors stay on the CPU.
        join = torch.distributed.init_process_group
        torch.distributed.init_process_group = lambda _, timeout, **rest: join(
            "gloo", timeout=timeout
        )

if "DEFAULT_MAX_WAIT" in os.environ and sys.orig_argv[1:3] == ["-m", "benchmill"]:
    from benchmill.pipeline.slurm import waiting

    waiting.DEFAULT_MAX_WAIT = float(os.environ["DEFAULT_MAX_WAIT"])
