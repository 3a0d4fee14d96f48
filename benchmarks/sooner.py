"""Whole runs from an empty cache: in turns with the released version, and against `plan`."""

import csv
import os
import subprocess
import tempfile
from pathlib import Path

import yaml

from benchmarks.meter import cost
from benchmill.config import load_suite
from benchmill.machine.fingerprint import this_machine
from benchmill.pipeline.resources import find_config, workflow_folder
from benchmill.planning.commits import with_commits
from benchmill.planning.estimate import estimate_jobs
from benchmill.planning.plan import Plan

_RELEASED = "1bd5422"
RUNS = {
    "demo": "demo",
    "resnet50": "timm:resnet50.a1_in1k",
    "distilbert": "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
_SERVER = {"task": "inference", "model": "resnet18", "scenario": "server", "max_latency": 200}


def report(*names: str) -> None:
    """It needs a git checkout. The side that goes first alternates, and models are downloaded."""
    with tempfile.TemporaryDirectory(prefix="benchmill-") as temporary:
        (released := Path(temporary, "released")).mkdir()
        archive = subprocess.check_output(["git", "archive", _RELEASED], cwd=workflow_folder())
        subprocess.run(["tar", "-x"], input=archive, cwd=released, check=True)
        cost("-m", "compileall", released / "workflow")
        sides = [(_RELEASED, released), ("this version", workflow_folder())]
        for name in names or RUNS:
            sides.reverse()
            seconds = {side: _run(name, side, code, Path(temporary)) for side, code in sides}
            print(f"{name}: {seconds['this version'] / seconds[_RELEASED]:.2f} of the time")


def _run(name: str, side: str, code: Path, temporary: Path) -> float:
    (folder := temporary / f"{name} {side}").mkdir()
    variables = os.environ | {"PYTHONPATH": str(code / "workflow")}
    spent = cost("-m", "benchmill", "run", RUNS[name], folder=folder, environment=variables)
    (results,) = folder.glob("results/*/results.csv")
    with results.open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["repeats"]]
    repeats = {row["target"]: int(row["repeats"]) for row in rows}
    noisy = {row["target"] for row in rows if "noisy" in row["flags"]}
    print(
        f"  {name}, {side}: {spent.seconds:.0f} s for {len(repeats)} targets, {len(noisy)} noisy, "
        f"with {sum(repeats.values())} repeats in all: {list(repeats.values())}",
        flush=True,
    )
    return spent.seconds


def estimates(*names: str) -> None:
    for name in names or ("demo", "server", "llm-cpu"):
        with tempfile.TemporaryDirectory(prefix="benchmill-") as temporary:
            folder = Path(temporary)
            config = folder / "server.yaml" if name == "server" else find_config(name)
            (folder / "server.yaml").write_text(yaml.safe_dump({"benchmarks": {"b": _SERVER}}))
            suite = with_commits(load_suite(config, {"results": str(folder / "results")}))
            plan = Plan(suite, this_machine())
            expected = sum(estimate_jobs(plan, plan.jobs).values())
            spent = cost("-m", "benchmill", "run", config, folder=folder).seconds
        print(f"{name}: {spent:.0f} s, and `plan` said {expected / spent:.2f} of that", flush=True)
