"""Make a smoke run of a 16-bit model quick on a CPU that has no arithmetic for it.

There torch multiplies in a plain loop, and one training step of a large network takes minutes.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmill.machine import host
from benchmill.runtimes.registry import RUNTIMES
from benchmill.spec.jobs import MeasureJob

_HALVES = (torch.float16, torch.bfloat16)
_MATMULS = {
    getattr(torch.ops.aten, name).default
    for name in (
        "mm", "addmm", "bmm", "baddbmm", "matmul", "linear", "convolution", "convolution_backward",
        "conv2d", "conv3d",
    )
}  # fmt: skip


class UpcastMatmuls(TorchDispatchMode):
    """Matmuls sum in fp32 and round once, as a GPU's do, so that overflows still show."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _MATMULS or (half := args[0].dtype) not in _HALVES:
            return func(*args, **(kwargs or {}))
        result = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **(kwargs or {}))
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(half), result)


def upcast_if_smoke(job: MeasureJob) -> None:
    """Compute 16-bit matmuls in fp32 from now on, if this smoke run would emulate them."""
    settings: Any = job.target.settings
    eager = RUNTIMES[settings.columns()["runtime"]].takes == "module" and not settings.compile
    imitated = job.device == "cpu" and not host.cpu_computes_in(settings.precision)
    if job.target.smoke and eager and imitated:
        UpcastMatmuls().__enter__()
