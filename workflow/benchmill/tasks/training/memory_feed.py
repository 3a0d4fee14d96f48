"""Stand in for a loader with its largest batch, at any batch size."""

import time
from collections.abc import Iterator
from itertools import count, cycle, islice
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from benchmill.results.samples import Findings
from benchmill.tasks.training.feeds import Feed
from benchmill.tasks.training.file_data import FileFeed
from benchmill.tasks.training.objective import Labelled

_READING_SECONDS = 5
_ALIKE_BATCHES = 16


class Sample(NamedTuple):
    batch: Labelled
    size: int
    surely_largest: bool

    @classmethod
    def of(cls, feed: Feed, size: int) -> "Sample":
        """Find the batch with the most bytes, in one epoch or in a few seconds of it."""
        if isinstance(feed, FileFeed):
            return cls(feed.largest(), size, True)
        end, sizes = time.monotonic() + _READING_SECONDS, set()
        for number, batch in enumerate(feed.epoch(0), 1):
            own = sum(x.nbytes for x in pytree.tree_leaves(batch) if torch.is_tensor(x))
            if own >= max(sizes := sizes | {own}):
                largest = batch
            if time.monotonic() > end or (len(sizes) == 1 and number == _ALIKE_BATCHES):
                return cls(largest, size, len(sizes) == 1)
        return cls(largest, size, True)


class Replay:
    steps = whole_steps = queued = 0
    scored, findings = False, Findings()

    def __init__(self, sample: Sample, size: int) -> None:
        self._sample, self._size = sample, size

    def epoch(self, number: int, endless: bool = False) -> Iterator[Labelled]:
        return (self._resized(self._sample.batch) for _ in count())

    def _resized(self, value: Any) -> Any:
        """Return a copy in which the samples are repeated, or some are left out."""
        own = self._sample.size
        if isinstance(value, torch.Tensor):
            if own not in value.shape[:2]:
                return value.clone()
            rows = torch.arange(self._size) % own
            return value[rows] if len(value) == own else value[:, rows]
        if isinstance(value, list) and len(value) == own:  # As a detector takes its images.
            samples = list(islice(cycle(value), self._size))
            return pytree.tree_map_only(torch.Tensor, torch.clone, samples)
        return pytree.tree_map(
            lambda part: part if part is value else self._resized(part),
            value,
            is_leaf=lambda part: part is not value,
        )
