"""The fastest online targets against eager PyTorch, and `tune` against a whole matrix."""

import json
import tempfile
from pathlib import Path
from typing import Any

import yaml

from benchmarks.meter import cost
from benchmarks.targets import job_for
from benchmill.deploy.profile import profile_job
from benchmill.machine import host
from benchmill.results.csvfile import read_rows
from benchmill.results.outcome import RESULT_FILE
from benchmill.results.profile import by_operator
from benchmill.runner.turns import Member, take_turns
from benchmill.spec.jobs import MeasureJob
from benchmill.table.choices import Bounds, recommend
from benchmill.table.measurements import Measurement, group
from benchmill.table.ratios import speed_ratio
from benchmill.table.sources import load_source
from benchmill.table.words import name_of

_ORT_INT8 = {"runtime": "onnxruntime", "precision": "int8"}
_MODELS: dict[str, dict[str, Any]] = {
    "resnet50": {"model": "resnet50"},
    "bert-base": {"model": "bert-base", "seq_len": 128},
}
_SMALL_MODELS: dict[str, dict[str, Any]] = {
    "convnet": {"model": "resnet18", "image_size": 128},
    "transformer": {"model": "bert-base", "layers": 2, "seq_len": 32},
}
_CONTENDERS = 4


def best(*models: str, repeats: int = 7) -> None:
    """Measure each runtime's int8 in turns with eager fp32, and profile the fastest."""
    for name in models or _MODELS:
        keys = _MODELS[name] | {"repeats": repeats}
        choices = [{}, _ORT_INT8, {"runtime": "openvino", "precision": "int8"}]
        jobs = [job_for(**keys, **choice) for choice in choices]
        take_turns([Member(job) for job in jobs], quiet=True)
        eager, *others = map(_measurement, jobs)
        for m in others:
            print(
                f"{name}, {name_of(m)}: {m.shown('latency_mean')} ms, output error "
                f"{m.value('output_error'):.3f}; {speed_ratio(m, eager).cell} times eager fp32"
            )
        fastest = max(others, key=lambda m: m.positive("speedup"))
        spent = by_operator(profile_job(jobs[1 + others.index(fastest)]).times)
        shares = (f"{kind} {ms / sum(spent.values()):.0%}" for kind, ms in list(spent.items())[:5])
        print(f"  the time of {name_of(fastest)}: {', '.join(shares)}", flush=True)


def _measurement(job: MeasureJob) -> Measurement:
    """Only a target whose outputs passed their check has a result."""
    return group(read_rows(job.folder / RESULT_FILE))[0]


def tune(*models: str, batches: tuple[int, ...] = (1, 2, 4, 8)) -> None:
    """Each starts from an empty cache. The pick then takes turns with the matrix's fastest."""
    for name in models or _SMALL_MODELS:
        fixed = {"task": "inference", "scenario": "offline", **_SMALL_MODELS[name]}
        space = {
            "runtime": ["pytorch", "onnxruntime", "openvino"],
            "precision": ["fp32", "int8"],
            "threads": sorted({1, host.usable_cpus()}),
            "batch_size": list(batches),
            "memory_format": "contiguous",
            "compile": False,
            "quantization": "static",
            "exclude": [{"runtime": "pytorch", "precision": "int8"}],
        }
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            whole = _benchmill(folder, "run", _config(folder, "whole", fixed | space))
            config = _config(folder, "search", fixed | space, results="other")
            search = _benchmill(folder, "tune", config, "--budget=3600", "--output=shipped")
            options = recommend(load_source(folder / "results/whole").measurements, Bounds())[
                0
            ].options
            picked = json.loads((folder / "shipped/manifest.json").read_bytes())["settings"]
            fastest = [o.measurement for o in options[:_CONTENDERS]]
            chosen = [picked, *({**m.settings, **m.row.model_dump()} for m in fastest)]
            keys = ("runtime", "precision", "threads", "batch_size")
            matrices = [fixed | {key: each[key] for key in keys} for each in chosen]
            _benchmill(folder, "run", _config(folder, "judge", matrices, interleave=True))
            judged = load_source(folder / "results/judge").measurements
        pick = judged[0]
        winner = max(judged, key=lambda m: m.positive("speedup"))
        print(
            f"{name}: tune chose {name_of(pick)} in {search:.0f} s, {search / whole:.0%} of the "
            f"{whole:.0f} s for all {len(options)} targets; it has "
            f"{speed_ratio(pick, winner).cell} times the speed of the best, {name_of(winner)}",
            flush=True,
        )


def _config(folder: Path, name: str, benchmark: object, **top: object) -> Path:
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump({"device": "cpu", "benchmarks": {"b": benchmark}, **top}))
    return path


def _benchmill(folder: Path, *arguments: object) -> float:
    """Return the seconds that the command took."""
    return cost("-m", "benchmill", *arguments, folder=folder).seconds
