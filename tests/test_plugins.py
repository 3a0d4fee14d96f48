"""Tasks and runtimes that pip has installed, outside the checkout."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from benchmill import plugin
from benchmill.results.csvfile import read_rows, write_rows
from tests.support import NETS, QUICK, ROOT, benchmill, shared_imports, snakemake, write_config

SORT = {"b": {"task": "sort", "size": [256, 512], "stable": True}}
RUNTIME = """
from benchmill.plugin import Findings, Runtime

SCRIPT = Runtime("TorchScript", __name__, (), "module")


def preload(job):
    pass


class open_session:
    def __init__(self, request):
        import torch
        from benchmill.plugin import load_module

        self.inputs = request.inputs
        traced = torch.jit.trace(load_module(request.job.model), self.inputs)
        self.run = torch.no_grad()(lambda: traced(*self.inputs))

    def inspect(self):
        return Findings(evidence={"provider": "TorchScript"})
"""
STARTS = """
import sys
from benchmill.deploy.quick import load_argument
from benchmill.deploy.tune.space import Space
from benchmill.machine.fingerprint import this_machine

suite = load_argument(sys.argv[1], {}, matrix=False).suite
facts = {"flops": 1, "convolution_flops": 0, "input_shapes": []}
space = Space(suite, "latency", this_machine(look_for_gpus=False), facts)
print(*(target.settings.runtime for target in space.starts(small=True)))
"""
TASK = """
from typing import Literal

from benchmill import plugin


class ForwardSettings(plugin.ModelTask):
    task: Literal["forward"] = "forward"
    precision: Literal["fp32"] = "fp32"
    metrics = plugin.standard("latency_mean", *plugin.MODEL_METRICS)
    driver = property(lambda self: "workload")
    run_module = property(lambda self: __name__)


def prepare(job):
    plugin.ensure(job.model)


class load:
    min_calls, stopwatch = 0, None
    begin = stage = after = lambda self: None
    describe = inspect = lambda self: plugin.Findings()
    check = dict

    def __init__(self, job, device, threads):
        module = plugin.load_module(job.model)
        self.samples_per_call = size = job.target.settings.batch_size
        inputs = plugin.draw(job.model.instance, module, size, 0)
        self.call = lambda: module(*inputs)
        self.work = plugin.model_work("latency_mean", size, plugin.ensure(job.model).flops)
"""


def install(example, folder):
    source = shutil.copytree(ROOT / "examples" / example, folder / "source")
    flags = ["--quiet", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *flags, "--target", folder / "site", source],
        check=True,
    )
    return folder / "site"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return install("plugin", tmp_path_factory.mktemp("plugin"))


@pytest.fixture
def site(installed, tmp_path, monkeypatch):
    copy = shutil.copytree(installed, tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(copy), prepend=os.pathsep)
    return copy


def declare(site, group, line):
    (path,) = site.glob("*.dist-info/entry_points.txt")
    heading = "" if group == "tasks" else f"[benchmill.{group}]\n"
    path.write_text(f"{path.read_text()}{heading}{line}\n")


@pytest.mark.parametrize(("example", "most"), [("plugin", 100), ("plugin-runtime", 150)])
def test_the_examples_are_short(example, most):
    folder = ROOT / "examples" / example
    files = [*folder.glob("*.toml"), *folder.glob("*/*.py")]
    assert 30 < sum(path.read_text().count("\n") for path in files) < most


def test_every_exported_name_exists():
    assert all(getattr(plugin, name) is not None for name in plugin.__all__)


def test_a_plugins_runtime_is_measured_searched_shipped_and_listed(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(install("plugin-runtime", tmp_path)), prepend=os.pathsep)
    model, quick = f"{NETS}:mlp", ["--set=device=cpu", "--set=steps=3", "--set=warmup_steps=1"]

    def succeeds(*arguments):
        done = benchmill(*arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    with shared_imports():
        succeeds("run", model, *quick, "--set=repeats=1", "--set=only=torch")
        rows = read_rows(run := next(tmp_path.glob("results/*/results.csv")).parent)
        assert {row.runtime for row in rows if row.status == "ok"} == {"pytorch", "torchscript"}
        succeeds("export", run, "torchscript", "--output=shipped")
        listed = benchmill("doctor", cwd=tmp_path).stdout
    assert re.search(
        r"ok +TorchScript.*ran a convolution|TorchScript +ok .*ran a convolution", listed
    )

    (item,) = json.loads((tmp_path / "shipped/manifest.json").read_bytes())["inputs"]
    np.savez(tmp_path / "x.npz", **{item["name"]: np.ones(item["shape"], item["dtype"])})
    monkeypatch.delenv("PYTHONPATH")
    subprocess.run(
        [sys.executable, "shipped/predict.py", "x.npz", "y.npz"], cwd=tmp_path, check=True
    )
    assert all(np.isfinite(y).all() and y.any() for y in np.load(tmp_path / "y.npz").values())

    # A whole search would take minutes, so this is only where it starts.
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'site'}{os.pathsep}{ROOT / 'workflow'}")
    starts = subprocess.check_output([sys.executable, "-c", STARTS, model], cwd=tmp_path, text=True)
    assert "torchscript" in starts.split()


def test_plugins_run_through_snakemake_and_their_rows_are_read(site, tmp_path):
    (site / "scripted.py").write_text(RUNTIME)
    declare(site, "tasks", "forward = forward:ForwardSettings")
    declare(site, "runtimes", "torchscript = scripted:SCRIPT")
    model = {"task": "inference", "model": "nets:mlp", "runtime": "torchscript"}
    (site / "forward.py").write_text(TASK)
    forward = {"task": "forward", "model": "nets:convnet"}
    config = write_config(tmp_path, SORT | {"m": model, "f": forward}, defaults=QUICK)
    done = snakemake("--cores", 2, "--configfile", config, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    run = tmp_path / "results/test"
    rows = read_rows(run)
    assert {row.status for row in rows} == {"ok"}
    assert {row.runtime for row in rows} == {"", "pytorch", "torchscript"}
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
    for file, measured in (("benchmill_sort/run.py", "2 targets"), ("scripted.py", "1 target")):
        (site / file).write_text(f"{(site / file).read_text()}\n# An edit.\n")
        planned = benchmill("plan", config, cwd=tmp_path).stdout
        assert f"; {measured} done" in planned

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
