"""A user's images, texts or arrays, and their labels, as inputs of one model."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from benchmill.data.arrays import LABEL, match_names, read_arrays, read_labels
from benchmill.data.images import load_batch
from benchmill.data.labels import UNLABELLED
from benchmill.data.listing import draw_apart, label_images, list_images, number_classes
from benchmill.models.batch_axes import batch_axes
from benchmill.models.catalog import processor_file
from benchmill.models.classes import classes_of
from benchmill.models.hf_images import require_recipe
from benchmill.models.store import read_facts
from benchmill.models.tensors import Tensors
from benchmill.models.tokens import read_tokens, texts_of
from benchmill.results.status import TargetError
from benchmill.spec.jobs import StoredModel
from benchmill.spec.model import Dataset, Preprocess

Item = tuple[Any, int | None]
"""Where a sample is, and its label if it has one."""


class RealData(ABC):
    calibration: Sequence[Item]
    held_out: Sequence[Item]
    """The samples that are checked and scored. None of them calibrates."""
    class_count: int | None = None
    """How many classes the model must have, if its labels were numbered for so many."""
    lengths: Sequence[int] = ()
    """The tokens in each text, before it was padded or cut."""
    padded_to = 0
    cut_at = 0
    """The most tokens that a text kept."""
    full_length = 0
    """So many of the first held-out samples have no padding, and only those are timed."""
    random_weights = False
    """The user's labels were left unread, since the model cannot know them."""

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
    def __init__(self, stored: StoredModel, data: Dataset) -> None:
        facts, model = read_facts(stored), stored.instance
        of_hf = model.spec.family == "hf" and facts.input_names == ["pixel_values"]
        if facts.preprocess is None and (of_hf or processor_file(model.spec)):
            require_recipe(model)  # It says why its image processor cannot be followed.
        if len(facts.input_shapes) != 1 or facts.preprocess is None:
            raise TargetError(
                f"data_dir needs a model of one image input, and {model.spec.name} is not"
            )
        self._preprocess, self.random_weights = facts.preprocess, model.spec.random_weights
        items: Sequence[Item] = []
        if not self.random_weights:
            numbering = number_classes(data.path, classes_of(model.spec, facts.classes))
            self.class_count = numbering.count
            items = label_images(data.path, numbering) if numbering.outputs else []
        items = items or [(path, None) for path in list_images(data.path)]
        if len(items) <= data.calibration_samples:
            raise TargetError(
                f"data_dir has {len(items)} images, so calibration_samples: "
                f"{data.calibration_samples} leaves none to score"
            )
        self.calibration, held_out = draw_apart(items, data.calibration_samples, model.seed)
        self.held_out = held_out[: data.limit]

    def inputs(self, items: Sequence[Item], example: Tensors) -> Tensors:
        return (image_batch(self.raw(items), example[0], self._preprocess),)

    def raw(self, items: Sequence[Item]) -> list[Any]:
        return [path for path, _ in items]


