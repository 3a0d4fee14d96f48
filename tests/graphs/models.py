"""Small models with the structure of real ones. Configs name them as factories."""

import torch
from torch import nn
from torch.nn import functional


def resnet(batch):
    """Two identity shortcuts, and three through a convolution."""
    from torchvision.models.resnet import BasicBlock, ResNet

    return ResNet(BasicBlock, [2, 1, 1, 1], 32), (torch.randn(batch, 3, 64, 64),)


def mobilenet(batch):
    from torchvision.models.mobilenetv3 import InvertedResidualConfig, MobileNetV3

    blocks = [
        InvertedResidualConfig(16, 3, 64, 24, False, "RE", 2, 1, 1.0),
        InvertedResidualConfig(24, 5, 96, 24, True, "HS", 1, 1, 1.0),
    ]
    return MobileNetV3(blocks, 64, num_classes=10), (torch.randn(batch, 3, 64, 64),)


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.project = attend, nn.Linear(32, 96)

    def forward(self, x):
        q, k, v = (y.unflatten(2, (2, 16)).transpose(1, 2) for y in self.project(x).chunk(3, 2))
        return self.attend(q, k, v).transpose(1, 2).flatten(2)


def attending(attend):
    return lambda batch: (Attention(attend), (torch.randn(batch, 8, 32),))


def _masked(mask):
    return attending(
        lambda q, k, v: functional.scaled_dot_product_attention(
            q, k, v, mask(torch.arange(8)).expand(q.shape[0], 1, 8, 8)
        )
    )


def _guarded(q, k, v):
    """The first row is wholly masked, by infinities, so its NaN guard has work to do."""
    mask = torch.zeros(8, 8).index_fill(0, torch.tensor([0]), -torch.inf)
    weights = (q @ k.transpose(2, 3) + mask).softmax(-1)
    return torch.where(weights.isnan(), 0.0, weights) @ v


def encoder(batch):
    """torch's own layer, as torchvision's ViT has it."""
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, norm_first=True)
    return layer, (torch.randn(batch, 8, 32),)


class FreeLength(Attention):
    """It leaves the length to `view`, as Whisper does."""

    def forward(self, x):
        parts = self.project(x).chunk(3, 2)
        q, k, v = (y.reshape(x.shape[0], -1, 2, 16).transpose(1, 2) for y in parts)
        return self.attend(q, k, v).transpose(1, 2).flatten(2)


def free_length(batch):
    return FreeLength(functional.scaled_dot_product_attention), (torch.randn(batch, 8, 32),)


idle_mask = _masked(lambda place: place >= 0)
window_mask = _masked(lambda place: (place[:, None] - place).abs() < 2)
causal_mask = _masked(lambda place: place[:, None] >= place)
guarded = attending(_guarded)


def densenet(batch):
    """Its last layers join more than 32 feature maps, as those of DenseNet-169 do."""
    from torchvision.models.densenet import DenseNet

    return DenseNet(2, (35,), 4, 1, num_classes=10), (torch.randn(batch, 3, 32, 32),)


def biased(batch):
    """Small scales, so that a bias divided by them overflows fp16, as in ResNet-50."""
    layers = [nn.Conv2d(16, 16, 3) for _ in range(3)]
    nn.init.constant_(layers[0].bias, 1.0)
    layers[0].weight.data *= 0.1
    return nn.Sequential(*layers), (torch.randn(batch, 16, 12, 12),)
