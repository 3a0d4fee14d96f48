"""Our training step against a bare PyTorch loop's, and Ray against torchrun."""

import subprocess
import sys
from typing import Any

import numpy as np
import torch
import torchvision

from benchmarks.targets import alternate, bare_loop, job_for, load, our_loop, write_config
from benchmill import load_results

_BATCH = 4


def step() -> None:
    ours = load(job_for(task="training", model="resnet18", batch_size=_BATCH))
    model = torchvision.models.resnet18()
    optimizer = torch.optim.SGD(model.parameters(), 1e-5, 0.9, weight_decay=1e-4, nesterov=True)
    images, labels = torch.randn(_BATCH, 3, 224, 224), torch.randint(1000, (_BATCH,))

    def bare() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    torch.set_grad_enabled(True)
    found = alternate({"ours": our_loop(ours), "bare": bare_loop(bare)}, rounds=40, calls=1)
    print(
        f"resnet18, batch {_BATCH}: {np.median(found['ours']):.1f} ms a step, "
        f"{np.median(found['bare']):.1f} ms in a bare loop; "
        f"median ratio of 40 rounds {np.median(found['ours'] / found['bare']):.3f}"
    )


def ray() -> None:
    """One epoch of configs/ray-parity.yaml's job, on two ranks."""
    job: dict[str, Any] = {
        "task": "training",
        "model": "fashion-mlp",
        "data": "fashion-mnist",
        "epochs": 1,
    }
    recipe: dict[str, Any] = {"lr": 0.001, "momentum": 0, "weight_decay": 0, "batch_size": 32}
    config = write_config("ray", **job, **recipe, ranks=2, repeats=3, launcher=["torchrun", "ray"])
    command = [sys.executable, "-m", "benchmill", "run", str(config)]
    subprocess.run(command, cwd=config.parent, check=True, capture_output=True)
    rows = load_results(config.parent / "ray" / config.stem).query("case == ''")
    for row in rows[
        rows["metric"].isin(["loss", "run_time", "startup_time", "ray_ratio"])
    ].itertuples():
        launcher = "ray" if '"ray"' in row.params else "torchrun"
        print(f"{launcher} {row.metric}: {row.value:.6g} ±{row.ci_high - row.value:.2g} {row.unit}")
