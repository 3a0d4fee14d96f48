"""The keys of `tensor-parallel`."""

from typing import Literal

from benchmill.spec.metrics import standard
from benchmill.spec.task import Display
from benchmill.spec.values import Count
from benchmill.tasks.micro import SMOKE_SIDE, Real
from benchmill.tasks.ranked import Together

_SIDES = ("batch_size", "input_size", "hidden_size")


class TensorParallelSettings(Together):
    task: Literal["tensor-parallel"] = "tensor-parallel"
    kernel: Literal["mlp", "matmul", "addmm", "mul"] = "mlp"
    """What a layer computes: two matmuls with biases, one without or with a bias, or a square."""
    operation: Literal["all-reduce", "all-gather", "all-to-all"] = "all-reduce"
    """How the ranks then exchange its output."""
    activation: Literal["none", "relu", "sigmoid", "tanh"] = "none"
    """What follows the exchange."""
    precision: Real = "fp16"
    """Of the kernels and of the message."""
    layers: Count = 1
    """Layers in one call. Each takes the same input."""
    batch_size: Count = 64
    """Rows of the input."""
    input_size: Count = 1024
    """Columns of the input."""
    hidden_size: Count = 1024
    """Columns of each rank's first matmul."""
    cuda_graph: bool = False
    """On a GPU, replay each step as a CUDA graph."""

    metrics = standard("latency_mean", "output_error")
    display = Display("Tensor-parallel layers")
    smoke_limits = dict.fromkeys(_SIDES, SMOKE_SIDE) | {"layers": 2}

    def name_parts(self) -> list[str]:
        return [self.kernel, self.operation, self.precision, self._ranks()]

    def unused_keys(self) -> list[str]:
        return ["hidden_size"] if self.kernel == "mul" else []
