"""Packages beside NNCF and sentence-transformers, from text to answer, on Python's documentation.

PEER_PYTHON names a Python that has sentence-transformers, nncf and openvino. BACKENDS_PYTHON names
one with sentence-transformers[onnx,openvino], which needs an older transformers. Packages and the
peers' models are kept in PEERS_FOLDER, if that is set.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks import poisson
from benchmarks.meter import cost
from benchmill.timing.intervals import student

_TUNED = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
_EMBEDDERS = (_TUNED["minilm"], "intfloat/e5-small-v2", "sentence-transformers/all-mpnet-base-v2")
_BACKENDS = ("onnx-int8", "openvino", "openvino-int8")
_BOUND_MS, _BISECTIONS, _NEIGHBORS = 100, 5, 10
# Lets the threads of the side before stop spinning.
_PAUSE = 0.2
_NO_TELEMETRY = (
    "NNCF_CI", "OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY",
    "DO_NOT_TRACK",
)  # fmt: skip

Ask = Callable[..., Any]


def same_embeddings(*models: str) -> None:
    """Each fp32 package against sentence-transformers. Whole topics are past every length limit."""
    long = [text for text in topics.values() if len(text) > 5000][:4]
    texts = [*poisson.sentences("unseen")[:40], *long, "", "  Déjà vu, 東京!\n"]
    for model in models or _EMBEDDERS:
        with _folder(f"{model.partition('/')[2]}-fp32") as package, ExitStack() as stack:
            if not (package / "manifest.json").exists():
                keys = ("runtime=onnxruntime", "precision=fp32", "repeats=1", "steps=2", "name=one")
                with tempfile.TemporaryDirectory() as work:
                    _benchmill(work, "run", f"hf:{model}", *(f"--set={key}" for key in keys))
                    _benchmill(work, "export", "results/one", "fp32", "--output", package)
            sides = (stack.enter_context(_side(x, model, package)) for x in ("package", "fp32"))
            ours, theirs = (np.array(ask("answers", texts)) for ask in sides)
            gap = np.abs(ours - theirs).max()
            print(f"{model}: at most {gap:.1e} apart, on {len(texts)} texts", flush=True)


def report(*names: str, rounds: int = 3, seconds: float = 4, count: int | None = None) -> None:
    texts = poisson.sentences("unseen")[:count]
    for name in names or _TUNED:
        model, embeds = _TUNED[name], _TUNED[name] in _EMBEDDERS
        with _folder(name) as package, _folder(f"{name}-peers") as peers, ExitStack() as stack:
            if not (package / "manifest.json").exists():
                data = poisson.write_seen(peers / "seen.csv")
                bounds = "--rate=1000", f"--max-latency={_BOUND_MS}"
                _benchmill(peers, "tune", f"hf:{model}", "--data", data, *bounds, "-o", package)
            sides, answers = {}, {}
            for side in ("fp32", "package", "nncf", *(_BACKENDS if embeds else ())):
                folder = package if side == "package" else peers
                sides[side] = stack.enter_context(_side(side, model, folder))
                answers[side] = np.array(sides[side]("answers", texts))
            if not embeds:
                del sides["fp32"]
            print(f"{model}, on {len(texts)} sentences that nothing was calibrated on")
            turns = [[ask("rate", texts) for ask in sides.values()] for _ in range(2 * rounds)]
            offline = dict(zip(sides, np.array(turns).T, strict=True))
            for side, rates in offline.items():
                quality = _quality(answers[side], answers["fp32"], embeds)
                print(f"  offline, {side}: {_beside(rates, offline['package'])}; {quality}")
            ceilings = {side: 1.1 * offline[side].max() for side in ("package", "nncf")}
            held = [_capacities(sides, ceilings, texts, seconds, seed) for seed in range(rounds)]
            for side, rates in zip(ceilings, np.array(held).T, strict=True):
                text = _beside(rates, np.array(held)[:, 0])
                print(f"  within a p99 of {_BOUND_MS} ms, {side}: {text}", flush=True)


def _capacities(
    sides: dict[str, Ask], ceilings: dict[str, float], texts: list[str], seconds: float, seed: int
) -> list[float]:
    """Bisect each side's rate, in turns. Return the highest that it did hold, or else NaN."""
    spans = {side: [ceiling / 4, ceiling] for side, ceiling in ceilings.items()}
    held = dict.fromkeys(spans, np.nan)
    for _ in range(_BISECTIONS):
        for side, span in spans.items():
            rate = (span[0] * span[1]) ** 0.5
            if sides[side]("p99", texts, rate=rate, seconds=seconds, seed=seed) <= _BOUND_MS:
                span[0] = held[side] = rate
            else:
                span[1] = rate
    return list(held.values())


def _beside(rates: np.ndarray, ours: np.ndarray) -> str:
    text, log = f"{np.median(rates):.0f} a second", student(np.log(ours / rates).tolist())
    ratio = f", and ours is {np.exp(log.value):.2f} ±{log.half_width or 0:.0%} times that"
    return text if (rates == ours).all() else text + ratio


def _quality(found: np.ndarray, expected: np.ndarray, embeds: bool) -> str:
    if not embeds:
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        same = found.argmax(1) == expected.argmax(1)
        return f"fp32's class for {same.mean():.1%}, at an error of {error:.3f}"
    found, expected = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (found, expected))
    ours, theirs = (np.argsort(-x @ x.T)[:, 1 : _NEIGHBORS + 1] for x in (found, expected))
    recall = np.mean([np.isin(x, y).mean() for x, y in zip(ours, theirs, strict=True)])
    return f"cosine {(found * expected).sum(1).mean():.4f}, neighbour recall {recall:.1%}"


@contextmanager
def _side(name: str, model: str, folder: Path) -> Iterator[Ask]:
    variable = "BACKENDS_PYTHON" if name in _BACKENDS else "PEER_PYTHON"
    if not (python := sys.executable if name == "package" else os.environ.get(variable)):
        raise SystemExit(f"set {variable}.\n{__doc__}")
    command = [python, "-B", "-m", "benchmarks.peer_sides", name, model, str(folder)]
    environment, pipe = os.environ | dict.fromkeys(_NO_TELEMETRY, "1"), subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment) as process,
    ):

        def ask(do: str, texts: list[str], **load: float) -> Any:
            assert process.stdin and process.stdout
            time.sleep(_PAUSE)
            process.stdin.write(json.dumps({"do": do, "texts": texts, **load}).encode() + b"\n")
            process.stdin.flush()
            if not (line := process.stdout.readline()):
                log.seek(0)
                raise SystemExit(f"{name} has ended: {log.read()[-2000:]}")
            return json.loads(line)

        yield ask


@contextmanager
def _folder(name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="benchmill-") as temporary:
        folder = Path(os.environ.get("PEERS_FOLDER", temporary), name).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        yield folder


def _benchmill(folder: Path | str, *arguments: object) -> None:
    cost("-m", "benchmill", *arguments, folder=Path(folder))
