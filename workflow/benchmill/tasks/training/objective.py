"""The forward pass and its loss, whether the loss and the batch are the user's or ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from benchmill.models.tensors import flatten
from benchmill.results.status import TargetError
from benchmill.tasks.training import language, recipe
from benchmill.tasks.training.facts import StepFacts
from benchmill.tasks.training.own import OwnFunction, described, unwrapped
from benchmill.tasks.training.own_data import shapes_of
from benchmill.tasks.training.spec import TrainingSettings

Labelled = tuple[Any, Any]
"""The model's arguments, as a tuple or a dict, and the labels."""


class Objective:
    def __init__(
        self,
        settings: TrainingSettings,
        facts: StepFacts,
        place: torch.device,
        data: OwnFunction | None = None,
    ) -> None:
        self._settings, self._facts, self._data = settings, facts, data
        self._next_token_loss = language.next_token_loss
        self.function = OwnFunction("loss", settings.loss) if settings.loss else None
        self.language = facts.language
        if self.function and isinstance(self.function.call, torch.nn.Module):
            self.function.call.to(place)

    def model_of(self, module: torch.nn.Module) -> torch.nn.Module:
        """Return the module whose arguments the batches are."""
        return unwrapped(module) if self._data or self.language else module

    def compile(self, dynamic: bool | None) -> None:
        """Fuse a language model's loss, which otherwise keeps several copies of the logits."""
        if self.language:
            self._next_token_loss = torch.compile(language.next_token_loss, dynamic=dynamic)

    def outputs(self, forward: Callable[..., Any], inputs: Any) -> Any:
        if self.language:
            # We pad on the right, where causal attention needs no mask, and is faster without.
            inputs = (inputs if self._data else {"input_ids": inputs["input_ids"]}) | {
                "use_cache": False
            }
        try:
            return forward(**inputs) if isinstance(inputs, dict) else forward(*inputs)
        except Exception as error:
            if self._data is None or isinstance(error, torch.OutOfMemoryError):
                raise
            raise TargetError(
                f"{self._settings.model} failed on inputs of the shapes {shapes_of(inputs)[:4]} "
                f"from {self._data.name}: {described(error)}"
            ) from error

    def counted(self, labels: Any) -> Any:
        """Return how many tokens the loss is a mean over, or None if it is one over samples."""
        if self.function or not recipe.are_numbers(labels) or labels.ndim < 2:
            return None
        if self.language:
            return language.counted_tokens(labels)
        return (labels != language.IGNORED).sum()

    def loss(self, outputs: Any, labels: Any) -> torch.Tensor:
        facts, smoothing = self._facts, self._settings.label_smoothing
        if self.function:
            return self._own_loss(self.function, outputs, labels)
        if self._data is None and self.language:
            return self._next_token_loss(outputs.logits, labels, smoothing)
        if self._data is None:
            blended = self._settings.mixup > 0 and labels.is_floating_point()
            return recipe.loss_of(self.chosen(outputs), labels, smoothing, facts.classes, blended)
        with self._data.blamed(f"gave labels that do not fit {facts.classes} classes"):
            if self.language:
                return self._next_token_loss(outputs.logits, labels, smoothing)
            return recipe.loss_of(self.chosen(outputs), labels, smoothing, facts.classes)

    def chosen(self, outputs: Any) -> tuple[torch.Tensor, ...]:
        """Return the model's own losses, if they are the whole loss, or else all of its outputs."""
        tensors = flatten(outputs)
        return tuple(tensors[position] for position in self._facts.own_losses) or tensors

    def _own_loss(self, function: OwnFunction, outputs: Any, labels: Any) -> torch.Tensor:
        if self._settings.memory_format == "channels_last":  # Many losses call `view`.
            outputs = pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, outputs)
        ours = "tokens" if self.language else "class numbers"
        with function.blamed("failed" if self._data else f"failed on {ours} as its labels"):
            loss = function.call(outputs, labels)
        if not isinstance(loss, torch.Tensor):
            raise TargetError(f"{function.name} returned a {type(loss).__name__}, not a tensor")
        if loss.numel() != 1:
            raise TargetError(
                f"{function.name} returned the shape {list(loss.shape)}, not a scalar"
            )
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise TargetError(f"{function.name} returned a loss that no trained weight affects")
        return loss.reshape(())
