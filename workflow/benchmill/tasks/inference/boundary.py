"""Feed a session its inputs in turn, with the copies inside or outside the timed call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from benchmill.machine.device import Device
from benchmill.models.tensors import Tensors, flatten
from benchmill.runtimes.session import Session
from benchmill.timing.loop import Stopwatch


@dataclass(frozen=True)
class _Inner:
    """A stopwatch that the call itself starts and stops. The loop only reads it."""

    elapsed_ns: Callable[[], int]

    def start(self) -> None:
        pass

    def stop(self) -> None:
        pass


class Feeder:
    """The same copies for every runtime, so that none is timed with work that another is spared."""

    def __init__(
        self,
        session: Session,
        batches: Sequence[Tensors],
        boundary: str,
        device: Device,
        *,
        pinned: bool = True,
        model_clock: bool = False,
        shapes_vary: bool = False,
    ) -> None:
        self._session, self._device = session, device
        self._resident, self._pinned = boundary == "device", pinned
        self._shapes_vary = shapes_vary
        self._inner = device.stopwatch() if model_clock else None
        self.stopwatch: Stopwatch | None = _Inner(self._inner.elapsed_ns) if self._inner else None
        """To be used in place of the device's own."""
        self._batches = [self.convert(batch) for batch in batches]
        self._current: Tensors = ()
        self._on_host: Tensors = ()
        self._latest: Any = None
        self.number = -1
        """Which batch the latest call was given."""
        calls = {"device": self._run, "input": self._copy_and_run, "host": self._round_trip}
        self.call: Callable[[], object] = calls["host" if boundary == "raw" else boundary]

    def convert(self, batch: Tensors) -> Tensors:
        """Give a batch the session's types and layout, on the side of the boundary it starts on."""
        where = self._device.place if self._resident else "cpu"
        pairs = zip(self._session.inputs, batch, strict=True)
        converted = tuple(torch.empty_like(buffer, device=where).copy_(x) for buffer, x in pairs)
        return converted if self._resident else tuple(map(self._hold, converted))

    def stage(self, batch: Tensors | None = None) -> None:
        """Make `batch`, or else the next of our own, the input of the next call."""
        if batch is None:
            self.number = (self.number + 1) % len(self._batches)
            batch = self._batches[self.number]
        self._current = batch
        if self._resident:
            self._copy_in()

    def outputs(self) -> Tensors:
        return flatten(self._latest)

    def _hold(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._device.on_host(tensor) if self._pinned else tensor

    @cached_property
    def _views(self) -> dict[int, list[tuple[memoryview, memoryview]]]:
        """The bytes to copy for each of our own batches, by its `id`, where no copy is timed.

        Torch's own copy would slow the next call of a small model by microseconds.
        """
        inputs = self._session.inputs
        pairs = zip(inputs, self._batches[0], strict=True)
        if not (self._resident and all(x.is_cpu and x.stride() == y.stride() for x, y in pairs)):
            return {}
        return {
            id(batch): [(_bytes(x), _bytes(y)) for x, y in zip(inputs, batch, strict=True)]
            for batch in self._batches
        }

    def _copy_in(self) -> None:
        if views := self._views.get(id(self._current)):
            for into, source in views:
                into[:] = source
            return
        for buffer, tensor in zip(self._session.inputs, self._current, strict=True):
            buffer.copy_(tensor, non_blocking=True)

    def _run(self) -> None:
        self._latest = self._session.run()

    def _copy_and_run(self) -> None:
        self._copy_in()
        if self._inner:
            self._inner.start()
        self._latest = self._session.run()
        if self._inner:
            self._inner.stop()

    def _round_trip(self) -> None:
        self._copy_and_run()
        outputs = self.outputs()
        if self._shapes_vary or not self._on_host:
            with torch.inference_mode(False):  # Or no call outside that mode could fill them.
                empty = (torch.empty_like(output, device="cpu") for output in outputs)
                self._on_host = tuple(map(self._hold, empty))
        for buffer, output in zip(self._on_host, outputs, strict=True):
            buffer.copy_(output, non_blocking=True)
        self._latest = self._on_host


def _bytes(dense: torch.Tensor) -> memoryview:
    return dense.detach().as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data
