"""Which samples each rank takes in each step."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Protocol

import numpy as np
import torch

from benchmill.results.status import TargetError

Batch = tuple[torch.Tensor, torch.Tensor]
"""Images as bytes, and their labels."""


@dataclass(frozen=True)
class Draw:
    indices: list[int]
    seed: int


class TrainingData(Protocol):
    @property
    def classes(self) -> int | None: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    def __len__(self) -> int: ...
    def __getitem__(self, draw: Draw) -> Batch | TargetError: ...


@dataclass
class Batching:
    """Ranks take turns in one order, so an update has the same samples however it is split."""

    samples: int
    batch: int
    rank: int
    ranks: int
    steps: int
    seed: int | None
    """None keeps the samples in order."""
    epoch: int = 0
    endless: bool = False

    def __iter__(self) -> Iterator[Draw]:
        for epoch in count(self.epoch) if self.endless else [self.epoch]:
            random = np.random.default_rng([self.seed or 0, epoch])
            order = (
                np.arange(self.samples) if self.seed is None else random.permutation(self.samples)
            )
            seeds = random.integers(2**31, size=(self.steps, self.ranks))
            for step in range(self.steps):
                start = (step * self.ranks + self.rank) * self.batch
                if start < self.samples:
                    indices = order[start : start + self.batch].tolist()
                    yield Draw(indices, int(seeds[step, self.rank]))
