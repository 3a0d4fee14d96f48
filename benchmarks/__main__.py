"""Print the figures of docs/figures.md. Run it with nothing else running.

python -m benchmarks [PART]...
"""

import os
import sys
from collections.abc import Callable

from benchmarks import (
    commands,
    coverage,
    decisions,
    diagnose,
    engines,
    fit,
    generation,
    generation_limits,
    hardware,
    kills,
    neighbour,
    overhead,
    peers,
    pipeline,
    planning,
    quantized,
    real_server,
    refusal,
    reports,
    served,
    served_faults,
    served_sizing,
    shipping,
    sooner,
    speedup,
    training,
    trend,
    tuned_training,
    turns,
    unseen,
    vendors,
)

PARTS: dict[str, Callable[[], None]] = {
    "loop": overhead.report,
    "bare": vendors.bare,
    "streams": vendors.throughput,
    "coverage": coverage.report,
    "reruns": pipeline.reruns,
    "answer": pipeline.time_to_answer,
    "sooner": sooner.report,
    "estimates": sooner.estimates,
    "commands": commands.report,
    "speedup": speedup.report,
    "best": shipping.best,
    "tune": shipping.tune,
    "unseen": unseen.report,
    "embeddings": peers.same_embeddings,
    "peers": peers.report,
    "quantized": quantized.report,
    "attention": speedup.attention,
    "turns": turns.against_itself,
    "gate": turns.gate,
    "stall": turns.stall,
    "neighbour": neighbour.report,
    "server": pipeline.server,
    "served": served.accuracy,
    "client": served.ceiling,
    "llama": real_server.report,
    "replay": real_server.replay,
    "faults": served_faults.report,
    "size-llama": served_sizing.llama,
    "size-transformers": served_sizing.transformers,
    "generation": generation.report,
    "limits": generation_limits.report,
    "forks": pipeline.forks,
    "step": training.step,
    "gradients": training.gradients,
    "fit": fit.report,
    "ray": training.ray,
    "trainer": tuned_training.report,
    "matmul": hardware.matmul,
    "memory": hardware.memory,
    "disk": hardware.disk,
    "compare": decisions.compare_errors,
    "fleet": decisions.fleet_errors,
    "diagnose": diagnose.report,
    "trend": trend.report,
    "report": reports.report,
    "planning": planning.report,
    "refusal": refusal.report,
    "kills": kills.report,
    "engines": engines.report,
}

# Or Snakemake's Slurm plugin would look for a controller as it loads.
os.environ["SLURM_CONF"] = os.devnull
names = sys.argv[1:] or list(PARTS)
if unknown := [name for name in names if name not in PARTS]:
    sys.exit(f"unknown part {unknown[0]!r}; choose from {', '.join(PARTS)}")
for name in names:
    print(f"== {name}", flush=True)
    PARTS[name]()
