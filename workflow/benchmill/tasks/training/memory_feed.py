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
from benchmill.tasks.training.own_data import OwnFeed

# A user's loader is read for an epoch or this many batches, whichever is more, but no longer.
_MIN_BATCHES, _READING_SECONDS = 64, 5


class LargestBatch(NamedTuple):
    batch: Labelled
    size: int
    largest_of: int = 1
    """The batches that were read, if they differ in size and a later one may be larger."""

    @classmethod
    def of(cls, feed: Feed, size: int) -> "LargestBatch":
        if isinstance(feed, FileFeed):
            return cls(feed.largest(), size)
        most = max(feed.steps, _MIN_BATCHES) if isinstance(feed, OwnFeed) else 1
        end, sizes, highest = time.monotonic() + _READING_SECONDS, [], -1
        for batch in islice(feed.epoch(0, endless=True), most):
            sizes.append(sum(x.nbytes for x in pytree.tree_leaves(batch) if torch.is_tensor(x)))
            if sizes[-1] > highest:
                largest, highest = batch, sizes[-1]
            if time.monotonic() > end:
                break
        return cls(largest, size, len(sizes) if min(sizes) < highest else 1)


class Replay:
    steps = whole_steps = queued = 0
    scored, findings = False, Findings()

    def __init__(self, sample: LargestBatch, size: int) -> None:
        self._sample, self._size = sample, size

    def epoch(self, number: int, endless: bool = False) -> Iterator[Labelled]:
        inputs, labels = self._sample.batch
        return ((self._parts_resized(inputs), self._resized(labels)) for _ in count())

    def _resized(self, value: Any) -> Any:
        """Return a copy in which the samples are repeated, or some are left out."""
        own = self._sample.size
        if self._has_samples(value):
            rows = torch.arange(self._size) % own
            return value[rows] if len(value) == own else value[:, rows]
        if own == self._size or isinstance(value, torch.Tensor):
            return pytree.tree_map_only(torch.Tensor, torch.clone, value)
        listed = type(value) in (list, tuple) and len(value) == own
        if listed and not all(map(self._has_samples, value)):  # As a detector takes its images.
            samples = type(value)(islice(cycle(value), self._size))
            return pytree.tree_map_only(torch.Tensor, torch.clone, samples)
        return self._parts_resized(value)

    def _parts_resized(self, whole: Any) -> Any:
        def resized(part: Any) -> Any:
            return part if part is whole else self._resized(part)

        return pytree.tree_map(resized, whole, is_leaf=lambda part: part is not whole)

    def _has_samples(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and self._sample.size in value.shape[:2]
