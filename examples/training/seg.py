"""A segmentation net, its loss and its data. Generated discs stand in for your photographs."""

import torch
from torchvision import tv_tensors
from torchvision.models.segmentation import lraspp_mobilenet_v3_large
from torchvision.transforms import v2

SIDE = 128


def build(batch_size):
    net = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=1)
    return net, (torch.rand(batch_size, 3, SIDE, SIDE),)


def dice(outputs, masks):
    found = outputs["out"].float().sigmoid()
    overlap, total = (found * masks).sum((1, 2, 3)), (found + masks).sum((1, 2, 3))
    return (1 - 2 * overlap / total).mean()


class Discs(torch.utils.data.Dataset):
    augment = v2.Compose([v2.RandomHorizontalFlip(), v2.ElasticTransform(sigma=8.0)])

    def __len__(self):
        return 4096

    def __getitem__(self, index):
        x, y = torch.arange(SIDE) - torch.randint(SIDE, (2, 1))
        mask = (x[None, None] ** 2 + y[None, :, None] ** 2 < (SIDE / 4) ** 2).float()
        image = (mask + torch.rand(3, SIDE, SIDE)) / 2
        image, mask = self.augment(tv_tensors.Image(image), tv_tensors.Mask(mask))
        return image.as_subclass(torch.Tensor), mask.as_subclass(torch.Tensor)


def load(batch_size):
    return torch.utils.data.DataLoader(Discs(), batch_size, shuffle=True)
