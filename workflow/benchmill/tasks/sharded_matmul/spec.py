"""The keys of `sharded-matmul`."""

from collections.abc import Mapping
from typing import Any, Literal

from benchmill.spec.metrics import standard
from benchmill.spec.task import Display
from benchmill.spec.values import Count
from benchmill.tasks.micro import SMOKE_SIDE, Real
from benchmill.tasks.ranked import Together


class ShardedSettings(Together):
    task: Literal["sharded-matmul"] = "sharded-matmul"
    operation: Literal["all-reduce", "all-gather"] = "all-reduce"
    """Share out `k` and sum the results, or share out `m` and gather the rows."""
    precision: Real = "fp32"
    """`fp32` has TF32 off."""
    m: Count = 12288
    """An m by k matrix times a k by n one."""
    n: Count = 16000
    """See `m`."""
    k: Count = 12288
    """See `m`."""

    metrics = standard("latency_mean", "flops", "output_error")
    display = Display("Sharded matmuls")
    smoke_limits = dict.fromkeys(("m", "n", "k"), SMOKE_SIDE)

    def name_parts(self) -> list[str]:
        return [self.operation, self.precision, self._ranks()]

    @classmethod
    def peak_metric(cls, params: Mapping[str, Any]) -> str | None:
        return "flops"
