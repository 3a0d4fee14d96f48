"""Turn raw samples into a model's batches, and a batch's outputs into one reply for each.

A package's predict.py holds a copy of this source.
"""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmill.data.encoding import image_input, token_inputs

Arrays = dict[str, np.ndarray]
# All of a text is tokenized before it is cut, which takes a second for so many characters.
MAX_CHARACTERS = 1_000_000


class Prepared(NamedTuple):
    """One sample that is ready to join a batch."""

    ids: Sequence[int]
    types: Sequence[int]
    arrays: Arrays
    """The inputs that are not made of tokens, with no batch axis."""

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Only samples in which these are equal can share a batch."""
        return [array.shape for array in self.arrays.values()]


class Encoder:
    """Any number of threads may use it. `how` is a manifest's `preprocess`."""

    def __init__(
        self, inputs: Sequence[Mapping[str, Any]], how: Mapping[str, Any] | None, folder: Path
    ) -> None:
        how = how if how and "constants" in how else {}  # Without these it takes arrays only.
        self._inputs, self._how = {item["name"]: item for item in inputs}, how
        self._image, self._constants = how.get("image_input"), how.get("constants", {})
        self.takes_text = "tokenizer" in how
        self.max_length: int = how.get("max_length", 0)
        self.takes_arrays = not (self.takes_text or self._image)
        if self.takes_text:
            from tokenizers import Tokenizer

            self._tokenizer = Tokenizer.from_file(str(folder / how["tokenizer"]))
            self._tokenizer.encode_special_tokens = how["split_special_tokens"]
            self._tokenizer.no_padding()
            self._tokenizer.enable_truncation(how["max_length"], direction=how["truncation_side"])

    def prepare(self, samples: Sequence[Any]) -> list[Prepared]:
        """Raise `ValueError` if any sample is bad."""
        if isinstance(samples[0], Prepared):
            return list(samples)
        if not self.takes_text:
            return [Prepared((), (), self._arrays(sample)) for sample in samples]
        if self._image and not all(isinstance(x, tuple | list) and len(x) == 2 for x in samples):
            raise ValueError("a sample of this model is a pair of a text and an image")
        texts = [self._text(sample[0] if self._image else sample) for sample in samples]
        prepared = []
        for sample, row in zip(samples, self._tokenizer.encode_batch_fast(texts), strict=True):
            if not (ids := row.ids):
                raise ValueError("the text is empty, and this model adds no token of its own")
            types = row.type_ids if self._how["token_types"] else [0] * len(ids)
            prepared.append(Prepared(ids, types, self._arrays(sample[1]) if self._image else {}))
        return prepared

    def collate(self, samples: Sequence[Prepared], length: int) -> Arrays:
        """Return the inputs of one batch, with its texts padded to `length`."""
        made = {name: np.stack([x.arrays[name] for x in samples]) for name in samples[0].arrays}
        if self.takes_text:
            ids, types = [x.ids for x in samples], [x.types for x in samples]
            made |= token_inputs(ids, types, length, self._how)
        inputs = self._inputs
        sizes = {a: n for x in made for a, n in zip(inputs[x]["shape"], made[x].shape, strict=True)}
        for name, value in self._constants.items():
            axes = zip(inputs[name]["shape"], inputs[name]["measured_shape"], strict=True)
            shape = [sizes.get(axis, n) if isinstance(axis, str) else n for axis, n in axes]
            made.setdefault(name, np.full(shape, value))
        return {k: np.asarray(made[k], item["dtype"]) for k, item in inputs.items() if k in made}

    def replies(
        self, outputs: Arrays, samples: Sequence[Prepared], per_token: Sequence[str]
    ) -> list[Arrays]:
        """Give each sample a copy of its own row, and of a `per_token` output its own tokens."""
        left = self.takes_text and self._how["padding"]["direction"] == "left"
        replies = []
        for row, sample in enumerate(samples):
            own = slice(-len(sample.ids), None) if left else slice(len(sample.ids))
            places = ((k, (row, own) if k in per_token else row) for k in outputs)
            replies.append({name: np.array(outputs[name][place]) for name, place in places})
        return replies

    def blank(self) -> Prepared:
        """Return a sample with which to warm a model up."""
        made = {*self._how.get("fields", ()), *self._constants}
        rest = (item for name, item in self._inputs.items() if name not in made)
        arrays = {x["name"]: np.zeros(x["measured_shape"][1:], x["dtype"]) for x in rest}
        ids = self._tokenizer.encode("a").ids if self.takes_text else []
        return Prepared(ids, [0] * len(ids), arrays)

    def _text(self, sample: Any) -> str | tuple[str, ...]:
        parts = tuple(sample) if isinstance(sample, tuple | list) else (sample,)
        if not (0 < len(parts) <= 2 and all(isinstance(part, str) for part in parts)):
            raise ValueError(f"a sample must be a text or a pair, not {type(sample).__name__}")
        if self._how.get("pairs") and len(parts) == 1:
            raise ValueError("this model is a cross-encoder, and takes pairs of texts")
        for part in parts:
            if len(part) > MAX_CHARACTERS:
                raise ValueError(f"the text has over {MAX_CHARACTERS:,} characters; split it")
            part.encode()  # A lone surrogate raises a ValueError that says where it is.
        first = self._how.get("prompt", "") + parts[0]
        return (first, parts[1]) if parts[1:] else first

    def _arrays(self, sample: Any) -> Arrays:
        if self._image and not isinstance(sample, Mapping):
            return {self._image: self._pixels(sample, self._inputs[self._image])}
        given = sample if isinstance(sample, Mapping) else {next(iter(self._inputs)): sample}
        if not self._inputs.keys() - self._constants.keys() <= given.keys() <= self._inputs.keys():
            raise ValueError(f"a sample must be a dict of the arrays {list(self._inputs)}")
        arrays = {name: np.asarray(given[name]) for name in self._inputs if name in given}
        for name, array in arrays.items():
            shape, dtype = self._inputs[name]["shape"][1:], self._inputs[name]["dtype"]
            axes = zip(shape, array.shape, strict=False)
            if array.ndim != len(shape) or any(isinstance(a, int) and a != n for a, n in axes):
                raise ValueError(f"{name} has the shape {list(array.shape)}, not {shape}")
            if not np.can_cast(array.dtype, dtype, "same_kind"):
                raise ValueError(f"{name} has the type {array.dtype}, not {dtype}")
        return arrays

    def _pixels(self, image: Any, item: Mapping[str, Any]) -> np.ndarray:
        source = io.BytesIO(image) if isinstance(image, bytes | bytearray | memoryview) else image
        try:
            pixels = image_input(source, item["measured_shape"][1:], self._how)
        except Exception as error:  # Each of Pillow's decoders has errors of its own.
            name = image if isinstance(image, str | Path) else "the sample"
            raise ValueError(f"{name} is not a readable image: {error}") from error
        # A model of bytes scales and normalises them by itself.
        return (pixels * 255).round() if item["dtype"] == "uint8" else pixels
