"""A runtime for benchmill: the PyTorch model, traced and frozen by TorchScript."""
