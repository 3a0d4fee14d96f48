"""The reference of the gradient check: a plain loop, in eager fp32, on the first rank."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree as pytree

from benchmill.machine import ranks
from benchmill.machine.device import Device
from benchmill.models import store
from benchmill.runtimes.torch_modes import place_module
from benchmill.tasks.training import network, recipe
from benchmill.tasks.training.facts import StepFacts
from benchmill.tasks.training.language import IGNORED
from benchmill.tasks.training.objective import Labelled, Objective
from benchmill.tasks.training.own import OwnFunction
from benchmill.tasks.training.spec import TrainingSettings

Gradients = dict[str, torch.Tensor]

# A language model takes texts a few at a time, since their logits in fp32 are large.
_TOKENS_AT_ONCE = 4096


class PlainStep:
    """All ranks make the same calls. Those with no `module` only hand over their batches."""

    def __init__(
        self,
        settings: TrainingSettings,
        module: nn.Module | None,
        device: Device,
        facts: StepFacts,
        data: OwnFunction | None,
        trained: set[str],
        batches: list[Labelled],
    ) -> None:
        self._module, self._device, self._trained, self._size = (
            module,
            device,
            trained,
            settings.batch_size,
        )
        self._batches = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, batches)
        self.has_ignored_labels = any(_ignores_some(labels) for _, labels in self._batches)
        plain = settings.model_copy(update={"precision": "fp32", "memory_format": "contiguous"})
        self._objective = Objective(plain, facts, device.place, data)
        self._smoothing = settings.label_smoothing
        if module is not None:
            network.draw_weights(module, "", settings.seed, device.place)
            place_module(module, "fp32", "contiguous", device)
            if "optimizer" in settings.functions:  # It may change the model.
                recipe.make_optimizer(module, plain, "")
            module.train()

    def gradients(self, merge: bool = False, noise: float = 0.0, half: bool = False) -> Gradients:
        """`merge` joins batches in pairs. `noise` and `half` change the model for good."""
        batches, module = self._all_batches(), self._module
        if module is None:
            for _ in batches:
                pass
            return {}
        module.zero_grad()
        store.seed_all(bool(noise))  # What randomness is left then counts as noise too.
        if noise:
            _add_noise(module, noise)
        for layer in module.half().modules() if half else ():
            if isinstance(layer, _BatchNorm):
                layer.float()
        total = 0.0
        with self._plain_switches():
            while group := list(islice(batches, 1 + merge)):
                joined = _joined(group, self._size)
                for batch in [joined] if joined else group:
                    total += self._backward(module, batch, len(group) if joined else 1, half)
        return {
            name: torch.zeros(x.shape)
            if x.grad is None
            else x.grad.to_dense().cpu().float() / max(total, 1)
            for name, x in module.named_parameters()
            if name in self._trained
        }

    def _backward(self, module: nn.Module, batch: Labelled, batches: int, half: bool) -> float:
        """Add the gradient of the sum of a batch's losses, and return their number."""

        def placed(tensor: torch.Tensor) -> torch.Tensor:
            narrow = tensor.dtype in (torch.float16, torch.bfloat16) and not half
            dtype = torch.float32 if narrow else tensor.dtype
            return tensor.to(self._device.place, dtype, copy=True).contiguous()

        inputs, labels = pytree.tree_map_only(torch.Tensor, placed, batch)
        objective, model = self._objective, self._objective.model_of(module)
        if objective.language and not objective.function:
            return self._next_tokens(model, inputs, labels)
        count = batches if (counted := objective.counted(labels)) is None else int(counted)
        if count:
            (objective.loss(objective.outputs(model, inputs), labels) * count).backward()
        return count

    def _next_tokens(self, model: nn.Module, inputs: dict[str, Any], labels: torch.Tensor) -> int:
        rows = max(_TOKENS_AT_ONCE // labels.shape[1], 1)
        for some in (slice(start, start + rows) for start in range(0, len(labels), rows)):
            named = {k: x[some] if _has_rows(x, len(labels)) else x for k, x in inputs.items()}
            logits = model(**named, use_cache=False).logits[:, :-1].flatten(0, 1).float()
            functional.cross_entropy(
                logits, labels[some, 1:].flatten(), reduction="sum", label_smoothing=self._smoothing
            ).backward()
        return int((labels[:, 1:] != IGNORED).sum())

    def _all_batches(self) -> Iterator[Labelled]:
        for source in range(ranks.count()):
            box = [self._batches]
            if ranks.count() > 1:
                ranks.advance()
                dist.broadcast_object_list(box, source)
            yield from box[0]

    def _plain_switches(self) -> ExitStack:
        stack = ExitStack()
        if self._device.place.type == "cuda":
            stack.enter_context(_spilling(self._device.place))
            for switches, name in (
                (torch.backends.cuda.matmul, "allow_tf32"),
                (torch.backends.cudnn, "allow_tf32"),
                (torch.backends.cudnn, "benchmark"),
            ):
                stack.callback(setattr, switches, name, getattr(switches, name))
                setattr(switches, name, False)
        return stack


def _spilling(place: torch.device) -> torch.autograd.graph.saved_tensors_hooks:
    """Keep activations on the host once the GPU is half full.

    A batch that fills it in 16 bits, or with checkpointing, would not fit in fp32.
    """
    half = torch.cuda.get_device_properties(place).total_memory // 2

    def pack(tensor: torch.Tensor) -> tuple[torch.device, torch.Tensor]:
        weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        # A copy would lose the padded strides that attention's kernel needs of its mask.
        dense = not tensor.is_sparse and tensor.untyped_storage().nbytes() == tensor.nbytes
        spills = dense and not weight and torch.cuda.memory_allocated(place) > half
        return tensor.device, tensor.detach().cpu() if spills else tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept[1].to(kept[0]))


