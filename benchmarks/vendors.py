"""Our rows beside the vendors' own loops: a bare call of each CPU runtime, and `benchmark_app`.

python -m benchmarks.vendors bare|throughput [SECONDS]
"""

import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.targets import Timer, alternate, bare_loop, job_for, load, our_loop, run
from benchmill.machine import host
from benchmill.models import store
from benchmill.models.built_in import samples_of
from benchmill.models.reference import Reference
from benchmill.models.tensors import Tensors
from benchmill.results.csvfile import read_rows
from benchmill.results.outcome import RESULT_FILE
from benchmill.runtimes.openvino.library import import_openvino
from benchmill.spec.jobs import MeasureJob
from benchmill.timing.intervals import student

_TINY = {"tiny": {"factory": f"{Path(__file__).with_name('tiny.py')}:build"}}
_DISTILBERT = {"distilbert": {"hf": "distilbert/distilbert-base-uncased-finetuned-sst-2-english"}}
_TURNS = 10
# The program's own entry point, with OpenVINO imported as benchmill does it: with no telemetry.
_BENCHMARK_APP = (
    "from benchmill.runtimes.openvino.library import import_openvino; import_openvino(); "
    "from openvino.tools.benchmark.main import main; main()"
)


def _pytorch(job: MeasureJob, x: torch.Tensor) -> dict[str, Timer]:
    loop = bare_loop(partial(store.load_module(job.model).eval(), x))
    return {"model(x) in inference_mode": torch.inference_mode()(loop)}


def _onnxruntime(job: MeasureJob, x: torch.Tensor) -> dict[str, Timer]:
    import onnxruntime as ort  # Only after benchmill, which turns its telemetry off.

    options = ort.SessionOptions()
    options.intra_op_num_threads = host.usable_cpus()
    session = ort.InferenceSession(job.graph, options, providers=["CPUExecutionProvider"])
    name, binding = session.get_inputs()[0].name, session.io_binding()
    binding.bind_cpu_input(name, x.numpy())
    binding.bind_output(session.get_outputs()[0].name)
    return {
        "session.run": bare_loop(partial(session.run, None, {name: x.numpy()})),
        "run_with_iobinding": bare_loop(partial(session.run_with_iobinding, binding)),
    }


def _openvino(job: MeasureJob, x: torch.Tensor) -> dict[str, Timer]:
    ov = import_openvino()
    model = (core := ov.Core()).read_model(job.graph)
    model.reshape(list(x.shape))
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    # Pinning would bind this thread, and so the other runtimes' too.
    compiled = core.compile_model(model, "CPU", options | {"ENABLE_CPU_PINNING": False})
    request = compiled.create_infer_request()
    request.set_input_tensor(ov.Tensor(x.numpy(), shared_memory=True))
    return {"request.infer": bare_loop(request.infer)}


def bare(seconds: float = 3) -> None:
    """Time a model of a few microseconds on each runtime: in turns, and then as a whole target."""
    loops: dict[str, Callable[[MeasureJob, torch.Tensor], dict[str, Timer]]] = {
        "pytorch": _pytorch,
        "onnxruntime": _onnxruntime,
        "openvino": _openvino,
    }
    for runtime, vendors_loops in loops.items():
        job = job_for(models=_TINY, model="tiny", runtime=runtime, budget=seconds, repeats=3)
        ours = our_loop(load(job))
        (x,) = _inputs(job)  # The runtimes keep only its address.
        theirs = vendors_loops(job, x)
        found = alternate({"ours": ours, **theirs}, rounds=round(20 * seconds), calls=300)
        run(job)
        row = 1e3 * _value(job, "latency_mean"), 1e3 * _value(job, "latency_p50")
        print(f"{runtime}: the row has a mean of {row[0]:.2f} and a p50 of {row[1]:.2f} µs")
        for name in theirs:
            own, other = 1e3 * found["ours"], 1e3 * found[name]
            print(
                f"  in turns, {np.median(own):.2f} µs against {np.median(other):.2f} for {name}: "
                f"{np.median(own - other):+.2f} µs",
                flush=True,
            )


def throughput(seconds: float = 3) -> None:
    """Choose `streams` by one run of each, and then take turns with `benchmark_app`."""
    cpus = host.usable_cpus()
    keys: dict[str, Any] = {"models": _DISTILBERT, "model": "distilbert", "runtime": "openvino"}
    keys |= {"scenario": "offline", "batch_size": 1, "seq_len": 128, "scored_half": "first"}
    counts = [n for n in range(1, cpus + 1) if cpus % n == 0]
    jobs = {n: job_for(**keys, streams=n, repeats=round(seconds)) for n in counts}
    first = {n: _rate_in_row(job) for n, job in jobs.items()}
    for streams, rate in first.items():
        print(f"the row with streams={streams} has {rate:.1f} samples/s", flush=True)
    job = jobs[best := max(first, key=first.__getitem__)]
    loop, steps, logs = our_loop(load(job)), round(seconds * first[best] / best), []

    def our_rate() -> float:
        loop(1)  # It too leaves out a first call.
        return 1e9 * best * steps / sum(loop(steps))

    for turn in range(_TURNS if seconds > 1 else 2):
        sides: list[Callable[[], float]] = [our_rate, partial(_their_rate, job, seconds)]
        order = -1 if turn % 2 else 1
        ours, theirs = [side() for side in sides[::order]][::order]
        print(f"  {ours:.1f} against benchmark_app's {theirs:.1f} samples/s", flush=True)
        logs.append(np.log(ours / theirs))
    log = student(logs)
    print(f"{np.exp(log.value):.3f} ±{log.half_width:.1%} times benchmark_app's throughput")


def _inputs(job: MeasureJob) -> Tensors:
    return Reference(job.model, 1, samples_of(job)).inputs(0)


def _value(job: MeasureJob, metric: str) -> float:
    (value,) = (row.value for row in read_rows(job.folder / RESULT_FILE) if row.metric == metric)
    assert value
    return value


def _rate_in_row(job: MeasureJob) -> float:
    run(job)
    return _value(job, "throughput")


def _their_rate(job: MeasureJob, seconds: float) -> float:
    """It is given our inputs. Left to itself, it would compute in bf16 and for a minute."""
    names, files, shapes = store.ensure(job.model).input_names, [], []
    job.scratch.mkdir(parents=True, exist_ok=True)
    for name, tensor in zip(names, _inputs(job), strict=True):
        np.save(file := job.scratch / f"{name}.npy", tensor.numpy())
        files.append(f"{name}:{file}")
        shapes.append(f"{name}{list(tensor.shape)}".replace(" ", ""))
    arguments = [
        "-m",
        str(job.graph),
        "-d",
        "CPU",
        "-hint",
        "throughput",
        "-infer_precision",
        "f32",
    ]
    arguments += ["-shape", ",".join(shapes), "-i", ",".join(files), "-t", str(round(seconds))]
    done = subprocess.run(
        [sys.executable, "-c", _BENCHMARK_APP, *arguments], capture_output=True, text=True
    )
    if not (found := re.search(r"Throughput: +([\d.]+) FPS", done.stdout)):
        raise SystemExit(done.stdout + done.stderr)
    return float(found[1])


if __name__ == "__main__":
    {"bare": bare, "throughput": throughput}[sys.argv[1]](*map(float, sys.argv[2:]))
