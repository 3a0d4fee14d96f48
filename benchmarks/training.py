"""Our training step against plain loops, its gradients' errors, and Ray against torchrun."""

import itertools
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

from benchmarks import segmenting
from benchmarks.targets import bare_loop, job_for, load, our_loop, run, write_config
from benchmill import load_results
from benchmill.results.csvfile import read_rows
from benchmill.results.outcome import RESULT_FILE
from benchmill.results.status import Invalid

_BATCH = 4
_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FAMILIES: dict[str, dict[str, int]] = {
    **{
        name: {"image_size": 64}
        for name in ("alexnet", "convnext_tiny", "densenet121", "efficientnet-b0", "resnet50")
    },
    **{name: {"seq_len": 32} for name in ("bert-base", "gpt2-small", "lstm", "smollm2-135m")},
}


def step() -> None:
    for compare in (_resnet, _segmentation, _lora):
        compare()


def _in_turns(title: str, ours: Any, bare: Callable[[], None], rounds: int) -> None:
    torch.set_grad_enabled(True)
    timers = [our_loop(ours), bare_loop(bare)]
    times = np.zeros((rounds + 2, 2))
    for number, row in enumerate(times):
        for side in (0, 1)[:: -1 if number % 2 else 1]:
            row[side] = timers[side](1)[0] / 1e6
    our_times, bare_times = times[2:].T
    low, ratio, high = np.percentile(our_times / bare_times, [25, 50, 75])
    print(
        f"{title}: {np.median(our_times):.1f} ms a step, {np.median(bare_times):.1f} ms in a plain "
        f"loop; median ratio of {rounds} rounds {ratio:.3f} (quartiles {low:.3f} to {high:.3f})"
    )


def _sgd(model: torch.nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), 1e-5, 0.9, weight_decay=1e-4, nesterov=True)


def _resnet() -> None:
    keys = {"model": "resnet18", "batch_size": _BATCH, "memory_format": "contiguous"}
    ours = load(job_for(task="training", **keys))
    optimizer = _sgd(model := torchvision.models.resnet18())
    images, labels = torch.randn(_BATCH, 3, 224, 224), torch.randint(1000, (_BATCH,))

    def bare() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    _in_turns(f"resnet18, batch {_BATCH}", ours, bare, 30)


def _segmentation() -> None:
    file = Path(segmenting.__file__)
    keys: dict[str, Any] = {"loss": f"{file}:dice", "data": f"{file}:load", "batch_size": 8}
    keys |= {"model": "seg", "models": {"seg": {"factory": f"{file}:build"}}}
    job = job_for(task="training", memory_format="contiguous", repeats=2, budget=4, **keys)
    run(job)
    rows = read_rows(job.folder / RESULT_FILE)
    times = (f"{x.metric} {x.value:.1f}" for x in rows if x.unit == "ms" and x.value)
    print(f"segmentation, flagged {rows[0].flags}: {', '.join(times)} ms")
    optimizer = _sgd(model := segmenting.build(8)[0])
    batches = iter(segmenting.load(8))

    def bare() -> None:
        images, masks = next(batches)
        optimizer.zero_grad()
        segmenting.dice(model(images), masks).backward()
        optimizer.step()

    _in_turns("segmentation with a slow loader", load(job), bare, 100)


def _lora() -> None:
    import peft
    from transformers import AutoModelForCausalLM

    keys: dict[str, Any] = {"lora_rank": 8, "batch_size": 2, "seq_len": 128}
    ours = load(job_for(task="training", model="smol", models={"smol": {"hf": _SMOL}}, **keys))
    base = AutoModelForCausalLM.from_pretrained(_SMOL, dtype=torch.float32, use_cache=False)
    config = peft.LoraConfig(r=8, target_modules="all-linear")
    model = peft.get_peft_model(base, config).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
    tokens = torch.randint(1000, base.config.vocab_size, (2, 128))

    def bare() -> None:
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()

    _in_turns("SmolLM2-135M with LoRA, 2 x 128 tokens", ours, bare, 24)


def gradients() -> None:
    """The errors of sound runs, which the limits are set from."""
    for model, precision in itertools.product(_FAMILIES, ("fp32", "amp-bf16")):
        keys = {"model": model, "precision": precision, "batch_size": _BATCH, **_FAMILIES[model]}
        try:
            found = load(job_for(task="training", **keys)).inspect()
        except Invalid as error:
            print(f"{model} {precision}: invalid: {error}")
            continue
        sensitivity = found.evidence["gradient_check"].get("sensitivity")
        noise = f", and {sensitivity:.2g} from noise alone" if sensitivity else ""
        print(f"{model} {precision}: {found.metrics['gradient_error']:.2g}{noise}")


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
