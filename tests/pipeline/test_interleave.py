"""`interleave` and `ab`, from a config to the rows."""

import csv
import sys

import pytest

from benchmill.machine.fingerprint import this_machine
from benchmill.planning import estimate
from benchmill.results.csvfile import read_rows
from benchmill.runner.members import with_baselines
from benchmill.spec.jobs import units
from tests.support import NETS, benchmill, plan_of, write_config

MLP = {"task": "inference", "model": "nets:mlp"}


def groups(plan):
    return sorted(len(unit) for unit in units(plan.selected))


@pytest.mark.parametrize(
    ("keys", "sizes"),
    [
        ({"runtime": ["pytorch", "onnxruntime"], "scenario": ["online", "offline"]}, [4]),
        ({"runtime": ["pytorch", "onnxruntime", "tensorrt"]}, [1, 2]),
        ({"model": "bert-base", "layers": [1, 2], "precision": ["fp32", "bf16"]}, [2, 2]),
        ({"threads": [1, 2], "duration": 5}, [1, 1]),
        ({"threads": [1, 2], "scenario": "server", "max_latency": 9}, [1, 1]),
        ({"task": "training", "precision": ["fp32", "amp-bf16"], "ranks": [1, 2]}, [1, 1, 2]),
    ],
)
def test_a_group_runs_one_workload_in_several_ways(tmp_path, keys, sizes):
    assert groups(plan_of(write_config(tmp_path, {"b": MLP | keys}))) == sizes


def test_a_members_result_depends_on_its_baseline_and_on_no_other_member(tmp_path):
    def folders(threads, **overrides):
        plan = plan_of(write_config(tmp_path, {"b": MLP | {"threads": threads}}), **overrides)
        return {job.target.settings.threads: job.folder for job in plan.selected}

    three = folders([1, 2, 3])
    assert folders([1, 2]).items() < three.items()
    assert folders([1, 2, 3], only=three[3].parent.name) == {3: three[3]}
    assert len({three[3], folders([2, 3])[3], folders([1, 2, 3], interleave=False)[3]}) == 3


def test_the_baseline_is_the_plain_fp32_member(tmp_path):
    keys = {"runtime": ["onnxruntime", "pytorch"], "precision": ["int8", "fp32"]}
    plan = plan_of(write_config(tmp_path, {"b": MLP | keys | {"compile": [True, False]}}))
    first, *others = with_baselines(plan.selected)
    settings = first.target.settings
    assert (settings.runtime, settings.precision, settings.compile) == ("pytorch", "fp32", False)
    assert [job.baseline for job in others] == [first] * 4


def test_a_group_that_would_not_fit_is_split_and_each_part_has_the_baseline(tmp_path, monkeypatch):
    keys = {"scenario": "offline", "batch_size": list(range(1, 61))}
    small = this_machine().model_copy(update={"memory_mib": 8192})
    plan = plan_of(write_config(tmp_path, {"b": MLP | keys}), small)
    parts = [with_baselines(unit) for unit in units(plan.selected)]
    assert max(map(len, parts)) * 430 < 8192 and sum(len(part) - 1 for part in parts) == 59
    assert {part[0].target.settings.batch_size for part in parts} == {1}
    monkeypatch.setattr(estimate, "this_machine", lambda _: small)
    assert f"in {len(parts)} parts, to fit in memory" in estimate.describe_estimate(plan.suite)


def test_a_group_survives_a_failed_export_and_one_member_is_measured_again_alone(tmp_path):
    benchmarks = {
        "mm": {"task": "matmul", "size": 32, "precision": ["fp32", "fp64"]},
        "train": {"task": "training", "model": "nets:classifier", "batch_size": [2, 4]},
        "odd": {
            "task": "inference",
            "model": "nets:unexportable",
            "runtime": ["onnxruntime", "pytorch"],
        },
    }
    config = write_config(tmp_path, benchmarks)
    assert benchmill("run", config, cwd=tmp_path).returncode == 1
    rows = read_rows(tmp_path / "results/test")
    assert [(row.benchmark, row.runtime) for row in rows if row.fails] == [("odd", "onnxruntime")]
    paired = [row for row in rows if row.metric == "speedup" and row.ci_low]
    assert [(row.benchmark, row.case) for row in paired] == [
        ("mm", "size=32"),
        ("train", ""),
    ]

    def due():
        plan = plan_of(config)
        return sorted(job.target.benchmark for job in plan.selected if plan.is_due(job))

    assert due() == ["odd"]
    (baseline,) = tmp_path.glob("results/test/targets/mm-*fp32*/*/samples.json")
    measured = baseline.read_bytes()
    next(tmp_path.glob("results/test/targets/mm-*fp64*/*/result.csv")).unlink()
    assert due() == ["mm", "odd"]
    assert benchmill("run", config, "--set", "only=^mm", cwd=tmp_path).returncode == 0
    again = [row for row in read_rows(tmp_path / "results/test") if row.metric == "speedup"]
    assert [row.reason for row in again if row.precision == "fp64"] == [paired[0].reason]
    assert baseline.read_bytes() == measured and not list(tmp_path.rglob(".baseline"))


def checkout(folder, width, extra=""):
    """The factory's file is the same in both, so only a cache of its own keeps a side right."""
    folder.mkdir()
    (folder / "sizes.py").write_text(f"WIDTH = {width}\n")
    (folder / "net.py").write_text(
        "import torch\nfrom sizes import WIDTH\n\n"
        "def build(batch):\n    return torch.nn.Linear(8, WIDTH), (torch.randn(batch, 8),)\n"
    )
    models = {"m": {"factory": "net.py:build"}, "frail": {"factory": f"{NETS}:{extra or 'mlp'}"}}
    benchmarks = {"b": {"task": "inference", "model": list(models)}}
    return write_config(folder, benchmarks, models=models)


def test_ab_lists_what_changed_and_calls_a_crash_broken(tmp_path):
    base, new = checkout(tmp_path / "base", 8), checkout(tmp_path / "new", 16, "crashes")
    done = benchmill("ab", base, new, "--csv", "--markdown", "out/pr.md", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    grown, frail = csv.DictReader(done.stdout.splitlines())
    assert "parameters 72 -> 144" in grown["note"] and float(grown["ratio"]) > 0
    assert (grown["verdict"], frail["verdict"]) == ("inconclusive", "broken")
    assert "1 broken, 1 inconclusive" in (tmp_path / "out/pr.md").read_text()
    (kept,) = tmp_path.glob("new/results/ab-*/base/run")
    assert {row.status for row in read_rows(kept)} == {"ok"}


def test_ab_refuses_what_it_cannot_pair(tmp_path):
    config = write_config(tmp_path, {"b": MLP})
    (tmp_path / "other").mkdir()
    other = write_config(tmp_path / "other", {"c": MLP})
    scripts = {"bare": f'exec {sys.executable} -I -S "$@"', "older": "echo 0123"}
    for name, line in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    for arguments, message in (
        ([other], "no target in common"),
        ([config, "--new-python", "./absent"], "--new-python: ./absent cannot be run"),
        ([config, "--base-python", "./bare"], "No module named 'benchmill'"),
        ([config, "--base-python", "./older"], "does not match this one"),
    ):
        done = benchmill("ab", config, *arguments, cwd=tmp_path)
        assert done.returncode == 2 and message in done.stderr
