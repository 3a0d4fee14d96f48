"""The forward pass and its loss, whether the loss and the batch are the user's or ours."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from benchmill.models.tensors import flatten
from benchmill.results.status import TargetError
from benchmill.tasks.training import recipe
from benchmill.tasks.training.own import OwnFunction, described
from benchmill.tasks.training.own_data import shapes_of
from benchmill.tasks.training.spec import TrainingSettings


class Objective:
    def __init__(
        self,
        settings: TrainingSettings,
        classes: int,
        place: torch.device,
        data: OwnFunction | None = None,
    ) -> None:
        self._settings, self._classes, self._data = settings, classes, data
        self.function = OwnFunction("loss", settings.loss) if settings.loss else None
        if self.function and isinstance(self.function.call, torch.nn.Module):
            self.function.call.to(place)

    def outputs(self, forward: Callable[..., Any], inputs: Any) -> Any:
        try:
            return forward(**inputs) if isinstance(inputs, dict) else forward(*inputs)
        except Exception as error:
            if self._data is None:
                raise
            raise TargetError(
                f"{self._settings.model} failed on inputs of the shapes {shapes_of(inputs)[:4]} "
                f"from {self._data.name}: {described(error)}"
            ) from error

    def loss(self, outputs: Any, labels: Any, own_losses: Sequence[int] = ()) -> torch.Tensor:
        """`own_losses` are the positions of the outputs that make the whole loss, if any do."""
        if self.function:
            return self._own_loss(self.function, outputs, labels)
        tensors, smoothing = flatten(outputs), self._settings.label_smoothing
        tensors = tuple(tensors[position] for position in own_losses) or tensors
        if self._data is None:
            return recipe.loss_of(tensors, labels, smoothing, self._classes)
        numbers = torch.is_tensor(labels) and labels.ndim == 1 and labels.dtype == torch.int64
        with self._data.blamed(f"gave labels that do not fit {self._classes} classes"):
            return recipe.loss_of(tensors, labels if numbers else None, smoothing, self._classes)

    def _own_loss(self, function: OwnFunction, outputs: Any, labels: Any) -> torch.Tensor:
        if self._settings.memory_format == "channels_last":  # Many losses call `view`.
            outputs = pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, outputs)
        with function.blamed("failed" if self._data else "failed on class numbers as its labels"):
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
