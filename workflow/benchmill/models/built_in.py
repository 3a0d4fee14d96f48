"""Built-in texts and photographs, as the inputs of a trained model that is given no data."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple

import torch

from benchmill.data import english, photographs
from benchmill.models.labelled import Item, RealData, image_batch, open_dataset
from benchmill.models.store import read_facts
from benchmill.models.tensors import Tensors
from benchmill.models.tokens import Text, Tokens, read_tokens, tokenize
from benchmill.spec.jobs import MeasureJob, StoredModel
from benchmill.spec.model import Dataset

FULL_LENGTH = 5
"""So many texts come first, in the calibration and in each half, and need no padding."""
_TOKENS_FILE = "built-in-tokens.npz"
_CROPS = {"calibration": 40, "check": 128}
# An fp32 target is right or plainly wrong, and is the slowest to check.
_FP32_SAMPLES = 15
_SMOKE_SAMPLES, _SMOKE_CALIBRATION_SAMPLES = 6, 2


class BuiltInSamples(NamedTuple):
    """Which of the built-in samples a target is checked on."""

    half: str | None = None
    limit: int | None = None

    @property
    def key(self) -> str:
        return f"built-in{self.limit or ''}"


Samples = Dataset | BuiltInSamples


class BuiltInData(RealData):
    """A sample is known by its number among the texts, among the crops, or among both."""

    def __init__(self, stored: StoredModel, choice: BuiltInSamples) -> None:
        self._stored, self._facts = stored, read_facts(stored)
        self._known = known = self._facts.known_inputs
        self._tokens: Tokens | None = None
        self._texts: list[Text] = []
        self._crops: list[photographs.Crop] = []
        self.calibration = self._add("calibration", 1)[0]
        first, second = self._add("check", 2)
        self.full_length = FULL_LENGTH if known.text else 0
        both = first + second[self.full_length :]
        self.held_out = {"first": first, "second": second, None: both}[choice.half][: choice.limit]
        if stored.instance.shallow:
            self.calibration = self.calibration[:_SMOKE_CALIBRATION_SAMPLES]

    def inputs(self, items: Sequence[Item], example: Tensors) -> Tensors:
        rows, made = [row for row, _ in items], {}
        like = dict(zip(self._facts.input_names, example, strict=True))
        if self._known.text:
            made = {name: torch.from_numpy(x) for name, x in self._tokenized().batch(rows).items()}
        if name := self._known.image:
            assert self._facts.preprocess
            images = [self._crops[row].image() for row in rows]
            made[name] = image_batch(images, like[name], self._facts.preprocess)
        return tuple(made.get(name, x).to(x.dtype) for name, x in like.items())

    def raw(self, items: Sequence[Item]) -> list[Any]:
        """A sample of a model of both, such as CLIP, is a text and an image."""
        texts = [self._texts[row] for row, _ in items if self._known.text]
        images = [self._crops[row].image() for row, _ in items if self._known.image]
        return list(zip(texts, images, strict=True)) if texts and images else [*texts, *images]

    def _add(self, purpose: english.Purpose, parts: int) -> list[list[Item]]:
        """Add the samples for one purpose, and return them as parts that have none in common."""
        fields, start = self._known.text, len(self._crops)
        sizes = [_CROPS[purpose] // parts] * parts
        if fields:
            pairs, typed = self._known.pairs, "token_type_ids" in fields.values()
            texts, sizes = english.texts(purpose, typed if pairs is None else pairs), []
            shape = self._facts.input_shapes[self._facts.input_names.index(next(iter(fields)))]
            for part in (texts[number::parts] for number in range(parts)):
                # A word has at least one token, so these fill the input.
                some: list[Text] = [*english.passages(part, FULL_LENGTH, shape[1]), *part]
                self._texts += _as_pairs(some) if pairs else some
                sizes.append(FULL_LENGTH + len(part))
        self._crops += photographs.crops(purpose, sum(sizes))
        rows = iter(range(start, len(self._crops)))
        return [[(next(rows), None) for _ in range(size)] for size in sizes]

    def _tokenized(self) -> Tokens:
        folder, facts = self._stored.folder, self._facts
        if self._tokens is None:
            if not (folder / _TOKENS_FILE).exists():
                shapes = dict(zip(facts.input_names, facts.input_shapes, strict=True))
                shapes.pop(self._known.image, None)
                tokens = tokenize(self._stored.instance, [*shapes], [*shapes.values()], self._texts)
                tokens.save(folder / _TOKENS_FILE)
            self._tokens = read_tokens(folder, _TOKENS_FILE)
        return self._tokens


def _as_pairs(texts: Sequence[Text]) -> list[Text]:
    """Give each single text the query of a pair. Most that a reranker scores are no match."""
    queries = cycle([text[0] for text in texts if isinstance(text, tuple)])
    return [text if isinstance(text, tuple) else (next(queries), text) for text in texts]


def samples_of(job: MeasureJob) -> Samples | None:
    """Return what a target is checked on, or None for synthetic inputs. Its model must be built."""
    if job.dataset or not read_facts(job.model).known_inputs:
        return job.dataset
    settings = job.target.settings.model_dump()
    limit = _FP32_SAMPLES if settings["precision"] == "fp32" else None
    return BuiltInSamples(settings["scored_half"], _SMOKE_SAMPLES if job.target.smoke else limit)


def open_samples(stored: StoredModel, samples: Samples) -> RealData:
    if isinstance(samples, BuiltInSamples):
        return BuiltInData(stored, samples)
    return open_dataset(stored, samples)


def real_data(job: MeasureJob) -> RealData | None:
    """Return the user's samples, or else the built-in ones if the model takes them."""
    samples = samples_of(job)
    return None if samples is None else open_samples(job.model, samples)
