"""What a micro-benchmark hands to the runner."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

from benchmill.machine import caches
from benchmill.machine.device import Device
from benchmill.machine.gpus import Gpu
from benchmill.results.samples import Findings
from benchmill.results.status import Skipped
from benchmill.runtimes import torch_modes
from benchmill.runtimes.registry import lacks_precision
from benchmill.timing.loop import nothing

# Data has to be this many times the last cache before most of it comes from memory.
PAST_CACHE = 4


@dataclass(frozen=True)
class Bench:
    """Where the cases run."""

    device: Device
    gpu: Gpu | None
    threads: int
    smoke: bool
    last_cache: int
    """In bytes."""
    burn_in: bool = False
    """Its results are compared bit by bit, between processes and between devices."""

    @classmethod
    def of(cls, device: Device, gpu: Gpu | None, smoke: bool, burn_in: bool = False) -> "Bench":
        if gpu is None:
            last_cache = caches.last_cache_bytes()
        else:
            last_cache = torch.cuda.get_device_properties(gpu.index).L2_cache_size
        return cls(device, gpu, torch.get_num_threads(), smoke, last_cache, burn_in)

    def cache_flags(self, touched_bytes: int) -> list[str]:
        return ["cache-resident"] if touched_bytes < PAST_CACHE * self.last_cache else []

    def compute_in(self, precision: str) -> Findings:
        """Set torch's switches for a precision, and say how they stand."""
        if reason := lacks_precision(precision, "cuda" if self.gpu else "cpu", self.gpu):
            raise Skipped(reason)
        torch_modes.set_switches(precision, self.threads)
        return torch_modes.switches(precision, self.device)


@dataclass(frozen=True)
class Operation:
    call: Callable[[], object]
    work: dict[str, float]
    """What one call does, by metric, such as its FLOPs for `flops`."""
    check: Callable[[], float] | None = None
    """Clears the output, makes one call, and returns the error of its result."""
    limit: float = 0.0
    """The largest error that is valid."""
    output: Callable[[], torch.Tensor] | None = None
    """What the latest call made, if every call makes the same. A burn-in watches it."""
    stage: Callable[[], object] = nothing
    """Runs untimed before each step."""
    synchronize: Callable[[], object] | None = None
    """For work on more than the one device."""
    by_events: bool = False
    """Time it on the device's clock, in place of the host's."""
    findings: Findings = field(default_factory=Findings)
    exact: bool = False
    """Every call gives the same bits, on any GPU of one model. A burn-in then allows no error."""


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[ExitStack], Operation]
    """Allocates, and waits for no other rank. The stack is closed when the case is over."""
    bytes: int = 0
    """The memory that it takes on its device."""
    host_bytes: int = 0


def _no_metrics(call_ns: Mapping[str, float]) -> dict[str, float]:
    return {}


@dataclass(frozen=True)
class Sweep:
    cases: list[Case]
    metrics: Callable[[Mapping[str, float]], dict[str, float]] = _no_metrics
    """What follows from the time of a call in each case."""


def ladder(first: int, last: int, factor: int) -> list[int]:
    sizes = []
    while first <= last:
        sizes.append(first)
        first *= factor
    return sizes
