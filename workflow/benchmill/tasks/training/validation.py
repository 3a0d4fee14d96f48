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
from benchmill.tasks.training.feeds import Feed
from benchmill.tasks.training.objective import Labelled
from benchmill.tasks.training.recipe import scores_of
from benchmill.tasks.training.spec import TrainingSettings
from benchmill.tasks.training.step import TrainingStep


class Validation:
    def __init__(
        self, step: TrainingStep, feed: Feed, settings: TrainingSettings, device: Device
    ) -> None:
        self._feed, self._settings, self._device = feed, settings, device
        self._module = module = step.model
        self._objective, self._sharded = step.objective, step.sharded
        timed_and_compiled = settings.compile and settings.mode == "evaluate"
        self._forward = torch.compile(module, dynamic=False) if timed_and_compiled else module
        self._autocast = torch_modes.autocast(settings.autocast, device)
        self._last: Labelled = (), None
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
        if batch is None and not self._sharded:  # The other ranks gather this one's weights.
            return
        inputs, labels = self._last = batch or self._last
        objective = self._objective
        with self._autocast:
            outputs = objective.outputs(self._forward, inputs)
            own = (
                objective.loss(outputs, labels)
                if objective.function or objective.language
                else None
            )
        if batch is None:
            return
        tensors = flatten(outputs)
        scores = scores_of(tensors[0])
        if own is not None:
            loss = own.float()
        elif scores.ndim == 2:
            loss = functional.cross_entropy(scores, labels)
        elif scores.ndim == 0:
            loss = torch.stack([x.float() for x in tensors if x.ndim == 0]).sum()
        else:
            loss = scores.square().mean()
        self._sums[0] += loss * len(labels)
        if scores.ndim == 2 and not objective.language:
            hits = scores.topk(min(5, scores.shape[1])).indices == labels[:, None]
            self._sums[1:] += torch.stack([hits[:, 0].sum(), hits.sum()])
        self._images += len(labels)

    def metrics(self) -> dict[str, float]:
        loss, top1, top5, images = ranks.total(np.array([*self._sums.tolist(), self._images]))
        if not math.isfinite(loss):
            raise Invalid(f"the {self._settings.precision} validation loss is NaN or infinite")
        metrics = {"val_loss": float(loss / images)}
        if self._feed.scored:
            metrics |= {"top1": float(100 * top1 / images), "top5": float(100 * top5 / images)}
        return metrics
