"""A tree of images for training: train/ and val/, each with a subfolder for each class."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision import transforms

from benchmill.data.batching import Batch, Draw
from benchmill.data.encoding import image_input
from benchmill.data.images import open_image
from benchmill.data.listing import Numbering, label_images
from benchmill.results.status import TargetError
from benchmill.spec.model import Preprocess

_VALIDATION_MARGIN = 32
_GREY = (128, 128, 128)


class ImageFolder:
    def __init__(
        self,
        folder: Path,
        numbering: Numbering,
        training: bool,
        shape: Sequence[int],
        interpolation: str,
        autoaugment: bool = False,
        recipe: Preprocess | None = None,
    ) -> None:
        """`recipe` is how a trained model expects its images, which validation then follows."""
        if len(shape) != 3 or shape[0] not in (1, 3):
            raise TargetError(f"data: imagefolder needs a model of images, not of {tuple(shape)}")
        self._images, self.shape = label_images(folder, numbering), tuple(shape)
        self.classes, self._training, self._recipe = numbering.count, training, recipe
        self._transform = _transform(training, self.shape[1:], interpolation, autoaugment)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, draw: Draw) -> Batch | TargetError:
        """An error is returned: raised in a loader's worker, it would be buried in a traceback."""
        chosen = [self._images[index] for index in draw.indices]
        # A batch's crops depend on its seed alone, so a resumed run sees the same ones.
        state = random.getstate()
        try:
            with torch.random.fork_rng(devices=[]):
                random.seed(draw.seed)
                torch.default_generator.manual_seed(draw.seed)
                images = [self._pixels(open_image(path)) for path, _ in chosen]
        except TargetError as error:
            return error
        finally:
            random.setstate(state)
        return torch.stack(images), torch.tensor([label for _, label in chosen])

    def _pixels(self, image: Any) -> torch.Tensor:
        how = self._recipe
        if how and not self._training:
            normalised = image_input(image, self.shape, how.model_dump())
            mean, std = (np.reshape(values, (-1, 1, 1)) for values in (how.mean, how.std))
            return torch.from_numpy(np.rint(255 * (normalised * std + mean)).astype(np.uint8))
        image = self._transform(image).convert("RGB" if self.shape[0] == 3 else "L")
        pixels = transforms.functional.pil_to_tensor(image)
        return pixels.flip(0) if how and how.bgr else pixels


def _transform(
    training: bool, size: Sequence[int], interpolation: str, autoaugment: bool
) -> Callable[[Any], Any]:
    how = transforms.InterpolationMode(interpolation)
    if not training:
        resize = transforms.Resize(max(size) + _VALIDATION_MARGIN, how)
        return transforms.Compose([resize, transforms.CenterCrop(size)])
    steps = [
        transforms.RandomResizedCrop(size, interpolation=how),
        transforms.RandomHorizontalFlip(),
    ]
    if autoaugment:
        from timm.data import auto_augment_transform  # EfficientNet's policy, not torchvision's.

        shift = int(min(size) * 0.45)
        steps.append(auto_augment_transform("v0", {"translate_const": shift, "img_mean": _GREY}))
    return transforms.Compose(steps)
