import pytest
import torch
import torchvision

from benchmill.models import store
from benchmill.models.catalog import BUILT_IN, FAMILIES
from benchmill.models.flops import count_flops, linear_flops
from benchmill.models.reference import Reference, ensure_reference
from benchmill.spec.jobs import StoredModel
from benchmill.spec.model import ModelInstance, ModelSpec
from benchmill.tasks.inference.fidelity import LIMITS, output_error
from tests.support import job_for
from tests.tasks.hard_nets import TwoHeads

# SuperBench's counts.
PARAMETERS = {
    "bert-base": 109_559_140,
    "bert-large": 335_244_388,
    "gpt2-small": 124_516_708,
    "gpt2-medium": 354_925_668,
    "gpt2-large": 774_158_180,
    "gpt2-xl": 1_557_771_300,
    "lstm": 64_131_172,
    "resnet50": 25_557_032,
    "densenet169": 14_149_480,
    "vgg16": 138_357_544,
}


def instance(name, **sizes):
    spec = ModelSpec(name=name, family=BUILT_IN[name].family, source=name)
    return ModelInstance(spec=spec, **sizes)


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameter_counts(name, monkeypatch):
    monkeypatch.setattr("benchmill.models.vision.repair", lambda *_: None)  # It needs real values.
    with torch.device("meta"):
        module = FAMILIES[BUILT_IN[name].family].builder().build(instance(name))
    assert sum(p.numel() for p in module.parameters()) == PARAMETERS[name]
    assert BUILT_IN[name].millions * 1e6 >= PARAMETERS[name]


def test_the_catalog_has_every_torchvision_classifier():
    ours = {name for name, entry in BUILT_IN.items() if entry.family == "torchvision"}
    assert ours == set(torchvision.models.list_models(torchvision.models))


@pytest.mark.parametrize(
    "name", ["resnet152", "efficientnet_b0", "vit_b_32", "squeezenet1_1", "googlenet", "lstm"]
)
def test_random_weights_react_to_their_input_and_survive_fp16(tmp_path, name):
    sizes = {"seq_len": 4} if name == "lstm" else {"image_size": 64}
    stored = StoredModel(instance=instance(name, **sizes), folder=tmp_path)
    ensure_reference(stored, 1, None)
    reference = Reference(stored, 1, None)
    assert output_error(reference.outputs(1), reference.outputs(0), True) > LIMITS["fp16"]
    with torch.no_grad():
        half = store.load_module(stored).half()(reference.inputs(0)[0].half())
    assert 0 < output_error((half,), reference.outputs(0), False) < LIMITS["fp16"]


def test_flops_match_closed_forms(tmp_path):
    def flops(name, **sizes):
        return store.ensure(
            StoredModel(instance=instance(name, **sizes), folder=tmp_path / name)
        ).flops

    assert flops("resnet50") == pytest.approx(2 * 4.089e9, rel=1e-3)  # torchvision's figure.
    head = 2 * 1024 * 100
    assert flops("lstm", seq_len=5, shallow=True) == 5 * 2 * 4 * 1024 * (256 + 1024) + head
    layer = 8 * 24 * 768**2 + 4 * 8**2 * 768
    assert flops("bert-base", seq_len=8, shallow=True) == layer + 2 * 768 * (768 + 100)


def test_the_seed_decides_the_weights(tmp_path):
    def head(seed, folder):
        stored = StoredModel(
            instance=instance("lstm", seq_len=2, shallow=True, seed=seed), folder=folder
        )
        store.ensure(stored)
        return store.load_module(stored).head.weight

    first = head(0, tmp_path / "a")
    assert torch.equal(first, head(0, tmp_path / "b"))
    assert not torch.equal(first, head(1, tmp_path / "c"))


def lstm_count(inputs, width, layers, ways, classes):
    """Four gates, each with two matrices and two biases."""
    feeds = [inputs, *[width * ways] * (layers - 1)]
    return (
        sum(ways * 4 * width * (feed + width + 2) for feed in feeds) + (width * ways + 1) * classes
    )


@pytest.mark.parametrize(
    ("name", "keys", "count"),
    [
        ("lstm", {"input_size": 224, "hidden_size": 1000}, 61_060_100),
        (
            "lstm",
            {"layers": 2, "bidirectional": True, "num_classes": 7},
            lstm_count(256, 1024, 2, 2, 7),
        ),
        ("gpt2-small", {"hidden_size": 1280, "layers": 36, "heads": 20}, PARAMETERS["gpt2-large"]),
        (
            "bert-base",
            {"hidden_size": 1024, "layers": 24, "heads": 16, "intermediate_size": 4096},
            PARAMETERS["bert-large"],
        ),
    ],
)
def test_size_keys(tmp_path, name, keys, count):
    model = job_for(tmp_path, model=name, **keys)[1].model.instance
    with torch.device("meta"):
        module = FAMILIES[model.spec.family].builder().build(model)
    assert sum(p.numel() for p in module.parameters()) == count


@pytest.mark.parametrize(
    ("kernel", "stride", "left"), [(3, 1, 1 / 4), (1, 1, 1), (5, 1, 0.16), (16, 16, 1)]
)
def test_the_fewest_flops_allow_for_winograd(kernel, stride, left):
    layer = torch.nn.Conv2d(4, 8, kernel, stride)
    count = count_flops(lambda: layer(torch.ones(1, 4, 32, 32)))
    assert count.min_flops == pytest.approx(count.flops * left)


def test_linear_layers_are_counted_whatever_they_return_or_are_called():
    from transformers.pytorch_utils import Conv1D

    convolution = type("Conv1D", (torch.nn.Conv1d,), {})(3, 3, 1)
    model = torch.nn.Sequential(convolution, Conv1D(8, 5), TwoHeads(8, 16))
    with linear_flops(model) as counts:
        model(torch.ones(2, 3, 5))
    assert counts == [2 * 6 * 5 * 8, 2 * 6 * 8 * 16]


def test_the_catalogs_multiply_adds_are_torchvisions():
    from torchvision.models import get_model_weights

    for name in (name for name, entry in BUILT_IN.items() if entry.gmacs):
        weights = next(iter(get_model_weights(name)))
        expected = weights.meta["_ops"] * (224 / weights.transforms().crop_size[0]) ** 2
        assert BUILT_IN[name].gmacs == pytest.approx(expected, rel=0.05)
