"""Packages of real targets, written in this process and then used as a user would."""

import hashlib
import importlib
import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmill.config import ConfigError
from benchmill.deploy.export import worker
from benchmill.deploy.export.folder import staged
from benchmill.deploy.export.manifest import MANIFEST_FILE, Manifest
from benchmill.deploy.export.session import PackageSession
from benchmill.models import store
from benchmill.results.files import write_text
from benchmill.results.status import TargetError
from benchmill.runtimes.onnxruntime import ship as onnx_runtime
from benchmill.runtimes.openvino.library import import_openvino
from tests.analysis.made import command, ended, figure, saved
from tests.doubles import tensorrt as double
from tests.doubles.tensorrt_target import Target, ship
from tests.support import build_for, job_for

NAME = 'it\'s """{a}\n$model'


def draft(job, folder, **changes):
    settings = job.target.settings.model_dump(mode="json") | {"threads": 1, "specialised": False}
    settings["cuda_graph"] = False
    described = {"model": NAME, "target": "t", "runtime": settings["runtime"], "measured_at": ""}
    described |= {"versions": {}, "device": {"kind": "cpu", "name": ""}, "figures": {}, "flags": {}}
    manifest = Manifest(**described | changes, settings=settings)
    folder.mkdir()
    (folder / MANIFEST_FILE).write_text(manifest.model_dump_json())
    return manifest


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("shipping")


def two_way(cache, runtime):
    plan, job = job_for(cache, model="nets:two_way", runtime=runtime)
    build_for(plan, job)
    return job


@pytest.fixture(scope="module", params=["onnxruntime", "pytorch"])
def package(request, cache):
    job, folder = two_way(cache, request.param), cache / request.param
    draft(job, folder)
    manifest = worker.write_package(job, folder)
    predict = runpy.run_path(str(folder / "predict.py"))["load"]()
    return SimpleNamespace(job=job, folder=folder, manifest=manifest, predict=predict)


def test_it_gives_the_models_answers_by_name_or_position_at_another_batch_size(package):
    tokens, features = torch.randint(50, (7, 6)), torch.randn(7, 24)
    expected = store.load_module(package.job.model)(tokens, features)
    by_name = package.predict(features=features.double().numpy(), tokens=tokens.tolist())
    for outputs in (by_name, package.predict(tokens.numpy(), features.numpy())):
        assert list(outputs) == ["scores", "best"]
        np.testing.assert_allclose(outputs["scores"], expected["scores"].detach(), atol=1e-5)
    assert package.manifest.check["output_error"] < 1e-5
    figures = {name: figure.value for name, figure in package.manifest.figures.items()}
    assert figures["package_throughput"] == pytest.approx(1000 / figures["package_latency"])


def test_a_package_of_arrays_says_why_it_has_no_encode(package):
    with pytest.raises(ValueError, match="takes arrays only: its target ran on no texts or images"):
        runpy.run_path(str(package.folder / "predict.py"))["encode"](["text"])


FAULTS = """
import resource, predict
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * size
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
size = 2**26
before = [faults(), faults()][1]
predict.load()
print(before, [faults(), faults()][1])
"""


def test_pytorch_keeps_the_memory_that_a_call_frees(package):
    plain = {name: value for name, value in os.environ.items() if "MALLOC" not in name}
    done = subprocess.check_output([sys.executable, "-Bc", FAULTS], cwd=package.folder, env=plain)
    before, after = map(int, done.split())
    assert before >= 32  # At least one fault for each huge page.
    assert (after < 32) == (package.manifest.runtime == "pytorch")


