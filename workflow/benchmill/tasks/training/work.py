"""Count the tokens and the FLOPs of the batches that were really trained on."""

from typing import Any

import numpy as np
import torch

from benchmill.machine import ranks
from benchmill.tasks.training.facts import SampleFlops, StepFacts
from benchmill.tasks.training.objective import Labelled
from benchmill.tasks.training.own_data import input_shapes

_TOKEN_INPUTS = ("input_ids", "tokens")


class BatchTally:
    def __init__(self, facts: StepFacts) -> None:
        self._facts = facts
        self._other_shapes = False
        self._noted: list[tuple[Any, int]] = []
        self.reset()

    def reset(self) -> None:
        self._batches, self._tokens, self._flops = 0, 0, np.zeros(len(SampleFlops._fields))

    def note(self, batch: Labelled) -> Labelled:
        """This is timed, and must not wait for the device."""
        inputs, labels = batch
        facts = self._facts
        if facts.shapes is not None and input_shapes(inputs, labels) != facts.shapes:
            self._other_shapes = True
        named = inputs if isinstance(inputs, dict) else dict(zip(facts.input_names, inputs))  # noqa: B905
        ids = next((named[name] for name in _TOKEN_INPUTS if name in named), None)
        if not (isinstance(ids, torch.Tensor) and ids.ndim == 2 and not ids.is_floating_point()):
            self._noted.append((0, 0))
        elif isinstance(mask := named.get("attention_mask"), torch.Tensor) and mask.ndim == 2:
            self._noted.append((mask.count_nonzero(), ids.shape[1]))
        else:
            self._noted.append((ids.numel(), ids.shape[1]))
        return batch

    def add_noted(self) -> None:
        for tokens, length in self._noted:
            self._batches += 1
            self._tokens += int(tokens)
            self._flops += self._facts.flops_at(length)
        self._noted.clear()

    def means(self) -> tuple[float, SampleFlops]:
        """Return a batch's tokens, without padding, and a sample's FLOPs. Zero is unknown.

        All ranks must call this.
        """
        own = np.array([self._batches, self._other_shapes, self._tokens, *self._flops], float)
        batches, other_shapes, tokens, *flops = ranks.total(own).tolist()
        if not batches:
            return 0.0, SampleFlops()
        known = SampleFlops() if other_shapes else SampleFlops(*(x / batches for x in flops))
        return tokens / batches, known
