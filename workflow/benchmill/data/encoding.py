"""Turn images and tokens into a model's inputs.

A package's predict.py holds a copy of this source, so it imports nothing of benchmill, and it
imports Pillow only for images.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def read_image(source: Any, mode: str = "RGB") -> Any:
    """Return a file, a Pillow image or an array of bytes as a viewer shows it.

    That is upright, in 8 bits, and on white if it is transparent.
    """
    from PIL import Image, ImageOps

    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8:
            raise ValueError(f"an image's array must be of the type uint8, not {source.dtype}")
        source = Image.fromarray(source)
    if not isinstance(source, Image.Image):
        with Image.open(source) as file:
            return read_image(file, mode)
    image = ImageOps.exif_transpose(source)
    if image.mode.startswith("I;16"):  # Pillow would clip these values, not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


def image_input(source: Any, shape: Sequence[int], how: Mapping[str, Any]) -> np.ndarray:
    """Prepare one image. `shape` is channels, height, width; or height, width, channels."""
    channels_first = shape[0] in (1, 3)
    channels, height, width = shape if channels_first else (shape[2], *shape[:2])
    image = _fitted(read_image(source, "RGB" if channels == 3 else "L"), height, width, how)
    pixels = np.asarray(image, np.float32).reshape(height, width, channels) / 255
    pixels = pixels[..., ::-1] if how["bgr"] else pixels
    pixels = (pixels - np.float32(how["mean"])) / np.float32(how["std"])
    return np.ascontiguousarray(pixels.transpose(2, 0, 1) if channels_first else pixels)


def _fitted(image: Any, height: int, width: int, how: Mapping[str, Any]) -> Any:
    from PIL import Image

    mode, sides = how["crop_mode"], (image.height, image.width)
    box = how["resize"] or (max(height, width) if mode == "center" else (height, width))
    box = (box, box) if isinstance(box, int) else box
    if mode == "squash":
        size = list(box)
    elif mode == "center" and box[0] == box[1]:
        size = [side * box[0] // min(sides) for side in sides]
    else:
        ratio = (max if mode == "border" else min)(sides[0] / box[0], sides[1] / box[1])
        size = [max(round(side / ratio), 1) for side in sides]
    image = image.resize(size[::-1], Image.Resampling[how["interpolation"].upper()])

    def margin(spare: int) -> int:
        return round(spare / 2) if spare > 0 and how["crop_rounding"] == "even" else int(spare / 2)

    fill = [round(255 * x) for x in how["mean"]] if mode == "border" else [0]
    canvas = Image.new(image.mode, (width, height), tuple(np.resize(fill, len(image.mode))))
    canvas.paste(image, (-margin(size[1] - width), -margin(size[0] - height)))
    return canvas


def token_inputs(
    ids: Sequence[Any],
    types: Sequence[Any],
    length: int,
    how: Mapping[str, Any],
) -> dict[str, np.ndarray]:
    """Pad the tokens of some texts to `length`, and return the inputs in `how["fields"]`."""
    padding, counts = how["padding"], np.array([len(row) for row in ids], np.int64)
    starts = (length - counts) * (padding["direction"] == "left")
    positions = np.arange(length) - starts[:, None]
    real = (positions >= 0) & (positions < counts[:, None])

    def padded(rows: Sequence[Any], filler: int) -> np.ndarray:
        array = np.full(real.shape, filler, np.int64)
        array[real] = np.concatenate(rows)
        return array

    fields = {
        "input_ids": padded(ids, padding["pad_id"]),
        "token_type_ids": padded(types, padding["pad_type_id"]),
        "attention_mask": real.astype(np.int64),
        "padding_mask": (~real).astype(np.int64),
        "ones": np.ones(real.shape, np.int64),
        "position_ids": positions.clip(0),
        "lengths": counts,
    }
    return {name: fields[field] for name, field in how["fields"].items()}
