"""Check that a set-up computes the gradients of eager fp32 on one rank."""

import gc
import math
from collections.abc import Iterator
from itertools import islice
from statistics import median
from typing import TypeVar

import torch
from torch import nn

from benchmill.machine import ranks
from benchmill.machine.device import Device
from benchmill.models import store
from benchmill.results.samples import Findings
from benchmill.results.status import Invalid
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.training import linears, network, sharding
from benchmill.tasks.training.blocks import blocks_of, cut_depth, has_batch_norm
from benchmill.tasks.training.facts import StepFacts
from benchmill.tasks.training.objective import Labelled
from benchmill.tasks.training.own import OwnFunction
from benchmill.tasks.training.plain_gradients import Gradients, PlainStep
from benchmill.tasks.training.spec import TrainingSettings
from benchmill.tasks.training.step import MIN_LOSS_SCALE, TrainingStep

T = TypeVar("T")

# For each precision: the limit, and the relative noise that stands for its rounding. That of fp32
# is large enough to flip a ReLU wherever rounding might.
LIMITS = {
    "fp32": (1e-3, 2**-13),
    "tf32": (0.05, 2**-10),
    "amp-fp16": (0.05, 2**-10),
    "fp16": (0.05, 2**-10),
    "amp-bf16": (0.2, 2**-7),
    "bf16": (0.2, 2**-7),
    "fp8": (0.5, 2**-5),
}
# A model that magnifies rounding may be off by this many times what that noise does to it.
_SENSITIVITY_MARGIN = 4
# It still keeps the size of its steadiest gradients, which a sum over two ranks doubles.
_MAX_SCALE, _STEADY_PARAMETERS = 1.5, 3
# An error is relative to at least this share of the median parameter's gradient, for each element.
_FLOOR = 0.1
_MAX_PARAMETERS, _KEPT_BLOCKS = 500_000_000, 2
# Two batches on each rank show whether they are accumulated rightly.
_MAX_PARTS = 2
_ZERO_WEIGHT_DEVIATION = 0.01
_ABSENT = torch.zeros(())


def check(
    job: MeasureJob,
    settings: TrainingSettings,
    facts: StepFacts,
    device: Device,
    data: OwnFunction | None,
    batches: Iterator[Labelled],
) -> Findings:
    """Raise `Invalid` if the gradients are wrong. All ranks must call this.

    It works on copies of the model, and leaves the one that is timed as it was.
    """
    parts = min(settings.accumulation, _MAX_PARTS)
    samples = parts * settings.batch_size * ranks.count()
    whole_asked = settings.optimizer_batch_size is not None
    settings = settings.model_copy(update={"optimizer_batch_size": samples})
    own = list(islice(batches, parts))
    depths: list[int] = []
    tested = _tested(
        TrainingStep(settings, _model(job, settings, facts, depths), device, facts, data), own
    )
    gc.collect()  # Hooks tie the step's memory into cycles.
    module = None if ranks.rank() else _model(job, settings, facts, [])
    plain = PlainStep(settings, module, device, facts, data, set(tested), own)
    # A user's loss may depend on how a batch is split, and batch norm rightly does.
    splits = settings.loss or (data and facts.own_losses)
    may_merge = bool(
        splits and module and not has_batch_norm(module) and samples > settings.batch_size
    )
    merge = _agreed(may_merge and (whole_asked or plain.has_ignored_labels))

    expected = plain.gradients(merge=merge)
    errors = _errors(tested, expected)
    worst = max(errors, key=errors.__getitem__, default="")
    error = _agreed(errors.get(worst, 0.0))
    limit = settings.max_gradient_error or LIMITS[settings.precision][0]
    findings = Findings(metrics={"gradient_error": error})
    findings.evidence["gradient_check"] = evidence = {
        "samples": samples,
        "worst": worst,
        "limit": limit,
    }
    if depths:
        evidence["depth"] = "{1} of {0} blocks".format(*depths)
    if error <= limit:
        return findings

    fault = f"the gradient of {worst} is off by {error:.2g} of its size, and the limit is {limit:g}"
    if merge and _agreed(
        max(_errors(tested, plain.gradients()).values(), default=0) <= limit < error
    ):
        fault += (
            "; the loss depends on how an update is split into batches, as a mean of means over "
            "unequal lengths does. Make it a mean over samples, or raise `max_gradient_error`"
        )
    elif not settings.max_gradient_error:
        # Underflow is part of what `fp16` asks for, so there plain fp16 shows what is sound.
        noisy = plain.gradients(merge, LIMITS[settings.precision][1], settings.precision == "fp16")
        sensitivities = _errors(noisy, expected)
        evidence["sensitivity"] = sensitivity = max(sensitivities.values(), default=0.0)
        fault = _unexplained(tested, expected, noisy, errors, sensitivities, limit)
        if error > LIMITS["fp8"][0]:
            findings.notes.append(
                f"rounding alone changes this model's gradients by {sensitivity:.2g}, so little "
                "more than their size could be checked"
            )
    if fault := _agreed(fault):
        raise Invalid(f"against eager fp32 on one rank, {fault}")
    return findings


