"""Time by layer, from PyTorch's profiler."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules import module as hooks
from torch.profiler import ProfilerActivity, record_function

from benchmill.models.taps import WHOLE_MODEL
from benchmill.results.profile import LayerTime

_LAYER = "layer "
_BACKWARD = "autograd::engine::evaluate_function: "
# What a training step does outside the layers, by the starts of the profiler's names.
_BESIDE_LAYERS = {
    "(optimizer)": ("Optimizer.",),
    "(data loader)": ("enumerate(DataLoader)",),
    "(communication)": ("c10d::", "nccl:", "FSDP::", "torch.distributed.", "torch::distributed::"),
}
# Gloo's threads work while the layers do, so their time is no part of the sum.
_IN_BACKGROUND = "gloo:"


def time_layers(
    call: Callable[[], Any],
    eager: torch.nn.Module | None,
    calls: int,
    on_gpu: bool,
    trace: Path | None = None,
) -> list[LayerTime]:
    """Compiled code has no modules left, so without `eager` all operators are the model's own."""
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    with (
        torch.profiler.profile(activities=activities) as profile,
        nullcontext() if eager is None else _marked(eager),
    ):
        for _ in range(calls):
            call()
    if trace:
        profile.export_chrome_trace(str(trace))
    totals: dict[tuple[str, str, bool], float] = defaultdict(float)
    # A node of the backward pass has the number of the last forward operator that carried it.
    origins: dict[int, str] = {}
    for event in profile.events() or []:
        if event.device_type.name != "CPU" or event.name.startswith((_LAYER, _IN_BACKGROUND)):
            continue
        lineage = list(_lineage(event))
        layer = _layer_of(lineage, origins)
        backward = any(x.name.startswith(_BACKWARD) for x in lineage)
        if event.sequence_nr >= 0 and not backward:
            origins[event.sequence_nr] = layer
        if any(map(_is_operator, lineage[1:])):  # An operator's time includes its callees.
            continue
        if _is_operator(event):
            operator = event.name.removeprefix("aten::")
            time = event.device_time_total if on_gpu else event.cpu_time_total
        else:
            other = "python" if layer in _BESIDE_LAYERS else "autograd" if backward else event.name
            operator = "generated code" if "compiled" in event.name.lower() else other
            time = event.self_device_time_total if on_gpu else event.self_cpu_time_total
        totals[layer, operator, backward] += time / 1e3 / calls
    return [
        LayerTime(layer=layer, operator=operator, backward=backward, ms=ms)
        for (layer, operator, backward), ms in totals.items()
        if ms > 0
    ]


def _is_operator(event: Any) -> bool:
    return "::" in event.name and not event.name.startswith(_BACKWARD)


def _lineage(event: Any) -> Iterator[Any]:
    """Yield the event, and then its callers."""
    while event:
        yield event
        event = event.cpu_parent


def _layer_of(lineage: Sequence[Any], origins: Mapping[int, str]) -> str:
    for event in lineage:
        if event.name.startswith(_LAYER):
            return event.name.removeprefix(_LAYER)
        if event.name.startswith(_BACKWARD):
            return origins.get(event.sequence_nr, WHOLE_MODEL)
        for name, starts in _BESIDE_LAYERS.items():
            if event.name.startswith(starts):
                return name
    return WHOLE_MODEL


@contextmanager
def _marked(model: torch.nn.Module) -> Iterator[None]:
    """A hook on a module itself would turn off the fast path of torch's transformer layers."""
    names = {id(module): name for name, module in model.named_modules() if name}
    ranges: list[Any] = []

    def enter(module: torch.nn.Module, _: Any) -> None:
        if id(module) in names:
            ranges.append(record_function(_LAYER + names[id(module)]).__enter__())

    def leave(module: torch.nn.Module, *_: Any) -> None:
        if id(module) in names:
            ranges.pop().__exit__(None, None, None)

    with (
        hooks.register_module_forward_pre_hook(enter),
        # Checkpointing ends its second forward pass early, by an exception.
        hooks.register_module_forward_hook(leave, always_call=True),
    ):
        yield
