"""Batches on the device, for training or for validation: synthetic ones, or a loader's."""

from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any, Protocol

import torch

from benchmill.data.batching import Batching, TrainingData
from benchmill.data.labels import Classes
from benchmill.data.listing import folder_of_classes, number_classes
from benchmill.machine import ranks
from benchmill.machine.device import Device
from benchmill.models import store
from benchmill.models.classes import classes_of
from benchmill.results.samples import Findings
from benchmill.results.status import TargetError
from benchmill.runtimes.torch_modes import place_inputs
from benchmill.spec.jobs import MeasureJob
from benchmill.spec.model import IMAGENET, Preprocess
from benchmill.tasks.training import language, network
from benchmill.tasks.training.facts import StepFacts
from benchmill.tasks.training.file_data import FileFeed
from benchmill.tasks.training.objective import Labelled
from benchmill.tasks.training.own import unwrapped
from benchmill.tasks.training.own_data import OwnFeed
from benchmill.tasks.training.recipe import random_labels
from benchmill.tasks.training.spec import TrainingSettings

_SYNTHETIC_BATCHES = 4
_SYNTHETIC_STEPS = 100
_IMAGE_WORKERS = 4


class Feed(Protocol):
    steps: int
    """Batches that a rank takes in an epoch."""
    whole_steps: int
    """Those of them in which every rank has a whole batch."""
    queued: int
    """Batches that workers can have ready in advance."""
    scored: bool
    """Whether accuracy means anything. It does not for random labels, or weights left random."""
    findings: Findings

    def epoch(self, number: int, endless: bool = False) -> Iterator[Labelled]: ...


class Synthetic:
    queued, scored, findings = 0, False, Findings()

    def __init__(
        self,
        job: MeasureJob,
        settings: TrainingSettings,
        facts: StepFacts,
        module: Any,
        device: Device,
        training: bool,
    ) -> None:
        usual = _SYNTHETIC_STEPS * (settings.accumulation if training else 1)
        self.steps = self.whole_steps = settings.epoch_limit(training) or usual
        self._place, self._resident = device.place, settings.boundary == "device"
        self._language = facts.language
        self._batches = []
        for number in range(_SYNTHETIC_BATCHES):
            own = ranks.rank() * _SYNTHETIC_BATCHES + number
            drawn = network.draw_inputs(job, module, settings.batch_size, own)
            drawn = drawn[:1] if facts.language else drawn
            inputs = place_inputs(drawn, settings.precision, settings.memory_format, device)
            if not self._resident:
                inputs = tuple(x.cpu() for x in inputs)
                inputs = tuple(map(device.on_host, inputs)) if settings.pin_memory else inputs
            labels = random_labels(facts.classes, settings.batch_size).to(device.place)
            self._batches.append((inputs, labels))

    def epoch(self, number: int, endless: bool = False) -> Iterator[Labelled]:
        batches = islice(cycle(self._batches), None if endless else self.steps)
        placed = batches if self._resident else map(self._copied, batches)
        return (language.labelled(x) for x, _ in placed) if self._language else placed

    def _copied(self, batch: Labelled) -> Labelled:
        inputs, labels = batch
        return tuple(x.to(self._place, non_blocking=True, copy=True) for x in inputs), labels