def _add_noise(module: nn.Module, share: float) -> None:
    """Disturb the weights, and the gradient that each layer receives, as rounding does."""

    def noisy(tensor: torch.Tensor) -> torch.Tensor:
        return tensor * (1 + share * torch.randn_like(tensor))

    def watch(_: nn.Module, __: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.requires_grad and not output.is_sparse:
            output.register_hook(lambda gradient: None if gradient is None else noisy(gradient))

    for parameter in filter(torch.is_floating_point, module.parameters()):
        parameter.data = noisy(parameter.data)
    for layer in module.modules():
        if not (isinstance(layer, torch.jit.ScriptModule) or list(layer.children())):
            layer.register_forward_hook(watch)


def _has_rows(value: Any, count: int) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:1] == (count,)


def _ignores_some(labels: Any) -> bool:
    return recipe.are_numbers(labels) and bool((labels == IGNORED).any())


def _joined(group: list[Labelled], size: int) -> Labelled | None:
    """Return two batches as one, or None if that cannot be done safely."""
    if len(group) < 2:
        return None
    (first, layout), (second, other) = map(pytree.tree_flatten, group)
    if layout != other or not all(x is None or _has_rows(x, size) for x in (*first, *second)):
        return None
    inputs, labels = group[0]
    # Texts can be padded further, where a mask and the labels both say what padding is.
    masked = isinstance(inputs, dict) and "attention_mask" in inputs
    pads = masked and any(_ignores_some(labels) for _, labels in group)
    leaves = []
    for one, two in zip(first, second, strict=True):
        if pads and one is not None and one.ndim == two.ndim == 2:
            fill = IGNORED if one is labels or _ignores_some(one) or _ignores_some(two) else 0
            length = max(one.shape[1], two.shape[1])
            one, two = (functional.pad(x, (0, length - x.shape[1]), value=fill) for x in (one, two))
        if one is not None and one.shape != two.shape:
            return None
        leaves.append(None if one is None else torch.cat([one, two]))
    return pytree.tree_unflatten(leaves, layout)
