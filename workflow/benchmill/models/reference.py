"""The inputs that a target is checked and timed on, and what fp32 on the CPU makes of them."""

import math
import pickle
import random
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from benchmill.machine.sources import require_same_content
from benchmill.models import store
from benchmill.models.built_in import BuiltInSamples, Samples, open_samples
from benchmill.models.catalog import FAMILIES
from benchmill.models.padding import unpadded_texts
from benchmill.models.tensors import Tensors, flatten
from benchmill.results.files import atomic
from benchmill.results.status import TargetError
from benchmill.spec.jobs import StoredModel
from benchmill.spec.model import Dataset

BATCHES = 4
"""The batches that the timed calls rotate through. The check may have more."""
# Where samples are independent, a batch of any size is made of a few, so that a large model's
# reference costs seconds on a CPU. A prime, so that a batch shifted by a power of two shows.
_DISTINCT_SAMPLES = 5
_SYNTHETIC_CALIBRATION_BATCHES = 4
_TEXTS_AT_ONCE = 16
# The most samples to check, and the FLOPs that their reference may cost.
_USUAL, _FEW_VALUES, _REAL = (16, 2e10), (64, 1e12), (1024, 4e12)
_MIN_VALUES = 256
# Built-in samples are checked until they hold so many values, and are so many at least.
_BUILT_IN_VALUES, _BUILT_IN_SAMPLES = 1024, 64
_MAX_BYTES = 2**28
# About what a parameter costs, in FLOPs: to build again, or to use where FLOPs are not counted.
_FLOPS_PER_PARAMETER = 256


class Reference:
    def __init__(self, stored: StoredModel, batch: int, data: Samples | None) -> None:
        self._batch, self._tiled = batch, _tiled(stored)
        saved = _load(_path(stored, batch, data))
        self._pairs: list[tuple[Tensors, Tensors]] = saved["pairs"]
        self.samples: int = saved["samples"]
        """How many different samples its batches hold."""
        self._timed: int = saved.get("timed", 0)
        self.batches = _batch_count(self.samples, batch, self._timed)
        self.computed_at = _DISTINCT_SAMPLES if self._tiled else batch
        """The batch size of `distinct_outputs` and `reruns`."""
        self.reruns: list[tuple[Tensors, Tensors]] = [
            (again, first) for again, (_, first) in zip(saved["reruns"], self._pairs, strict=False)
        ]
        """Pairs of outputs for one input. It is empty unless the model is random."""

    def inputs(self, number: int) -> Tensors:
        return self._pick(number, 0)

    def outputs(self, number: int) -> Tensors:
        return self._pick(number, 1)

    def rows(self, number: int) -> list[int]:
        """Return which samples a batch holds. Those of real data count from its first scored."""
        return _rows(number, self._batch, self.samples, self._timed)

    def distinct_outputs(self) -> list[Tensors]:
        """Return all outputs as they were computed, whatever the target's batch size."""
        return [outputs for _, outputs in self._pairs]

    def _pick(self, number: int, side: int) -> Tensors:
        if not self._tiled:
            return self._pairs[number][side]
        places = [divmod(row, _DISTINCT_SAMPLES) for row in self.rows(number)]
        samples = [[x[row] for x in self._pairs[chunk][side]] for chunk, row in places]
        return tuple(map(torch.stack, zip(*samples, strict=True)))


