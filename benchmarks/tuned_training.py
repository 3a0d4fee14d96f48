"""`tune`'s choice for distilgpt2 beside transformers' Trainer at its defaults, update by update."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import transformers
import yaml

from benchmarks import poisson
from benchmarks.targets import job_for, load
from benchmill.tasks.training.run import Training

_MODEL = "distilbert/distilgpt2"
_BATCH, _UPDATES, _JUDGED = 16, 50, 128
# Trainer's defaults. It also clips the gradient's norm at 1, and lowers the rate linearly to 0.
_RECIPE = {"lr": 5e-5, "weight_decay": 0.0}
_SEARCHES = {"any precision": [], "fp32": ["--set=defaults={precision: fp32}"]}


def report() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        compare(folder, {name: choose(folder, name) for name in _SEARCHES})


def choose(folder: Path, search: str, *options: str) -> dict[str, Any]:
    """Return the keys that `tune` changes."""
    config = {"device": "cpu", "models": {"lm": {"hf": _MODEL}}, "benchmarks": {"b": _own(folder)}}
    (folder / "own.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "benchmill", "tune", "own.yaml", f"--output={search}"]
    subprocess.run([*command, *_SEARCHES[search], *options], cwd=folder, check=True)
    return json.loads((folder / search / "manifest.json").read_bytes())["changes"]


def _own(folder: Path) -> dict[str, Any]:
    file = str(poisson.write_seen(folder / "sentences.csv"))
    return {"task": "training", "model": "lm", "data_file": file, "batch_size": _BATCH, **_RECIPE}


class _Ours:
    """One of our targets, with Trainer's clipping and schedule, whose time counts."""

    def __init__(self, keys: Mapping[str, Any], updates: int) -> None:
        self.task = cast(Training, load(job_for(models={"lm": {"hf": _MODEL}}, **keys)))
        self.task.start_epoch(0, endless=True)
        optimizer = self.task.optimizer
        optimizer.register_step_pre_hook(self._clip)
        self._schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, updates)

    def _clip(self, *_: object) -> None:
        torch.nn.utils.clip_grad_norm_(self.task.module.parameters(), 1.0)

    def update(self) -> None:
        self.task.call()
        self.task.after()
        self._schedule.step()


class _Turns(transformers.TrainerCallback):
    """After each of Trainer's updates, the others make theirs."""

    def __init__(self, others: Mapping[str, _Ours]) -> None:
        self._others, self._start = others, 0.0
        self.seconds: dict[str, list[float]] = {name: [] for name in ("Trainer", *others)}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._lap("Trainer")
        for name, other in self._others.items():
            other.update()
            self._lap(name)

    def _lap(self, name: str) -> None:
        self.seconds[name].append(time.perf_counter() - self._start)
        self._start = time.perf_counter()


class _SameTexts(torch.utils.data.IterableDataset[dict[str, list[int]]]):
    """The texts of our updates, in their order and without their padding."""

    def __init__(self, task: Training) -> None:
        self._task = task

    def __iter__(self) -> Iterator[dict[str, list[int]]]:
        for inputs, _ in self._task.open_feed(True).epoch(0, endless=True):
            for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True):
                yield {"input_ids": ids[mask.bool()].tolist()}


def compare(folder: Path, choices: Mapping[str, Any], updates: int = _UPDATES) -> None:
    ours = {name: _Ours(_own(folder) | changes, updates) for name, changes in choices.items()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL)
    print(f"loss on {_JUDGED} unseen sentences before: {_loss(model, tokenizer):.4f}")
    arguments = transformers.TrainingArguments(
        str(folder / "trainer"),
        per_device_train_batch_size=_BATCH,
        max_steps=updates,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    torch.set_grad_enabled(True)
    transformers.Trainer(
        model,
        arguments,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=_SameTexts(next(iter(ours.values())).task),
        callbacks=[turns := _Turns(ours)],
    ).train()
    theirs, their_loss = np.array(turns.seconds["Trainer"][1:]), _loss(model, tokenizer)
    print(f"Trainer: {theirs.mean():.2f} s an update of {_BATCH}; loss {their_loss:.4f}")
    for name, side in ours.items():
        seconds, loss = np.array(turns.seconds[name][1:]), _loss(side.task.step.model, tokenizer)
        low, high = np.percentile(theirs / seconds, [25, 75])
        print(
            f"{name} {choices[name]}: {seconds.mean():.2f} s, {theirs.sum() / seconds.sum():.2f} "
            f"times as fast (quartiles {low:.2f} to {high:.2f}); loss after {updates} updates "
            f"{loss:.4f} ({loss / their_loss - 1:+.2%})"
        )


@torch.no_grad()
def _loss(model: Any, tokenizer: Any) -> float:
    """Return the mean over all tokens, in fp32 and with no dropout."""
    model.eval()
    total = count = 0.0
    for text in islice(poisson.sentences("unseen"), _JUDGED):
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        logits = model(input_ids=ids).logits[0, :-1]
        total += float(torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="sum"))
        count += len(logits)
    return total / count
