"""Put a module in the channels_last layout, and find out whether that suits it."""

import torch

from benchmill.models.tensors import Tensors

# A vision transformer's one convolution, which cuts its patches, has less than this.
_MIN_CONVOLUTION_SHARE = 0.03
# An image with no more than this on its last axis has its channels there already.
_MAX_CHANNELS = 4


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim)
    return tensor if layout is None else tensor.to(memory_format=layout)


def convolves_images(inputs: Tensors, convolution_flops: float, flops: float) -> bool:
    """Tell whether a model convolves images or volumes that have their channels first."""
    images = any(x.ndim in (4, 5) and x.shape[-1] > _MAX_CHANNELS for x in inputs)
    return images and convolution_flops > _MIN_CONVOLUTION_SHARE * flops


@torch.no_grad()
def runs_channels_last(module: torch.nn.Module, inputs: Tensors) -> bool:
    """Try one call. It fails where the model calls `view` on a feature map."""
    weights = [(parameter, parameter.data) for parameter in module.parameters()]
    try:
        for parameter, data in weights:
            parameter.data = channels_last(data)
        with torch.random.fork_rng(devices=[]), torch.jit.optimized_execution(False):
            module(*(channels_last(x.clone()) for x in inputs))
    except (RuntimeError, AssertionError, ValueError):
        return False
    finally:
        for parameter, data in weights:
            parameter.data = data
    return True
