"""The parts of a training recipe: optimizer, schedule, mixup and loss."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from benchmill.models.tensors import Tensors
from benchmill.tasks.training.spec import TrainingSettings

_STEP_EPOCHS = (30, 60, 80)
_WEIGHT_DECAY = {"sgd": 1e-4, "rmsprop": 1e-4, "adamw": 1e-2}
# AdamW's usual 1e-8 is zero in fp16, and so are most squared gradients: the update would be 0/0.
_HALF_EPSILON = 1e-4


def make_optimizer(
    module: nn.Module, recipe: TrainingSettings, usual: str
) -> torch.optim.Optimizer:
    """`usual` is the optimizer of the model's family."""
    kind = recipe.optimizer or usual
    norms = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    spared = set() if recipe.bn_weight_decay else {id(p) for n in norms for p in n.parameters()}
    decay = _WEIGHT_DECAY[kind] if recipe.weight_decay is None else recipe.weight_decay
    groups: list[dict[str, Any]] = [
        {"params": [p for p in module.parameters() if id(p) not in spared], "weight_decay": decay},
        {"params": [p for p in module.parameters() if id(p) in spared], "weight_decay": 0.0},
    ]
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


def loss_of(outputs: Tensors, labels: torch.Tensor, smoothing: float) -> torch.Tensor:
    """Cross-entropy, of auxiliary heads too. An output that is no set of scores is pulled to 0."""
    first = outputs[0]
    if first.ndim not in (2, 3):
        return first.float().square().mean()
    loss = functional.cross_entropy(scores_of(first), labels, label_smoothing=smoothing)
    for other in outputs[1:]:
        if other.shape == first.shape and other.requires_grad:
            loss = loss + loss_of((other,), labels, smoothing)
    return loss