class LoaderFeed:
    def __init__(
        self, job: MeasureJob, settings: TrainingSettings, device: Device, training: bool
    ) -> None:
        self._settings, self._device = settings, device
        self.scored = settings.mode != "evaluate" or not job.model.instance.spec.random_weights
        stand_in = settings.data == "fashion-mnist" and job.data is None
        self.findings = Findings(flags=["stand-in-data"] * stand_in)
        facts = store.read_facts(job.model)
        dataset = _dataset(job, settings, facts, training)
        _require_fit(dataset, facts, settings)
        per_update = settings.accumulation if training else 1
        per_step = settings.batch_size * ranks.count()
        self.whole_steps = len(dataset) // (per_step * per_update) * per_update
        if self.whole_steps == 0 and (training or settings.mode == "evaluate"):
            raise TargetError(
                f"the data has {len(dataset)} images, and one step takes {per_step * per_update}"
            )
        self.steps = self.whole_steps if training else -(-len(dataset) // per_step)
        if limit := settings.epoch_limit(training):
            self.steps = min(self.steps, limit)
            self.whole_steps = min(self.whole_steps, self.steps)
        seed = settings.seed if training else None
        self._batching = Batching(
            len(dataset), settings.batch_size, ranks.rank(), ranks.count(), self.steps, seed
        )
        usual_workers = _IMAGE_WORKERS if settings.data == "imagefolder" else 0
        workers = usual_workers if settings.workers is None else settings.workers
        self.queued = workers * settings.prefetch
        self._loader: Any = torch.utils.data.DataLoader(
            dataset,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._batching,
            num_workers=workers,
            prefetch_factor=settings.prefetch if workers else None,
            persistent_workers=workers > 0,
            multiprocessing_context="fork" if workers else None,
            pin_memory=settings.pin_memory and device.place.type == "cuda",
            generator=torch.Generator(),  # Or starting it would draw from the model's dropout.
        )
        colour = dataset.shape[0] == 3
        how = facts.preprocess or (IMAGENET if colour else Preprocess())
        self._mean, self._std = (
            255 * torch.tensor(values, device=device.place).view(-1, 1, 1)
            for values in (how.mean, how.std)
        )

    def epoch(self, number: int, endless: bool = False) -> Iterator[Labelled]:
        self._batching.epoch, self._batching.endless = number, endless
        layout = (self._settings.precision, self._settings.memory_format, self._device)
        for batch in self._loader:
            if isinstance(batch, TargetError):
                raise batch
            # Bytes are a quarter of the copy, and the device converts them faster.
            pixels, labels = (x.to(self._device.place, non_blocking=True) for x in batch)
            yield place_inputs(((pixels - self._mean) / self._std,), *layout, copy=False), labels


def open_feed(
    job: MeasureJob,
    settings: TrainingSettings,
    facts: StepFacts,
    module: Any,
    device: Device,
    training: bool,
) -> Feed:
    if settings.data_file:
        return FileFeed(job, settings, facts, module, device)
    if settings.data == "synthetic":
        return Synthetic(job, settings, facts, module, device, training)
    if "data" in settings.functions:
        return OwnFeed(job, settings, unwrapped(module), device)
    return LoaderFeed(job, settings, device, training)


def _dataset(
    job: MeasureJob, settings: TrainingSettings, facts: store.Facts, training: bool
) -> TrainingData:
    spec = job.model.instance.spec
    classes = classes_of(spec, facts.classes)
    any_order = not spec.classes and (settings.mode != "evaluate" or spec.random_weights)
    if settings.data == "fashion-mnist" or job.data is None:
        from benchmill.data.fashion_mnist import FashionMnist

        return FashionMnist(job.data, training, Classes() if any_order else classes)
    from benchmill.data.image_folder import ImageFolder  # torchvision is slow to import.

    if not training and not (job.data / "val").is_dir():
        raise TargetError(f"validation needs the folder {job.data / 'val'}; `mode: train` does not")
    complete = folder_of_classes(job.data, training)
    return ImageFolder(
        complete if training else job.data / "val",
        number_classes(complete, classes, any_order),
        training,
        facts.input_shapes[0][1:],
        settings.interpolation,
        settings.augmentation == "autoaugment",
        facts.preprocess if spec.preprocess or spec.weights == "pretrained" else None,
    )


def _require_fit(dataset: TrainingData, facts: store.Facts, settings: TrainingSettings) -> None:
    if [shape[1:] for shape in facts.input_shapes] != [list(dataset.shape)]:
        raise TargetError(
            f"{settings.data} has samples of the shape {dataset.shape}, which {settings.model} "
            f"does not take: its inputs are {facts.input_shapes}"
        )
    if dataset.classes not in (None, facts.classes):
        raise TargetError(
            f"the data has {dataset.classes} classes, but {settings.model} has {facts.classes}; "
            f"set num_classes: {dataset.classes}, or list each output's folder in its `classes`"
        )
