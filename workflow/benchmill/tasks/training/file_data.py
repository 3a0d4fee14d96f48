"""Batches from a `data_file`: tokens, which are padded a batch at a time, or arrays."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from benchmill.data import arrays
from benchmill.data.batching import Batching
from benchmill.data.encoding import token_inputs
from benchmill.data.labels import UNLABELLED
from benchmill.machine import ranks
from benchmill.machine.device import Device
from benchmill.models.classes import classes_of
from benchmill.models.labelled import LabelledArrays
from benchmill.models.tensors import Tensors
from benchmill.results.samples import Findings
from benchmill.results.status import TargetError
from benchmill.runtimes.torch_modes import place_inputs
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.training import corpus, network
from benchmill.tasks.training.facts import StepFacts
from benchmill.tasks.training.language import IGNORED
from benchmill.tasks.training.objective import Labelled
from benchmill.tasks.training.spec import TrainingSettings

# Tensor cores need lengths that are multiples of this.
_GPU_ALIGNMENT = 8


class FileFeed:
    queued, scored = 0, False

    def __init__(
        self,
        job: MeasureJob,
        settings: TrainingSettings,
        facts: StepFacts,
        module: Any,
        device: Device,
    ) -> None:
        assert job.data_file
        self._job, self._settings, self._facts, self._device = job, settings, facts, device
        self._data = job.data_file
        if not facts.language:
            self._example = network.draw_inputs(job, module, settings.batch_size, 0)
        self._tokens, self.findings = None, Findings()
        labels: Any
        if settings.has_texts:
            self._tokens = corpus.tokens_of(job, settings.data_columns, facts.language)
            self._lengths, labels = np.diff(self._tokens.starts), self._tokens.labels
            self._rows = np.flatnonzero(self._lengths)
            self._describe_texts(int((self._tokens.lengths > self._tokens.cut_at).sum()))
        else:
            self._arrays = LabelledArrays(job.model, self._data)
            shapes, labels = arrays.read_shapes(self._data.path), None
            self._rows = np.arange(arrays.sample_count(shapes))
            if arrays.LABEL in shapes and arrays.LABEL not in facts.input_names:
                classes = classes_of(job.model.instance.spec, facts.classes)
                labels = arrays.read_labels(self._data.path, classes)
        self._labels = None if labels is None else torch.tensor(labels)
        if self._labels is not None:
            self._rows = self._rows[self._labels[self._rows].numpy() != UNLABELLED]
        per_update = settings.batch_size * settings.accumulation * ranks.count()
        updates = len(self._rows) // per_update
        if not updates:
            raise TargetError(
                f"{self._data.path} has {len(self._rows)} samples to train on, and one update "
                f"takes {per_update}; lower `batch_size`, or add samples"
            )
        steps = updates * settings.accumulation
        self.steps = self.whole_steps = min(steps, settings.epoch_limit(True) or steps)
        updates = self.steps // settings.accumulation
        self._updates = Batching(len(self._rows), per_update, 0, 1, updates, settings.seed)

    def epoch(self, number: int, endless: bool = False) -> Iterator[Labelled]:
        self._updates.epoch, self._updates.endless = number, endless
        for update in self._updates:
            rows = self._rows[update.indices]
            if self._settings.group_by_length:
                rows = rows[np.argsort(-self._lengths[rows], kind="stable")]
            # Batches that run at the same time are neighbours, and so are alike in length.
            batches = rows.reshape(-1, ranks.count(), self._settings.batch_size)
            yield from map(self._batch, batches[:, ranks.rank()])

    def largest(self) -> Labelled:
        """Return a batch that holds the longest text."""
        rows = self._rows[: self._settings.batch_size].copy()
        if self._tokens:
            rows[0] = self._rows[self._lengths[self._rows].argmax()]
        return self._batch(rows)

    def _batch(self, rows: np.ndarray) -> Labelled:
        labels = None if self._labels is None else self._labels[rows]
        inputs = self._texts(rows) if self._tokens else self._from_arrays(rows.tolist())
        if self._facts.language:
            tokens, mask, counted = inputs
            labels = tokens.masked_fill(counted == 0, IGNORED)
            tokens, mask, labels = self._placed((tokens, mask, labels))
            return {"input_ids": tokens, "attention_mask": mask}, labels
        return self._placed(inputs), None if labels is None else self._placed((labels,))[0]

    def _texts(self, rows: np.ndarray) -> Tensors:
        tokens = self._tokens
        assert tokens
        length = tokens.how["length"]
        if self._facts.language or self._job.model.instance.spec.family == "hf":
            unit = _GPU_ALIGNMENT if self._job.device == "cuda" else 1
            length = min(-(-self._lengths[rows].max() // unit) * unit, length)
        spans = [slice(tokens.starts[row], tokens.starts[row + 1]) for row in rows]
        ids, types = ([values[span] for span in spans] for values in (tokens.ids, tokens.types))
        named = token_inputs(ids, types, length, tokens.how)
        if self._facts.language:
            return tuple(map(torch.from_numpy, named.values()))
        pairs = zip(self._facts.input_names, self._example, strict=True)
        return tuple(torch.from_numpy(named[k]).to(x.dtype) if k in named else x for k, x in pairs)

    def _from_arrays(self, rows: Sequence[int]) -> Tensors:
        return self._arrays.inputs([(row, None) for row in rows], self._example)

    def _placed(self, tensors: Tensors) -> Tensors:
        settings, device = self._settings, self._device
        host = map(device.on_host, tensors) if settings.pin_memory else tensors
        moved = tuple(x.to(device.place, non_blocking=True) for x in host)
        return place_inputs(moved, settings.precision, settings.memory_format, device, copy=False)

    def _describe_texts(self, cut: int) -> None:
        self.findings.flags += ["truncated-text"] * bool(cut)
        if left_out := len(self._lengths) - len(self._rows):
            self.findings.notes.append(
                f"{left_out} of {len(self._lengths)} rows have nothing to predict within "
                "`seq_len`, and are left out"
            )
