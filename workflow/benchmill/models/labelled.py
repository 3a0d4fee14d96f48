"""A user's images, texts or arrays, and their labels, as inputs of one model."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from benchmill.data.arrays import LABEL, match_names, read_arrays
from benchmill.data.images import load_batch
from benchmill.data.listing import Labelled, draw_apart, list_images, split
from benchmill.data.texts import Sample, label_indices
from benchmill.models.hf_images import require_recipe
from benchmill.models.store import read_facts
from benchmill.models.tensors import Tensors
from benchmill.models.tokenizer_source import local_classes
from benchmill.models.tokens import read_tokens, texts_of
from benchmill.results.status import TargetError
from benchmill.spec.jobs import StoredModel
from benchmill.spec.model import Dataset, FileData, ImageData

Item = tuple[Any, int | None]
"""Where a sample is, and its label if it has one."""


class RealData(ABC):
    calibration: Sequence[Item]
    held_out: Sequence[Item]
    """The samples that are checked and scored. None of them calibrates."""
    classes: Sequence[str] = ()
    """The names of all classes, where the data must have every one."""
    lengths: Sequence[int] = ()
    """The tokens in each text, before it was padded or cut."""
    padded_to = 0
    cut_at = 0
    """The most tokens that a text kept."""

    def raw(self, items: Sequence[Item]) -> list[Any] | None:
        """Return the texts, pairs of texts or images of these samples. Arrays have none."""
        return None

    @abstractmethod
    def inputs(self, items: Sequence[Item], example: Tensors) -> Tensors:
        """Make a batch of these samples, in the form of `example`, a batch of the same size."""

    def input_batches(
        self, items: Sequence[Item], size: int, example: Tensors
    ) -> Iterator[tuple[Tensors, Sequence[Item]]]:
        """Yield whole batches with their samples. The last is filled up from the start."""
        for start in range(0, len(items), size):
            yield self.inputs(_window(items, size, start), example), items[start : start + size]


class LabelledImages(RealData):
    def __init__(self, stored: StoredModel, data: ImageData) -> None:
        facts, model = read_facts(stored), stored.instance
        if facts.preprocess is None and facts.input_names == ["pixel_values"]:
            require_recipe(model)  # It says why its image processor cannot be followed.
        if len(facts.input_shapes) != 1 or facts.preprocess is None:
            raise TargetError(
                f"data_dir needs a model of one image input, and {model.spec.name} is not"
            )
        self._shape, self._preprocess = facts.input_shapes[0][1:], facts.preprocess
        listing = list_images(data.folder, model.spec.classes)
        self.classes = listing.classes
        self.calibration, held_out = split(listing, data.calibration_samples, model.seed)
        self.held_out = held_out[: data.limit]

    def inputs(self, items: Sequence[Item], example: Tensors) -> Tensors:
        pixels = load_batch([path for path, _ in items], self._shape, self._preprocess)
        if example[0].dtype == torch.uint8:  # The model scales and normalises by itself.
            pixels = (pixels * 255).round()
        return (pixels.to(example[0].dtype),)

    def raw(self, items: Sequence[Item]) -> list[Any]:
        return [path for path, _ in items]

    def batch(self, images: Sequence[Labelled], size: int, start: int = 0) -> torch.Tensor:
        """`size` images from `start` on, going round again if they run out."""
        paths = [path for path, _ in _window(images, size, start)]
        return load_batch(paths, self._shape, self._preprocess)

    def batches(
        self, images: Sequence[Labelled], size: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Whole batches and their labels. The last batch may have fewer labels than images."""
        for start in range(0, len(images), size):
            labels = torch.tensor([label for _, label in images[start : start + size]])
            yield self.batch(images, size, start), labels


