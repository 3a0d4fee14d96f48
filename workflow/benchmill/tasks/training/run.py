"""Training. One call is one whole update, on one rank or on many, whoever launched them."""

import gc
import importlib
import math
import time
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, cast

import numpy as np
import torch

from benchmill.machine import ranks
from benchmill.machine.device import Device, open_device
from benchmill.models import store
from benchmill.models.catalog import is_fake_int8
from benchmill.results.profile import Profile
from benchmill.results.samples import Findings
from benchmill.results.status import Invalid
from benchmill.runtimes import torch_modes
from benchmill.runtimes.registry import best_memory_format
from benchmill.spec.jobs import MeasureJob
from benchmill.spec.values import Gpu
from benchmill.tasks.running import Workload, model_work
from benchmill.tasks.training import gradients, linears, network, recipe, sharding, trial
from benchmill.tasks.training.facts import SampleFlops, StepFacts
from benchmill.tasks.training.feeds import Feed, open_feed
from benchmill.tasks.training.file_data import FileFeed
from benchmill.tasks.training.objective import Labelled
from benchmill.tasks.training.own import OwnFunction, naming_lines
from benchmill.tasks.training.profiling import profile_updates
from benchmill.tasks.training.spec import TrainingSettings
from benchmill.tasks.training.step import MIN_LOSS_SCALE, TrainingStep
from benchmill.tasks.training.validation import Validation
from benchmill.tasks.training.work import BatchTally

_CALIBRATION_BATCHES = 10


def preload(job: MeasureJob) -> None:
    network.preload(job)
    importlib.import_module("torch._dynamo")  # Any optimizer does, on its first use.
    if cast(TrainingSettings, job.target.settings).lora_rank:
        linears.import_peft()


@naming_lines()
def prepare(job: MeasureJob) -> None:
    trial.ensure(job)


def profile(job: MeasureJob, gpu: Gpu | None, threads: int) -> Profile:
    prepare(job)
    training = Training(job, device := open_device(gpu), threads)
    return profile_updates(job, training, training.module, device)


