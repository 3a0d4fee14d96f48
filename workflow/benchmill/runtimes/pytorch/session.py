"""PyTorch: eager or compiled, with or without a CUDA graph."""

import copy
import importlib
import math
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmill.machine.imports import import_torchao_quietly
from benchmill.models import store
from benchmill.models.tensors import Tensors
from benchmill.results.profile import LayerTime
from benchmill.results.samples import Findings
from benchmill.runtimes import torch_modes
from benchmill.runtimes.pytorch import int8
from benchmill.runtimes.pytorch.profile import time_layers
from benchmill.runtimes.session import Request, RunOptions
from benchmill.runtimes.shares import require_share
from benchmill.spec.jobs import MeasureJob
from benchmill.spec.quantization import EIGHT_BIT

_FUSED_ATTENTION = re.compile(r"aten::_scaled_dot_product_(flash|efficient|cudnn|fused)_.*")


def preload(job: MeasureJob) -> None:
    settings = RunOptions.of(job)
    if settings.precision in EIGHT_BIT:
        import_torchao_quietly()
    if settings.compile:
        importlib.import_module("torch._inductor.compile_fx")
    store.preload(job.model.instance)


def prepare(job: MeasureJob) -> None:
    if (precision := RunOptions.of(job).precision) in EIGHT_BIT and job.device != "cpu":
        facts = store.ensure(job.model)
        require_share(precision, facts.linear_flops / (facts.flops or math.inf), "linear layers")


def takes_any_shape(settings: RunOptions) -> bool:
    return settings.precision not in EIGHT_BIT  # Those are exported at the shapes of their inputs.


class TorchSession:
    def __init__(self, request: Request) -> None:
        settings, device = request.settings, request.device
        self._request = request
        self._quantized = settings.precision in EIGHT_BIT
        self.calibrated = self._quantized and int8.is_static(request)
        self._metrics: dict[str, float] = {}
        floats = int8.float_precision(device) if self._quantized else settings.precision
        self._layout = layout = (floats, settings.memory_format, device)
        self.inputs = torch_modes.place_inputs(request.inputs, *layout)
        module = int8.quantized(request, self.inputs) if self._quantized else self._load()
        self._layouts = Counter() if self._quantized else _conv_layouts(module)
        compiled = settings.compile or self._quantized
        self._forward = torch.compile(module, dynamic=request.any_shape) if compiled else module
        self._eager = None if compiled else module
        self._start(request)

    def another(self, request: Request) -> "TorchSession":
        """Share the module, as the threads of a server do."""
        other = copy.copy(self)
        other.inputs, other._metrics = torch_modes.place_inputs(request.inputs, *self._layout), {}
        other._start(request)
        return other

    def run_on(self, inputs: Tensors) -> Any:
        self.inputs = torch_modes.place_inputs(inputs, *self._layout, copy=False)
        return self.run()

    def _call_on_inputs(self) -> Any:
        return self._forward(*self.inputs)

    def _load(self) -> torch.nn.Module:
        module = store.load_module(self._request.job.model, self._request.settings.batch_size)
        return torch_modes.place_module(module, *self._layout)

    def _start(self, request: Request) -> None:
        settings, device = request.settings, request.device
        torch_modes.set_switches(settings.precision, request.threads, settings.deterministic)
        torch.set_grad_enabled(False)
        call: Callable[[], Any] = partial(self._forward, *self.inputs)
        if request.any_shape:
            call = self._call_on_inputs
        if settings.precision.startswith("amp-"):
            call = torch_modes.autocast(settings.precision, device)(call)
        if self._eager is None:
            self._metrics["compile_time"] = torch_modes.compile_time(request.job, call, device)
        self._uncaptured = call
        self.run = device.capture(call) if settings.cuda_graph else call
        # Compiled code and a replay skip the dispatcher, and torchao's tensors refuse the mode.
        self._in_inference_mode = self._eager is not None and not settings.cuda_graph
        if self._in_inference_mode:
            self._eager_call: Callable[[], Any] = self._first_run
            self.run, self.mode = lambda: self._eager_call(), torch.inference_mode

    def _first_run(self) -> Any:
        """Find out whether the model runs in inference mode. It may take gradients, for one."""
        self._eager_call = self._run_in_inference_mode
        try:
            return self._eager_call()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # Any other fault is raised again below.
            with torch.inference_mode(False):  # The failed call may have cached its tensors.
                self._forward = self._eager = self._load()
                self._start(self._request)
        self._in_inference_mode = False
        self._eager_call = torch.inference_mode(False)(torch.no_grad()(self._uncaptured))
        return self._eager_call()

    def _run_in_inference_mode(self) -> Any:
        """Entering the mode costs more than it saves in a call, so a timed loop holds `mode`."""
        if torch.is_inference_mode_enabled():
            return self._uncaptured()
        with torch.inference_mode():
            return self._uncaptured()

    def _call_uncaptured(self) -> Any:
        return self._uncaptured() if self._request.settings.cuda_graph else self.run()

    def profile(self, calls: int) -> list[LayerTime]:
        on_gpu = self._request.device.place.type != "cpu"
        return time_layers(self._call_uncaptured, self._eager, calls, on_gpu)

    def inspect(self) -> Findings:
        request = self._request
        findings = torch_modes.switches(request.settings.precision, request.device)
        findings |= Findings(metrics=self._metrics)
        findings.evidence["input_types"] = [str(x.dtype) for x in self.inputs]
        findings.evidence["inference_mode"] = self._in_inference_mode
        if self._layouts:
            findings.evidence["conv_layouts"] = self._layouts
        if not (self._quantized or request.facts.attention_layers):
            return findings
        cpu = torch.profiler.ProfilerActivity.CPU  # It sees the launches of GPU kernels too.
        with torch.profiler.profile(activities=[cpu], record_shapes=self._quantized) as profile:
            self._call_uncaptured()
        events = profile.events() or []
        if request.facts.attention_layers:
            fused = [event for event in events if _FUSED_ATTENTION.fullmatch(event.name)]
            findings.evidence["fused_attention"] = len(fused)
        return findings | int8.inspect(events, request) if self._quantized else findings


def _conv_layouts(module: torch.nn.Module) -> Counter[str]:
    """Count the convolutions by their weight's strides. A 1x1 kernel is in both layouts at once."""
    weights = (x for x in module.parameters() if x.ndim in (4, 5))
    known = (x for x in weights if x.shape[1] > 1 and x[0, 0].numel() > 1)
    return Counter("nhwc" if weight.stride(1) == 1 else "nchw" for weight in known)


open_session = TorchSession
