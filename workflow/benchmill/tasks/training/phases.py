"""Split an update's time into phases, without ever waiting for the device."""

import time
from collections import Counter
from typing import Literal

import torch

from benchmill.machine.device import Device
from benchmill.timing.loop import Stopwatch

Phase = Literal["data", "forward", "backward", "communication", "optimizer"]


class _HostStopwatch:
    def start(self) -> None:
        self._start = time.perf_counter_ns()

    def stop(self) -> None:
        self._stop = time.perf_counter_ns()

    def elapsed_ns(self) -> int:
        return self._stop - self._start


class Phases:
    """A GPU's phases are timed by events in its stream. Work that overlaps them is not counted."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._stopwatches: list[Stopwatch] = []
        self._spans: list[Phase] = []
        self._current: Phase | None = None

    def start(self, phase: Phase) -> None:
        if len(self._spans) == len(self._stopwatches):
            self._stopwatches.append(self._device.stopwatch() or _HostStopwatch())
        self._stopwatches[len(self._spans)].start()
        self._spans.append(phase)
        self._current = phase

    @torch.compiler.disable
    def enter(self, phase: Phase) -> None:
        """Go on to another phase. Outside an update, as in validation, this does nothing."""
        if self._current not in (None, phase):
            self.stop()
            self.start(phase)

    def stop(self) -> None:
        self._stopwatches[len(self._spans) - 1].stop()
        self._current = None

    def enter_at_gradient(self, value: object, phase: Phase) -> None:
        """Enter the phase when the backward pass reaches the first tensor in `value`."""
        leaves = torch.utils._pytree.tree_leaves(value)
        tensors = (x for x in leaves if isinstance(x, torch.Tensor) and x.grad_fn)
        if (tensor := next(tensors, None)) is not None:
            tensor.register_hook(lambda _: self.enter(phase))

    def enter_after_backward(self, loss: torch.Tensor, phase: Phase) -> None:
        """DDP and FSDP wait for their collectives in callbacks that are queued after this one."""
        engine = torch.autograd.Variable._execution_engine
        loss.register_hook(lambda _: engine.queue_callback(lambda: self.enter(phase)))

    def take(self) -> Counter[str]:
        """Return the nanoseconds of each phase since the last call. The device must be idle."""
        times: Counter[str] = Counter()
        for phase, stopwatch in zip(self._spans, self._stopwatches, strict=False):
            times[phase] += stopwatch.elapsed_ns()
        self._spans.clear()
        return times
