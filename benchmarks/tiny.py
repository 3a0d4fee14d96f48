"""A model of a few microseconds."""

import torch


def build(batch_size: int) -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    module = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU())
    return module, (torch.randn(batch_size, 16),)
