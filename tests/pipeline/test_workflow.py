"""The whole pipeline, through Snakemake."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import yaml

from benchmill import load_results, plan
from benchmill.machine.gpus import find_gpus
from benchmill.results.outcome import read_outcome
from tests.support import ROOT, benchmill, plan_of, snakemake, write_config


def started(run):
    """The targets that a run of Snakemake measured, or would."""
    return re.findall(r"Measuring ([a-z]+)-", run.stdout + run.stderr)


def test_a_config_from_first_run_to_last(tmp_path):
    folder = tmp_path / "a user's $folder"
    folder.mkdir()
    broken, results = folder / "broken", folder / "results" / "test"
    offline = {"task": "inference", "scenario": "offline", "batch_size": 2}
    benchmarks = {
        "ort": offline
        | {"model": "nets:mlp", "runtime": ["onnxruntime", "tensorrt"], "precision": "int8"},
        "flaky": offline | {"model": "nets:breakable", "env": {"BROKEN": str(broken)}},
        "lost": offline | {"model": "nets:unexportable", "runtime": "onnxruntime"},
    }

    def run(*more):
        config = write_config(folder, benchmarks)
        return snakemake("--cores", 8, "--configfile", config, *more, cwd=folder)

    def statuses():
        return set(
            load_results(results)[["benchmark", "status"]].itertuples(index=False, name=None)
        )

    # Failures stop nothing else, and the CSV, the reports, the terminal and the exit code agree.
    broken.touch()
    first = run()
    assert first.returncode == 1
    assert statuses() == {
        ("ort", "ok"),
        ("ort", "skipped"),
        ("flaky", "failed"),
        ("lost", "not_run"),
    }
    reasons = load_results(results).groupby("status")["reason"].first()
    assert "export job ended as failed" in reasons["not_run"]
    for text in (
        first.stdout,
        *((results / f"report.{kind}").read_text() for kind in ("md", "html")),
    ):
        assert "4 targets: 1 ok, 1 skipped, 1 failed, 1 not_run" in text
        assert "on purpose" in text
    assert str(results / "report.html") in first.stdout
    for files in json.loads((results / "run.json").read_text())["targets"].values():
        assert (results / files["log"]).exists()

    outcomes = {p.parent: read_outcome(p.parent) for p in (folder / "results").rglob("status.json")}
    exports = [outcome for path, outcome in outcomes.items() if path.parent.name == "onnx"]
    assert overlap(*exports)
    for path, outcome in outcomes.items():
        if "targets" in path.parts:
            assert not any(
                overlap(outcome, other) for other in outcomes.values() if other is not outcome
            )

    # A rerun tries only what failed, and the results that it replaces are kept.
    broken.unlink()
    del benchmarks["lost"]
    before = (results / "results.csv").read_text()
    second = run()
    assert (second.returncode, started(second)) == (0, ["flaky"])
    assert statuses() == {("ort", "ok"), ("ort", "skipped"), ("flaky", "ok")}
    assert [path.read_text() for path in (results / "history").glob("*.csv")] == [before]
    assert (results / "tables" / "inference.csv").exists()

    # Neither Snakemake's records nor the cache is needed to know that all is done.
    shutil.rmtree(folder / ".snakemake")
    shutil.rmtree(folder / "results" / "cache")
    assert "Nothing to be done" in run().stderr
    assert sorted(started(run("-n", "--config", "fresh=true"))) == ["flaky", "ort", "ort"]

    # A change measures its own targets, and `only` keeps the rows of the others.
    benchmarks["flaky"]["batch_size"] = 3
    assert started(run("-n")) == ["flaky"]
    assert started(run("--config", "only=^flaky")) == ["flaky"]
    assert set(load_results(results)["batch_size"]) == {2, 3}

    # Going back measures nothing, yet brings the earlier rows back.
    benchmarks["flaky"]["batch_size"] = 2
    assert started(run()) == []
    assert set(load_results(results)["batch_size"]) == {2}


def overlap(a, b):
    return a.started < b.ended and b.started < a.ended


def test_a_killed_run_leaves_no_process_and_no_lock(tmp_path):
    log = tmp_path / "calls"
    benchmark = {"task": "inference", "model": "nets:hangs", "env": {"CALL_LOG": str(log)}}
    config = write_config(tmp_path, {"b": benchmark})
    command = [sys.executable, "-m", "benchmill", "run", config]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as first:
        try:
            while not log.exists():
                assert first.poll() is None
                time.sleep(0.2)
            second = benchmill("run", config, cwd=tmp_path)
            workers = psutil.Process(first.pid).children(recursive=True)
        finally:
            first.send_signal(signal.SIGKILL)
    assert second.returncode == 2
    assert "another run is using" in second.stderr
    _, alive = psutil.wait_procs(workers, timeout=20)
    assert len(workers) >= 3
    assert [process for process in alive if process.status() != "zombie"] == []

    write_config(tmp_path, {"b": benchmark | {"runtime": "tensorrt"}})
    assert benchmill("run", config, "--rerun-incomplete", cwd=tmp_path).returncode == 0
    again = benchmill("run", config, "--set", "fresh=true", cwd=tmp_path)
    assert again.returncode == 0
    assert re.search(r"\[1/1\] skipped: \S*tensorrt-fp32-online-b1-", again.stdout)


def test_a_dry_run_shows_engines_on_any_machine_and_writes_nothing(tmp_path):
    run = snakemake("-n", "--cores", 8, "--configfile", ROOT / "configs/a100.yaml", cwd=tmp_path)
    assert run.returncode == 0
    engines = sum(job.kind == "engine" for job in plan_of(ROOT / "configs/a100.yaml").jobs.values())
    assert engines and re.search(rf"^engine +{engines}$", run.stdout, re.MULTILINE)
    assert not (tmp_path / "results").exists()


def test_the_default_config_is_the_demo_and_does_not_leak(tmp_path):
    assert len(started(snakemake("-n", cwd=tmp_path))) == len(plan("demo"))
    config = write_config(tmp_path, {"mine": {"task": "training", "model": "lstm"}})
    assert started(snakemake("-n", "--configfile", config, cwd=tmp_path)) == ["mine"]


def test_bad_input_through_snakemake(tmp_path):
    (tmp_path / "c.yaml").write_text("benchmarks:\n  b:\n    task: training\n    task: inference\n")
    run = snakemake("--configfile", "c.yaml", cwd=tmp_path)
    assert run.returncode == 2
    assert "c.yaml:4: duplicate key" in run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.skipif(bool(find_gpus().usable), reason="needs a machine with no GPU")
def test_cuda_without_a_gpu_says_so_once(tmp_path):
    run = benchmill("run", "a100", cwd=tmp_path)
    assert run.returncode == 2
    assert run.stderr.count("device=cpu smoke=true") == 1
    assert not (tmp_path / "results").exists()


def test_doctor(tmp_path):
    run = benchmill("doctor", cwd=tmp_path)
    assert re.search(r"PyTorch +ok +2\.\S+ ran a convolution", run.stdout)
    assert re.search(r"ONNX Runtime +ok +1\.\S+ ran a convolution", run.stdout)
    assert "TensorRT" in run.stdout and "Python headers" in run.stdout


def test_the_conda_files_use_the_pinned_versions():
    for path in (ROOT / "envs").glob("benchmill*.yaml"):
        environment = yaml.safe_load(path.read_text())
        assert environment["channels"] == ["conda-forge"]
        pins = f"constraints-cu{12 if 'cu12' in path.name else 13}.txt"
        assert f"--constraint {pins}" in environment["dependencies"][-1]["pip"]
