"""Batches from the user's own DataLoader or Dataset."""

import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils import data

from benchmill.machine import ranks
from benchmill.machine.device import Device
from benchmill.models import store
from benchmill.models.inputs import as_arguments, parameter_names
from benchmill.models.tracing import is_users, record_imports
from benchmill.results.samples import Findings
from benchmill.results.status import Status, TargetError
from benchmill.runtimes.torch_modes import place_inputs
from benchmill.spec.jobs import MeasureJob, patience
from benchmill.spec.values import FunctionPath
from benchmill.tasks.training import language
from benchmill.tasks.training.own import OwnFunction
from benchmill.tasks.training.spec import TrainingSettings

_LABEL_KEYS = ("labels", "label")
# By these names, the models of transformers and torchvision take what they compute a loss from.
_LABEL_PARAMETERS = ("labels", "targets")
_ALARMS = 10
_END = object()


class LoaderHung(TargetError):
    status = Status.TIMEOUT


class OwnFeed:
    scored, findings = False, Findings()

    def __init__(
        self, job: MeasureJob, settings: TrainingSettings, model: torch.nn.Module, device: Device
    ) -> None:
        assert isinstance(settings.data, FunctionPath)
        self._settings, self._model, self._device = settings, model, device
        self._parameters = parameter_names(model)
        self._language = language.is_language_model(model) and not settings.loss
        self._patience = patience(job) / 2  # It is named before the job or another rank gives up.
        store.seed_all(settings.seed)  # All ranks must make the same random split.
        self.function = OwnFunction("data", settings.data)
        with self.function.blamed(), self._watched():
            self._loader = loader = self._open()
            self._sampler = self._shared_sampler()
            self.steps = self.whole_steps = self._epoch_length()
        self.queued = loader.num_workers * (loader.prefetch_factor or 0)

    def epoch(self, number: int, endless: bool = False) -> Iterator[tuple[Any, Any]]:
        batches = (batch for lap in count(number) for batch in self._one_pass(lap))
        return islice(batches, None if endless else self.steps)

    def record_workers(self, model_folder: Path) -> None:
        """Make the workers add what they alone import to the model's record."""
        self._loader.collate_fn = partial(_recording, model_folder, self._loader.collate_fn)

    def _open(self) -> Any:
        settings, size = self._settings, self._settings.batch_size
        loader: Any = self.function.call(size)
        streams = isinstance(loader, data.IterableDataset)
        if not isinstance(loader, data.DataLoader):
            indexed = hasattr(loader, "__getitem__") and not isinstance(loader, tuple | Mapping)
            if not (streams or indexed):
                kind = type(loader).__name__
                raise self._error(f"returned a {kind}, not a DataLoader or a Dataset")
            loader = data.DataLoader(
                loader,
                size,
                shuffle=not streams and len(loader) > 0,
                pin_memory=settings.pin_memory and self._device.place.type == "cuda",
            )
            vars(loader)["persistent_workers"] = True  # Its workers are set below.
        if loader.batch_size not in (None, size):
            raise self._error(f"was asked for batches of {size}, but makes {loader.batch_size}")
        if loader.batch_size:  # A smaller batch would count as a whole one.
            vars(loader)["drop_last"] = loader.batch_sampler.drop_last = True
        added = (settings.workers or 0) > max(loader.num_workers, 1)
        self._may_repeat = added and isinstance(loader.dataset, data.IterableDataset)
        if settings.workers is not None:
            loader.num_workers, loader.prefetch_factor = settings.workers, settings.prefetch
            loader.timeout = loader.timeout if settings.workers else 0
        if loader.num_workers and loader.multiprocessing_context is None:
            loader.multiprocessing_context = "fork"
        return loader

    def _shared_sampler(self) -> Any:
        """Give each rank its share of the samples, unless the user's own sampler chooses them."""
        batches = self._loader.batch_sampler
        sampler: Any = self._loader.sampler if batches is None else batches
        sampler = getattr(sampler, "sampler", sampler)
        shuffles = type(sampler) is data.RandomSampler
        plain = batches is not None and (shuffles or type(sampler) is data.SequentialSampler)
        if plain and ranks.count() > 1:
            sampler = batches.sampler = data.DistributedSampler(
                sampler.data_source, shuffle=shuffles, seed=self._settings.seed, drop_last=True
            )
        return sampler

    def _epoch_length(self) -> int:
        settings = self._settings
        lengths, parts = list(filter(None, [settings.epoch_limit(True)])), settings.accumulation
        with suppress(TypeError):  # A stream has no length.
            lengths.append(max(len(self._loader) // parts, 1) * parts)
        if settings.epochs and not lengths:
            raise self._error("gives data of no known length, so an epoch needs `epoch_steps`")
        return int(ranks.highest(np.array([min(lengths, default=2 * parts)]))[0])

    def _one_pass(self, lap: int) -> Iterator[tuple[Any, Any]]:
        size, given = self._settings.batch_size, 0
        with self.function.blamed(), self._watched():
            if hasattr(self._sampler, "set_epoch"):
                self._sampler.set_epoch(lap)
            batches = iter(self._loader)
        if self._may_repeat:
            batches = self._unrepeated(batches)
        while (batch := self._next(batches)) is not _END:
            inputs, labels = self._split(batch)
            if self._loader.batch_size or _holds((inputs, labels), size):
                given += 1
                yield self._for_model(*self._arguments(inputs, labels))
            elif self._next(batches) is not _END:  # Only the last may be smaller.
                raise self._error(
                    f"gave a batch of the shapes {shapes_of(inputs)}: none has an axis of {size}, "
                    "so the throughput would be wrong"
                )
        if not given:
            again = " when its loader was started again" * (lap > 0)
            raise self._error(f"gave no whole batch of {size} samples{again}")

    def _unrepeated(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Refuse a stream that each of our workers reads whole. They take turns, batch by batch."""
        first = [x for _ in range(2) if (x := self._next(batches)) is not _END]
        tensors = [list(filter(torch.is_tensor, pytree.tree_leaves(x))) for x in first]
        if len(first) == 2 and tensors[0] and all(map(torch.equal, *tensors)):
            raise self._error(
                "gives every worker the same samples; split the IterableDataset by "
                "torch.utils.data.get_worker_info(), or set `workers` to 0 or 1"
            )
        self._may_repeat = False
        return chain(first, batches)

    def _next(self, batches: Iterator[Any]) -> Any:
        with self.function.blamed("failed to give a batch"), self._watched():
            return next(batches, _END)

    def _split(self, batch: Any) -> tuple[Any, Any]:
        match batch:
            case Mapping():
                key = next((key for key in _LABEL_KEYS if key in batch), None)
                return {k: v for k, v in batch.items() if k != key}, batch[key] if key else None
            case (inputs, labels):
                return dict(inputs) if isinstance(inputs, Mapping) else inputs, labels
            case (inputs,):
                return inputs, None
            case torch.Tensor():
                return batch, None
        raise self._error(
            f"gave a {type(batch).__name__} of the shapes {shapes_of(batch)}; a batch must be "
            "(inputs, labels), or a dict of keyword arguments"
        )

    def _arguments(self, inputs: Any, labels: Any) -> tuple[Any, Any]:
        """Return the model's arguments, as a tuple or a dict, and the labels, on the device."""
        inputs = self._placed(inputs, self._settings.memory_format)
        labels, names = self._placed(labels, "contiguous"), self._parameters
        # A `forward(**batch)` names nothing, and is given all of the batch.
        taken = names or ["labels"] * isinstance(inputs, dict)
        wanted = [name for name in _LABEL_PARAMETERS if name in taken]
        passed = {wanted[0]: labels} if wanted and labels is not None else {}
        passed = {} if self._settings.loss else passed
        names = [name for name in names if name not in passed]
        if isinstance(inputs, tuple | list) and len(names) == 1 and (passed or len(inputs) > 1):
            inputs = (list(inputs),)  # As a detector takes its images.
        positional, named = as_arguments(self._model, inputs)
        if passed or named:
            return dict(zip(names, positional, strict=False)) | passed | named, labels
        return positional, labels

    def _for_model(self, inputs: Any, labels: Any) -> tuple[Any, Any]:
        if not self._language:
            return inputs, labels
        with self.function.blamed("must give `input_ids`, and any labels in the same shape"):
            return language.labelled(inputs, labels)

    def _placed(self, value: Any, memory_format: str) -> Any:
        def place(tensor: torch.Tensor) -> torch.Tensor:
            moved = (tensor.to(self._device.place, non_blocking=True),)
            precision = self._settings.precision
            return place_inputs(moved, precision, memory_format, self._device, copy=False)[0]

        return pytree.tree_map_only(torch.Tensor, place, value)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """End a wait that hangs. Alarms are counted, since a stop by Ctrl-Z then adds only one."""
        if threading.current_thread() is not threading.main_thread():  # Ray's gets no signal.
            yield
            return
        alarms = count(1)

        def ring(_: int, frame: FrameType | None) -> None:
            if next(alarms) >= _ALARMS:
                own = [x for x in traceback.extract_stack(frame) if is_users(x.filename)]
                line = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
                raise LoaderHung(
                    f"{self.function.name} hung{line}, and gave no batch in {self._patience:g} s; "
                    "raise `hang_timeout` if it is only slow"
                )

        earlier = signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, *[self._patience / _ALARMS] * 2)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, earlier)

    def _error(self, problem: str) -> TargetError:
        return TargetError(f"{self.function.name} {problem}")


def shapes_of(value: Any) -> list[list[int]]:
    return [list(x.shape) for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]


def input_shapes(inputs: Any, labels: Any) -> list[list[int]]:
    """Labels that the model takes are left out: a detector's work is the same for any boxes."""
    values = inputs.values() if isinstance(inputs, dict) else inputs
    return shapes_of([value for value in values if value is not labels])


def _holds(batch: tuple[Any, Any], size: int) -> bool:
    """Tell whether a batch has this many samples, in a list or on a leading axis."""
    listed = any(isinstance(part, tuple | list) and len(part) == size for part in batch)
    return listed or any(size in shape[:2] for shape in shapes_of(batch))


def _recording(model_folder: Path, collate: Callable[[Any], Any], samples: Any) -> Any:
    batch = collate(samples)
    record_imports(model_folder)
    return batch
