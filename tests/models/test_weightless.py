"""Skipping large operators must change no shape, and no value that code chooses its path by."""

import resource

import pytest
import torch
import torchvision

from benchmill.models.weightless import Weightless
from benchmill.results.status import TargetError


def described(tensors):
    return [(x.shape, x.stride(), x.dtype) for x in tensors]


def test_outputs_and_gradients_have_the_layout_of_real_ones():
    def run():
        net = torchvision.models.resnet18().to(memory_format=torch.channels_last)
        maps = torch.nn.Sequential(*list(net.children())[:5])(torch.randn(4, 3, 96, 96))
        maps.sum().backward()
        return described([maps, *(p.grad for p in net.layer1.parameters())])

    with Weightless():
        skipped = run()
    assert skipped == run()


def test_a_terabyte_takes_no_memory():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with Weightless():
        layer = torch.nn.Linear(2**19, 2**19)
        layer(torch.randn(2**10, 2**19)).square().mean().backward()
        assert layer.weight.grad.nbytes == 2**40
        assert layer.weight.grad[-1, -1].item() == 0
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**19  # KiB


def test_a_cast_below_autograd_takes_no_memory():
    with Weightless(), torch.inference_mode():  # As inside a tensor subclass, such as fp8's.
        assert torch.zeros(2**20, 2**19).t().contiguous().half().nbytes == 2**40


def test_an_operator_that_would_fill_the_memory_is_refused():
    with Weightless(), pytest.raises(TargetError, match=r"values of a tensor of 2,048\.0 GiB"):
        torch.zeros(2**10, 2**29)[torch.ones(2**10, dtype=torch.bool)]


def test_masks_and_small_tensors_keep_their_values():
    with Weightless():
        mask = torch.ones(512, 2048, dtype=torch.int64)
        assert mask.all()
        mask[0, 7:] = 0
        assert mask.sum().item() == 511 * 2048 + 7
        assert torch.linspace(0, 1, 5)[1].item() == 0.25
        assert torch.randn(512, 2048, 8)[mask.bool()].shape == (511 * 2048 + 7, 8)
