import math

import pytest

from benchmill.machine.gpus import find_gpus
from benchmill.results.samples import read_samples
from tests import support
from tests.pictures import draw_colours

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16", "amp-fp16", "amp-bf16"])
def test_training_in_each_precision(tmp_path, precision):
    job, rows = support.measure(
        tmp_path,
        device="cuda",
        task="training",
        model="nets:convnet",
        precision=precision,
        batch_size=32,
        repeats=1,
        timeout=300,
    )
    if job.skip:
        pytest.skip(job.skip)
    assert {(row.status, row.device) for row in rows} == {("ok", "cuda:0")}, rows[0].reason
    figures = support.figures(rows)
    # An untrained model guesses among its 16 classes.
    assert figures["loss"] == pytest.approx(math.log(16), rel=0.3)
    assert figures["throughput"] == pytest.approx(32e3 / figures["step_time"])
    assert figures["device_time"] > 0
    evidence = read_samples(job.folder).devices[0].findings.evidence
    assert evidence["tf32_matmul"] == evidence["tf32_cudnn"] == (precision == "tf32")


@pytest.mark.parametrize("precision", ["fp16", "amp-fp16"])
def test_fused_adamw_learns_as_the_plain_one_does(tmp_path, precision):
    keys = {"task": "training", "model": "nets:convnet", "optimizer": "adamw", "lr": 1e-3}
    keys |= {"precision": precision, "repeats": 1, "warmup_steps": 5, "steps": 20, "timeout": 300}
    losses = []
    for fused in (True, False):
        _, rows = support.measure(tmp_path, device="cuda", fused_optimizer=fused, **keys)
        assert rows[0].status == "ok", rows[0].reason
        losses.append(support.figures(rows)["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=0.1, abs=0.02)


def test_a_rank_on_each_gpu(tmp_path):
    gpus = find_gpus().usable
    if len(gpus) < 2:
        pytest.skip("needs two GPUs")
    keys = {"ranks": "all", "precision": "amp-fp16", "gpu_affinity": "socket", "repeats": 1}
    _, rows = support.measure(
        tmp_path, device="cuda", task="training", model="nets:convnet", timeout=300, **keys
    )
    assert rows[0].status == "ok", rows[0].reason
    assert rows[0].device_id.split(";") == [gpu.uuid for gpu in gpus]


def test_epochs_on_an_image_folder(tmp_path):
    for part in ("train", "val"):
        draw_colours(tmp_path / "images" / part, each=16)
    keys = {"data": "imagefolder", "data_dir": "images", "epochs": 4, "lr": 0.003, "repeats": 1}
    _, rows = support.measure(
        tmp_path, device="cuda", task="training", model="nets:dropping", batch_size=8, **keys
    )
    assert rows[0].status == "ok", rows[0].reason
    assert support.figures(rows)["top1"] > 70
