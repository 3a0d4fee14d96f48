"""What a model's own code reads decides whether its results are reused."""

import json
import os
import shutil
import sys
import textwrap

import onnxruntime
import pytest
import torch
from safetensors.torch import save_file

from benchmill.config import ConfigError
from benchmill.machine import reads
from benchmill.models import from_factory, store
from benchmill.planning import cache, integrity
from benchmill.planning.restore import restored_job
from benchmill.results.outcome import RESULT_FILE
from benchmill.runner import guard
from tests.support import job_for, plan_of, run_job

ONCE = {"repeats": 1, "warmup_steps": 1, "steps": 2, "threads": 1}
# The model multiplies by what `gain()` returns.
NET = """
import os, sys, torch
from pathlib import Path
HERE = Path(__file__).parent

def gain():
{gain}

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * ({factor})

def build(batch):
    net = Net(1, 1, bias=False)
    torch.nn.init.constant_(net.weight, {weight})
    return net, (torch.randn(batch, 1),)
"""


def write_net(folder, gain, weight="float(gain())", factor="1"):
    folder.mkdir(exist_ok=True)
    text = NET.format(gain=textwrap.indent(gain, "    "), weight=weight, factor=factor)
    (folder / "net.py").write_text(text)


def planned(folder, factory="net.py:build", **keys):
    return job_for(folder, models={"m": {"factory": factory}}, model="m", defaults=ONCE, **keys)


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """Plan and build as a new process would, and return what the cached model makes of a one."""
    monkeypatch.chdir(tmp_path)

    def run(factory="net.py:build"):
        job = planned(tmp_path, factory)[1]
        search_path = list(sys.path)
        try:
            store.ensure(job.model)
            value = store.load_module(job.model)(torch.ones(1, 1)).item()
        finally:
            sys.path[:] = search_path
            sys.path_importer_cache.clear()
            from_factory._run_file.cache_clear()
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
                    del sys.modules[name]
        assert planned(tmp_path, factory)[1].folder == job.folder, "a second run would measure"
        return value

    return run


def tensors(save, name):
    return lambda folder, gain: save({"w": torch.tensor(float(gain))}, folder / name)


def text(name, form="{}"):
    def write(folder, gain):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(form.format(gain))

    return write


def script(folder, gain):
    layer = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(layer.weight, gain)
    torch.jit.script(layer).save(str(folder / "net.jit"))


