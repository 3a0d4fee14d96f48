"""The keys of `vector`."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from benchmill.spec.metrics import standard
from benchmill.spec.task import Display
from benchmill.spec.values import Count
from benchmill.tasks.micro import SMOKE_BYTES, WIDTHS, Micro


class VectorSettings(Micro):
    task: Literal["vector"] = "vector"
    precision: Literal["fp64", "fp32", "fp16", "bf16"] = "fp32"
    """The type of the elements."""
    size: Count | None = None
    """Elements. By default, a sweep from 65,536 until the data is four times the last cache."""

    metrics = standard("latency_mean", "flops", "bandwidth", "output_error")
    display = Display(
        "Memory bandwidth",
        noun="from memory",
        size_title="elements",
        plateau=("bandwidth", "size"),
        reaches_peak=True,
        marker="triangle-up",
    )
    smoke_limits: ClassVar[dict[str, float]] = {"size": SMOKE_BYTES}

    def name_parts(self) -> list[str]:
        return [self.precision, str(self.size or "")]

    @classmethod
    def chosen_size(cls, params: Mapping[str, Any]) -> str | None:
        return None if "size" in params else "size"

    @classmethod
    def peak_metric(cls, params: Mapping[str, Any]) -> str | None:
        return "bandwidth"

    @classmethod
    def intensity(cls, case: Mapping[str, str], precision: str, flops: float) -> float | None:
        return 1 / (2 * WIDTHS[precision])
