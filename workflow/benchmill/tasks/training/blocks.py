"""A model's repeated blocks, which are the units of checkpointing, sharding and adapters."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from benchmill.models.tracing import is_users

_LISTS = (nn.ModuleList, nn.Sequential)


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the members of the outermost lists that have weights, by name.

    Where a model has such members with layers inside, single layers are no blocks.
    """
    members = dict(_members(model, ""))
    compound = {name: x for name, x in members.items() if _has_layers(x)}
    return compound or members


def recompute(block: nn.Module) -> None:
    """Checkpoint inside the block's hooks, so that FSDP's run once, and its names stay."""
    norms = [layer for layer in block.modules() if isinstance(layer, _BatchNorm)]
    block.forward = partial(_checkpointed, block.forward, norms)


def cut_depth(model: nn.Module, kept: int) -> None:
    """Shorten each list of equal blocks. A user's own code may count on its length, and is left."""
    for parent in list(model.modules()):
        if is_users(getattr(sys.modules.get(type(parent).__module__), "__file__", None) or ""):
            continue
        for stack in parent.children():
            if isinstance(stack, _LISTS) and len(stack) > kept and _has_layers(stack[-1]):
                shapes = {tuple(x.shape for x in block.parameters()) for block in stack[1:]}
                if len(shapes) == 1:
                    del stack[kept:]


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(layer, _BatchNorm) for layer in model.modules())


def _members(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        is_list = isinstance(child, _LISTS) and any(map(_has_layers, child.children()))
        callable_ = not isinstance(child, nn.ModuleList | nn.ParameterList | nn.ParameterDict)
        if isinstance(module, _LISTS) and callable_ and _has_weights(child) and not is_list:
            yield prefix + name, child
        else:
            yield from _members(child, f"{prefix}{name}.")


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _has_layers(module: nn.Module) -> bool:
    return any(map(_has_weights, module.children()))


def _checkpointed(
    forward: Callable[..., Any], norms: list[_BatchNorm], /, *args: Any, **kwargs: Any
) -> Any:
    # Lists are copied, since a caller may add to one before the block runs again.
    positional, named = pytree.tree_map(lambda leaf: leaf, (args, kwargs))
    options: dict[str, Any] = {}
    if norms and not torch.compiler.is_compiling():  # A compiler repeats no write to a buffer.
        options["context_fn"] = lambda: (nullcontext(), _spare_statistics(norms))
    return checkpoint(partial(forward, **named), *positional, use_reentrant=False, **options)


@contextmanager
def _spare_statistics(norms: list[_BatchNorm]) -> Iterator[None]:
    """Give the second pass copies of the running statistics, so that a batch counts once."""
    kept = [(norm, name, x) for norm in norms for name, x in norm.named_buffers(recurse=False)]
    for norm, name, buffer in kept:
        setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for norm, name, buffer in kept:
            setattr(norm, name, buffer)
