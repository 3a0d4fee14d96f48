"""Runs that are stopped, files that are damaged, and the commands that look after them."""

import os
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from benchmarks import kills
from benchmill.cli import app
from benchmill.planning import integrity
from benchmill.results.csvfile import read_rows
from benchmill.results.outcome import RESULT_FILE
from tests.support import (
    ROOT,
    benchmill,
    job_for,
    plan_of,
    run_job,
    shared_imports,
    wait_until,
    write_config,
)

ONCE = {"repeats": 1, "warmup_steps": 1, "steps": 2}
MATMUL = {"task": "matmul", "size": 64}


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def test_a_run_that_is_killed_at_random_loses_nothing(tmp_path):
    bench = kills.Bench(tmp_path, {"matmul": MATMUL | {"size": [32, 64]}})
    assert [trial.faults for trial in kills.trials(bench, 2, seed=4)] == [[], []]


def test_a_fresh_run_can_be_watched_stopped_and_resumed(tmp_path, monkeypatch):
    monkeypatch.setenv("GATE", str(gate := tmp_path / "gate"))  # So its jobs can be forked.
    gated = {"task": "inference", "model": "nets:gated", "seed": [1, 2], "env": {"GATE": str(gate)}}
    config = write_config(tmp_path, {"b": gated}, defaults=ONCE, interleave=False)
    results = tmp_path / "results/test"
    plan = plan_of(config)
    for job in plan.selected:
        assert run_job(job).status == "ok"
    first = {path: path.read_text() for path in results.rglob(RESULT_FILE)}

    gate.write_text(str(results))  # The model hangs once another target has a result.
    run = [sys.executable, "-m", "benchmill", "run", config, "--set", "fresh=true"]

    with shared_imports(), subprocess.Popen(run, cwd=tmp_path) as process:
        try:
            wait_until(gate.with_suffix(".reached").exists, process)
            during, refused = command("status", results), command("clean", results)
        finally:
            process.terminate()  # To it alone, as `kill` and `docker stop` do.
    assert during.exit_code == 0
    assert "running: b-nets_gated" in during.output
    assert "1 done, 1 running, 0 failed, 0 left\nThe run is going on." in during.output
    assert refused.exit_code == 2 and "another run is using" in refused.output
    after = command("status", results)
    assert "1 done, 0 running, 1 failed, 0 left\nNothing is running." in after.output
    assert after.exit_code == 1 and "failed: interrupted" in after.output
    assert {row.reason for row in read_rows(results)} == {"", "interrupted"}
    (done,) = results.rglob(RESULT_FILE)
    kept = done.read_text()
    assert kept != first[done]

    gate.unlink()
    assert benchmill(*run[3:], "--rerun-incomplete", cwd=tmp_path).returncode == 0
    assert done.read_text() == kept
    assert command("status", results).output == "2 done, 0 running, 0 failed, 0 left\n"
    assert len(list((results / "history").glob("*.csv"))) == 1
    assert not plan.state.fresh.exists()


