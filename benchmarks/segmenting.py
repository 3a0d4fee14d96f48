"""A small segmentation net, a Dice loss, and a loader that takes 5 ms for each image."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

_SIDE = 96


class Scans(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        time.sleep(0.005)
        image = torch.randn(3, _SIDE, _SIDE)
        return image, (image[:1] > 0).float()


def build(batch: int) -> tuple[nn.Module, torch.Tensor]:
    layers: list[nn.Module] = []
    for before, after in ((3, 16), (16, 16)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(16, 1, 1)), torch.randn(batch, 3, _SIDE, _SIDE)


def dice(outputs: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    found = outputs.sigmoid()
    return 1 - 2 * (found * masks).sum() / (found.sum() + masks.sum())


def load(batch: int) -> DataLoader[tuple[torch.Tensor, torch.Tensor]]:
    return DataLoader(Scans(), batch, shuffle=True)
