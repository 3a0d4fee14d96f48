"""Models and losses whose gradients are wrong in one way each, and sound ones that are awkward."""

import torch
from torch import nn
from torch.utils.data import DataLoader


class Faulty(nn.Module):
    def __init__(self, fault, chaotic=False):
        super().__init__()
        norm = nn.BatchNorm1d if chaotic else nn.Identity
        blocks = (
            nn.Sequential(nn.Linear(16, 16), norm(16), nn.ReLU()) for _ in range(2 + 30 * chaotic)
        )
        self.blocks, self.head, self.fault = nn.Sequential(*blocks), nn.Linear(16, 4), fault

    def forward(self, x):
        x, bias = self.blocks(x), self.head.bias
        if self.fault == "lost" and torch.is_autocast_enabled("cpu"):
            bias = bias.detach()
        scores = nn.functional.linear(x, self.head.weight, bias)
        if self.fault == "doubled" and torch.is_autocast_enabled("cpu"):
            return 2 * scores - scores.detach()
        return nn.functional.dropout(scores, 0.5, self.fault == "random")


def _factory(fault, chaotic=False):
    return lambda batch: (Faulty(fault, chaotic), torch.randn(batch, 16))


sound, lost, doubled, random = map(_factory, ["", "lost", "doubled", "random"])
chaotic, chaotic_lost, chaotic_doubled = (_factory(x, True) for x in ["", "lost", "doubled"])


def tagger(batch):
    return nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9)), torch.randint(9, (batch, 12))


def tags(batch):
    tokens = torch.randint(9, (8, 12), generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor([12, 11, 2, 1] * 2)[:, None]
    labels = tokens.flip(1).masked_fill(torch.arange(12) >= lengths, -100)
    return DataLoader(list(zip(tokens, labels, strict=True)), batch)


def token_mean(outputs, labels):
    return nn.functional.cross_entropy(outputs.transpose(1, 2), labels)