class LabelledArrays(RealData):
    """An .npz, or the tokens that a file of text became when the model was built."""

    def __init__(self, stored: StoredModel, data: FileData) -> None:
        facts, model = read_facts(stored), stored.instance
        self._model, self._texts = model, list[Any]()
        if model.texts:
            tokens = read_tokens(stored.folder)
            arrays = tokens.arrays | ({} if tokens.labels is None else {LABEL: tokens.labels})
            self.lengths, self.cut_at = tokens.lengths.tolist(), tokens.cut_at
            self.padded_to = tokens.how["length"]
        else:
            arrays = read_arrays(data.path)
        self._path, self._spec, self._names = data.path, model.spec, facts.input_names
        self._settings = {*model.spec.inputs, *facts.guessed_inputs}
        sources = match_names(data.path, list(arrays), self._names)
        self._arrays = {name: arrays[source] for name, source in sources.items()}
        first = next(array for array in self._arrays.values() if array.ndim)
        labelled = LABEL in arrays and LABEL not in sources.values()
        labels = self._labels(arrays[LABEL]) if labelled else [None] * len(first)
        items = list(enumerate(labels))
        self.calibration, held_out = draw_apart(items, data.calibration_samples, model.seed)
        self.held_out = held_out[: data.limit]

    def inputs(self, items: Sequence[Item], example: Tensors) -> Tensors:
        rows = [row for row, _ in items]
        pairs = zip(self._names, example, strict=True)
        return tuple(self._input(name, rows, like) for name, like in pairs)

    def raw(self, items: Sequence[Item]) -> list[Any] | None:
        if not self._model.texts:
            return None
        self._texts = self._texts or texts_of(self._model)
        return [self._texts[row] for row, _ in items]

    def _input(self, name: str, rows: list[int], like: torch.Tensor) -> torch.Tensor:
        if (array := self._arrays.get(name)) is None:
            usual = any(word in name.lower() for word in ("mask", "position"))
            if usual or name in self._settings or like.ndim == 0 or like.numel() == 0:
                return like
            raise TargetError(
                f"{self._path} has nothing for the input {name!r} of {self._spec.name}; give it "
                "an array in an .npz, or a value under the model's `inputs`"
            )
        chosen = array[rows] if array.ndim else array
        values = torch.from_numpy(np.array(chosen, chosen.dtype.newbyteorder("=")))
        converted = values.to(like.dtype)
        if not like.is_floating_point() and not converted.to(values.dtype).equal(values):
            raise TargetError(f"{self._path}: {name!r} has values that its type {like.dtype} lacks")
        if array.ndim == 0:
            return converted.expand(like.shape).contiguous()
        for axis in range(converted.ndim):  # The batch need not be the model's first axis.
            if (moved := converted.movedim(0, axis)).shape == like.shape:
                return moved.contiguous()
        raise TargetError(
            f"{self._path}: a batch of {name!r} has the shape {tuple(values.shape)}, but "
            f"{self._spec.name} takes {tuple(like.shape)}; `seq_len`, `image_size` or the model's "
            "`dims` can change that"
        )

    def _labels(self, array: np.ndarray) -> Sequence[int | None]:
        values = array.astype(int) if array.dtype == bool else array
        samples = [Sample(row, "", "", str(x)) for row, x in enumerate(values.ravel().tolist(), 1)]
        named = array.dtype.kind == "U"
        return label_indices(self._path, samples, (named and local_classes(self._spec)) or [])


def open_dataset(stored: StoredModel, data: Dataset) -> RealData:
    real = (
        LabelledImages(stored, data)
        if isinstance(data, ImageData)
        else LabelledArrays(stored, data)
    )
    if data.half:
        if (count := len(real.held_out)) < 2:
            raise TargetError(f"{data.path} needs two samples to score, beside the calibration's")
        first = set(random.Random(stored.instance.seed).sample(range(count), count // 2))
        wanted = data.half == "first"
        real.held_out = [item for n, item in enumerate(real.held_out) if (n in first) == wanted]
    return real


def _window(items: Sequence[Item], size: int, start: int) -> list[Item]:
    return list(islice(cycle([*items[start : start + size], *items[: min(start, size)]]), size))