class _Fp32:
    """Computes the reference outputs of batches, with no work that cannot change them."""

    def __init__(self, stored: StoredModel, size: int, data: Samples | None) -> None:
        self._stored, self._data = stored, data
        self.module: Any = store.load_module(stored, size, mapped=True)
        others = [_load(path) for path in stored.folder.glob("reference*.pt")]
        self._earlier = [saved["pairs"] for saved in others if not saved["reruns"]]

    def pairs(self, batches: dict[int, Tensors]) -> list[tuple[Tensors, Tensors]]:
        """Return each batch with its outputs. The keys are the batches' places in the reference."""
        known = {
            number: pairs[number][1]
            for number, inputs in batches.items()
            for pairs in self._earlier
            if number < len(pairs) and all(map(torch.equal, pairs[number][0], inputs))
        }
        if self._data and self._stored.instance.spec.family == "hf":
            known |= self._unpadded({n: x for n, x in batches.items() if n not in known})
        return [(inputs, known.get(n) or self.run(inputs)) for n, inputs in batches.items()]

    def run(self, inputs: Tensors, module: torch.nn.Module | None = None) -> Tensors:
        # Copies both ways, for a model that writes to its input or reuses its output.
        try:
            outputs = flatten(
                (self.module if module is None else module)(*(tensor.clone() for tensor in inputs))
            )
        except Exception as error:
            if (data := self._data) is None:
                raise
            source = "the built-in samples" if isinstance(data, BuiltInSamples) else data.path
            raise TargetError(
                f"{self._stored.instance.spec.name} runs on synthetic inputs, but fails on those "
                f"of {source}, as it would on a value outside one of its tables: {error}"
            ) from error
        return tuple(tensor.clone() for tensor in outputs)

    def _unpadded(self, batches: dict[int, Tensors]) -> dict[int, Tensors]:
        """Run each text at its own length, if that gives the same. ConvBERT mixes padding in."""
        texts = {
            (number, row): text
            for number, inputs in batches.items()
            for row, text in enumerate(unpadded_texts(self.module.input_names, inputs))
        }
        if not (order := sorted(texts, key=lambda place: texts[place][0].numel())):
            return {}
        # A short input may change a module for good, as it does BigBird's attention.
        module = store.load_module(self._stored, mapped=True)
        found: dict[tuple[int, int], Tensors] = {}
        try:
            number, row = order[0]
            padded = self.run(tuple(x[row, None] for x in batches[number]))
            if not _equal(self.run(texts[number, row], module), padded):
                return {}
            for _, group in groupby(order, key=lambda place: texts[place][0].shape):
                while places := list(islice(group, _TEXTS_AT_ONCE)):
                    outputs = self.run(_joined(texts[place] for place in places), module)
                    found |= {x: tuple(y[i, None] for y in outputs) for i, x in enumerate(places)}
        except TargetError:  # It takes only certain lengths, or the padded run will fail too.
            return {}
        rows = range(_DISTINCT_SAMPLES)
        return {n: _joined(found[n, row] for row in rows) for n in batches if (n, 0) in found}


@torch.no_grad()
def ensure_reference(stored: StoredModel, batch: int, data: Samples | None) -> None:
    facts = store.ensure(stored)
    path, tiled = _path(stored, batch, data), _tiled(stored)
    with FileLock(stored.folder / ".lock"):
        if path.exists():
            return
        size = _DISTINCT_SAMPLES if tiled else batch
        fp32 = _Fp32(stored, size, data)
        example = store.draw(stored.instance, fp32.module, size, 0)
        real = open_samples(stored, data) if data else None
        timed = real.full_length if real else 0

        def inputs_of(number: int, samples: int) -> Tensors:
            if real:
                rows = _rows(number, size, samples, timed)
                rows = _span(number * size, size, samples) if tiled else rows
                return real.inputs([real.held_out[row] for row in rows], example)
            # The draws that follow the first few are the calibration's.
            skipped = _SYNTHETIC_CALIBRATION_BATCHES if number >= BATCHES else 0
            return store.draw(stored.instance, fp32.module, size, number + skipped)

        first = inputs_of(0, len(real.held_out)) if real else example
        generators = _generator_states()
        pairs = fp32.pairs({0: first})
        # A library's model can be random only through these. A user's may be in any way.
        may_be_random = not tiled or generators != _generator_states()
        wanted = _samples_to_check(stored, facts, pairs[0], size, data) + timed
        count = max(math.ceil(wanted / size), 1 if tiled or timed else BATCHES)
        samples = min(count * size, len(real.held_out)) if real else count * size
        count = math.ceil(samples / size) if tiled else _batch_count(samples, size, timed)
        pairs += fp32.pairs({number: inputs_of(number, samples) for number in range(1, count)})
        reruns = []
        if may_be_random and not _equal(again := fp32.run(first), pairs[0][1]):
            reruns = [again, *(fp32.run(inputs) for inputs, _ in pairs[1:BATCHES])]
        require_same_content(stored.sources)
        with atomic(path) as partial:
            saved = {"pairs": pairs, "samples": samples, "timed": timed, "reruns": reruns}
            store.save(saved, partial)


