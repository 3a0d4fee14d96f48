"""Load the model, and run one call. benchmill checks the outputs and times the calls."""

from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmill import plugin
from benchmill.plugin import Findings, MeasureJob, Request


class Flat(torch.nn.Module):
    """TorchScript can return only tensors, and tuples of them."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(x for x in tree_leaves(self.model(*inputs)) if torch.is_tensor(x))


@torch.no_grad()
def frozen(request: Request) -> Any:
    """Freezing makes the weights constants, and folds batch norms into convolutions."""
    module = plugin.load_module(request.job.model, request.settings.batch_size)
    return torch.jit.freeze(torch.jit.trace(Flat(module).eval(), request.inputs))


def preload(job: MeasureJob) -> None:
    plugin.preload(job.model.instance)


class FrozenSession:
    def __init__(self, request: Request) -> None:
        torch.set_num_threads(request.threads)
        torch.set_grad_enabled(False)
        self.inputs = tuple(x.clone() for x in request.inputs)
        self.run = partial(frozen(request), *self.inputs)

    def inspect(self) -> Findings:
        return Findings(evidence={"provider": "TorchScript", "threads": torch.get_num_threads()})


open_session = FrozenSession
