"""Tasks and runtimes that pip has installed, outside the checkout."""

import csv
import os
import shutil
import subprocess
import sys

import pytest

from benchmill.results.csvfile import read_rows, write_rows
from tests.support import QUICK, ROOT, benchmill, snakemake, write_config

SORT = {"b": {"task": "sort", "size": [256, 512], "stable": True}}
RUNTIME = """
from benchmill.plugin import Findings, Runtime

SCRIPT = Runtime("TorchScript", __name__, (), "module")


def preload(job):
    pass


class open_session:
    def __init__(self, request):
        import torch
        from benchmill.models.store import load_module

        self.inputs = request.inputs
        traced = torch.jit.trace(load_module(request.job.model), self.inputs)
        self.run = torch.no_grad()(lambda: traced(*self.inputs))

    def inspect(self):
        return Findings(evidence={"provider": "TorchScript"})
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(ROOT / "examples/plugin", folder / "source")
    flags = ["--quiet", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *flags, "--target", folder / "site", source],
        check=True,
    )
    return folder / "site"


@pytest.fixture
def site(installed, tmp_path, monkeypatch):
    copy = shutil.copytree(installed, tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(copy), prepend=os.pathsep)
    return copy


def declare(site, group, line):
    (path,) = site.glob("*.dist-info/entry_points.txt")
    heading = "" if group == "tasks" else f"[benchmill.{group}]\n"
    path.write_text(f"{path.read_text()}{heading}{line}\n")


def test_the_example_is_short():
    files = [*(ROOT / "examples/plugin").glob("*.toml"), *ROOT.glob("examples/plugin/*/*.py")]
    assert 30 < sum(path.read_text().count("\n") for path in files) < 100


def test_plugins_run_through_snakemake_and_their_rows_are_read(site, tmp_path):
    (site / "scripted.py").write_text(RUNTIME)
    declare(site, "runtimes", "torchscript = scripted:SCRIPT")
    model = {"task": "inference", "model": "nets:mlp", "runtime": "torchscript"}
    config = write_config(tmp_path, SORT | {"m": model}, defaults=QUICK)
    done = snakemake("--cores", 2, "--configfile", config, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    run = tmp_path / "results/test"
    rows = read_rows(run)
    assert {(row.runtime, row.status) for row in rows} == {("", "ok"), ("torchscript", "ok")}
    own = {row.metric: row for row in rows if row.case == "size=512"}
    assert own["sort_rate"].unit == "Mkeys/s"
    assert own["sort_rate"].value == pytest.approx(512 / own["latency_mean"].value / 1e3)
    assert "Mkeys/s" in (run / "report.md").read_text()
    assert "Sorting" in (run / "report.html").read_text()

    earlier = [row.model_copy(update={"measured_at": "2020-01-01T00:00:00Z"}) for row in rows]
    write_rows(tmp_path / "earlier.csv", earlier)
    compared = benchmill("compare", "earlier.csv", run, "--csv", cwd=tmp_path)
    metrics = {line["metric"] for line in csv.DictReader(compared.stdout.splitlines())}
    assert compared.returncode == 0 and "sort_rate" in metrics

    # A plugin's code is in the reuse key of its own targets alone.
    for file, measured in (("benchmill_sort/run.py", 1), ("scripted.py", 0)):
        (site / file).write_text(f"{(site / file).read_text()}\n# An edit.\n")
        planned = benchmill("plan", config, cwd=tmp_path).stdout
        assert ("; 1 target done" in planned) == bool(measured)

    shutil.rmtree(site)  # Its results stay readable without it.
    assert benchmill("report", run, cwd=tmp_path).returncode == 0
    assert "Mkeys/s" in (run / "report.md").read_text()


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"size": 0}, "size should be greater than 0"), ({"stabel": True}, "Did you mean 'stable'")],
)
def test_a_plugins_keys_are_validated(site, tmp_path, keys, message):
    done = benchmill("plan", write_config(tmp_path, {"b": {"task": "sort", **keys}}), cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize("code", ["import missing", "import sys; sys.exit(0)"])
def test_a_broken_plugin_stops_only_a_config_that_names_it(site, tmp_path, code):
    (site / "nowhere.py").write_text(code)
    declare(site, "tasks", "odd = nowhere:Odd")
    done = benchmill("plan", write_config(tmp_path, SORT), cwd=tmp_path)
    assert (done.returncode, "2 targets" in done.stdout) == (0, True)
    assert "warning: the entry point 'odd'" in done.stderr
    done = benchmill("plan", write_config(tmp_path, {"b": {"task": "odd"}}), cwd=tmp_path)
    assert done.returncode == 2 and "test.yaml:" in done.stderr and "nowhere" in done.stderr
