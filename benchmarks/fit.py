"""`plan --fit` against real peaks of tensors, and for Llama 3.1 8B against a closed form."""

import csv
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.targets import job_for, write_config
from benchmill.results.files import write_text
from benchmill.spec.jobs import JOB_FILE
from benchmill.tasks.running import run_module

_MODELS = {
    "distilgpt2": {"hf": "distilbert/distilgpt2"},
    "smol": {"hf": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "whisper": {"hf": "openai/whisper-tiny"},
    "convnext": {"timm": "convnextv2_nano", "weights": "random"},
}
CASES: list[dict[str, Any]] = [
    {"model": "resnet50", "batch_size": 8},
    {"model": "bert-base", "batch_size": 4, "seq_len": 128, "precision": "amp-bf16"},
    {"model": "smol", "batch_size": 2, "seq_len": 256, "lora_rank": 8},
    {"model": "smol", "batch_size": 2, "seq_len": 128, "activation_checkpointing": True},
    {"model": "distilgpt2", "batch_size": 2, "seq_len": 128, "ranks": 2},
    {"model": "distilgpt2", "batch_size": 2, "seq_len": 128, "ranks": 2, "sharding": "fsdp"},
    # The predictor was finished before it was tried on these.
    {"model": "whisper", "batch_size": 2},
    {"model": "convnext", "batch_size": 8},
]


def predicted(size: str, *flags: str, **keys: Any) -> dict[str, str]:
    config = write_config(models=_MODELS, task="training", **keys)
    command = [sys.executable, "-m", "benchmill", "plan", str(config), "--fit", size, "--csv"]
    (row,) = csv.DictReader(subprocess.check_output([*command, *flags], text=True).splitlines())
    return row


def real_mib(**keys: Any) -> float:
    """Train for real, on gloo ranks, and return the highest of their peaks."""
    job = job_for(models=_MODELS, task="training", **keys)
    write_text(file := job.folder / JOB_FILE, job.model_dump_json())
    run_module(job).prepare(job)
    command = [sys.executable, "-m", "benchmarks.allocations", str(file)]
    ranks = [
        subprocess.Popen(
            [*command, str(rank)], stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]
        )
        for rank in range(job.target.settings.launch.world)
    ]
    return max(int(rank.communicate()[0]) for rank in ranks) / 2**20


def against_real(cases: list[dict[str, Any]] = CASES) -> None:
    for keys in cases:
        ours, real = float(predicted("8GiB", **keys)["predicted_memory"]), real_mib(**keys)
        print(f"{keys}: predicted {ours:,.0f} MiB, real {real:,.0f}, {ours / real - 1:+.1%}")


def llama() -> None:
    """The closed form is for the start of the backward pass, where the loss has its gradient."""
    layers, width, keys, inner, words, tokens, ranks = 32, 4096, 1024, 14336, 128256, 8192, 64
    block = 2 * width * (width + keys) + 3 * width * inner + 2 * width
    outside = 2 * words * width + width
    share = 4 * (layers * block + outside) / ranks
    # In bytes for each token. A norm keeps its input in fp32, and two results in bf16. Attention
    # keeps its queries, keys, values and output, and the MLP four inner tensors.
    kept = 2 * 8 * width + 2 * (2 * width + 2 * keys) + 2 * 4 * inner
    closed = {
        "weights": share,
        "optimizer": 2 * share,
        # The embedding and the head stay gathered, in bf16.
        "communication": 2 * outside,
        # In fp32: the log-probabilities, their gradient, and that of the logits.
        "activations": tokens * (layers * kept + 8 * width + 3 * 4 * words),
    }
    start = time.perf_counter()
    row = predicted(
        "80GiB",
        "--set=device=cuda",
        model="llama3.1-8b",
        batch_size=1,
        seq_len=tokens,
        precision="amp-bf16",
        sharding="fsdp",
        ranks=8,
        nodes=ranks // 8,
    )
    seconds = time.perf_counter() - start
    print(f"llama3.1-8b on {ranks} ranks: {seconds:.0f} s; largest batch {row['largest_batch']}")
    for part, size in (closed | {"predicted": sum(closed.values())}).items():
        ours, exact = float(row[f"{part}_memory"]), size / 2**20
        print(f"  {part}: {ours:,.0f} MiB, closed form {exact:,.0f}, {ours / exact - 1:+.1%}")


def report() -> None:
    against_real()
    llama()