def graph(folder, gain):
    import numpy
    import onnx.parser

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g () => (float[1] y) { y = Identity(w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(numpy.float32([gain]), "w"))
    (folder / "g.onnx.data").unlink(missing_ok=True)
    where = {"location": "g.onnx.data", "size_threshold": 0}
    onnx.save(model, folder / "g.onnx", save_as_external_data=True, **where)


READS = {
    "torch.load": ("return torch.load('best.pt')['w']", tensors(torch.save, "best.pt")),
    "load_file": (
        "from safetensors.torch import load_file\nreturn load_file('w.st')['w']",
        tensors(save_file, "w.st"),
    ),
    "safe_open": (
        "from safetensors import safe_open\nreturn safe_open(f'{HERE}/w.st', 'pt').get_tensor('w')",
        tensors(save_file, "w.st"),
    ),
    "torchscript": ("return torch.jit.load('net.jit').weight.item()", script),
    "onnx": (
        "from onnxruntime import InferenceSession as S\n"
        "return S('g.onnx', providers=['CPUExecutionProvider']).run(None, {})[0][0]",
        graph,
    ),
    "neighbour": ("from layers import GAIN\nreturn GAIN", text("layers.py", "GAIN = {}")),
    "search path": (
        "sys.path.insert(0, str(HERE / 'lib'))\nimport layers\nreturn layers.GAIN",
        text("lib/layers.py", "GAIN = {}"),
    ),
    "run_path": ("import runpy\nreturn runpy.run_path('c.py')['GAIN']", text("c.py", "GAIN = {}")),
    "thread": (
        "from concurrent.futures import ThreadPoolExecutor as Pool\n"
        "return Pool().submit((HERE / 'gain').read_text).result()",
        text("gain"),
    ),
    "listing": (
        "return max(path.stem for path in (HERE / 'epochs').glob('*.pt'))",
        lambda folder, gain: text(f"epochs/{gain}.pt")(folder, gain),
    ),
    "appears": (
        "return 3 if os.path.exists('best.pt') else 2",
        lambda folder, gain: gain == 3 and (folder / "best.pt").touch(),
    ),
    "optional import": (
        "try:\n    import fast_ops\nexcept ImportError:\n    return 2\nreturn 3",
        lambda folder, gain: gain == 3 and (folder / "fast_ops.py").touch(),
    ),
}


@pytest.mark.parametrize("way", READS)
def test_a_change_to_what_the_factory_reads_gives_the_new_model(tmp_path, answer, way):
    code, write = READS[way]
    write_net(tmp_path, code)
    for gain in (2, 3):
        write(tmp_path, gain)
        assert answer() == gain


def test_a_variable_counts_and_its_value_is_not_saved(tmp_path, answer, monkeypatch):
    write_net(tmp_path, "os.environ.copy()\nreturn len(os.getenv('WORD', 'x'))")
    assert answer() == 1
    before = planned(tmp_path)[1].folder
    monkeypatch.setenv("UNRELATED", "1")
    assert planned(tmp_path)[1].folder == before
    monkeypatch.setenv("WORD", "swordfish")
    assert answer() == 9
    files = (path for path in (tmp_path / "results").rglob("*") if path.is_file())
    assert not any(b"swordfish" in path.read_bytes() for path in files)


def test_a_file_that_only_forward_reads_counts(tmp_path, answer):
    write_net(tmp_path, "return int(open('gain').read())", weight="1", factor="gain()")
    (tmp_path / "gain").write_text("2")
    answer()
    before = planned(tmp_path)[1].folder
    (tmp_path / "gain").write_text("3")
    assert planned(tmp_path)[1].folder != before


def test_the_same_file_elsewhere_is_another_model(tmp_path, answer, monkeypatch):
    for gain in (1, 2):
        write_net(tmp_path / f"v{gain}", "from layers import GAIN\nreturn GAIN")
        text("layers.py", "GAIN = {}")(tmp_path / f"v{gain}", gain)
    assert [answer(f"v{gain}/net.py:build") for gain in (1, 2)] == [1, 2]
    write_net(tmp_path, "return open('layers.py').read()[-1]")
    for gain in (1, 2):
        monkeypatch.chdir(tmp_path / f"v{gain}")
        assert answer() == gain


def test_undoing_an_edit_or_touching_a_file_finds_the_earlier_results(tmp_path, answer):
    write_net(tmp_path, "return (HERE / 'gain').read_text()")
    folders = []
    for gain in (2, 3, 2, 3):
        (tmp_path / "gain").write_text(str(gain))
        assert answer() == gain
        folders.append(planned(tmp_path)[1].folder)
    assert folders[0] != folders[1] and folders[:2] == folders[2:]


def test_what_a_factory_writes_or_benchmill_makes_is_no_input(tmp_path, answer):
    write_net(
        tmp_path,
        "open('log', 'a').write('x')\n"
        "torch.save(torch.randn(1), 'scratch.pt'), torch.load('scratch.pt')\n"
        "return len([path for path in HERE.rglob('*.py') if path.is_file()])",
    )
    (tmp_path / "results/test/.state").mkdir(parents=True)
    assert answer() == 1
    before = planned(tmp_path)[1]
    before.folder.joinpath("log").write_text("later")
    (tmp_path / "log").write_text("later")
    assert planned(tmp_path)[1].folder == before.folder


def test_a_download_is_made_once_and_then_counts(tmp_path, answer):
    write_net(
        tmp_path,
        "os.makedirs('hub', exist_ok=True)\n"
        "if not os.listdir('hub'):\n"
        "    Path('part').write_text('2'), os.rename('part', 'hub/gain')\n"
        "return Path('hub/gain').read_text()",
    )
    assert answer() == 2
    (tmp_path / "hub/gain").write_text("3")
    assert answer() == 3


def test_a_factory_may_export_a_module_that_reads_a_variable(tmp_path, answer):
    write_net(tmp_path, "return float(os.environ.get('GAIN', 2))", weight="1", factor="gain()")
    with (tmp_path / "net.py").open("a") as file:
        file.write("def traced(batch):\n    net, x = build(batch)\n")
        file.write("    return torch.export.export(net, x, strict=True), x\n")
    assert answer("net.py:traced") == 2


def test_an_edit_between_two_jobs_of_a_run_is_named(tmp_path, answer):
    write_net(tmp_path, "return (HERE / 'gain').read_text()")
    (tmp_path / "gain").write_text("2")
    job = planned(tmp_path)[1]
    answer()
    (tmp_path / "gain").write_text("3")
    assert guard.run_job(job).reason.startswith(f"{tmp_path / 'gain'} changed during the run")


def test_an_import_that_only_training_makes_outdates_even_a_result_without_its_cache(tmp_path):
    write_net(tmp_path, "import late\nreturn late.GAIN", "1", "gain() if self.training else 1")
    (tmp_path / "late.py").write_text("GAIN = 2")
    plan, job = planned(tmp_path, task="training", batch_size=2)
    run_job(job)
    (job.folder / RESULT_FILE).touch()
    integrity.remove_outdated(plan)
    assert (job.folder / RESULT_FILE).exists()
    (tmp_path / "late.py").write_text("GAIN = 3")
    assert plan_of(tmp_path / "test.yaml").selected[0].folder != job.folder
    shutil.rmtree(tmp_path / "results/cache")
    integrity.remove_outdated(plan_of(tmp_path / "test.yaml"))
    assert not (job.folder / RESULT_FILE).exists()


def test_env_reaches_an_export_that_is_made_again_after_clean(tmp_path):
    write_net(tmp_path, "return float(os.environ['GAIN']) * int((HERE / 'more').read_text())")
    (tmp_path / "more").write_text("2")
    _, job = planned(tmp_path, runtime="onnxruntime", env={"GAIN": "7"})
    assert planned(tmp_path, runtime="onnxruntime", env={"GAIN": "1"})[1].graph != job.graph
    (job.folder / "job.json").write_text(job.model_dump_json())
    session = onnxruntime.InferenceSession(
        restored_job(job.folder).graph, providers=["CPUExecutionProvider"]
    )
    assert session.run(None, {session.get_inputs()[0].name: [[1.0]]})[0].item() == 14
    cache.clean(tmp_path / "results/cache")
    assert not job.graph.exists()
    (tmp_path / "more").write_text("3")
    with pytest.raises(ConfigError, match="more has changed since"):
        restored_job(job.folder)


def test_fresh_discards_what_its_targets_have_in_the_cache_once(tmp_path):
    plan, job = job_for(tmp_path, model="nets:mlp", runtime="onnxruntime")
    other = job_for(tmp_path, model="nets:bulky")[1].model.folder / "weights.pt"
    files = [job.graph, job.model.folder / "weights.pt", job.model.folder / "reference.pt"]

    def left(**changes):
        for path in (*files, other):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            os.utime(path, (1000, 1000))
        plan.suite = plan.suite.model_copy(update=changes)
        cache.discard_distrusted(plan)
        assert other.exists()
        return sum(path.exists() for path in files)

    assert [left(), left(fresh=True), left(fresh_since=999), left(fresh_since=1001)] == [3, 0, 3, 0]
    plan.state.fresh.parent.mkdir()
    plan.state.fresh.touch()
    assert left() == 3


def test_a_package_that_is_installed_again_counts(tmp_path, answer):
    site = tmp_path / "site-packages"
    write_net(tmp_path, f"sys.path.append('{site}')\nimport mylib\nreturn mylib.GAIN")
    for gain in (2, 3):
        text("mylib.py", "GAIN = {}")(site, gain)
        text("mylib-1.dist-info/METADATA", "Name: mylib\nVersion: 1")(site, gain)
        listed = "mylib.py,sha256={},8\nmylib-1.dist-info/RECORD,,"
        text("mylib-1.dist-info/RECORD", listed)(site, gain)
        assert answer() == gain
    record = reads.record_of(planned(tmp_path)[1].model.folder)
    assert str(site / "mylib.py") not in {read["name"] for read in json.loads(record.read_bytes())}


@pytest.mark.parametrize(
    "statement", ["import onnxruntime", "import importlib; importlib.import_module('onnxruntime')"]
)
def test_a_package_counts_though_it_was_imported_before_the_job(tmp_path, answer, statement):
    write_net(tmp_path, f"{statement}\nreturn 2")
    assert answer() == 2
    record = reads.load_record(reads.record_of(planned(tmp_path)[1].model.folder))
    installed = [read.name for read in record if read.name.endswith("/RECORD")]
    assert len(installed) == 1
    assert "onnxruntime" in installed[0]
