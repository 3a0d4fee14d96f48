"""The errors behind `generation`'s limits: real weights, with a sound cache and a broken one."""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks.generation import job_for, load
from benchmill.tasks.generation import fidelity
from benchmill.tasks.generation.in_process import LIMITS

_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
_TARGETS = (
    *(("pytorch", precision) for precision in LIMITS),
    *(("onnxruntime", precision) for precision in ("fp32", "int8", "int4")),
)


def report() -> None:
    for name in _MODELS:
        with tempfile.TemporaryDirectory(prefix="benchmill-") as folder:
            for runtime, precision in _TARGETS:
                if runtime == "onnxruntime" and "gpt2" in name:  # Its builder lacks GPT-2.
                    continue
                model = {"hf": name, "weights": "pretrained"}
                job = job_for(Path(folder), model, runtime=runtime, precision=precision)
                line = _errors(load(job), breakable=runtime == "pytorch")
                print(f"{name}, {runtime} {precision}: {line}", flush=True)


def _errors(work: Any, breakable: bool) -> str:
    line = _describe(work)
    if breakable:
        engine, advance = work._generator, work._engine._advance

        def off_by_one(ids: Any) -> Any:
            logits = advance(ids)
            for layer in engine._cache.layers if ids.shape[1] > 1 else ():
                layer.cumulative_length += 1
            return logits

        engine._advance = off_by_one
        line += f"; with the cache one place off, {_describe(work)}"
    return line


def _describe(work: Any) -> str:
    logits = work._forced_logits()
    found = fidelity.compare(logits, work._reference["logits"])
    found["cache_error"] = work._cache_error(logits)
    return ", ".join(f"{name} {value:.3g}" for name, value in found.items())
