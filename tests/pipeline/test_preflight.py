"""A runtime that is absent or cannot start is refused once, before anything is built."""

import os
import sys

import pytest
import torch

from benchmill import doctor
from benchmill.config import ConfigError
from benchmill.machine.fingerprint import this_machine
from benchmill.machine.gpus import Gpus
from benchmill.planning import preflight
from benchmill.planning.preflight import require_runtimes
from benchmill.runtimes import trial
from tests.doubles import tensorrt
from tests.doubles.packages import add_package
from tests.doubles.tensorrt_target import GPU
from tests.support import benchmill, plan_of, write_config

PYTHON = ["env", "A=b", "/my env/bin/python"]
ALL = {"python": "3.11", "torch": "2.14.1", "onnxruntime": "1.32.0", "tensorrt": "11.4"}
LSTM = {"task": "inference", "model": "lstm", "batch_size": [1, 2]}


@pytest.fixture
def tried(monkeypatch):
    """The trials that were asked for. Each one passes."""
    calls = []
    monkeypatch.setattr(preflight, "run_trial", lambda _, *need: calls.append(need))
    return calls


def plan_on(folder, device, runtime, packages=ALL, driver="580.1", builds=None, **keys):
    gpus = Gpus(usable=(GPU,), driver=driver, cuda_builds=builds or {"torch": 13})
    machine = this_machine(False).model_copy(update={"gpus": gpus, "packages": packages})
    return plan_of(write_config(folder, {"b": LSTM | {"runtime": runtime} | keys}, device), machine)


def refusal(plan):
    with pytest.raises(ConfigError) as error:
        require_runtimes(plan, PYTHON)
    return str(error.value)


def test_only_what_will_run_is_tried_and_only_once(tmp_path, tried):
    everything = ["pytorch", "onnxruntime", "tensorrt"]
    without = {name: ALL[name] for name in ALL if name != "tensorrt"}
    require_runtimes(plan_on(tmp_path, "cpu", ["pytorch", "tensorrt"], without), PYTHON)
    assert tried == []
    plan = plan_on(tmp_path, "cuda", everything)
    require_runtimes(plan, PYTHON)
    assert sorted(tried) == sorted((name, "cuda") for name in everything)
    for job in plan.selected:
        job.folder.mkdir(parents=True)
        (job.folder / job.products[0]).touch()
    require_runtimes(plan, PYTHON)
    assert len(tried) == 3


@pytest.mark.parametrize("cuda", [12, 13])
def test_an_absent_runtime_is_named_with_the_other_environments_pip(tmp_path, tried, cuda):
    packages = {"python": "3.11", "torch": "2.14.1"}
    text = refusal(plan_on(tmp_path, "cuda", "tensorrt", packages, builds={"torch": cuda}))
    assert text.count("needs TensorRT, but it is not installed") == 1
    assert "'/my env/bin/python' -m pip install" in text
    assert f"constraints-cu{cuda}.txt tensorrt-cu{cuda}" in text


def test_a_tensorrt_int8_graph_needs_onnx_runtime(tmp_path, tried):
    packages = {name: ALL[name] for name in ALL if name != "onnxruntime"}
    plan = plan_on(tmp_path, "cuda", "tensorrt", packages, model="resnet18", precision="int8")
    assert "needs ONNX Runtime, but it is not installed" in refusal(plan)


@pytest.mark.parametrize("runtime", ["onnxruntime", "tensorrt"])
def test_a_mix_of_cuda_12_and_13_is_named_without_a_trial(tmp_path, tried, runtime):
    plan = plan_on(tmp_path, "cuda", runtime, driver="550.1", builds={"torch": 12, runtime: 13})
    text = refusal(plan)
    assert f"CUDA 12 packages (torch) are mixed with CUDA 13 ones ({runtime})" in text
    assert "onnxruntime-gpu &&" in text and "tensorrt-cu12\n" in text
    assert (runtime, "cuda") not in tried


def test_a_mix_that_works_and_a_compatibility_package_are_accepted(tmp_path, tried):
    for driver, built_for in (("580.1", 12), ("550.1", 13)):
        builds = {"torch": 13, "tensorrt": built_for}
        require_runtimes(plan_on(tmp_path, "cuda", "tensorrt", ALL, driver, builds), PYTHON)
    assert tried.count(("tensorrt", "cuda")) == 2


def test_a_cpu_build_is_refused_for_a_gpu(tmp_path, tried):
    plan = plan_on(tmp_path, "cuda", "onnxruntime", builds={"torch": 13, "onnxruntime": 0})
    assert "it is a CPU build" in refusal(plan)


def test_a_broken_runtime_stops_a_run_before_any_export(tmp_path, monkeypatch):
    broken = {"onnxruntime/__init__.py": "raise ImportError('libfoo.so: no such file')"}
    add_package(tmp_path / "site", "onnxruntime", "1.30.0", broken)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'site'}:{os.environ.get('PYTHONPATH', '')}")
    config = write_config(tmp_path, {"b": LSTM | {"runtime": "onnxruntime"}})
    run = benchmill("run", config, cwd=tmp_path)
    assert run.returncode == 2
    assert run.stderr.count("cannot start on cpu: libfoo.so: no such file") == 1
    assert f"{sys.executable} -m pip install" in run.stderr
    assert not (tmp_path / "results/cache").exists()


@pytest.mark.parametrize("major", [10, 11])
def test_the_tensorrt_trial_builds_and_runs_an_engine(monkeypatch, major):
    state = tensorrt.install(monkeypatch, major).state
    assert trial.main("tensorrt", "cpu") is None
    assert len(state.builds) == len(state.launches) == 1
    state.failing["start"] = "CUDA initialization failure with error: 35"
    assert "error: 35" in trial.main("tensorrt", "cpu")


def test_a_wrong_convolution_fails(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "conv2d", lambda x, weights: x)
    assert trial.main("pytorch", "cpu") == "its convolution is wrong by 71"


@pytest.mark.parametrize(
    ("script", "reason"),
    [("echo a warning >&2; kill -KILL $$", "crashed"), ("exec sleep 9", "did not finish")],
)
def test_a_trial_that_crashes_or_hangs(monkeypatch, script, reason):
    monkeypatch.setattr(preflight, "_TRIAL_SECONDS", 60 if reason == "crashed" else 0.1)
    assert reason in preflight.run_trial(["sh", "-c", script], "pytorch", "cpu")


def test_doctor_misses_pythons_headers(tmp_path, monkeypatch, tried):
    machine = plan_on(tmp_path, "cuda", "pytorch").machine
    monkeypatch.setattr(doctor, "this_machine", lambda: machine)
    monkeypatch.setattr(doctor.sysconfig, "get_path", lambda name: str(tmp_path))
    (problem,) = [finding for finding in doctor.examine() if finding.verdict == "problem"]
    assert problem.subject == "Python headers" and "-dev" in problem.detail
    assert tried == [("pytorch", "cuda"), ("onnxruntime", "cuda"), ("tensorrt", "cuda")]
