"""FashionMNIST, from its four IDX files. Nothing is downloaded."""

import gzip
import struct
from pathlib import Path

import numpy as np
import torch

from benchmill.data.batching import Batch, Draw
from benchmill.data.labels import Classes, outputs_of
from benchmill.results.status import TargetError

_UNSIGNED_BYTES = 8
_STAND_IN_IMAGES = 64
_NAMES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag",
    "Ankle boot",
)  # fmt: skip


class FashionMnist:
    classes = 10
    shape = (1, 28, 28)

    def __init__(self, folder: Path | None, training: bool, order: Classes) -> None:
        """Without a folder it holds noise of the same shape, which only a smoke run may ask for."""
        if folder is None:
            random = np.random.default_rng(0)
            images = random.integers(256, size=(_STAND_IN_IMAGES, 28, 28), dtype=np.uint8)
            labels = random.integers(self.classes, size=_STAND_IN_IMAGES)
        else:
            part = "train" if training else "t10k"
            images = _read(folder, f"{part}-images-idx3-ubyte")
            labels = _read(folder, f"{part}-labels-idx1-ubyte")
            if images.shape != (len(labels), *self.shape[1:]) or (labels >= self.classes).any():
                raise TargetError(f"the images and labels in {folder} are not FashionMNIST's")
        self._images = torch.from_numpy(images.copy()).unsqueeze(1)
        places = dict.fromkeys(map(str, range(self.classes)), "FashionMNIST")
        outputs = outputs_of(places, order, _NAMES)
        self._labels = torch.tensor([outputs[x] for x in places])[labels.astype(np.int64)]

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, draw: Draw) -> Batch:
        return self._images[draw.indices], self._labels[draw.indices]


def _read(folder: Path, name: str) -> np.ndarray:
    places = (folder, folder / "raw", folder / "FashionMNIST" / "raw")
    paths = [place / f"{name}{suffix}" for place in places for suffix in ("", ".gz")]
    if (path := next(filter(Path.is_file, paths), None)) is None:
        raise TargetError(
            f"{folder} does not hold FashionMNIST's {name}[.gz]; set data_dir, or install "
            "Debian's dataset-fashion-mnist"
        )
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix else path.read_bytes()
        _, kind, axes = struct.unpack_from(">HBB", content)
        if kind != _UNSIGNED_BYTES:
            raise ValueError("it is not an IDX file of bytes")
        shape = struct.unpack_from(f">{axes}I", content, 4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * axes).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error) as error:
        raise TargetError(f"{path} is damaged: {error}") from error