def test_its_files_are_listed_with_their_checksums_and_hold_the_name_as_text(package):
    files = {path.name: path for path in package.folder.iterdir() if path.is_file()}
    assert Manifest.model_validate_json(files.pop(MANIFEST_FILE).read_bytes()).model == NAME
    sums = {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()}
    assert package.manifest.checksums == sums
    assert "$model" not in files["predict.py"].read_text()
    assert f"numpy=={np.__version__}" in files["requirements.txt"].read_text().split()
    if package.job.graph:
        measured = package.job.graph.with_name("model.fused.onnx")
        assert files["model.onnx"].read_bytes() == measured.read_bytes()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"tokens": np.zeros((2, 6), int)}, r"takes the inputs \['tokens', 'features'\]"),
        ({"tokens": np.zeros((2, 5), int), "features": np.zeros((2, 24))}, "tokens has the shape"),
        ({"tokens": np.zeros(6, int), "features": np.zeros((6, 24))}, "tokens has the shape"),
        ({"tokens": np.zeros((2, 6), int), "features": np.zeros((3, 24))}, "with batch_size=2"),
        ({"tokens": np.zeros((2, 6)), "features": np.zeros((2, 24))}, "has the type float64"),
    ],
)
def test_wrong_inputs_are_refused_by_name(package, inputs, message):
    with pytest.raises(ValueError, match=message):
        package.predict(**inputs)


def streamed_package(cache, folder, runtime):
    keys = {"scenario": "offline", "batch_size": 2, "streams": 2}
    plan, job = job_for(cache, model="nets:two_way", runtime=runtime, **keys)
    build_for(plan, job)
    draft(job, folder)
    return worker.write_package(job, folder)


@pytest.mark.parametrize("runtime", ["openvino", "pytorch"])
def test_its_streams_answer_in_order_and_give_its_throughput(cache, tmp_path, monkeypatch, runtime):
    timed, call = [], PackageSession.call

    def noting(self, function, /, **arguments):
        answer = call(self, function, **arguments)
        timed.extend([(arguments["count"], answer[0])] if function == "streamed" else [])
        return answer

    monkeypatch.setattr(PackageSession, "call", noting)
    manifest = streamed_package(cache, tmp_path / "package", runtime)
    count, nanoseconds = timed[-1]
    assert manifest.figures["package_throughput"].value == 2e9 * count / nanoseconds
    package, random = runpy.run_path(str(tmp_path / "package/predict.py")), np.random.default_rng(0)
    batches = [
        {x.name: random.uniform(0, 3, x.measured_shape).astype(x.dtype) for x in manifest.inputs}
        for _ in range(9)
    ]
    predict = package["load"]()
    np.testing.assert_equal(
        list(package["load_streams"]()(batches)), [predict(**x) for x in batches]
    )


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_its_streams_share_one_copy_of_the_model(cache, tmp_path, monkeypatch, runtime):
    streamed_package(cache, tmp_path / "package", runtime)
    if runtime == "openvino":
        owner, name = import_openvino().Core, "compile_model"
    else:
        owner, name = importlib.import_module(runtime), "InferenceSession"
    made, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *how: made.append(real(*how)) or made[-1])
    runpy.run_path(str(tmp_path / "package/predict.py"))["load_streams"]()
    (model,) = made
    assert runtime != "openvino" or int(model.get_property("NUM_STREAMS")) == 2


FIRST_CALLS = """
import builtins, runpy, sys, time
import numpy as np
package = runpy.run_path(sys.argv[1])
predict_all, real = package["load_streams"](), builtins.__import__
builtins.__import__ = lambda *what, **how: time.sleep(0.01) or real(*what, **how)
inputs = package["_manifest"]()["inputs"]
batch = {x["name"]: np.ones(x["measured_shape"], x["dtype"]) for x in inputs}
print(len(list(predict_all([batch] * 4))))
"""


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_the_first_calls_of_its_streams_may_overlap(cache, tmp_path, runtime):
    """A binding imports NumPy in a process's first call. Slow imports keep that call open."""
    streamed_package(cache, tmp_path / "package", runtime)
    arguments = [sys.executable, "-c", FIRST_CALLS, tmp_path / "package/predict.py"]
    assert subprocess.check_output(arguments, text=True, timeout=120) == "4\n"


def answers_by_thread(artifact, manifest, specialised):
    import threading

    import onnxruntime as ort

    session = ort.InferenceSession(artifact, providers=["CPUExecutionProvider"])
    factor = 1 if threading.current_thread() is threading.main_thread() else 2
    return lambda feed: [factor * x for x in session.run(None, feed)]


