"""FSDP2: each rank keeps a share of every weight, and gathers one block's at a time."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils import _pytree as pytree

from benchmill.machine import ranks
from benchmill.tasks.training.blocks import blocks_of
from benchmill.tasks.training.phases import Phases


def shard(
    model: nn.Module,
    place: torch.device,
    load: Callable[[nn.Module, str], None],
    gathered_as: torch.dtype | None,
    phases: Phases,
) -> None:
    """`load` puts a named part on the device. Only one block is ever whole there."""
    ranks.advance()
    mesh = init_device_mesh(place.type, (ranks.count(),))
    # Gradients are averaged in the type of the weights. Autocast casts the inputs where it is safe.
    reduced_as = torch.float32 if gathered_as else None
    policy = MixedPrecisionPolicy(gathered_as, reduced_as, cast_forward_inputs=False)
    owners = Counter(x for _, x in model.named_parameters(remove_duplicate=False))
    # Tied weights must be in one group, which is the root's.
    parts = {
        name: block
        for name, block in blocks_of(model).items()
        if all(owners[x] == 1 for x in block.parameters())
    }
    del owners  # It holds the whole weights.
    for name, part in (parts | {"": model}).items():
        load(part, name)
        _shard_timed(part, phases, mesh=mesh, mp_policy=policy)
    for buffer in model.buffers():  # One that lies in the weights' file keeps all of it mapped.
        buffer.data = buffer.data.clone()


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Gather a tensor, if it is sharded. All ranks must call this."""
    if not isinstance(tensor, DTensor):
        return tensor
    ranks.advance()
    return tensor.full_tensor()


def gathered(state: Any) -> Any:
    """Return a state with whole tensors, in the first rank's host memory. The others keep none."""

    def gather(tensor: DTensor) -> torch.Tensor | None:
        values = whole(tensor)
        return None if ranks.rank() else values.cpu()

    return pytree.tree_map_only(DTensor, gather, state)


def scatter(weights: dict[str, Any], optimizer: dict[str, Any], model: nn.Module) -> None:
    """Replace the whole tensors in two saved states by this rank's shares."""
    sharded = {name: x for name, x in model.state_dict().items() if isinstance(x, DTensor)}
    like = next(iter(sharded.values()))

    def share(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.ndim:
            return tensor
        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)

    weights |= {name: share(weights[name]) for name in sharded}
    optimizer["state"] = pytree.tree_map_only(torch.Tensor, share, optimizer["state"])


def _shard_timed(part: nn.Module, phases: Phases, **options: Any) -> None:
    """Put hooks on both sides of FSDP's own, whose time is then that of communication."""

    def before_gather(_: nn.Module, inputs: Any) -> None:
        phases.enter("communication")
        phases.enter_at_gradient(inputs, "backward")

    def after_gather(_: nn.Module, inputs: Any) -> None:
        phases.enter("forward")
        phases.enter_at_gradient(inputs, "communication")

    part.register_forward_hook(lambda _, __, out: phases.enter_at_gradient(out, "communication"))
    sharded = fully_shard(part, **options)
    part.register_forward_pre_hook(before_gather, prepend=True)
    part.register_forward_pre_hook(after_gather)
    part.register_forward_hook(lambda _, __, out: phases.enter_at_gradient(out, "backward"))
    if options["mesh"].device_type == "cpu":  # gloo has answered a request to average with the sum.
        sharded.set_force_sum_reduction_for_comms(True)
