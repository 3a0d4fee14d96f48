"""A user's models, losses, loaders and optimizers, sound and not."""

import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info


def segmenter(batch):
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 3, padding=1)
    return nn.Sequential(*layers), (torch.randn(batch, 3, 8, 8),)


def dice(outputs, labels):
    found, true = outputs.sigmoid().view(-1), labels.view(-1)
    return 1 - 2 * (found * true).sum() / (found.sum() + true.sum())


def masks(batch=None, count=10, channels=3):
    draw = torch.Generator().manual_seed(1)
    images = torch.randn(count, channels, 8, 8, generator=draw)
    return TensorDataset(images, (images[:, :2] > 0).float())


def in_order(batch):
    return DataLoader(masks(), batch)


def adagrad(module):
    return torch.optim.Adagrad(module.parameters(), lr=0.05)


def head_only(module):
    module[0].requires_grad_(False)
    return torch.optim.SGD(module[2].parameters(), lr=0.1)


class Acting(TensorDataset):
    def __init__(self, act):
        super().__init__(*masks(count=16).tensors)
        self.act = act

    def __getitem__(self, index):
        self.act(index)
        return super().__getitem__(index)


def _log(index):
    if "RANK" in os.environ:
        with Path(os.environ["SAMPLE_LOG"]).open("a") as log:
            log.write(f"{os.environ['RANK']} {index}\n")


def logged(batch):
    return Acting(_log)


def slow(batch):
    return Acting(lambda _: time.sleep(0.01))


def hanging(batch):
    return Acting(lambda _: time.sleep(60))  # The line that hangs.


def raising(batch):
    return Acting(lambda index: {}[index])  # The line that raises.


class Stream(IterableDataset):
    def __iter__(self):
        return iter(masks())


def stream(batch):
    return Stream()


class SplitStream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(list(masks())[worker.id :: worker.num_workers])


def split_stream(batch):
    return SplitStream()


def by_sampler(batch):
    return DataLoader(masks(), batch_sampler=[[0, 1, 2, 3], [4, 5, 6, 7], [8]])


def uneven(batch):
    return DataLoader(masks(), batch_sampler=[[0], [1, 2, 3, 4]])


def growing(batch):
    samples = [(torch.randn(3, side, 8), torch.ones(2, side, 8)) for side in [8] * 40 + [16] * 4]
    return DataLoader(samples, batch)


def pixel_classes(batch):
    images, found = masks().tensors
    return DataLoader(TensorDataset(images, found[:, 0].long()), batch)


def smaller_masks(batch):
    images, found = masks().tensors
    return DataLoader(TensorDataset(images, found[..., ::2]), batch)


def empty(batch):
    return masks(count=0)


def grey(batch):
    return masks(channels=1)


def fixed_size(batch):
    return DataLoader(masks(), 5)


def two_loaders(batch):
    return in_order(batch), in_order(batch)


def triples(batch):
    return TensorDataset(*masks().tensors, torch.arange(10))


def unreduced(outputs, labels):
    return (outputs - labels).square()


def number(outputs, labels):
    return dice(outputs, labels).item()


def detached(outputs, labels):
    return dice(outputs, labels).detach()


def misspelt(outputs, labels):
    return outputs.sigmod()  # The line that is misspelt.


def no_optimizer(module):
    return module.parameters()


def lbfgs(module):
    return torch.optim.LBFGS(module.parameters())


def squared(outputs, labels):
    return outputs.square().mean() + 7


class Tagger(nn.Module):
    """Returns what transformers' models do: a total, a part of it, and scores."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(20, 8), nn.Linear(8, 3)

    def forward(self, tokens, mask, labels=None):
        scores = self.head((self.table(tokens) * mask[..., None]).mean(1))
        if labels is None:
            return {"logits": scores}
        part = functional.cross_entropy(scores, labels)
        return {"loss": part + 5, "part": part, "logits": scores}


def tagger(batch):
    return Tagger(), {"tokens": torch.randint(20, (batch, 6)), "mask": torch.ones(batch, 6)}


def sentences(batch):
    return [{"mask": torch.ones(5), "tokens": torch.arange(5), "label": 1}] * 8


def far_labels(batch):
    return TensorDataset(torch.randn(8, 32), torch.full((8,), 99))


class Heads(nn.Module):
    """Each output has a weight of its own."""

    def __init__(self, *shapers):
        super().__init__()
        self.shapers = shapers
        self.heads = nn.ModuleList(nn.Linear(6, 12) for _ in shapers)

    def forward(self, x):
        return [shape(head(x)) for shape, head in zip(self.shapers, self.heads, strict=True)]


def with_heads(*shapers):
    return lambda batch: (Heads(*shapers), (torch.randn(batch, 6),))


one_column = with_heads(lambda x: x[:, :1])
one_axis = with_heads(lambda x: x[:, 0], lambda x: x[:, :5])
numbers_first = with_heads(lambda x: x.argmax(1) + 0 * x[:, 0].long(), torch.relu)
time_first = with_heads(lambda x: x.view(-1, 3, 4).transpose(0, 1))
unit_length = with_heads(lambda x: functional.normalize(x.view(-1, 3, 2, 2)))
all_zero = with_heads(lambda x: (x - x.detach()).view(-1, 3, 2, 2))
scores_and_penalty = with_heads(torch.tanh, lambda x: x.square().mean())
own_losses = with_heads(lambda x: 3 + x.mean() / 1e4, lambda x: 2 + x.mean() / 1e4)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.rows = nn.EmbeddingBag(50, 4, sparse=True), nn.Parameter(torch.randn(50, 4))
        self.top = nn.Linear(4, 2)

    def forward(self, items):
        return self.top(self.bag(items) + functional.embedding(items[:, 0], self.rows, sparse=True))


def recommender(batch):
    return Recommender(), (torch.randint(25, (batch, 3)),)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(32, 32).requires_grad_(False)
        self.down, self.up = nn.Linear(32, 4), nn.Linear(4, 32)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def lora(batch):
    return nn.Sequential(Adapted(), Adapted()), (torch.randn(batch, 32),)


def depthwise(batch):
    layers = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, groups=8), nn.ConvTranspose2d(8, 4, 2, groups=2)
    return nn.Sequential(*layers), (torch.randn(batch, 3, 8, 8),)


def attention(batch):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.Sequential(nn.Linear(4, 16), layer), (torch.randn(batch, 5, 4),)


def _targets(batch):
    return [{"boxes": torch.tensor([[8.0, 8, 40, 50]]), "labels": torch.tensor([1])}] * batch


def ssdlite(batch):
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    model.transform.fixed_size = (64, 64)
    return model, ([torch.rand(3, 64, 64) for _ in range(batch)], _targets(batch))


def boxes(batch):
    samples = [(torch.rand(3, 64, 64), target) for target in _targets(4)]
    return DataLoader(samples, batch, collate_fn=lambda some: tuple(zip(*some, strict=True)))
