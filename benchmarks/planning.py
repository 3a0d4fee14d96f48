"""Planning at scale, against what Snakemake takes by itself."""

import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from statistics import median

import yaml

from benchmarks import meter
from benchmarks.meter import Cost
from benchmill.pipeline.resources import workflow_folder

_ROUNDS = 3
_TRIVIAL = """rule all:
    input: expand("out/{{n}}", n=range({count}))
rule one:
    output: "out/{{n}}"
    shell: "touch {{output}}"
"""
_MODELS = ["resnet50", "resnet101", "densenet169", "vgg16", "bert-base"]


def _config(folder: Path, targets: int) -> str:
    """Write a config in which half of the targets need a graph."""
    benchmark = {
        "task": "inference",
        "model": _MODELS,
        "runtime": ["pytorch", "onnxruntime"],
        "precision": ["fp32", "fp16"],
        "scenario": "offline",
        "batch_size": list(range(1, targets // (4 * len(_MODELS)) + 1)),
    }
    path = folder / f"{targets}.yaml"
    path.write_text(yaml.safe_dump({"device": "cuda", "benchmarks": {"b": benchmark}}))
    return str(path)


def _costs(folder: Path, commands: Mapping[str, list[str]], rounds: int) -> dict[str, Cost]:
    runs = [
        {name: meter.cost("-m", *line, folder=folder) for name, line in commands.items()}
        for _ in range(rounds)
    ]
    return {
        name: Cost(*map(median, zip(*(f[name] for f in runs), strict=True))) for name in commands
    }


def report(rounds: int = _ROUNDS) -> None:
    with tempfile.TemporaryDirectory(prefix="benchmill-") as name:
        folder = Path(name)

        def trivial(count: int) -> list[str]:
            (folder / f"{count}.smk").write_text(_TRIVIAL.format(count=count))
            return ["snakemake", "-n", "--cores=8", f"--snakefile={count}.smk"]

        ours = ["snakemake", "-n", "--cores=8", f"--snakefile={workflow_folder() / 'Snakefile'}"]
        commands = {"start-up": trivial(1), "trivial": trivial(1000 + 2 * len(_MODELS) + 2)}
        for count in (1000, 10_000):
            commands[f"plan {count}"] = ["benchmill", "plan", _config(folder, count)]
            commands[f"dry {count}"] = [*ours, "--configfile", _config(folder, count)]
        cost = _costs(folder, commands, rounds)

    for what, measured, base, goal in (
        (
            "`benchmill plan` of 10,000 targets over Snakemake's start-up",
            "plan 10000",
            "start-up",
            3,
        ),
        ("a dry run of 1,000 targets over a one-rule workflow's", "dry 1000", "trivial", 2),
    ):
        above, below = cost[measured].cpu_seconds, cost[base].cpu_seconds
        print(f"{what}: {above:.2f} s / {below:.2f} s = {above / below:.2f} (goal: {goal})")
    for what, kind in (("`benchmill plan`", "plan"), ("a dry run", "dry")):
        small, large = cost[f"{kind} 1000"], cost[f"{kind} 10000"]
        few, many = small.cpu_seconds, large.cpu_seconds
        print(
            f"{what} from 1,000 to 10,000 targets: {few:.2f} to {many:.2f} s "
            f"({many / few:.1f} times), {small.mib:.0f} to {large.mib:.0f} MiB "
            f"({large.mib / small.mib:.1f} times; goal for both: 10)"
        )


if __name__ == "__main__":
    report(*map(int, sys.argv[1:]))
