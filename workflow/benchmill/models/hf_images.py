"""Read a Hugging Face image processor as a `Preprocess`, and prove that the two agree."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pydantic import ValidationError

from benchmill.data.encoding import image_input
from benchmill.models.catalog import processor_file
from benchmill.models.hub import folder_of
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelInstance, Preprocess

# Wide and tall, with odd margins to crop, so that another way of rounding shows.
_PROBE_SIDES = ((301, 458), (517, 310), (97, 131))
# In steps of a byte. Pillow and torchvision round a resized pixel differently.
_TOLERANCE = 3


class Recipe(NamedTuple):
    how: Preprocess
    sides: tuple[int, int]
    """The height and width of the model's input."""


def file_preprocess(model: ModelInstance, shapes: Sequence[Sequence[int]]) -> Preprocess | None:
    """Return the recipe of the image processor beside a model's file, at its input's size."""
    images = [shape for shape in shapes if len(shape) == 4 and shape[1] == 3]
    if not (images and processor_file(model.spec)):
        return None
    try:
        return _scaled(require_recipe(model), (images[0][2], images[0][3])).how
    except TargetError:  # It can still be timed. `data_dir` raises this error.
        return None


def require_recipe(model: ModelInstance) -> Recipe:
    """Return how the model's images are prepared, or raise an error that says why it is unknown."""
    from transformers import AutoImageProcessor

    source, file = model.spec.path or model.spec.source, processor_file(model.spec)
    folder = file.parent if file else folder_of(model.spec)
    advice = f"set `preprocess` on the model {model.spec.name!r}"
    try:
        processor = AutoImageProcessor.from_pretrained(
            folder, backend="pil", trust_remote_code=False
        )
    except (OSError, ValueError, ImportError):
        raise TargetError(f"{source} has no image processor that can be loaded; {advice}") from None
    try:
        recipe = _read(processor)
    except ValueError as error:
        name = type(processor).__name__.removesuffix("Pil")
        cause = "has settings that benchmill lacks" if isinstance(error, ValidationError) else error
        raise TargetError(f"the {name} of {source} {cause}; {advice}") from None
    return _scaled(recipe, (side, side)) if (side := model.image_size) else recipe


def _scaled(recipe: Recipe, sides: tuple[int, int]) -> Recipe:
    if sides == recipe.sides:
        return recipe
    resize = np.multiply(recipe.how.resize or recipe.sides, sides) / recipe.sides
    return Recipe(recipe.how.model_copy(update={"resize": tuple(map(round, resize))}), sides)


def _read(processor: Any) -> Recipe:
    def run(pixels: np.ndarray) -> np.ndarray:
        image = Image.fromarray(pixels)
        return processor(image, return_tensors="pt")["pixel_values"][0].float().numpy()

    random = np.random.default_rng(0)
    probes = [random.integers(256, size=(*sides, 3), dtype=np.uint8) for sides in _PROBE_SIDES]
    expected = [run(probe) for probe in probes]
    if len({x.shape for x in expected}) > 1 or len(shape := expected[0].shape) != 3:
        raise ValueError("gives each image a shape of its own, and a target has one")
    sides = (shape[1], shape[2])
    if config := getattr(processor, "data_config", None):
        from benchmill.models.from_timm import from_data_config

        how = from_data_config(config, sides)
    else:
        # Whatever its flags and factors, it maps each channel along a line, which two colours give.
        black, white = (run(np.full((64, 64, 3), x, np.uint8)) for x in (0, 255))
        low, high = (x[:, sides[0] // 2, sides[1] // 2].astype(float) for x in (black, white))
        how = Preprocess(
            **_resizing(processor, sides),
            crop_rounding="down",
            interpolation=Image.Resampling(processor.resample).name.lower(),
            bgr=bool(getattr(processor, "do_flip_channel_order", False)),
            mean=_tidy(-low / (high - low)),
            std=_tidy(1 / (high - low)),
        )
    step = 1 / (255 * min(how.std))
    for probe, theirs in zip(probes, expected, strict=True):
        if np.abs(image_input(probe, shape, how.model_dump()) - theirs).max() > _TOLERANCE * step:
            raise ValueError("does more than resize, crop and normalise an image")
    return Recipe(how, sides)


def _resizing(processor: Any, sides: tuple[int, int]) -> dict[str, Any]:
    size, name = dict(processor.size or {}), type(processor).__name__
    shorter = size.get("shortest_edge")
    # ConvNeXt's processor, which ResNets use too, crops only below this size.
    if name.startswith("ConvNext") and sides[0] >= 384:
        return {"crop_mode": "squash"}
    usual = 224 / 256 if name.startswith("Levit") and shorter else None
    if share := getattr(processor, "crop_pct", usual):
        return {"resize": int((shorter or sides[0]) / share)}
    if shorter:
        return {"resize": shorter}
    return {"resize": (size.get("height"), size.get("width")), "crop_mode": "squash"}


def _tidy(values: np.ndarray) -> tuple[float, ...]:
    """Drop the noise of fp32, so that 0.485 is recorded as 0.485."""
    return tuple(float(f"{value:.6g}") + 0.0 for value in values)
