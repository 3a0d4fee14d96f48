"""Turn images into a model's input."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmill.data.encoding import image_input, read_image
from benchmill.results.status import TargetError
from benchmill.spec.model import Preprocess

# A few timm models shrink the image a little below their input, and surround it with black.
_MIN_SHARE_OF_INPUT = 0.8


def open_image(path: Path, mode: str = "RGB") -> Image.Image:
    with _named(path):
        return read_image(path, mode)


def load_batch(images: Sequence[Any], shape: Sequence[int], how: Preprocess) -> torch.Tensor:
    """Prepare files, Pillow images or arrays of bytes. `shape` is that of one sample."""
    if len(shape) != 3 or not {shape[0], shape[2]} & {1, 3}:
        raise TargetError(
            "data_dir needs a model whose one input is (batch, channels, height, width) or "
            "(batch, height, width, channels), with 1 or 3 channels, "
            f"but a sample has the shape {tuple(shape)}"
        )
    channels, height, width = shape if shape[0] in (1, 3) else (shape[2], *shape[:2])
    if not {len(how.mean), len(how.std)} <= {1, channels}:
        raise TargetError(
            f"preprocess needs one mean and std, or one for each of {channels} channels"
        )
    if how.resize and (np.divide(how.resize, (height, width)) < _MIN_SHARE_OF_INPUT).any():
        raise TargetError(
            f"preprocess resizes to {how.resize}, less than the {height}x{width} input"
        )
    settings = how.model_dump()

    def prepare(image: Any) -> np.ndarray:
        with _named(image):
            return image_input(image, shape, settings)

    with ThreadPoolExecutor() as pool:
        return torch.from_numpy(np.stack(list(pool.map(prepare, images))))


@contextmanager
def _named(image: Any) -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError, ValueError) as error:
        raise TargetError(f"{image} is not a readable image: {error}") from error
