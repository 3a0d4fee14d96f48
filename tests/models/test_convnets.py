import math

import pytest
import torch

from benchmill.models import convnets, fake_int8
from benchmill.models.catalog import BUILT_IN, FAMILIES
from benchmill.spec.model import ModelInstance, ModelSpec
from tests.support import workload

# As counted on the original implementations.
PARAMETERS = {
    "resnext101-32x4d": 44_177_704,
    "se-resnext101-32x4d": 45_251_128,
    "efficientnet-b0": 5_288_548,
    "efficientnet-b4": 19_341_616,
    "efficientnet-widese-b0": 8_423_848,
    "efficientnet-widese-b4": 34_927_246,
    "efficientnet-quant-b0": 5_288_548,
    "efficientnet-quant-b4": 19_341_616,
    "conv3d": 44_668_074,
    "fashion-mlp": 669_706,
    "vit_b_16": 86_567_656,
    "swin_v2_b": 87_930_848,
    "convnext_base": 88_591_464,
}
SIDES = {"conv3d": {"image_size": 33}}  # The smallest that leaves its last stage several voxels.


def instance(name, **more):
    return ModelInstance(
        spec=ModelSpec(name=name, family=BUILT_IN[name].family, source=name), **more
    )


@pytest.mark.parametrize("name", PARAMETERS)
def test_each_has_its_published_size_and_takes_a_training_step(tmp_path, name):
    task = workload(
        tmp_path, task="training", model=name, smoke=True, lr=0.01, **SIDES.get(name, {})
    )
    first = next(task.module.parameters()).clone()
    found = task.inspect()
    task.call()  # A head that starts at zero passes no gradient back in the first update.
    task.after()
    assert math.isfinite(task.check()["loss"])
    assert not torch.equal(first, next(task.module.parameters()))
    if name == "vit_b_16":  # It has an embedding for each patch, so the image's size counts.
        with torch.device("meta"):
            full = FAMILIES["torchvision"].builder().build(instance(name, for_training=True))
        found.metrics["parameters"] = sum(parameter.numel() for parameter in full.parameters())
    assert found.metrics["parameters"] == PARAMETERS[name]


@pytest.mark.parametrize("name", ["fashion-mlp", "conv3d"])
def test_they_export_and_run_inference(tmp_path, name):
    keys = {"runtime": "onnxruntime", "smoke": True, "image_size": 20}
    found = workload(tmp_path, model=name, **keys).inspect()
    assert found.metrics["output_error"] < 1e-4


def test_a_quant_model_has_at_most_255_values_for_each_scale(monkeypatch):
    module = convnets.build(instance("efficientnet-quant-b0", image_size=64))
    seen = {"weights": [], "activations": []}
    real = fake_int8.fake_quantize

    def counting(values, limit):
        rounded = real(values, limit)
        scales = rounded.detach().reshape(limit.numel(), -1).sort().values
        distinct = 1 + (scales.diff() != 0).sum(dim=1)
        seen["weights" if limit.ndim else "activations"].append(int(distinct.max()))
        return rounded

    monkeypatch.setattr(fake_int8, "fake_quantize", counting)
    module.train()(torch.randn(2, 3, 64, 64)).square().mean().backward()
    assert {kind: len(counts) for kind, counts in seen.items()} == {
        "weights": 82,
        "activations": 140,
    }
    assert all(200 < max(counts) <= 255 for counts in seen.values())
    assert all(p.grad.any() for p in module.parameters() if p.ndim > 1)


def test_gradients_pass_straight_through_inside_the_range():
    values = torch.tensor([-3.0, -0.5, 0.001, 1.27, 2.0], requires_grad=True)
    rounded = fake_int8.fake_quantize(values, torch.tensor(1.27))
    rounded.sum().backward()
    assert rounded.tolist() == pytest.approx([-1.27, -0.5, 0, 1.27, 1.27])
    assert values.grad.tolist() == [0, 1, 1, 1, 0]


def test_calibration_takes_the_99_99th_percentile():
    quantizer, values = fake_int8.Quantizer(), torch.randn(10, 50_000)
    fake_int8.calibrate(quantizer, [(batch,) for batch in values])
    assert float(quantizer.limit) == pytest.approx(float(values.abs().quantile(0.9999)), rel=0.01)