class Training(Workload):
    def __init__(
        self, job: MeasureJob, device: Device, threads: int, facts: StepFacts | None = None
    ) -> None:
        """`facts` stand in for those of a trial at this batch size."""
        self._job, self._device, self._facts = job, device, facts or trial.read(job)
        settings, facts = cast(TrainingSettings, job.target.settings), self._facts
        if settings.memory_format == "auto":
            convnet = facts.channels_last and settings.sharding != "fsdp"
            best = best_memory_format("pytorch", settings.autocast, job.device, convnet)
            settings = settings.model_copy(update={"memory_format": best})
        self._settings, self.trains = settings, settings.mode != "evaluate"
        # A rank then reads only its own share of the weights from their file.
        sharded = settings.sharding == "fsdp" and ranks.count() > 1
        self.module = network.load(job, settings.batch_size, mapped=sharded)
        linears.adapt(self.module, settings)
        self._feed = self.open_feed(self.trains)
        own = settings.functions.get("data")
        self._data = OwnFunction("data", own) if own else None
        self.step = step = TrainingStep(settings, self.module, device, facts, self._data)
        self.optimizer = step.optimizer
        self.validation = None
        if settings.epochs and settings.mode != "train":
            feed = self.open_feed(False) if self.trains else self._feed
            self.validation = Validation(step, feed, settings, device)
        torch_modes.set_switches(settings.precision, threads, settings.deterministic)
        if self.trains and settings.data != "synthetic" and is_fake_int8(job.model.instance.spec):
            from benchmill.models.fake_int8 import calibrate  # torchvision is slow to import.

            batches = islice(self._feed.epoch(0), _CALIBRATION_BATCHES)
            calibrate(self.module, (inputs for inputs, _ in batches))
            self.module.train()

        self._parts = settings.accumulation if self.trains else 1
        self.samples_per_call = settings.batch_size * self._parts * ranks.count()
        # Workers deliver in bursts, so a window shorter than their queue can miss every wait.
        self.min_calls = math.ceil(2 * self._feed.queued / self._parts)
        # Where batches differ, the FLOPs are known only once they have been timed.
        fixed = not settings.shapes_vary
        self._flops = facts.flops_at(self._length()) if fixed else SampleFlops()
        self.work = model_work("step_time", self.samples_per_call, self._flops.total)
        self._tally = BatchTally(facts)
        self.call = self._update
        self.heaviest_call = self._update_with_longest if settings.has_texts else None
        self.start_epoch(0, endless=settings.epochs is None)
        self._metrics: dict[str, float] = {}
        if settings.epochs is None:
            self._warm_up()

    def open_feed(self, training: bool) -> Feed:
        job, device = self._job, self._device
        return open_feed(job, self._settings, self._facts, self.module, device, training)

    def start_repeat(self, number: int) -> None:
        """Time other texts in each process, so that the interval covers their lengths too."""
        if self._settings.has_texts and self._settings.epochs is None:
            self.start_epoch(number, endless=True)

    def start_epoch(self, number: int, endless: bool = False) -> int:
        """Return its updates. Its randomness follows from its number, so it can resume."""
        settings = self._settings
        seed = np.random.SeedSequence([settings.seed, number, ranks.rank()]).generate_state(1)[0]
        store.seed_all(int(seed))
        for group in () if self.step.own_optimizer else self.optimizer.param_groups:
            group["lr"] = recipe.learning_rate(settings, number)
        self.rate = float(self.optimizer.param_groups[0].get("lr") or 0)
        self.module.train()
        self._epoch = number
        self._batches: Iterator[Labelled] = map(self._mixed, self._feed.epoch(number, endless))
        self._losses: list[torch.Tensor] = []
        self._loss_sum, self._loss_count = torch.zeros((), device=self._device.place), 0
        self.begin()
        return self._feed.steps // self._parts

    def _update_with_longest(self) -> None:
        assert isinstance(self._feed, FileFeed)
        self.step.update(chain(islice(self._batches, self._parts - 1), [self._feed.largest()]))
        self._device.synchronize()
        self.step.phases.take()

    def begin(self) -> None:
        if self._settings.has_texts and self._settings.epochs is None:
            # Targets that are compared then time the same texts, however long they warmed up.
            self._batches = self._feed.epoch(self._epoch, endless=True)
        self._phase_ns: Counter[str] = Counter()
        self._updates = 0
        self._tally.reset()

    def after(self) -> None:
        self._device.synchronize()
        for loss in self._losses:
            self._loss_sum += loss
        self._loss_count += 1
        self._losses.clear()
        self._phase_ns.update(self.step.phases.take())
        self._updates += 1
        self._tally.add_noted()

    def check(self) -> dict[str, float]:
        loss = ranks.total(np.array([float(self._loss_sum)]))[0] / ranks.count() / self._loss_count
        if not math.isfinite(loss):
            raise Invalid(f"the {self._settings.precision} loss became NaN or infinite")
        if self.step.scaler.get_scale() < MIN_LOSS_SCALE:
            raise Invalid("the fp16 gradients overflow at any loss scale, so no update is made")
        tokens, flops = self._tally.means()
        self.work = model_work("step_time", self.samples_per_call, flops.total)
        if tokens:
            self.work["token_throughput"] = tokens * self._parts * ranks.count()
        varying = _flop_metrics(flops) if self._settings.shapes_vary else {}
        return {"loss": float(loss)} | varying | self._phase_times()

    def inspect(self) -> Findings:
        findings = self.describe()
        if not self.trains:
            return findings
        if self._settings.epochs:
            self.start_epoch(0, endless=True)
        self.optimizer.zero_grad()
        if not self.step.own_optimizer:  # Its state makes room for the check's copy of the model.
            self.optimizer.state.clear()
        with naming_lines():
            findings |= gradients.check(
                self._job, self._settings, self._facts, self._device, self._data, self._batches
            )
        if self._settings.launch.launched:  # This process goes on to be timed.
            gc.collect()
            self._drain()
        else:
            self.call()
            self.after()
            self.check()
        return findings

    def describe(self) -> Findings:
        settings = self._settings
        findings = torch_modes.switches(settings.autocast, self._device) | self._feed.findings
        findings.metrics |= {"parameters": self._facts.parameters, **self._metrics}
        findings.metrics |= _flop_metrics(self._flops)
        findings.applied["memory_format"] = settings.memory_format
        findings.evidence |= {
            "optimizer": type(self.optimizer).__name__,
            "trained_parameters": sum(
                x.numel() for x in self.module.parameters() if x.requires_grad
            ),
        }
        if settings.precision == "fp8" and self._device.place.type == "cpu":
            findings |= Findings(flags=["emulated"])
        findings.flags += ["unused-labels"] * self._facts.ignores_labels
        return findings

    def state(self) -> dict[str, Any]:
        """All ranks must call this. Only the first gets the whole of a sharded model."""
        state = {name: part.state_dict() for name, part in self._stateful().items()}
        return sharding.gathered(state) if self.step.sharded else state

    def restore(self, state: dict[str, Any]) -> None:
        if self.step.sharded:
            sharding.scatter(state["model"], state["optimizer"], self.module)
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])

    def _stateful(self) -> dict[str, Any]:
        return {"model": self.module, "optimizer": self.optimizer, "scaler": self.step.scaler}

    def _length(self) -> int:
        """Return the tokens in each synthetic text of a language model."""
        if not self._facts.language:
            return 0
        return next(self._feed.epoch(0))[1].shape[1]

    def _phase_times(self) -> dict[str, float]:
        """Report the rank that the others wait for. To them, its delay is communication."""
        times = min(ranks.gather(self._phase_ns), key=lambda own: own["communication"])
        return {f"{phase}_time": ns / self._updates / 1e6 for phase, ns in times.items()}

    def _warm_up(self) -> None:
        """Get past what a short window of updates must not contain."""
        if self._settings.compile:
            start = time.perf_counter()
            self._update()
            self.after()
            self._metrics["compile_time"] = time.perf_counter() - start
        # While the loss scale is still too high, the scaler skips the optimizer.
        scale, scaler = math.inf, self.step.scaler
        while scaler.is_enabled() and MIN_LOSS_SCALE <= scaler.get_scale() < scale:
            scale = scaler.get_scale()
            self._update()
            self.after()
        self._drain()

    def _drain(self) -> None:
        """Batches that the loader made while we were busy would come without a wait."""
        for _ in range(self._feed.queued):
            next(self._batches)

    def _mixed(self, batch: Labelled) -> Labelled:
        mixup = self._settings.mixup
        return recipe.mix(*batch, mixup, self._facts.classes) if mixup else batch

    def _update(self) -> None:
        self._losses += self.step.update(map(self._tally.note, self._batches))


def _flop_metrics(flops: SampleFlops) -> dict[str, float]:
    if not flops.total:
        return {}
    metrics = {"flops_per_sample": flops.total / 1e9, "min_flops_per_sample": flops.least / 1e9}
    return metrics | ({"fp8_share": flops.in_fp8 / flops.total} if flops.in_fp8 else {})


load = Training
