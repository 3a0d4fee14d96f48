"""The parts of a training recipe: optimizer, schedule, mixup and loss."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from benchmill.models.tensors import Tensors
from benchmill.results.status import TargetError
from benchmill.spec.values import FunctionPath
from benchmill.tasks.training.own import OwnFunction, unwrapped
from benchmill.tasks.training.spec import TrainingSettings

_STEP_EPOCHS = (30, 60, 80)
_WEIGHT_DECAY = {"sgd": 1e-4, "rmsprop": 1e-4, "adamw": 1e-2}
# AdamW's usual 1e-8 is zero in fp16, and so are most squared gradients: the update would be 0/0.
_HALF_EPSILON = 1e-4
_KEPT_TARGETS = 32


def make_optimizer(
    module: nn.Module, recipe: TrainingSettings, usual: str, sparse: Sequence[str] = ()
) -> torch.optim.Optimizer:
    """`usual` is the optimizer of the model's family. `sparse` are as in `StepFacts`."""
    if isinstance(recipe.optimizer, FunctionPath):
        return _own_optimizer(OwnFunction("optimizer", recipe.optimizer), unwrapped(module))
    kind = recipe.optimizer or usual
    if sparse and kind != "sgd":
        raise TargetError(
            f"{kind} cannot train {sparse[0]}, whose gradient is sparse; set `optimizer` to sgd, "
            "or to a function of your own"
        )
    dense = [p for name, p in module.named_parameters() if name not in sparse]
    norms = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    spared = set() if recipe.bn_weight_decay else {id(p) for n in norms for p in n.parameters()}
    decay = _WEIGHT_DECAY[kind] if recipe.weight_decay is None else recipe.weight_decay
    groups: list[dict[str, Any]] = [
        {"params": [p for p in dense if id(p) not in spared], "weight_decay": decay},
        {"params": [p for p in dense if id(p) in spared], "weight_decay": 0.0},
    ]
    if sparse:  # Decay would touch all rows, and momentum more of them with each update.
        plain = {"weight_decay": 0.0, "momentum": 0.0, "nesterov": False}
        groups.append({"params": list(map(module.get_parameter, sparse)), **plain})
    if kind == "adamw":
        epsilon = _HALF_EPSILON if recipe.precision == "fp16" else 1e-8
        return torch.optim.AdamW(
            groups, recipe.lr, eps=epsilon, fused=recipe.fused_optimizer or None
        )
    if kind == "rmsprop":
        alpha, epsilon = recipe.rmsprop_alpha, recipe.rmsprop_eps
        return torch.optim.RMSprop(groups, recipe.lr, alpha, epsilon, momentum=recipe.momentum)
    nesterov = recipe.nesterov and recipe.momentum > 0
    return torch.optim.SGD(groups, recipe.lr, recipe.momentum, nesterov=nesterov)


def _own_optimizer(function: OwnFunction, model: nn.Module) -> torch.optim.Optimizer:
    with function.blamed():
        optimizer = function.call(model)
    if not isinstance(optimizer, torch.optim.Optimizer):
        kind = type(optimizer).__name__
        raise TargetError(f"{function.name} returned a {kind}, not an optimizer")
    return optimizer


def learning_rate(recipe: TrainingSettings, epoch: int) -> float:
    """The rate for a whole epoch, counted from 0."""
    warm, peak = recipe.warmup_epochs, recipe.lr
    if epoch < warm:
        return peak * (epoch + 1) / warm
    done = (epoch - warm) / max((recipe.epochs or 1) - warm, 1)
    match recipe.lr_schedule:
        case "cosine":
            return recipe.end_lr + (peak - recipe.end_lr) * (1 + math.cos(math.pi * done)) / 2
        case "linear":
            return peak * (1 - done)
        case "step":
            return peak * 0.1 ** sum(epoch >= step for step in _STEP_EPOCHS)
        case _:
            return peak


def mix(
    inputs: Tensors, labels: torch.Tensor, alpha: float, classes: int
) -> tuple[Tensors, torch.Tensor]:
    """Blend a batch with a shuffle of itself. The labels become probabilities."""
    share = float(np.random.beta(alpha, alpha))
    order = torch.randperm(len(labels), device=labels.device)
    soft = functional.one_hot(labels, classes).float()
    *mixed, soft = (share * x + (1 - share) * x[order] for x in (*inputs, soft))
    return tuple(mixed), soft


def scores_of(output: torch.Tensor) -> torch.Tensor:
    """A sequence is classified by its last position."""
    return (output[:, -1] if output.ndim == 3 else output).float()


def random_labels(classes: int, batch: int) -> torch.Tensor:
    return torch.randint(max(classes, 1), (batch,))


def loss_of(
    outputs: Tensors, labels: Any, smoothing: float, classes: int, blended: bool = False
) -> torch.Tensor:
    """Sum a loss for each output that has a gradient. `blended` labels are those of `mix`."""
    losses = [
        _output_loss(output, labels, smoothing, classes, blended)
        for output in outputs
        if output.requires_grad and output.numel()
    ]
    if not losses:
        raise TargetError("no trained weight affects an output of the model")
    return sum(losses[1:], losses[0])


def are_numbers(labels: Any) -> bool:
    return isinstance(labels, torch.Tensor) and labels.dtype == torch.int64


def label_loss(
    output: torch.Tensor, labels: Any, smoothing: float, classes: int, blended: bool = False
) -> torch.Tensor | None:
    """Return the loss that an output's labels imply, or None if they do not fit it."""
    if not (isinstance(labels, torch.Tensor) and output.is_floating_point()):
        return None
    cross_entropy = partial(functional.cross_entropy, label_smoothing=smoothing)
    scores = output.ndim in (2, 3) and output.shape[-1] == classes > 1
    of_samples = blended or (are_numbers(labels) and labels.ndim == 1)
    if scores and of_samples and len(labels) == len(output):
        return cross_entropy(scores_of(output), labels)
    if labels.is_floating_point() and labels.shape == output.shape:
        return functional.mse_loss(output.float(), labels.float())
    # Each pixel or each token has a class. Pixels have theirs on the second axis.
    for axis in ((-1, 1) if output.ndim == 3 else (1,)) if output.ndim > 2 else ():
        moved = output.movedim(axis, 1)
        if are_numbers(labels) and labels.shape == moved[:, 0].shape and moved.shape[1] > 1:
            return cross_entropy(moved.float(), labels)
    return None


def _output_loss(
    output: torch.Tensor, labels: Any, smoothing: float, classes: int, blended: bool = False
) -> torch.Tensor:
    if output.ndim == 0:
        return output.float()
    if (loss := label_loss(output, labels, smoothing, classes, blended)) is not None:
        return loss
    values = (torch.view_as_real(output) if output.is_complex() else output).float()
    return functional.mse_loss(values, _random_target(values.shape, values.device))


@lru_cache(maxsize=_KEPT_TARGETS)
def _random_target(shape: torch.Size, place: torch.device) -> torch.Tensor:
    """A constant would give no gradient to an output that is normalised, or starts at zero."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(place)
