import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Conv2d(3, 32, kernel_size=1)
        self.block = torch.nn.Conv2d(32, 32, kernel_size=3, padding="same")

    def forward(self, images):
        return self.block(self.stem(images).relu())


def build(batch_size):
    images = torch.randn(batch_size, 3, 128, 128)
    return Net(), (images,)
