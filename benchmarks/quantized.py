"""SmolLM2 as `tune --max-kl` ships it, beside the builder's default int4 and llama.cpp's Q4_K_M.

KL divergence is from transformers' fp32 on Python's documentation, which the search never sees, and
is computed here without benchmill. llama.cpp's is its own, from f16, on the same tokens. That line
takes its programs on PATH, and the package gguf. Models are kept in QUANTIZED_FOLDER, if it is set.
"""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.generation import OUTPUT_LEN, PROMPT_LEN, llama_bench, ratio_text
from benchmarks.meter import cost
from benchmarks.targets import alternate, bare_loop

_MODEL, _MAX_KL = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.15
# llama-perplexity scores the second half of each window, so the others do too.
_WINDOW, _WINDOWS = 256, 12
_PAUSE = 0.2


def report(rounds: int = 7, measure: tuple[str, ...] = ("kl", "speed")) -> None:
    with tempfile.TemporaryDirectory(prefix="benchmill-") as temporary:
        folder = Path(os.environ.get("QUANTIZED_FOLDER", temporary)).absolute()
        patterns = ["*.json", "*.txt", "model.safetensors"]
        source = Path(snapshot_download(_MODEL, allow_patterns=patterns))
        _make_models(source, folder)
        predict = runpy.run_path(str(folder / "shipped/predict.py"))
        settings = json.loads((folder / "shipped/manifest.json").read_bytes())["settings"]
        print({key: settings.get(key) for key in ("precision", "recipe", "block_size")})
        threads = settings["threads"]
        generators = {
            name: partial(
                predict["new_generator"], predict["open_model"](folder / name, "cpu", 0, threads, 0)
            )
            for name in ("default", "shipped")
        }
        gguf = folder / "q4_k_m.gguf"
        if "kl" in measure:
            text = " ".join(" ".join(x.split()[:250]) for x in topics.values())[:30_000]
            for name, kl in _divergences(source, generators, text).items():
                print(f"{name}: KL {kl:.3f}", flush=True)
            if gguf.exists():
                print(f"{gguf.stem}: KL {_llama_divergence(gguf, text, threads):.3f}", flush=True)
        if "speed" in measure:
            timers = {name: bare_loop(partial(_generate, x)) for name, x in generators.items()}
            timers |= {gguf.stem: llama_bench(gguf, threads)} if gguf.exists() else {}
            found = alternate(timers, rounds, calls=1, pause=_PAUSE)
            for name, times in found.items():
                rate, ratio = (
                    1e3 * OUTPUT_LEN / np.median(times),
                    ratio_text(times, found["shipped"]),
                )
                print(f"{name}: {rate:.0f} tokens/s; the package has {ratio} times that")


def _make_models(source: Path, folder: Path) -> None:
    run = partial(subprocess.run, check=True, capture_output=True, cwd=folder)
    if not (folder / "shipped").exists():
        bound = f"--max-kl={_MAX_KL}"
        took = cost(
            "-m", "benchmill", "tune", f"hf:{_MODEL}", bound, "-o", "shipped", folder=folder
        )
        print(f"tune took {took.seconds:.0f} s")
    if not (folder / "default").exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source]
        options = ["--extra_options", "hf_token=false", "prune_lm_head=true"]
        run([*builder, "-o", "default", "-p", "int4", "-e", "cpu", *options])
    if shutil.which("llama-quantize") and not (folder / "q4_k_m.gguf").exists():
        from benchmarks.gguf_file import write_gguf

        write_gguf(source, folder / "f16.gguf")
        run(["llama-quantize", "f16.gguf", "q4_k_m.gguf", "q4_k_m"])


@torch.no_grad()
def _divergences(
    source: Path, generators: Mapping[str, Callable[..., Any]], text: str
) -> dict[str, float]:
    ids = AutoTokenizer.from_pretrained(source).encode(text)[: _WINDOW * _WINDOWS]
    rows, first = torch.tensor(ids).view(_WINDOWS, _WINDOW), _WINDOW // 2 + 1
    exact = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = exact(rows[:, :-1], logits_to_keep=_WINDOW - first).logits.log_softmax(-1)
    found = {}
    for name, new_generator in generators.items():
        generator = new_generator(batch_size=_WINDOWS, max_length=_WINDOW, min_length=_WINDOW)
        generator.append_tokens(rows[:, :first].int().numpy())
        steps = []
        for theirs, tokens in zip(expected.unbind(1), rows[:, first:].T, strict=True):
            logits = torch.tensor(generator.get_logits())
            steps.append((theirs.exp() * (theirs - logits[:, 0].log_softmax(-1))).sum(-1))
            generator.set_logits(logits.zero_().scatter_(2, tokens[:, None, None], 1.0).numpy())
            generator.generate_next_token()
        found[name] = float(torch.stack(steps).mean())
    return found


def _llama_divergence(gguf: Path, text: str, threads: int) -> float:
    (file := gguf.with_name("text.txt")).write_text(text, encoding="utf-8")
    command = ["llama-perplexity", "-f", file, "-c", _WINDOW, "--chunks", _WINDOWS, "-t", threads]
    command += ["--kl-divergence-base", gguf.with_name("logits.bin")]
    for more in (["-m", gguf.with_name("f16.gguf")], ["-m", gguf, "--kl-divergence"]):
        done = subprocess.run(
            [*map(str, command + more)], check=True, capture_output=True, text=True
        )
    return float(re.findall(r"Mean\s+KLD:\s+([\d.]+)", done.stdout + done.stderr)[0])


def _generate(new_generator: Callable[..., Any]) -> None:
    length = PROMPT_LEN + OUTPUT_LEN
    generator = new_generator(max_length=length, min_length=length)
    generator.append_tokens(list(range(1000, 1000 + PROMPT_LEN)))
    for _ in range(OUTPUT_LEN):
        generator.generate_next_token()