def test_a_package_whose_streams_are_wrong_fails_its_check(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_runtime, "_on_cpu", answers_by_thread)
    with pytest.raises(TargetError, match="`load_streams` gives a wrong output"):
        streamed_package(cache, tmp_path / "package", "onnxruntime")


def needs_benchmill(artifact, manifest, specialised):
    import benchmill  # noqa: F401


def answers_zeros(artifact, manifest, specialised):
    return lambda feed: [np.zeros(x["measured_shape"], x["dtype"]) for x in manifest["outputs"]]


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (needs_benchmill, "predict.py fails: .*benchmill"),
        (answers_zeros, "from the fp32 reference"),
    ],
)
def test_a_package_that_does_not_work_fails_its_check(
    cache, tmp_path, monkeypatch, loader, message
):
    monkeypatch.setattr(onnx_runtime, "_on_cpu", loader)
    draft(job := two_way(cache, "onnxruntime"), tmp_path / "package")
    with pytest.raises(TargetError, match=message):
        worker.write_package(job, tmp_path / "package")


def test_an_engine_runs_only_on_its_own_gpu_and_version(tmp_path_factory, tmp_path, monkeypatch):
    double.install(monkeypatch, 11)
    request = Target(tmp_path_factory, precision="fp32").build().load().request
    packed, load, gpu = ship(request, tmp_path, monkeypatch)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.clone())
    (output,) = load()({packed.inputs[0].name: request.inputs[0].numpy()})
    np.testing.assert_allclose(output, request.outputs[0], atol=1e-5)
    monkeypatch.setattr(sys.modules["tensorrt"], "__version__", "10.1.0")
    with pytest.raises(ValueError, match=r"needs TensorRT 11.*, but this is 10\.1\.0"):
        load()
    gpu.name = "Another GPU"
    with pytest.raises(ValueError, match="built for Made-up GPU, but found Another GPU"):
        load()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("wrong", "is invalid, so it is not exported: far off"),
        ("tiny", "is from a smoke run"),
        ("train", "is not inference"),
        ("absent", "no target has 'absent'"),
        ("drawn", "has random weights, so it is not exported"),
        ("noise", "calibrated on made-up inputs, so it is not exported; measure it on real ones"),
        ("t-", "6 targets have 't-'"),
        ("fine", "give the folder of the run itself"),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, target, message):
    shared = {"model": "m", "runtime": "pytorch"}
    rows = [
        figure("t-fine", 1, **shared),
        figure("t-wrong", 1, **shared),
        ended("t-wrong", "invalid", reason="far off", device="cuda:1", **shared),
        figure("t-tiny", 1, flags="smoke", **shared),
        figure("t-drawn", 1, params='{"weights": "random"}', **shared),
        figure("t-noise", 1, flags="random-calibration", **shared),
        figure("t-train", 1, task="training", **shared),
    ]
    result = command("export", saved(tmp_path, rows), target, "--output", tmp_path / "out")
    assert result.exit_code == 2 and message in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_folder_that_is_not_empty_is_left_alone(tmp_path):
    results = saved(tmp_path, [figure("t", 1, model="m", runtime="pytorch")])
    for arguments in (["export", results, "t"], ["tune", "resnet18"]):
        result = command(*arguments, "--output", tmp_path)
        assert result.exit_code == 2 and "is not an empty folder" in result.stderr
    assert list(tmp_path.iterdir()) == [results]


KILLED = """
import os, sys
from pathlib import Path
from benchmill.deploy.export.folder import staged
rename = Path.rename
Path.rename = lambda *paths: (rename(*paths), os._exit(9))
with staged(Path(sys.argv[1])) as package:
    package.mkdir(parents=True)
    for name in ("old.onnx", "manifest.json"):
        (package / name).touch()
"""


def test_a_killed_export_blocks_no_rerun_and_two_never_share_a_folder(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == 9
    assert (tmp_path / "old.onnx").exists()
    with staged(tmp_path) as package:
        write_text(package / MANIFEST_FILE, "new")
        with pytest.raises(ConfigError, match="another export is writing"), staged(tmp_path):
            pass
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]
