"""Each side of `ab` imports its own checkout, or `ab` refuses."""

import csv
import json
import subprocess
import sys

import pytest

from benchmill.config import ConfigError, load_suite
from benchmill.machine import reads
from benchmill.machine.fingerprint import this_machine
from benchmill.planning.plan import Plan
from benchmill.regress.checkouts import checkouts_of
from tests.support import benchmill, write_config

NET = """
import torch
from mylib import LOOPS

def build(batch):
    return torch.nn.Sequential(*[torch.nn.Linear(8, 8)] * LOOPS), (torch.randn(batch, 8),)
"""


def two_checkouts(folder, library="src", bench=".", sides=("base", "new")):
    configs = []
    for side, loops in zip(sides, (2, 20), strict=True):
        for name in (library, bench):
            (folder / side / name).mkdir(parents=True, exist_ok=True)
        (folder / side / library / "mylib.py").write_text(f"LOOPS = {loops}")
        (folder / side / bench / "net.py").write_text(NET)
        models, benchmarks = {"m": {"factory": "net.py:build"}}, {"b": {"task": "inference"}}
        benchmarks["b"] |= {"model": "m", "repeats": 1, "threads": 1}
        configs.append(write_config(folder / side / bench, benchmarks, models=models))
    suites = [load_suite(config, {}) for config in configs]
    return configs, suites, checkouts_of(*suites, tuple(configs), one_python=True)


def test_the_base_is_measured_with_its_own_library(tmp_path, monkeypatch):
    configs, _, _ = two_checkouts(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "new/src"))
    (row,) = csv.DictReader(benchmill("ab", *configs, "--csv", cwd=tmp_path).stdout.splitlines())
    assert "(+900.0%)" in row["note"] and "env" not in row["note"]


@pytest.mark.parametrize(
    ("library", "bench", "sides", "installed"),
    [
        (".", "bench", ("base", "new"), None),
        ("src", "bench", ("base", "new"), None),
        ("lib", ".", ("base", "new"), "PYTHONPATH"),
        ("lib", ".", ("base", "new"), "editable"),
        ("lib", ".", ("repo/old", "repo"), "PYTHONPATH"),
    ],
)
def test_each_layout_imports_its_own(tmp_path, monkeypatch, library, bench, sides, installed):
    _, suites, checkouts = two_checkouts(tmp_path, library, bench, sides)
    newer = str(tmp_path / sides[1] / library)
    if installed == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", newer)
    elif installed:
        monkeypatch.syspath_prepend(newer)
    # An editable install comes after PYTHONPATH.
    code = f"import sys; sys.path.append({newer!r}); import mylib; print(mylib.LOOPS)"
    for suite, checkout, loops in zip(suites, checkouts, (2, 20), strict=True):
        env = checkout.importing_own(suite.targets[0]).placement.env
        assert int(subprocess.check_output([sys.executable, "-SPBc", code], env=env)) == loops


def test_a_side_that_read_the_others_file_is_refused(tmp_path):
    _, (suite, _), (base, _) = two_checkouts(tmp_path)
    (job,) = Plan(suite, this_machine(False)).selected
    installed = tmp_path / "site-packages/mylib-1.dist-info"
    installed.mkdir(parents=True)
    (installed / "direct_url.json").write_text(json.dumps({"url": (tmp_path / "new").as_uri()}))

    def check(file):
        (tmp_path / file).touch()
        reads.record_of(job.model.folder).unlink(missing_ok=True)
        reads.add_to_record(reads.record_of(job.model.folder), [reads.file_read(tmp_path / file)])
        base.require_own_files(job)

    for harmless in ("base/src/mylib.py", "new/net.py", "new/untracked.pt", "shared.py"):
        check(harmless)
    for file in ("new/src/mylib.py", "new/added.py"):
        with pytest.raises(ConfigError, match=f"base read {tmp_path / file}, which is the other"):
            check(file)
    with pytest.raises(ConfigError, match=f"mylib-1.dist-info, a copy of {tmp_path / 'new'}"):
        check(installed / "RECORD")


def test_it_is_refused_before_anything_is_measured(tmp_path):
    configs, _, _ = two_checkouts(tmp_path)
    newer = tmp_path / "new/src"
    (tmp_path / "base/net.py").write_text(f"import sys; sys.path.insert(0, '{newer}'){NET}")
    (tmp_path / "new/net.py").write_text(f"import time; time.sleep(3){NET}")  # It is built last.
    done = benchmill("ab", *configs, cwd=tmp_path)
    assert done.returncode == 2 and f"base read {newer / 'mylib.py'}" in done.stderr
    (built,) = tmp_path.glob("new/results/*/new/cache/models/*/status.json")
    assert json.loads(built.read_bytes())["status"] == "ok"
    assert not list(tmp_path.rglob("samples.json"))
