"""The keys of `overlap`."""

from typing import Literal

from benchmill.spec.metrics import standard
from benchmill.spec.task import Display
from benchmill.spec.values import Count
from benchmill.tasks.micro import SMOKE_SIDE, Real
from benchmill.tasks.ranked import Together


class OverlapSettings(Together):
    task: Literal["overlap"] = "overlap"
    kernel: Literal["matmul", "mul"] = "matmul"
    """An m by k matrix times a k by n one, or the square of each of its elements."""
    precision: Real = "fp32"
    """Of the kernels and of the message."""
    m: Count = 640
    """See `kernel`."""
    n: Count = 1880
    """See `kernel`."""
    k: Count = 1024
    """See `kernel`."""
    p: Count = 5000
    """The message that is all-reduced has p by q elements."""
    q: Count = 1400
    """See `p`."""
    ratio: Count = 30
    """Kernels for each message, each on a matrix of its own."""

    metrics = standard("latency_mean", "hidden_share", "output_error")
    display = Display("Compute and communication")
    smoke_limits = dict.fromkeys(("m", "n", "k", "p", "q"), SMOKE_SIDE) | {"ratio": 2}

    def name_parts(self) -> list[str]:
        return [self.kernel, self.precision, self._ranks()]

    def unused_keys(self) -> list[str]:
        return ["n"] if self.kernel == "mul" else []
