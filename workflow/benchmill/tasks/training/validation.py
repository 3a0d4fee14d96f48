"""One pass over the validation data. Every image counts once, however many ranks share them."""

import math
import time
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional

from benchmill.machine import ranks
from benchmill.machine.device import Device
from benchmill.models.tensors import flatten
from benchmill.results.status import Invalid
from benchmill.runtimes import torch_modes
from benchmill.tasks.training.feeds import Feed, Labelled
from benchmill.tasks.training.recipe import scores_of
from benchmill.tasks.training.spec import TrainingSettings


class Validation:
    def __init__(
        self, module: torch.nn.Module, feed: Feed, settings: TrainingSettings, device: Device
    ) -> None:
        self._module, self._feed, self._settings, self._device = module, feed, settings, device
        timed_and_compiled = settings.compile and settings.mode == "evaluate"
        self._forward = torch.compile(module, dynamic=False) if timed_and_compiled else module
        self._autocast = torch_modes.autocast(settings.precision, device)
        self.steps, self.whole_steps = feed.steps, feed.whole_steps

    def start(self) -> None:
        self._module.eval()
        if ranks.count() > 1:
            ranks.advance()
            for buffer in self._module.buffers():  # Score the statistics that a checkpoint holds.
                dist.broadcast(buffer, 0)
        self._batches: Iterator[Labelled] = self._feed.epoch(0)
        self._sums = torch.zeros(3, dtype=torch.float64, device=self._device.place)
        self._images = 0
        self.waited_ns = 0

    @torch.no_grad()
    def call(self) -> None:
        asked = time.perf_counter_ns()
        batch = next(self._batches, None)  # The last step may leave this rank none.
        self.waited_ns += time.perf_counter_ns() - asked
        if batch is None:
            return
        inputs, labels = batch
        with self._autocast:
            scores = scores_of(flatten(self._forward(*inputs))[0])
        if scores.ndim == 2:
            loss = functional.cross_entropy(scores, labels, reduction="sum")
            hits = scores.topk(min(5, scores.shape[1])).indices == labels[:, None]
            self._sums += torch.stack([loss, hits[:, 0].sum(), hits.sum()])
        else:
            self._sums[0] += scores.square().mean() * len(labels)
        self._images += len(labels)

    def metrics(self) -> dict[str, float]:
        loss, top1, top5, images = ranks.total(np.array([*self._sums.tolist(), self._images]))
        if not math.isfinite(loss):
            raise Invalid(f"the {self._settings.precision} validation loss is NaN or infinite")
        metrics = {"val_loss": float(loss / images)}
        if self._feed.scored:
            metrics |= {"top1": float(100 * top1 / images), "top5": float(100 * top5 / images)}
        return metrics
