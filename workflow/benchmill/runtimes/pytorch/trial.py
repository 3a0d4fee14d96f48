"""Show that PyTorch works on this machine."""

import torch
import torchvision  # noqa: F401  It fails to load beside a torch of another build.

from benchmill.runtimes.trial import INPUT_SHAPE, WEIGHT_SHAPE


def convolve(device: str) -> torch.Tensor:
    x, weights = (torch.ones(shape, device=device) for shape in (INPUT_SHAPE, WEIGHT_SHAPE))
    return torch.nn.functional.conv2d(x, weights)
