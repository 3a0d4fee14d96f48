import torch


def build(batch_size):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 32, kernel_size=3, padding="same"),
        torch.nn.ReLU(),
        torch.nn.Conv2d(32, 32, kernel_size=3, padding="same"),
    )
    return model, (torch.randn(batch_size, 3, 128, 128),)
