"""What `benchmill profile` finds out about an inference target."""

from __future__ import annotations

import json
import math
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from benchmill.models import store
from benchmill.models.taps import ModuleTap, ProgramTap, Tap
from benchmill.results.profile import Profile
from benchmill.runtimes import torch_modes
from benchmill.runtimes.pytorch import int8
from benchmill.runtimes.session import Request
from benchmill.spec.jobs import GRAPH_FILE, JOB_FILE, ExportJob, QuantizeJob, read_job
from benchmill.spec.quantization import EIGHT_BIT
from benchmill.tasks.inference.layer_errors import blame, errors_by_layer
from benchmill.tasks.inference.spec import InferenceSettings

if TYPE_CHECKING:
    from benchmill.tasks.inference.run import Inference

_TIMED_CALLS = 10
# Errors by layer are taken on this many samples: those on which the target is furthest off.
_SAMPLES = 4


def profile_of(task: Inference) -> Profile:
    request, reference = task.request, task.reference
    precision, limit = request.settings.precision, task.limit
    sums = task.check_every_batch()
    error = task.pooled(sums).error
    profile = Profile(times=task.layer_times(_TIMED_CALLS))
    if not profile.times:
        profile.notes.append("This runtime gives no time by layer.")
    state = "within" if error <= limit else "past"
    profile.notes.append(f"The output's error is {error:.3g}, {state} the limit of {limit:g}.")
    if reference.reruns:
        profile.notes.append("The model is random, so its layers cannot be compared with fp32.")
        return profile
    if precision in ("fp32", "tf32"):
        profile.notes += [] if error <= limit else [_fault_in_fp32(task)]
        return profile
    if precision == "bf16" and request.job.graph:
        profile.notes.append("No CPU runs a bf16 graph; a PyTorch target has error by layer.")
        return profile

    errors = [task.comparison.worst([each]).error for each in sums]
    worst_first = sorted(range(len(sums)), key=lambda number: -errors[number])
    size = request.settings.batch_size
    batches = [reference.inputs(number) for number in worst_first[: math.ceil(_SAMPLES / size)]]
    exact, rounded, unclipped = _taps(request)
    profile.errors, reproduced = errors_by_layer(
        exact, rounded, batches, size, task.comparison, request.facts, unclipped
    )
    if error > limit and reproduced <= min(limit, error / 2):
        profile.notes.append(
            f"Layer by layer the model is off by only {reproduced:.3g}, so the error enters in the "
            "export, or in the runtime's own kernels or fusions."
        )
        return profile
    profile.blamed = blame(profile.errors, limit, error > limit)
    if profile.blamed and precision in EIGHT_BIT:
        kept = cast(InferenceSettings, request.job.target.settings).float_layers
        listed = json.dumps([*kept, *profile.blamed], ensure_ascii=False)
        profile.advice = f"To keep those layers in float, set `float_layers: {listed}`."
    elif profile.blamed and error > limit:
        profile.advice = "Rescale their values, or use bf16 or autocast, which have more range."
    return profile


def _taps(request: Request) -> tuple[Tap, Tap, Collection[str]]:
    """Return the exact model, the rounded one, and the tensors which that one clips late."""
    job, settings, device = request.job, request.settings, request.device
    if job.graph:
        from benchmill.graphs.taps import taps_of  # PyTorch targets need no onnx.

        exact, rounded = taps_of(_fp32_graph(request), job.graph, job.scratch)
        return exact, rounded, rounded.unclipped
    quantized = settings.precision in EIGHT_BIT
    if quantized and int8.is_static(request):
        observed, converted = int8.static_pair(request)
        return ProgramTap(observed), ProgramTap(converted), ()
    floats = int8.float_precision(device) if quantized else settings.precision
    place = partial(
        torch_modes.place_inputs, precision=floats, memory_format="contiguous", device=device
    )
    load = partial(store.load_module, job.model, settings.batch_size)
    if quantized:
        module = int8.quantized(request, place(request.inputs))
    else:
        module = torch_modes.place_module(load(), floats, "contiguous", device)
    mode = partial(torch_modes.autocast, settings.precision, device)
    return ModuleTap(load()), ModuleTap(module, place, mode), ()


def _fp32_graph(request: Request) -> Path:
    """Return the graph that a quantized one was made from. For any other, export it now."""
    from benchmill.graphs.export import export

    job = request.job
    assert job.graph
    if (file := job.graph.with_name(JOB_FILE)).exists():
        build = read_job(file)
        if isinstance(build, QuantizeJob) and build.graph.exists():
            return build.graph
    fp32 = ExportJob(folder=job.scratch / "fp32", model=job.model, precision="fp32")
    fp32.scratch.mkdir(parents=True, exist_ok=True)
    export(fp32)
    return fp32.folder / GRAPH_FILE


def _fault_in_fp32(task: Inference) -> str:
    """Tell a wrong export from a wrong runtime, by running the graph with no optimisation."""
    request, reference = task.request, task.reference
    if request.job.graph is None:
        return "Nothing is rounded, so the error enters in the compiler or the device's kernels."
    from benchmill.graphs.taps import taps_of

    plain, _ = taps_of(request.job.graph, request.job.graph, request.job.scratch)
    outputs, _ = plain.run(reference.inputs(0), {}, record=False)
    error = task.comparison.worst([task.sums(outputs, 0)]).error
    if error > task.limit:
        return (
            f"The graph is off by {error:.3g} with no optimisation too, so the error enters in the "
            "export: the model takes another path while it is traced, or an operator is "
            "translated wrongly."
        )
    return "The graph is right with no optimisation, so the error enters in the runtime's kernels."
