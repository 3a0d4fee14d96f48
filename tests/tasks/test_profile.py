"""`profile` names the layer that breaks int8, and the keys of int8 do what they say."""

import csv
import io
import signal
import subprocess
import sys

import numpy as np
import onnx
import psutil
import pytest
import torch
from typer.testing import CliRunner

from benchmill.cli import app
from benchmill.config import ConfigError
from benchmill.report.charts.operators import kind_of
from benchmill.results.csvfile import write_rows
from benchmill.results.rows import status_row
from benchmill.results.run import RunInfo, TargetFiles
from benchmill.results.status import Invalid, Status, TargetError
from benchmill.spec.jobs import JOB_FILE
from benchmill.tasks.inference.profiling import profile_of
from tests.support import build_for, job_for, wait_until, workload
from tests.tasks.test_check import HARD_NETS

ORT = {"runtime": "onnxruntime", "precision": "int8"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("profile")


def keys_for(name, **keys):
    return {"models": {name: {"factory": f"{HARD_NETS}:{name}"}}, "model": name, **keys}


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("outlier_mlp", ORT),
        ("outlier_mlp", ORT | {"quantization": "dynamic"}),
        ("outlier_convnet", ORT),
        ("outlier_mlp", {"precision": "int8"}),
    ],
)
def test_the_blamed_layer_in_float_makes_the_target_valid(folder, monkeypatch, name, keys):
    monkeypatch.setattr(torch, "compile", lambda module, **_: module)
    with pytest.raises(Invalid, match="float_layers"):
        workload(folder, **keys_for(name, **keys)).inspect()
    profile = profile_of(workload(folder, **keys_for(name, **keys)))
    assert profile.blamed == ["third"]
    if "runtime" in keys:
        assert {"first", "third", "sixth"} <= {time.layer for time in profile.times}
    found = workload(folder, **keys_for(name, float_layers=profile.blamed, **keys)).inspect()
    assert found.metrics["output_error"] < 0.1
    # A CPU's int8 convolution cannot write floats, so the one before stays in float too.
    assert found.metrics["int8_share"] == pytest.approx((4 if "conv" in name else 5) / 6)
    calibrated = "runtime" in keys and "quantization" not in keys
    assert ("random-calibration" in found.flags) == calibrated


def test_a_gpus_graph_keeps_the_named_layers_in_float(folder):
    plan, job = job_for(folder, "cuda", **keys_for("outlier_convnet", float_layers="f*th", **ORT))
    build_for(plan, job)
    graph = onnx.load(job.graph).graph
    restored = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    operands = [len(restored.intersection(x.input)) for x in graph.node if x.op_type == "Conv"]
    assert operands == [2, 2, 2, 0, 0, 2]


@pytest.mark.parametrize("calibrator", ["percentile", "entropy"])
def test_calibrators_clip_an_outlier_that_minmax_keeps(folder, calibrator):
    samples = np.random.default_rng(0).normal(size=(41, 16, 8, 8))
    samples[:2, 0, 0, 0] = 40
    np.savez(folder / "spikes.npz", x=samples)

    def input_scale(**keys):
        keys |= {"data_file": "spikes.npz", "calibration_samples": 40}
        plan, job = job_for(folder, **keys_for("outlier_convnet", **ORT, **keys))
        build_for(plan, job)
        graph = onnx.load(job.graph).graph
        name = next(x.input[1] for x in graph.node if graph.input[0].name in x.input)
        return onnx.numpy_helper.to_array(next(x for x in graph.initializer if x.name == name))

    assert input_scale(calibrator=calibrator) < input_scale() / 2


def test_keys_that_cannot_apply(folder):
    with pytest.raises(TargetError, match="no layer 'thrid'; the nearest are third"):
        workload(folder, **keys_for("outlier_mlp", float_layers=["thrid"], **ORT))
    with pytest.raises(ConfigError, match="it is for precision: int8"):
        job_for(folder, **keys_for("outlier_mlp", float_layers=["third"]))
    _, job = job_for(folder, "cuda", **keys_for("outlier_mlp", quantization="dynamic", **ORT))
    assert "only for a CPU" in job.skip


def stored_run(job):
    run, name = job.folder.parents[2], job.target.name
    (job.folder / JOB_FILE).write_text(job.model_dump_json())
    write_rows(run / "results.csv", [status_row(job.target, Status.INVALID, "NaN")])
    files = {name: TargetFiles.of(run, job.folder, None)}
    RunInfo(name="test", config={}, software={}, machines=[], targets=files).save(run)
    return run, name


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_command(tmp_path, how):
    (tmp_path / "slow.py").write_text(
        "import pathlib, time\n"
        "def build(_):\n    pathlib.Path(__file__).with_name('began').touch()\n    time.sleep(600)"
    )
    _, job = job_for(tmp_path, models={"m": {"factory": "slow.py:build"}}, model="m")
    command = [sys.executable, "-m", "benchmill", "profile", *stored_run(job)]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        wait_until((tmp_path / "began").exists, process)
        started = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)

    def ended(each):
        try:
            return each.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert started
    wait_until(lambda: all(map(ended, started)), seconds=60)


def test_the_command_finds_where_fp16_overflows(folder):
    run, name = stored_run(job_for(folder, **keys_for("overflowing_mlp", precision="fp16"))[1])
    done = CliRunner().invoke(app, ["profile", str(run), "fp16", "--csv"])
    assert done.exit_code == 0, done.output
    rows = {row["layer"]: row for row in csv.DictReader(io.StringIO(done.stdout))}
    assert (rows["first"]["blamed"], rows["second"]["blamed"]) == ("false", "true")
    assert (float(rows["first"]["error"]) < 0.01, rows["second"]["error"]) == (True, "inf")
    assert sum(float(row["time_share"] or 0) for row in rows.values()) == pytest.approx(1, 0.01)
    missing = CliRunner().invoke(app, ["profile", str(run), "int4"])
    assert (missing.exit_code, name in missing.stderr) == (2, True)


def test_a_wrong_export_is_told_from_a_wrong_runtime(folder):
    profile = profile_of(workload(folder, model="nets:misexports", runtime="onnxruntime"))
    assert "the error enters in the export" in profile.notes[-1]


@pytest.mark.parametrize(
    ("kind", "operators"),
    [
        ("convolution", "conv2d QLinearConv CaskConvolution"),
        ("matmul", "linear addmm QGemm DynamicQuantizeMatMul MatMulIntegerToFloat FullyConnected"),
        ("quantize and cast", "QuantizeLinear DequantizeLinear Convert to"),
        ("attention", "MultiHeadAttention scaled_dot_product_attention"),
        ("elementwise", "relu_ QLinearAdd Gelu"),
    ],
)
def test_operators_of_all_runtimes_share_their_kinds(kind, operators):
    assert set(map(kind_of, operators.split())) == {kind}
