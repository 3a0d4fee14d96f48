"""Training. One call is one whole update, on one rank or on many, whoever launched them."""

import importlib
import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from benchmill.machine import ranks
from benchmill.machine.device import Device
from benchmill.models import store
from benchmill.models.catalog import FAMILIES, is_fake_int8
from benchmill.results.samples import Findings
from benchmill.results.status import Invalid
from benchmill.runtimes import torch_modes
from benchmill.runtimes.registry import best_memory_format
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.running import Workload, model_work
from benchmill.tasks.training import recipe, trial
from benchmill.tasks.training.feeds import Labelled, open_feed
from benchmill.tasks.training.objective import Objective
from benchmill.tasks.training.own import OwnFunction, naming_lines, unwrapped
from benchmill.tasks.training.own_data import OwnFeed
from benchmill.tasks.training.spec import TrainingSettings
from benchmill.tasks.training.validation import Validation

_CALIBRATION_BATCHES = 10
# A scaler that has halved this far has skipped update after update, and timed no optimizer.
_MIN_LOSS_SCALE = 2**-10


def preload(job: MeasureJob) -> None:
    store.preload(job.model.instance)
    importlib.import_module("torch._dynamo")  # Any optimizer does, on its first use.


@naming_lines()
def prepare(job: MeasureJob) -> None:
    store.ensure(job.model)
    trial.ensure(job)