def _model(
    job: MeasureJob, settings: TrainingSettings, facts: StepFacts, depths: list[int]
) -> nn.Module:
    """Load the same weights each time, with no dropout. `depths` is told of a cut."""
    module = network.load(job, settings.batch_size, mapped=True)
    if facts.parameters > _MAX_PARAMETERS:
        full = len(blocks_of(module))
        cut_depth(module, _KEPT_BLOCKS)
        depths += [full, kept] if (kept := len(blocks_of(module))) < full else []
    linears.adapt(module, settings)
    generator = torch.Generator().manual_seed(settings.seed)
    for parameter in module.parameters():
        # A matrix that starts at zero, as an adapter's does, would hide the gradients before it.
        if parameter.requires_grad and parameter.ndim > 1 and _starts_at_zero(parameter):
            parameter.data.normal_(0, _ZERO_WEIGHT_DEVIATION, generator=generator)
    for layer in module.modules():
        _stop_dropout(layer)
    return module


def _starts_at_zero(parameter: torch.Tensor) -> bool:
    """Most matrices are ruled out by their first row, so their file is not read."""
    return not (parameter.is_meta or parameter[:1].any() or parameter.any())


def _stop_dropout(layer: nn.Module) -> None:
    """Eval mode would also change batch norm, a detector's outputs and cuDNN's LSTM."""
    drops = any(word in type(layer).__name__ for word in ("Dropout", "StochasticDepth"))
    for holder in filter(None, [vars(layer), getattr(vars(layer).get("config"), "__dict__", None)]):
        for name, value in holder.items():
            if isinstance(value, float) and ("drop" in name or (drops and name == "p")):
                holder[name] = 0.0


def _tested(step: TrainingStep, batches: list[Labelled]) -> Gradients:
    """Return the gradients that the optimizer is given. Only the first rank keeps their values."""
    scale = math.inf
    while MIN_LOSS_SCALE <= step.scaler.get_scale() < scale:
        scale = step.scaler.get_scale()
        step.optimizer.zero_grad()
        store.seed_all(0)
        copies = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, batches)
        losses = step.backward(iter(copies))
        step.scaler.unscale_(step.optimizer)
        step.scaler.update()
    if not all(ranks.gather(all(map(torch.isfinite, losses)))):
        raise Invalid("the loss is NaN or infinite")
    trained = {x for group in step.optimizer.param_groups for x in group["params"]}
    found = {}
    for name, parameter in step.module.named_parameters():
        if parameter.requires_grad and parameter in trained:
            gradient = _ABSENT if parameter.grad is None else sharding.whole(parameter.grad)
            found[name] = _ABSENT if ranks.rank() else gradient.cpu()
    return found


def _norm(tensor: torch.Tensor) -> float:
    """Gradients of 1e-20 occur, whose squares need fp64. That is slower."""
    values = tensor.to_dense()
    values = torch.view_as_real(values) if values.is_complex() else values
    norm = float(torch.linalg.vector_norm(values.float()))
    return norm if 1e-12 < norm < 1e12 else float(torch.linalg.vector_norm(values.double()))


def _sizes(expected: Gradients) -> dict[str, float]:
    """Return each gradient's norm, with a floor under those that are nothing but rounding."""
    norms = {name: _norm(x) for name, x in expected.items()}
    roots = {name: math.sqrt(x.numel()) for name, x in expected.items()}
    typical = median([norms[name] / roots[name] for name in norms if norms[name]] or [1.0])
    return {name: max(norms[name], _FLOOR * typical * roots[name]) or 1.0 for name in norms}


def _errors(found: Gradients, expected: Gradients) -> dict[str, float]:
    errors = {
        name: _norm(expected[name] - found[name].to_dense()) / size
        for name, size in _sizes(expected).items()
    }
    absent = (name for name in errors if found[name] is _ABSENT and _norm(expected[name]))
    errors |= dict.fromkeys(absent, 1.0)  # However small it should have been.
    return {name: error if math.isfinite(error) else math.inf for name, error in errors.items()}


def _unexplained(
    tested: Gradients,
    expected: Gradients,
    noisy: Gradients,
    errors: dict[str, float],
    sensitivities: dict[str, float],
    limit: float,
) -> str:
    """Describe what is wrong, beyond what the model makes of a little noise."""
    if not errors:
        return ""
    over = sorted((x for x in errors if errors[x] > limit), key=errors.__getitem__, reverse=True)
    for name in over:
        if not _norm(tested[name]) and _norm(noisy[name]):
            return f"the gradient of {name} is lost"
    steadiest = sorted((x for x in errors if _norm(noisy[x])), key=sensitivities.__getitem__)
    sizes = _sizes(expected)
    sized = [x for x in steadiest if _norm(expected[x]) == sizes[x]][:_STEADY_PARAMETERS]
    scales = [
        median([_norm(tested[x]) / _norm(sound[x]) for x in sized] or [1.0])
        for sound in (expected, noisy)
    ]
    if not any(1 / _MAX_SCALE < scale < _MAX_SCALE for scale in scales):
        return f"the gradients are {scales[0]:.2g} times as large"
    typical = median(sensitivities.values())
    for name in over:
        allowed = limit + _SENSITIVITY_MARGIN * max(sensitivities[name], typical)
        if errors[name] > allowed or math.isinf(errors[name]):
            return (
                f"the gradient of {name} is off by {errors[name]:.2g} of its size, and the limit "
                f"is {allowed:.2g}"
            )
    return ""


def _agreed(value: T) -> T:
    """Only the first rank has the gradients, so its value is that of all."""
    return ranks.gather(value)[0]