class LabelledArrays(RealData):
    """An .npz, or the tokens that a file of text became when the model was built."""

    def __init__(self, stored: StoredModel, data: Dataset) -> None:
        facts, model = read_facts(stored), stored.instance
        self._model, self._texts = model, list[Any]()
        self._axes: dict[str, int | None] | None = None
        labels, self.random_weights = None, model.spec.random_weights
        if model.texts:
            tokens = read_tokens(stored.folder)
            self._batch, count = tokens.batch, len(tokens.lengths)
            if tokens.labels is not None and not self.random_weights:
                labels = tokens.labels.tolist()
            self.lengths, self.cut_at = tokens.lengths.tolist(), tokens.cut_at
            self.padded_to = tokens.how["length"]
        else:
            arrays = read_arrays(data.path)
            sources = match_names(data.path, list(arrays), facts.input_names)
            named = {name: arrays[source] for name, source in sources.items()}
            self._batch = lambda rows: {k: x[rows] if x.ndim else x for k, x in named.items()}
            count = next(len(array) for array in named.values() if array.ndim)
            if LABEL in arrays and LABEL not in sources.values() and not self.random_weights:
                labels = read_labels(data.path, classes_of(model.spec, facts.classes))
        self._path, self._spec, self._names = data.path, model.spec, facts.input_names
        self._settings = {*model.spec.inputs, *facts.guessed_inputs}
        self.class_count = len(model.spec.classes or ()) or None
        outputs = labels or [UNLABELLED] * count
        items = [(row, None if x == UNLABELLED else x) for row, x in enumerate(outputs)]
        self.calibration, held_out = draw_apart(items, data.calibration_samples, model.seed)
        self.held_out = held_out[: data.limit]

    def inputs(self, items: Sequence[Item], example: Tensors) -> Tensors:
        arrays = self._batch([row for row, _ in items])
        pairs = zip(self._names, example, strict=True)
        return tuple(self._input(name, arrays.get(name), x, example) for name, x in pairs)

    def raw(self, items: Sequence[Item]) -> list[Any] | None:
        if not self._model.texts:
            return None
        self._texts = self._texts or texts_of(self._model)
        return [self._texts[row] for row, _ in items]

    def _input(
        self, name: str, array: np.ndarray | None, like: torch.Tensor, example: Tensors
    ) -> torch.Tensor:
        if array is None:
            usual = any(word in name.lower() for word in ("mask", "position"))
            if usual or name in self._settings or like.ndim == 0 or like.numel() == 0:
                return like
            raise TargetError(
                f"{self._path} has nothing for the input {name!r} of {self._spec.name}; give it "
                "an array in an .npz, or a value under the model's `inputs`"
            )
        values = torch.from_numpy(np.array(array, array.dtype.newbyteorder("=")))
        converted = values.to(like.dtype)
        if not like.is_floating_point() and not converted.to(values.dtype).equal(values):
            raise TargetError(f"{self._path}: {name!r} has values that its type {like.dtype} lacks")
        if array.ndim == 0:
            return converted.expand(like.shape).contiguous()
        axes = [axis for axis, size in enumerate(like.shape) if size == len(array)]
        if len(axes) > 1 and len(array) > 1:  # The shape alone does not show which is the batch.
            self._axes = self._axes or batch_axes(self._model, self._names, example, len(array))
            axes = [axis for axis in axes if axis == self._axes[name]]
        for axis in axes if converted.ndim == like.ndim else ():
            if (moved := converted.movedim(0, axis)).shape == like.shape:
                return moved.contiguous()
        raise TargetError(
            f"{self._path}: a batch of {name!r} has the shape {tuple(values.shape)}, but "
            f"{self._spec.name} takes {tuple(like.shape)}; `seq_len`, `image_size` or the model's "
            "`dims` can change that"
        )


def open_dataset(stored: StoredModel, data: Dataset) -> RealData:
    real = (LabelledImages if data.is_images else LabelledArrays)(stored, data)
    if data.half:
        if (count := len(real.held_out)) < 2:
            raise TargetError(f"{data.path} needs two samples to score, beside the calibration's")
        first = set(random.Random(stored.instance.seed).sample(range(count), count // 2))
        wanted = data.half == "first"
        real.held_out = [item for n, item in enumerate(real.held_out) if (n in first) == wanted]
    return real


def image_batch(images: Sequence[Any], like: torch.Tensor, how: Preprocess) -> torch.Tensor:
    """Prepare images in the shape and the type of `like`."""
    pixels = load_batch(images, like.shape[1:], how)
    if like.dtype == torch.uint8:  # The model scales and normalises by itself.
        pixels = (pixels * 255).round()
    return pixels.to(like.dtype)


def _window(items: Sequence[Item], size: int, start: int) -> list[Item]:
    return list(islice(cycle([*items[start : start + size], *items[: min(start, size)]]), size))