class Training(Workload):
    def __init__(self, job: MeasureJob, device: Device, threads: int) -> None:
        self._job, self._device = job, device
        settings = cast(TrainingSettings, job.target.settings)
        self._facts, self._step = store.read_facts(job.model), trial.read(job)
        if settings.memory_format == "auto":
            convnet = self._facts.channels_last
            best = best_memory_format("pytorch", settings.precision, job.device, convnet)
            settings = settings.model_copy(update={"memory_format": best})
        self._settings = settings
        self.module = module = self._place(store.load_module(job.model, settings.batch_size))
        self.trains = settings.mode != "evaluate"
        self._feed = open_feed(job, settings, module, device, self.trains)
        data = self._feed.function if isinstance(self._feed, OwnFeed) else None
        self._objective = Objective(settings, self._facts.classes, device.place, data)
        usual = FAMILIES[job.model.instance.spec.family].optimizer
        self._optimizer = recipe.make_optimizer(module, settings, usual, self._step.sparse)
        own = settings.functions.get("optimizer")
        self._own_optimizer = OwnFunction("optimizer", own) if own else None
        self.validation = None
        if settings.epochs and settings.mode != "train":
            feed = open_feed(job, settings, module, device, False) if self.trains else self._feed
            self.validation = Validation(module, feed, self._objective, settings, device)
        torch_modes.set_switches(settings.precision, threads, settings.deterministic)
        if self.trains and settings.data != "synthetic" and is_fake_int8(job.model.instance.spec):
            from benchmill.models.fake_int8 import calibrate  # torchvision is slow to import.

            calibrate(module, (x for x, _ in islice(self._feed.epoch(0), _CALIBRATION_BATCHES)))

        self._scaler = torch.amp.GradScaler(
            device.place.type, settings.loss_scale, enabled=settings.precision == "amp-fp16"
        )
        self._autocast = torch_modes.autocast(settings.precision, device)
        called = unwrapped(module) if data else module
        self._shared = self._share(called.train()) if ranks.count() > 1 else None
        forward, dynamic = self._shared or called, None if data else False
        self._forward = torch.compile(forward, dynamic=dynamic) if settings.compile else forward

        self._parts = settings.accumulation if self.trains else 1
        self.samples_per_call = settings.batch_size * self._parts * ranks.count()
        # Workers deliver in bursts, so a window shorter than their queue can miss every wait.
        self.min_calls = math.ceil(2 * self._feed.queued / self._parts)
        self.work = model_work("step_time", self.samples_per_call, self._step.flops)
        self.call = self._update
        self.start_epoch(0, endless=settings.epochs is None)
        self._metrics: dict[str, float] = {}
        if settings.epochs is None:
            self._warm_up()

    def start_epoch(self, number: int, endless: bool = False) -> int:
        """Return its updates. Its randomness follows from its number, so it can resume."""
        settings = self._settings
        seed = np.random.SeedSequence([settings.seed, number, ranks.rank()]).generate_state(1)[0]
        store.seed_all(int(seed))
        for group in () if self._own_optimizer else self._optimizer.param_groups:
            group["lr"] = recipe.learning_rate(settings, number)
        self.rate = float(self._optimizer.param_groups[0].get("lr") or 0)
        self.module.train()
        self._batches: Iterator[Labelled] = self._feed.epoch(number, endless)
        self._losses: list[torch.Tensor] = []
        self._loss_sum, self._loss_count = torch.zeros((), device=self._device.place), 0
        self.begin()
        return self._feed.steps // self._parts

    def begin(self) -> None:
        self._waited_ns = self._updates = 0

    def after(self) -> None:
        for loss in self._losses:
            self._loss_sum += loss
        self._loss_count += 1
        self._losses.clear()

    def check(self) -> dict[str, float]:
        loss = ranks.total(np.array([float(self._loss_sum)]))[0] / ranks.count() / self._loss_count
        if not math.isfinite(loss):
            raise Invalid(f"the {self._settings.precision} loss became NaN or infinite")
        if self._scaler.get_scale() < _MIN_LOSS_SCALE:
            raise Invalid("the fp16 gradients overflow at any loss scale, so no update is made")
        metrics = {"loss": float(loss)}
        if self._settings.data != "synthetic" and self._updates:
            waited = np.array([self._waited_ns / self._updates / 1e6])
            metrics["data_time"] = float(ranks.highest(waited)[0])
        return metrics

    def inspect(self) -> Findings:
        findings = self.describe()
        if self.trains:
            for _ in range(min(2, self._feed.steps // self._parts)):
                self.call()
                self.after()
                self.check()
        return findings

    def describe(self) -> Findings:
        findings = torch_modes.switches(self._settings.precision, self._device)
        findings.metrics |= {"parameters": self._facts.parameters, **self._metrics}
        if flops := self._step.flops:
            findings.metrics["flops_per_sample"] = flops / 1e9
            findings.metrics["min_flops_per_sample"] = self._step.min_flops / 1e9
        findings.applied["memory_format"] = self._settings.memory_format
        findings.evidence["optimizer"] = type(self._optimizer).__name__
        if self._settings.data == "fashion-mnist" and self._job.data is None:
            findings.flags.append("stand-in-data")
        return findings

    def state(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._stateful().items()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])

    def _stateful(self) -> dict[str, Any]:
        return {"model": self.module, "optimizer": self._optimizer, "scaler": self._scaler}

    def _warm_up(self) -> None:
        """Get past what a short window of updates must not contain."""
        if self._settings.compile:
            start = time.perf_counter()
            self._update()
            self.after()
            self._metrics["compile_time"] = time.perf_counter() - start
        # While the loss scale is still too high, the scaler skips the optimizer.
        scale = math.inf
        while self._scaler.is_enabled() and _MIN_LOSS_SCALE <= self._scaler.get_scale() < scale:
            scale = self._scaler.get_scale()
            self._update()
            self.after()
        # Batches that the loader made while we were busy would come without a wait.
        for _ in range(self._feed.queued):
            next(self._batches)

    @naming_lines()
    def _update(self) -> None:
        settings = self._settings
        self._optimizer.zero_grad()
        for left in reversed(range(self._parts)):
            if self._parts > 1 and settings.data != "synthetic":
                self._device.synchronize()  # Or the last part's work would count as waiting.
            asked = time.perf_counter_ns()
            inputs, labels = next(self._batches)
            self._waited_ns += time.perf_counter_ns() - asked
            if settings.mixup:
                inputs, labels = recipe.mix(inputs, labels, settings.mixup, self._facts.classes)
            # Gradients are all-reduced once, with the last part.
            with self._shared.no_sync() if self._shared and left else nullcontext():
                ranks.advance()
                with self._autocast:
                    outputs = self._objective.outputs(self._forward, inputs)
                    loss = (
                        self._objective.loss(outputs, labels, self._step.own_losses) / self._parts
                    )
                ranks.advance()
                self._scaler.scale(loss).backward()
            self._losses.append(loss.detach())
        own = self._own_optimizer
        with own.blamed("gave an optimizer that failed") if own else nullcontext():
            self._scaler.step(self._optimizer)
        self._scaler.update()
        self._updates += 1

    def _place(self, module: torch.nn.Module) -> torch.nn.Module:
        settings = self._settings
        module = torch_modes.place_module(
            module, settings.precision, settings.memory_format, self._device
        )
        for layer in module.modules():
            if isinstance(layer, _BatchNorm):
                layer.float()  # Its statistics need the range, and cuDNN's fast kernel this type.
        return module

    def _share(self, module: torch.nn.Module) -> DistributedDataParallel:
        place = self._device.place
        own_model = self._job.model.instance.spec.family in ("factory", "hf")
        ranks.advance()
        return DistributedDataParallel(
            module,
            device_ids=[place.index] if place.type == "cuda" else None,
            # Only a user's model or loss can leave layers out of the backward pass.
            find_unused_parameters=own_model or self._settings.loss is not None,
        )


load = Training
