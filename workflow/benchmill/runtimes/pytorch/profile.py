"""Time by layer, from PyTorch's profiler."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.modules import module as hooks
from torch.profiler import ProfilerActivity, record_function

from benchmill.models.taps import WHOLE_MODEL
from benchmill.results.profile import LayerTime

_LAYER = "layer "


def time_layers(
    call: Callable[[], Any], eager: torch.nn.Module | None, calls: int, on_gpu: bool
) -> list[LayerTime]:
    """Compiled code has no modules left, so without `eager` all operators are the model's own."""
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    with (
        torch.profiler.profile(activities=activities) as profile,
        nullcontext() if eager is None else _marked(eager),
    ):
        for _ in range(calls):
            call()
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for event in profile.events() or []:
        above = list(_ancestors(event))
        inside = any("::" in name for name in above)  # An operator's time includes its callees.
        if event.device_type.name != "CPU" or event.name.startswith(_LAYER) or inside:
            continue
        layers = (name.removeprefix(_LAYER) for name in above if name.startswith(_LAYER))
        if "::" in event.name:
            operator = event.name.removeprefix("aten::")
            time = event.device_time_total if on_gpu else event.cpu_time_total
        else:
            operator = "generated code" if "compiled" in event.name.lower() else event.name
            time = event.self_device_time_total if on_gpu else event.self_cpu_time_total
        totals[next(layers, WHOLE_MODEL), operator] += time / 1e3 / calls
    return [LayerTime(layer=x, operator=y, ms=ms) for (x, y), ms in totals.items() if ms > 0]


def _ancestors(event: Any) -> Iterator[str]:
    while event := event.cpu_parent:
        yield event.name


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

    with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave):
        yield
