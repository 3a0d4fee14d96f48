"""SmolLM2 in process, in turns with transformers' `generate` and with llama.cpp's `llama-bench`.

It takes the extra `genai`. The line for llama.cpp takes its programs on PATH, and the package gguf.
Build them for the machine: conda-forge's use no AVX, and are several times slower.
"""

import json
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from benchmarks import targets
from benchmarks.targets import Timer, alternate, bare_loop
from benchmill.config import load_suite
from benchmill.machine import host
from benchmill.machine.device import Cpu
from benchmill.machine.fingerprint import this_machine
from benchmill.models import causal
from benchmill.models.decoders import folder_on_disk
from benchmill.planning.plan import Plan
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.generation import run
from benchmill.timing.intervals import student
from benchmill.timing.loop import Loop

_MODEL = {"hf": "HuggingFaceTB/SmolLM2-135M-Instruct", "weights": "pretrained"}
PROMPT_LEN, OUTPUT_LEN = 32, 48
_GENERATE, _FASTEST, _LLAMA = "generate, fp32", "ONNX Runtime int4", "llama-bench, q4_0"
_CANDIDATES: dict[str, dict[str, Any]] = {
    "PyTorch eager fp32": {},
    _FASTEST: {"runtime": "onnxruntime", "precision": "int4"},
}
# Lets the threads of the runtime before stop spinning.
_PAUSE = 0.2


def report(folder: Path | None = None, rounds: int = 5) -> None:
    with tempfile.TemporaryDirectory(prefix="benchmill-") as temporary:
        _report(folder or Path(temporary), rounds)


def _report(folder: Path, rounds: int) -> None:
    jobs = {name: job_for(folder, **keys) for name, keys in _CANDIDATES.items()}
    workloads = {name: load(job) for name, job in jobs.items()}
    findings = {name: work.inspect() for name, work in workloads.items()}  # Raises if wrong.
    tpots: dict[str, list[float]] = {name: [] for name in workloads}
    timers = {name: _timer(work, tpots[name]) for name, work in workloads.items()}
    timers[_GENERATE] = _generate(jobs[_FASTEST])
    if shutil.which("llama-bench"):
        timers[_LLAMA] = _pure_q4(jobs[_FASTEST], folder)
    found = alternate(timers, rounds, calls=1, pause=_PAUSE)
    for name, times in found.items():
        line = f"{name}: {OUTPUT_LEN * 1e3 / np.median(times):.1f} tokens/s"
        if name != _GENERATE:
            line += f", {ratio_text(found[_GENERATE], times)} times {_GENERATE}"
        if name in findings:
            metrics, evidence = findings[name].metrics, findings[name].evidence
            read, bandwidth = evidence["bytes_per_step"], evidence["measured_bandwidth"]
            share = read / np.median(tpots[name]) / bandwidth
            line += (
                f"; output error {metrics['output_error']:.2g}, KL {metrics['kl_divergence']:.2g}, "
                f"agreement {metrics['agreement']:.0f}%; {read / 1e6:.0f} MB a step, "
                f"bandwidth_share {share:.2f} of {bandwidth / 1e9:.1f} GB/s"
            )
        print(line)
    if _LLAMA in found:
        print(f"{_FASTEST}: {ratio_text(found[_LLAMA], found[_FASTEST])} times {_LLAMA}")


def job_for(folder: Path, model: dict[str, str] = _MODEL, **keys: Any) -> MeasureJob:
    sizes = {"prompt_len": PROMPT_LEN, "output_len": OUTPUT_LEN}
    config = {
        "device": "cpu",
        "results": str(folder),
        "models": {"m": model},
        "benchmarks": {"b": {"task": "generation", "model": "m", **sizes, **keys}},
    }
    (path := folder / "generation.yaml").write_text(yaml.safe_dump(config))
    (job,) = Plan(load_suite(path, {}), this_machine(look_for_gpus=False)).selected
    for build in job.builds:
        targets.run(build)
    job.scratch.mkdir(parents=True, exist_ok=True)
    return job


def load(job: MeasureJob) -> run.Generation:
    run.preload(job)
    run.prepare(job)
    run.save_reference(job, Cpu(), host.usable_cpus())
    return run.load(job, Cpu(), host.usable_cpus())


def _timer(workload: run.Generation, tpots: list[float]) -> Timer:
    loop = Loop(workload.call, workload.stage, stopwatch=workload.stopwatch)

    def times(count: int) -> list[int]:
        calls = loop.run(count)
        tpots.extend((calls.host_ns - calls.device_ns) / 1e9 / (OUTPUT_LEN - 1))
        return calls.host_ns.tolist()

    return times


def _generate(job: MeasureJob) -> Timer:
    model = causal.load(job.model.instance, torch.device("cpu"), torch.float32)
    prompt = torch.randint(1000, 20000, (1, PROMPT_LEN))
    lengths = {"min_new_tokens": OUTPUT_LEN, "max_new_tokens": OUTPUT_LEN}
    mask = torch.ones_like(prompt)
    return bare_loop(
        partial(model.generate, prompt, attention_mask=mask, do_sample=False, **lengths)
    )


def _pure_q4(job: MeasureJob, folder: Path) -> Timer:
    """`--pure` quantizes every matrix to 4 bits, as ONNX Runtime's builder does."""
    from benchmarks.gguf_file import write_gguf

    source, wide, narrow = (
        folder_on_disk(job.model.instance.spec),
        folder / "f16.gguf",
        folder / "q4.gguf",
    )
    assert source
    if not narrow.exists():
        write_gguf(source, wide)
        subprocess.run(
            ["llama-quantize", "--pure", wide, narrow, "q4_0"], check=True, capture_output=True
        )
    print(f"{_LLAMA}: a file of {narrow.stat().st_size / 1e6:.0f} MB")
    return llama_bench(narrow, host.usable_cpus())


def llama_bench(gguf: Path, threads: int) -> Timer:
    # The prompt's pass gives the first token, so the same work has one step fewer than tokens.
    command = ["llama-bench", "-m", str(gguf), "-p", "0", "-n", "0", "-o", "json"]
    command += ["-pg", f"{PROMPT_LEN},{OUTPUT_LEN - 1}", "-t", str(threads)]

    def times(count: int) -> list[int]:
        done = subprocess.run([*command, "-r", str(count)], check=True, capture_output=True)
        return json.loads(done.stdout)[0]["samples_ns"]

    return times


def ratio_text(slow: np.ndarray, fast: np.ndarray) -> str:
    log = student(np.log(slow / fast).tolist())
    return f"{np.exp(log.value):.2f} ±{log.half_width or 0:.0%}"
