"""The workflow as a module, Snakemake's own report, conda and Docker."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
import yaml

from benchmill.config import load_suite
from benchmill.pipeline import conda
from benchmill.pipeline.conda import Environment
from benchmill.results.csvfile import read_rows
from benchmill.results.run import read_run
from tests.doubles.packages import add_package
from tests.support import ROOT, benchmill, snakemake, write_config

ONCE = {"repeats": 1, "warmup_steps": 1, "steps": 2, "threads": 1}
MATMUL = {"task": "matmul", "size": 64}
MAIN = """
module bench:
    snakefile: {snakefile!r}
    config: config["bench"]
    prefix: "speed"

use rule * from bench as bench_*

rule verdict:
    default_target: True
    input: rules.bench_aggregate.output[0], rules.bench_all.input
    output: "verdict.csv"
    run: shell("cp {{input[0]}} {{output}}")

onsuccess:
    print("the main workflow's handler ran")
"""


def test_as_a_module_of_another_workflow(tmp_path):
    (tmp_path / "Snakefile").write_text(MAIN.format(snakefile=str(ROOT / "Snakefile")))
    bench = {"name": "mine", "device": "cpu", "defaults": ONCE, "benchmarks": {"m": MATMUL}}
    (tmp_path / "main.yaml").write_text(yaml.safe_dump({"bench": bench, "other": 1}))
    command = [sys.executable, "-m", "snakemake", "--cores=2", "--configfile=main.yaml"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "the main workflow's handler ran" in run.stdout
    rows = read_rows(tmp_path / "verdict.csv")
    assert {(row.task, row.status) for row in rows} == {("matmul", "ok")}
    assert rows == read_rows(tmp_path / "speed/results/mine")
    assert (tmp_path / "speed/results/mine/report.html").exists()
    assert not (tmp_path / "results").exists()


def test_jobs_run_in_the_conda_environment_and_the_report_holds_the_results(tmp_path, monkeypatch):
    """A conda that makes its environment from this one, with two packages of other versions."""
    bin_folder, site = tmp_path / "bin", tmp_path / "site"
    numpy = Path(np.__file__).parent
    add_package(site, "ray", "99")
    add_package(site, "numpy", f"{np.__version__}+conda", files={})
    (site / "numpy").symlink_to(numpy)
    python = f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{site}" exec {sys.executable} "$@"\n'
    bin_folder.mkdir()
    for name, text in {"python.in": python, "conda": FAKE_CONDA, "activate": ""}.items():
        (bin_folder / name).write_text(text)
        (bin_folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{bin_folder}:{os.environ['PATH']}")

    config = write_config(tmp_path, {"m": MATMUL}, defaults=ONCE)
    run = benchmill("run", config, "--sdm", "conda", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    details = read_run(tmp_path / "results/test")
    (files,) = details.targets.values()
    assert details.software["ray"] == "99"
    assert '"ray":"99"' in (tmp_path / "results/test" / files.folder / "samples.json").read_text()
    assert "Measuring m-" in benchmill("run", config, "-n", cwd=tmp_path).stdout

    flags = ["--sdm", "conda", "--report", "all.zip", "--configfile", config]
    report = snakemake(*flags, cwd=tmp_path)
    assert report.returncode == 0, report.stderr
    with zipfile.ZipFile(tmp_path / "all.zip") as archive:
        (inside,) = [name for name in archive.namelist() if name.endswith("results.csv")]
        assert archive.read(inside) == (tmp_path / "results/test/results.csv").read_bytes()


FAKE_CONDA = """#!/bin/sh
here=$(dirname "$0")
case "$1 $2" in
"env create") install -D "$here/python.in" "${5#--prefix=}/bin/python";;
"env export") echo "dependencies: []";;
"info --json") echo "{\\"conda_prefix\\": \\"$here/..\\", \\"platform\\": \\"linux-64\\"}";;
"config --get") echo '{"get": {"channel_priority": "strict"}}';;
*) echo "conda 26.1.0";;
esac
"""


def test_the_conda_environment_is_the_shipped_file_without_the_checkout(tmp_path, monkeypatch):
    def pip(nvidia, **keys):
        config = write_config(tmp_path, {"b": {"model": "lstm", **keys}}, "auto")
        definition = Environment.of(load_suite(config, {}), tmp_path, nvidia).definition
        assert definition["channels"] == ["conda-forge"]
        return "\n".join(definition["dependencies"][-1]["pip"])

    monkeypatch.setattr(conda, "cuda_builds", lambda: {"torch": 13})
    monkeypatch.setattr(conda.nvml, "driver", lambda: "580.65.06")
    plain = pip(False, task="inference", runtime="tensorrt")
    assert "envs/constraints-cu13.txt" in plain and "\ntorch>=" in plain
    assert not any(word in plain for word in ("--editable", "tensorrt", "ray[", "pytest"))
    assert "tensorrt-cu13" in pip(True, task="inference", runtime="tensorrt")
    assert "ray[train]" in pip(False, task="training", launcher="ray")
    monkeypatch.setattr(conda.nvml, "driver", lambda: "550.54.15")
    old = pip(True, task="inference", runtime="tensorrt")
    assert "envs/constraints-cu12.txt" in old and "\ntensorrt-cu12" in old and "cu13" not in old


def test_docker_compose_accepts_the_file():
    command = ["docker", "compose", f"--file={ROOT / 'envs/compose.yaml'}", "--profile=cpu"]
    if (
        not shutil.which("docker")
        or subprocess.run([*command[:2], "version"], capture_output=True).returncode
    ):
        pytest.skip("needs Docker's client with its compose plugin")
    services = yaml.safe_load(subprocess.check_output([*command, "config"]))["services"]
    assert (
        services["gpu"]["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    )
    for service in services.values():
        assert (ROOT / service["build"]["dockerfile"]).is_file()
        assert (ROOT / service["command"][1]).is_file()


def test_the_image_gets_every_file_that_the_wheel_is_built_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = [
        *wheel["force-include"],
        *wheel["packages"],
        "pyproject.toml",
        project["project"]["readme"],
    ]
    allowed = (ROOT / "envs/Dockerfile.dockerignore").read_text().split()
    assert [path for path in needed if f"!{path.partition('/')[0]}" not in allowed] == []
    copied = (ROOT / "envs/benchmill.def").read_text().split()
    assert [name for name in allowed if name[0] == "!" and name[1:] not in copied] == []