def test_damaged_files_are_made_again_and_a_clean_cache_costs_no_result(tmp_path):
    ort = {"task": "inference", "model": "nets:mlp", "runtime": "onnxruntime"}
    config, results = write_config(tmp_path, {"a": ort}, defaults=ONCE), tmp_path / "results/test"
    assert benchmill("run", config, cwd=tmp_path).returncode == 0
    plan = plan_of(config)
    (job,) = plan.selected
    weights, result = job.model.folder / "weights.pt", job.folder / RESULT_FILE
    sizes = {path: path.stat().st_size for path in (job.graph, weights)}
    for path in (job.graph, weights, result, plan.results_file):
        cut(path)
    again = benchmill("run", config, cwd=tmp_path)
    assert (again.returncode, again.stderr.count("is damaged")) == (0, 3)
    assert {path: path.stat().st_size for path in sizes} == sizes
    assert read_rows(result)[0] == read_rows(results)[0]
    assert not (results / "history").exists()

    stranger = tmp_path / "results/cache/onnx/notes.txt"
    stranger.touch()
    before = {path: path.read_bytes() for path in results.rglob("*") if path.is_file()}
    assert "Would free" in command("clean", tmp_path / "results", "--dry-run").output
    assert job.graph.exists()
    assert command("clean", results).exit_code == 0
    left = (path for path in (tmp_path / "results/cache").rglob("*") if path.is_file())
    assert [path for path in left if path.parent.name != "reads"] == [stranger]
    assert {path: path.read_bytes() for path in before} == before

    # A new target brings the graph back, which is no reason to measure the old one.
    both = {"a": ort, "b": ort | {"scenario": "offline"}}
    write_config(tmp_path, both, defaults=ONCE, interleave=False)
    dry = benchmill("run", config, "-n", cwd=tmp_path).stdout
    assert ("Exporting" in dry, "Measuring b-" in dry, "Measuring a-" in dry) == (True, True, False)

    for name in ("samples.json", "status.json"):
        whole = {path: path.read_bytes() for path in (result, job.folder / name)}
        cut(job.folder / name)
        integrity.repair(plan)
        assert not result.exists()
        for path, content in whole.items():
            path.write_bytes(content)


def test_a_full_disk_is_named_and_the_run_goes_on(tmp_path):
    (tmp_path / "results").mkdir()
    private = ["unshare", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=12m none results"
    if subprocess.run([*private, mount], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system in a private namespace")
    write_config(
        tmp_path, {"big": {"task": "training", "model": "nets:bulky"}, "m": MATMUL}, defaults=ONCE
    )
    script = f'{mount} && "$0" -m benchmill run test.yaml; cp results/test/results.csv .'
    subprocess.run([*private, script, sys.executable], cwd=tmp_path, check=True)
    rows = {row.benchmark: row for row in read_rows(tmp_path)}
    assert (rows["big"].status, rows["m"].status) == ("failed", "ok")
    assert "the disk is full" in rows["big"].reason


def test_a_job_whose_snakemake_died_while_it_was_loading_does_not_start(tmp_path):
    _, job = job_for(tmp_path, **MATMUL)
    (job.folder / "job.json").write_text(job.model_dump_json())
    with subprocess.Popen(["true"]) as gone:
        pass
    script = [sys.executable, ROOT / "scripts/job.py"]
    environment = os.environ | {"BENCHMILL_PARENT": str(gone.pid)}
    done = subprocess.run([*script, job.folder / "job.json"], env=environment)
    assert done.returncode == -signal.SIGTERM
    assert not (job.folder / "status.json").exists()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"size": [1, 2], "budget": 100, "duration": 50}, "2 targets: at most 5 min of measuring;"),
        ({"budget": 100, "timeout": 60}, "at most 60 s of measuring; 60 s with start-up"),
        ({"steps": 10**6, "timeout": 7200}, "at most 2 h 0 min of measuring"),
        ({"steps": 10**6}, "no bound without a `timeout`"),
        ({"gpus": 4, "parallel": False, "budget": 10}, "at most 40 s of measuring"),
    ],
)
def test_plan_bounds_the_time(tmp_path, keys, words):
    config = write_config(tmp_path, {"m": MATMUL | keys}, "cuda", defaults={})
    assert words in command("plan", config).output


@pytest.mark.parametrize("name", ["status", "clean"])
def test_a_folder_that_is_not_there_is_bad_input(tmp_path, name):
    result = command(name, tmp_path / "nothing")
    assert result.exit_code == 2 and "nothing" in result.output


def test_a_fleet_needs_slurm(tmp_path):
    run = benchmill("run", write_config(tmp_path, {"m": MATMUL}, fleet="all"), cwd=tmp_path)
    assert run.returncode == 2 and "need Slurm" in run.stderr
