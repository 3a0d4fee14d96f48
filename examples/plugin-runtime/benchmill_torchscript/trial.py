"""Show `benchmill doctor` that the runtime works on this machine."""

import torch

from benchmill.plugin import INPUT_SHAPE, WEIGHT_SHAPE


def convolve(device: str) -> torch.Tensor:
    inputs = torch.ones(INPUT_SHAPE), torch.ones(WEIGHT_SHAPE)
    return torch.jit.trace(lambda x, weights: torch.conv2d(x, weights), inputs)(*inputs)
