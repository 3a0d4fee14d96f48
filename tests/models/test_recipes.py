"""Each model's preprocessing, against that of its own library."""

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image

from benchmill.data.images import load_batch
from benchmill.models import from_hf, from_timm, vision
from benchmill.models.hf_images import require_recipe
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelInstance, ModelSpec

IMAGES = [
    Image.fromarray(np.random.default_rng(0).integers(256, size=(*sides, 3), dtype="uint8"))
    for sides in ((75, 112), (203, 90), (20, 31), (64, 64))
]


def instance(family, source, **keys):
    sizes = {key: keys.pop(key) for key in ("image_size", "seq_len", "texts") if key in keys}
    return ModelInstance(spec=ModelSpec(name="m", family=family, source=source, **keys), **sizes)


def in_folder(folder, **keys):
    return instance("hf", str(folder), path=folder, **keys)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize(
    ("sides", "crop_pct", "interpolation"),
    [((32, 32), 0.875, "bicubic"), ((48, 21), 0.9, "bilinear"), ((33, 33), 1.15, "lanczos")],
)
def test_timms_config_is_obeyed(crop_mode, sides, crop_pct, interpolation):
    config = {"input_size": (3, *sides), "crop_mode": crop_mode, "crop_pct": crop_pct}
    config |= {"interpolation": interpolation, "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    module, model = torch.nn.Identity(), instance("timm", "any")
    module.pretrained_cfg = config
    shape = from_timm.sample(model, module, 1)[0].shape[1:]
    theirs = torch.stack(list(map(timm.data.create_transform(**config), IMAGES)))
    ours = load_batch(IMAGES, shape, from_timm.preprocess(model, module))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", torchvision.models.list_models(torchvision.models))
def test_torchvisions_weights_decide_the_size_and_the_transforms(name):
    model = instance("torchvision", name, weights="pretrained")
    theirs = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    shape = vision.sample(model, None, 1)[0].shape[1:]
    (ours,) = load_batch(IMAGES[:1], shape, vision.preprocess(model, None))
    torch.testing.assert_close(ours, theirs(IMAGES[0]))


SHORT, CROP = {"shortest_edge": 37}, {"height": 32, "width": 32}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 24, "width": 40}, "do_rescale": False}),
        ("DeiT", {"size": {"height": 39, "width": 39}, "crop_size": CROP}),
        ("Bit", {"size": SHORT, "crop_size": CROP, "do_normalize": False}),
        ("ConvNext", {"size": SHORT, "crop_pct": 0.8}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("PoolFormer", {"size": {"shortest_edge": 32}, "crop_size": CROP}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": CROP}),
        ("MobileViT", {"size": SHORT, "crop_size": CROP}),
        ("EfficientNet", {"size": CROP, "rescale_offset": True, "resample": 0}),
    ],
)
def test_an_image_processor_is_obeyed(tmp_path, kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    processor.save_pretrained(tmp_path)
    how, sides = require_recipe(in_folder(tmp_path))
    theirs = processor(IMAGES, return_tensors="pt")["pixel_values"].float()
    torch.testing.assert_close(load_batch(IMAGES, (3, *sides), how), theirs, atol=1e-3, rtol=1e-4)


def test_an_image_processor_that_cannot_be_reproduced_is_refused_by_name(tmp_path):
    with pytest.raises(TargetError, match=r"has no image processor .* set `preprocess`"):
        require_recipe(in_folder(tmp_path))
    size = {"shortest_edge": 40, "longest_edge": 66}
    transformers.DetrImageProcessorPil(size=size).save_pretrained(tmp_path)
    with pytest.raises(TargetError, match=r"DetrImageProcessor of .* a shape of its own"):
        require_recipe(in_folder(tmp_path))
    padded = {"size": CROP, "do_pad": True, "pad_size": {"height": 40, "width": 40}}
    transformers.ViTImageProcessorPil(**padded).save_pretrained(tmp_path)
    with pytest.raises(TargetError, match=r"ViTImageProcessor of .* does more than resize"):
        require_recipe(in_folder(tmp_path))


@pytest.mark.parametrize(("image_size", "side"), [(None, 32), (64, 64)])
def test_a_hub_model_takes_its_processors_size_and_not_its_configs(tmp_path, image_size, side):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 8}
    transformers.Dinov2Config(**sizes, image_size=80).save_pretrained(tmp_path)
    transformers.BitImageProcessorPil(size=SHORT, crop_size=CROP).save_pretrained(tmp_path)
    module = from_hf.build(model := in_folder(tmp_path, image_size=image_size))
    assert from_hf.sample(model, module, 1)[0].shape == (1, 3, side, side)
    theirs = transformers.BitImageProcessorPil(
        size={"shortest_edge": 37 * side // 32}, crop_size={"height": side, "width": side}
    )(IMAGES, return_tensors="pt")["pixel_values"]
    ours = load_batch(IMAGES, (3, side, side), from_hf.preprocess(model, module))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)
