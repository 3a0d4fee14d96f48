"""What every runtime is given, and what it gives back."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from benchmill.machine.device import Device
from benchmill.models.store import Facts
from benchmill.models.tensors import Tensors
from benchmill.results.samples import Findings
from benchmill.results.status import Skipped
from benchmill.runtimes.registry import RUNTIMES, best_memory_format
from benchmill.spec.jobs import MeasureJob

T = TypeVar("T")


class RunOptions(NamedTuple):
    """The keys of an inference target that a runtime reads."""

    precision: str = "fp32"
    batch_size: int = 1
    memory_format: str = "contiguous"
    optimization: str = "all"
    compile: bool = False
    cuda_graph: bool = False
    deterministic: bool = False
    float_layers: tuple[str, ...] = ()
    streams: int = 1

    @classmethod
    def of(cls, job: MeasureJob) -> "RunOptions":
        """Return the target's keys. `open_at_best` resolves those that are `auto`."""
        return cls(**job.target.settings.model_dump(include=set(cls._fields)))


@dataclass(frozen=True)
class Request:
    job: MeasureJob
    settings: RunOptions
    device: Device
    threads: int
    """Those of this session, which has one stream's share."""
    inputs: Tensors
    """One batch in fp32 on the CPU."""
    outputs: Tensors
    """The reference for it."""
    facts: Facts
    shapes_vary: bool = False
    """The shape of an output depends on the input's values."""
    any_shape: bool = False
    """The session's `run_on` will be given other shapes than those of `inputs`."""

    @property
    def flops(self) -> float:
        """The FLOPs of one call; zero if they are unknown."""
        return self.facts.flops * self.settings.batch_size


class Session(Protocol):
    """A model that is ready to run. It copies nothing in or out: the task does, for all alike.

    Each stream has a session, which is opened and run on the stream's own thread. They are opened
    in turn, the later ones by the first's `another(request)` if it has that, to share its weights.
    If it has `profile(calls)`, that returns the mean time of each kernel, and only `inspect` is
    called afterwards.
    If it has `mode`, a timed loop enters `mode()` once around all of its calls.
    If its module's `takes_any_shape(settings)` is true, it has `run_on(inputs)`, for tensors on the
    CPU, and `another` may be asked for another length.
    One that quantizes the PyTorch model says in `calibrated` whether it used samples for that.
    """

    inputs: Tensors
    """Buffers on the device, in the runtime's own type and layout, which `run` reads."""

    def run(self) -> Any:
        """Queue one call on the device's stream. Returns tensors on the device, however nested."""

    def inspect(self) -> Findings:
        """Say what really ran. The session is not used afterwards."""


def open_at_best(
    request: Request, open_session: Callable[[Request], Session]
) -> tuple[Request, Session, Findings]:
    """Open a session with each `auto` resolved. The findings say which values applied."""
    job, options = request.job, request.settings
    runtime, findings = job.target.settings.columns()["runtime"], Findings()
    if options.memory_format == "auto":
        convnet = request.facts.channels_last
        best = best_memory_format(runtime, options.precision, job.device, convnet)
        options = options._replace(memory_format=best)
        if "memory_format" in RUNTIMES[runtime].keys:
            findings.applied["memory_format"] = best
    if str(options.cuda_graph) == "auto":
        findings.applied["cuda_graph"] = job.device == "cuda" and not request.shapes_vary

    def resolved() -> Request:
        return replace(request, settings=options._replace(**findings.applied))

    session = with_graph_if_possible(lambda: open_session(resolved()), findings)
    return resolved(), session, findings


def with_graph_if_possible(load: Callable[[], T], findings: Findings) -> T:
    """Load again without a CUDA graph, if `auto` chose one and it is refused.

    `load` reads the choice from `findings.applied`.
    """
    try:
        return load()
    except Exception as error:  # Each runtime refuses a capture with an error of its own.
        if not findings.applied.get("cuda_graph") or isinstance(error, Skipped):
            raise
        cause = str(error).strip().partition("\n")[0]
    gc.collect()  # Or the first copy of the model would stay on the GPU, and in `peak_memory`.
    findings.applied["cuda_graph"] = False
    findings.notes.append(f"it runs without a CUDA graph: {cause}")
    return load()


def buffer_like(tensor: torch.Tensor, dtype: torch.dtype, device: Device) -> torch.Tensor:
    """A contiguous copy. Runtimes take bare addresses, and would misread any other layout."""
    if tensor.numel() == 0:  # Such as an empty cache. It needs an address too.
        return torch.empty(1, dtype=dtype, device=device.place)[:0].view(tensor.shape)
    return tensor.to(device.place, dtype, copy=True, memory_format=torch.contiguous_format)


def address_of(buffer: torch.Tensor) -> int:
    """Return where a buffer starts. `data_ptr` is null for an empty one, which runtimes refuse."""
    return buffer.data_ptr() or buffer.untyped_storage().data_ptr()