def calibration_batches(stored: StoredModel, batch: int, data: Dataset | None) -> Iterator[Tensors]:
    """Yield the user's calibration samples, or else built-in ones, or else synthetic inputs.

    None of them is checked.
    """
    if data or store.read_facts(stored).known_inputs:
        real = open_samples(stored, data or BuiltInSamples())
        (example,) = _draw(stored, batch, range(1))
        yield from (inputs for inputs, _ in real.input_batches(real.calibration, batch, example))
        return
    yield from _draw(stored, batch, range(BATCHES, BATCHES + _SYNTHETIC_CALIBRATION_BATCHES))


def _draw(stored: StoredModel, batch: int, numbers: range) -> list[Tensors]:
    """Draw all at once, so that the model's memory is free before a calibrator needs it."""
    module = store.load_module(stored, batch, mapped=True)
    return [store.draw(stored.instance, module, batch, number) for number in numbers]


def _samples_to_check(
    stored: StoredModel,
    facts: store.Facts,
    pair: tuple[Tensors, Tensors],
    size: int,
    data: Samples | None,
) -> int:
    """Return enough samples that a few do not decide, as far as they are cheap."""
    rebuilt = _FLOPS_PER_PARAMETER * facts.parameters
    # Each synthetic batch of a factory builds its model again.
    drawn = stored.instance.spec.family == "factory" and not data
    cost = max((facts.flops or rebuilt) + drawn * rebuilt / size, 1)
    values = min((x.numel() for x in pair[1] if x.numel()), default=size) / size
    wanted = [min(most, flops / cost) for most, flops in (_USUAL, _FEW_VALUES, _REAL)]
    count = wanted[2] if data else max(wanted[0], min(wanted[1], _MIN_VALUES / values))
    if isinstance(data, BuiltInSamples):
        count = min(count, max(_BUILT_IN_SAMPLES, _BUILT_IN_VALUES / values))
    memory = sum(x.nbytes for side in pair for x in side) / size
    return max(int(min(count, _MAX_BYTES / max(memory, 1))), 1)


def _load(path: Path) -> dict[str, Any]:
    """Map the file, so that the batches which a process does not use stay out of its memory."""
    return torch.load(path, weights_only=True, mmap=True)


def _joined(batches: Iterable[Tensors]) -> Tensors:
    return tuple(map(torch.cat, zip(*batches, strict=True)))


def _generator_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))


def _equal(first: Tensors, second: Tensors) -> bool:
    """Threads may sum in another order from one call to the next, which is no randomness."""
    return len(first) == len(second) and all(
        x.shape == y.shape and (x.equal(y) or _norm(x.double() - y.double()) <= 1e-5 * _norm(y))
        for x, y in zip(first, second, strict=True)
    )


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.double()))


def _batch_count(samples: int, batch: int, timed: int) -> int:
    if timed:
        return BATCHES + math.ceil(max(samples - min(timed, BATCHES * batch), 0) / batch)
    return max(math.ceil(samples / batch), BATCHES)


def _rows(number: int, batch: int, samples: int, timed: int) -> list[int]:
    """Return a batch's samples. With `timed`, the timed batches hold only so many, the first."""
    if timed and number >= BATCHES:
        return _span(min(timed, BATCHES * batch) + (number - BATCHES) * batch, batch, samples)
    # A batch that holds all samples is shifted by one, so that it differs from the last.
    count = timed or samples
    return _span(number * (batch if batch < count else 1), batch, count)


def _span(start: int, batch: int, samples: int) -> list[int]:
    return [(start + row) % samples for row in range(batch)]


def _tiled(stored: StoredModel) -> bool:
    return FAMILIES[stored.instance.spec.family].independent_samples


def _path(stored: StoredModel, batch: int, data: Samples | None) -> Path:
    size = "" if _tiled(stored) else f"-b{batch}"
    samples = f"-{data.key}{data.half or ''}" if data else ""
    return stored.folder / f"reference{size}{samples}.pt"
