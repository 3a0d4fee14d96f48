"""Make CPU tensors take the paths by which a GPU keeps other tensors for its backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import _pytree as pytree

aten = torch.ops.aten

# Autocast runs these in fp32 on a GPU, and not on a CPU (ATen/autocast_mode.h).
FP32_ON_GPU = (
    "cosine_similarity", "cumsum", "exp", "group_norm", "layer_norm", "log", "log1p",
    "log_softmax.int", "logsumexp", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "reciprocal",
    "rms_norm", "rsqrt", "softmax.int", "softplus", "sum", "sum.dim_IntList",
    "upsample_bicubic2d", "upsample_bilinear2d", "upsample_linear1d", "upsample_nearest1d",
    "upsample_nearest2d", "upsample_nearest3d", "upsample_trilinear3d",
)  # fmt: skip


@contextmanager
def gpu_kernels() -> Iterator[None]:
    """They are replaced in the dispatcher, so that checkpointing's second pass has them too."""
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        # An optimizer then updates all weights at once, with temporaries for all of them.
        patch("torch.optim.optimizer._get_foreach_kernels_supported_devices", lambda: ["cpu"]),
    ):
        library.impl("dropout", _dropout, "AutogradCPU")
        library.impl("scaled_dot_product_attention", _attention, "AutogradCPU")
        for name in FP32_ON_GPU:
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(aten, packet), overload or "default")
            library.impl(name, partial(_in_fp32, operator), "AutocastCPU")
        yield


def _dropout(x: torch.Tensor, share: float, train: bool) -> torch.Tensor:
    """A GPU keeps a mask of bytes, and a CPU one of floats."""
    return aten.native_dropout(x, share, True)[0] if train and share else x


def _attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    """A GPU's fused kernels do dropout too. With it, a CPU keeps the whole matrix of scores."""
    without_dropout = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
    return aten.scaled_dot_product_attention.default.decompose(*without_dropout, **kwargs)


def _in_fp32(operator: Any, *args: Any, **kwargs: Any) -> Any:
    def widened(x: torch.Tensor) -> torch.Tensor:
        return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x

    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU)):
        return operator(*pytree.tree_map_only(torch.Tensor, widened, args), **kwargs)
