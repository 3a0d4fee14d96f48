"""`benchmill run` and the Python API, as a user sees them."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import benchmill as api
from benchmill.cli import app
from benchmill.pipeline.run import print_summary, write_missing_results
from benchmill.planning import estimate
from benchmill.planning.aggregate import manifest_of
from benchmill.planning.state import State
from benchmill.report.display import Tracker
from benchmill.results.csvfile import write_rows
from benchmill.results.files import reserved
from benchmill.results.rows import COLUMNS, Row
from benchmill.runner import guard
from tests.support import NETS, ROOT, benchmill, plan_of, shared_imports, snakemake, write_config

ONCE = {"repeats": 1, "warmup_steps": 1, "steps": 2}
# It is skipped, so it costs no import of torch.
SKIPPED = {"task": "inference", "model": "lstm", "runtime": "tensorrt"}


def test_a_run_prints_a_line_for_each_target_and_its_summary_last(tmp_path):
    (tmp_path / "profiles/default").mkdir(parents=True)  # Another project's, without keep-going.
    (tmp_path / "profiles/default/config.yaml").write_text("cores: 1\n")
    benchmarks = {
        "m": {"task": "matmul", "size": 64, "repeats": 2},
        "s": SKIPPED | {"seq_len": [4, 8]},
        "bad": {"task": "inference", "model": "nets:missing"},
    }
    run = benchmill("run", write_config(tmp_path, benchmarks, defaults=ONCE), cwd=tmp_path)
    results, lines = tmp_path / "results/test", run.stdout.splitlines()
    assert (run.returncode, run.stderr) == (1, "")
    assert re.fullmatch(r"4 of 4 targets to measure, about \d+ s", lines[0])
    assert [line[:6] for line in lines[1:5]] == [f"[{n}/4] " for n in (1, 2, 3, 4)]
    failed, ok, *skipped = sorted(line[6:] for line in lines[1:5])
    assert re.match(r"ok: m-matmul-fp32-64-\w+: \S+ TFLOP/s ±[\d.]+% at size=64", ok)
    assert {re.search(r" (seq_len=\d): TensorRT", line)[1] for line in skipped} == {
        "seq_len=4",
        "seq_len=8",
    }
    log = re.fullmatch(r"failed: bad-\S+: .* has no function 'missing' \(log: (.*)\)", failed)[1]
    assert "Traceback" in Path(log).read_text()
    assert lines[-3:] == [
        failed,
        "4 targets: 1 ok, 2 skipped, 1 failed",
        f"Report: {results / 'report.html'}",
    ]
    assert "Job stats" in (results / "snakemake.log").read_text()


def test_a_target_is_not_printed_between_its_status_and_its_result(tmp_path, capsys):
    plan = plan_of(write_config(tmp_path, {"s": SKIPPED}))
    (job,) = plan.selected
    tracker = Tracker(plan, manifest_of(plan), {"job": [job.folder]}, bar=False)
    guard.run_job(job)
    (job.folder / "result.csv").rename(job.folder / "partial")
    tracker.update({"job"}, set())
    (job.folder / "partial").rename(job.folder / "result.csv")
    tracker.update({"job"}, set())
    assert capsys.readouterr().out.splitlines()[1].startswith("[1/1] skipped: ")


def test_a_run_never_imports_pandas(tmp_path):
    """Snakemake would, as it loads and again as the first job ends."""
    config = write_config(tmp_path, {"s": SKIPPED})
    command = [sys.executable, "-X", "importtime", "-m", "benchmill", "run", config, "--verbose"]
    with shared_imports():
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "snakemake.workflow" in run.stderr and "pandas" not in run.stderr


def test_a_terminal_gets_a_progress_bar(tmp_path):
    config = write_config(tmp_path, {"s": SKIPPED})
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "benchmill", "run", config]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=theirs, stderr=theirs):
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # Linux ends a terminal's output with EIO.
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    text = screen.decode()
    assert re.search(r"0/1 targets, about \d+ s left", text) and "[1/1] skipped: s-lstm" in text
    assert "Job stats" not in text and text.rstrip().endswith("report.html")


def test_python_runs_a_dict_and_snakemakes_other_modes_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = {"name": "mine", "device": "cpu", "benchmarks": {"s": SKIPPED | {"seed": [0, 1]}}}
    with shared_imports():
        rows = api.run(config)
    assert list(rows["target"]) == list(api.plan(config)["target"])
    assert (list(rows["status"]), list(rows["seed"])) == (["skipped"] * 2, [0, 1])
    with shared_imports(), pytest.raises(api.ConfigError, match="need Slurm"):
        api.run(config, {"fleet": "all"})

    def files():
        paths = (p for p in Path("results").rglob("*") if p.is_file() and ".state" not in p.parts)
        return {path: path.read_bytes() for path in paths}

    Path("mine.yaml").write_text(json.dumps(config))
    before, table = files(), Path("results/mine/tables/inference.csv")
    assert benchmill("run", "mine.yaml", "--touch", "--forceall", cwd=tmp_path).returncode == 0
    table.unlink()
    assert benchmill("run", "mine.yaml", table, cwd=tmp_path).returncode == 0
    assert files() == before

    Path("results/mine/report.md").unlink()  # As after a kill between the last two rules.
    assert (
        "Run the same command again" in CliRunner().invoke(app, ["status", "results/mine"]).output
    )

    assert benchmill("run", "mine.yaml", "--delete-all-output", cwd=tmp_path).returncode == 0
    (kept,) = Path("results").rglob("*.csv")
    assert kept.parent.name == "history"
    assert kept.read_bytes() == before[Path("results/mine/results.csv")]


SNAKEMAKE_API = """
import json, sys
from pathlib import Path
from snakemake.api import SnakemakeApi
from snakemake.settings.types import ConfigSettings, ResourceSettings

