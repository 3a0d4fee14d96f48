"""Built-in images: crops of the photographs that come inside the scikit-image package."""

import random
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from benchmill.data.english import Purpose
from benchmill.data.images import open_image
from benchmill.results.status import TargetError

# Each is CC0 or has no known copyright restrictions. docs/accuracy.md credits them.
# No bare texture is checked, since int8's error on one is several times that on a picture.
FILES: dict[Purpose, tuple[str, ...]] = {
    "calibration": ("astronaut.png", "rocket.jpg", "ihc.png", "coins.png", "gravel.png"),
    "check": ("coffee.png", "chelsea.png", "camera.png", "retina.jpg", "hubble_deep_field.jpg"),
}
_MIN_SIDE = 0.4


class Crop(NamedTuple):
    file: str
    side: float
    """As a share of the photograph's shorter side."""
    left: float
    """As a share of the room that is left, as is `top`."""
    top: float
    mirrored: bool

    def image(self) -> Image.Image:
        whole = _photograph(self.file)
        side = round(self.side * min(whole.size))
        left, top = round(self.left * (whole.width - side)), round(self.top * (whole.height - side))
        crop = whole.crop((left, top, left + side, top + side))
        return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.mirrored else crop


def crops(purpose: Purpose, count: int) -> list[Crop]:
    """Return the same crops every time, of each photograph in turn."""
    draw, files = random.Random(0), FILES[purpose]
    return [
        Crop(
            files[number % len(files)],
            draw.uniform(_MIN_SIDE, 1),
            draw.random(),
            draw.random(),
            draw.random() < 0.5,
        )
        for number in range(count)
    ]


@cache
def _photograph(file: str) -> Image.Image:
    """Read the file itself, since `skimage.data` downloads what it does not find."""
    if (package := find_spec("skimage")) is None or package.origin is None:
        raise TargetError("the built-in photographs need scikit-image; pip install scikit-image")
    return open_image(Path(package.origin).with_name("data") / file)