with SnakemakeApi() as api:
    settings = ConfigSettings(config=json.loads(sys.argv[2]))
    workflow = api.workflow(ResourceSettings(cores=2), settings, snakefile=Path(sys.argv[1]))
    workflow.dag().execute_workflow()
"""


def test_snakemakes_python_api_takes_a_whole_config_with_its_strings_as_given(tmp_path):
    benchmarks = {"s": SKIPPED, "left-out": SKIPPED}
    config = {"name": "viaapi", "results": str(tmp_path / "out"), "only": "^s-", "device": "cpu"}
    arguments = [ROOT / "Snakefile", json.dumps(config | {"benchmarks": benchmarks})]
    subprocess.run([sys.executable, "-c", SNAKEMAKE_API, *arguments], cwd=tmp_path, check=True)
    assert list(api.load_results(tmp_path / "out/viaapi")["benchmark"]) == ["s"]
    assert (tmp_path / "out/viaapi/report.html").exists()


def test_run_takes_the_overrides_that_plan_takes(tmp_path):
    config = ROOT / "tests/config/fixtures/superbench.yaml"
    pairs = ["--set", "superbench.enable=matmul"]
    (name,) = re.findall(
        r"^matmul\S+", CliRunner().invoke(app, ["plan", str(config), *pairs]).stdout, re.M
    )
    run = benchmill("run", config, *pairs, "-n", cwd=tmp_path)
    assert (run.returncode, re.findall(r"Measuring (\S+)", run.stdout)) == (0, [name])


def test_flags_that_would_lose_something_are_refused(tmp_path):
    config = write_config(tmp_path, {"s": SKIPPED})
    twice = snakemake("--configfile", config, "--configfile", config, cwd=tmp_path)
    assert twice.returncode == 2 and "give one config file" in twice.stderr
    arrays = benchmill("run", config, "--profile=slurm", "--slurm-array-jobs=all", cwd=tmp_path)
    assert arrays.returncode == 2 and "--slurm-array-jobs cannot be used" in arrays.stderr


@pytest.mark.parametrize(
    ("options", "flags", "words"),
    [
        ("ro", "--set results=..", "cannot be written to"),
        ("size=64k", "--set results=..", "is on a full disk"),
    ],
)
def test_an_unusable_working_folder_is_named(tmp_path, options, flags, words):
    (tmp_path / "work").mkdir()
    private, mount = ["unshare", "--mount", "sh", "-c"], f"mount -t tmpfs -o {options} none work"
    if subprocess.run([*private, mount], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system in a private namespace")
    write_config(tmp_path, {"s": SKIPPED})
    script = f'{mount} && cd work && "$0" -m benchmill run ../test.yaml {flags}'
    command = [*private, script, sys.executable]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 2 and words in run.stderr and len(run.stderr.splitlines()) == 1


def test_a_disk_that_was_full_is_named_for_targets_that_left_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**30, free=2**20))
    with reserved(tmp_path, 2**23):
        assert (tmp_path / ".reserved").stat().st_size == 2**19  # The jobs get the other half.
    plan = plan_of(write_config(tmp_path, {"s": SKIPPED | {"seed": [0, 1, 2, 3]}}))
    write_missing_results(plan, disk_was_full=True)
    assert set(api.load_results(plan.folder)["reason"]) == {"the disk is full"}
    print_summary(plan)
    assert " and 1 more: the disk is full" in " ".join(capsys.readouterr().out.split())


def test_a_reader_that_leaves_is_no_finding():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "benchmill", "plan", "demo"]
    run = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (run.returncode, run.stderr) == (141, b"")


def test_status_of_a_run_that_never_started(tmp_path):
    State(tmp_path).lock().release()
    result = CliRunner().invoke(app, ["status", str(tmp_path)])
    assert result.exit_code == 0 and "Nothing has run" in result.output


def test_load_results_takes_a_list_and_adds_the_keys_that_vary(tmp_path):
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path, params in zip(paths, ({}, {"threads": 2, "compile": True}), strict=True):
        text = json.dumps(params | {"seq_len": 8})
        write_rows(
            path, [Row(benchmark="b", target="t", task="inference", params=text, status="ok")]
        )
    assert list(api.load_results(paths[1]).columns) == COLUMNS
    both = api.load_results(paths)
    assert list(both.columns) == [*COLUMNS, "compile", "threads", "run"]
    assert list(both["compile"]) == [False, True]
    assert (list(both["threads"].isna()), both["threads"][1]) == ([True, False], 2)
    assert list(both["run"]) == list(map(str, paths))


def test_the_estimate_counts_each_build_once_and_nothing_that_is_done(tmp_path):
    ort = {
        "task": "inference",
        "model": "m",
        "runtime": "onnxruntime",
        "precision": ["fp32", "int8"],
    }
    config = write_config(tmp_path, {"b": ort}, models={"m": {"factory": f"{NETS}:mlp"}})
    plan = plan_of(config)
    assert "with start-up and 2 builds" in CliRunner().invoke(app, ["plan", str(config)]).output
    fp32, int8 = plan.selected
    int8.folder.mkdir(parents=True)
    (int8.folder / "result.csv").touch()
    assert estimate.due_jobs(plan) == {fp32.folder, fp32.graph.parent}


def test_the_time_left_follows_the_runs_own_pace():
    jobs = [Path(str(number)) for number in range(4)]
    time_left = estimate.TimeLeft(dict.fromkeys(jobs, 1000.0), now=0)
    assert time_left.left(now=100) == 3900
    time_left.finish(jobs[0], now=2000)
    assert time_left.left(now=2000) == pytest.approx(6000, rel=0.02)
    assert time_left.left(now=10**6) == pytest.approx(4000, rel=0.02)  # The others have yet to run.


def test_a_note_spells_out_the_control_characters_of_a_config(tmp_path):
    config = write_config(tmp_path, {"s": SKIPPED | {"exclude": {"seq_len": 3}}}, name="a")
    run = benchmill("run", config.rename(tmp_path / "a\x1b[2J.yaml"), "-n", cwd=tmp_path)
    assert r"a\x1b[2J.yaml" in run.stderr and "\x1b" not in run.stderr
