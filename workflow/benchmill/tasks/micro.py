"""What the hardware micro-benchmarks have in common. Needs no torch."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeVar

from benchmill.runtimes.registry import lacks_precision
from benchmill.spec.model import ModelSpec
from benchmill.spec.task import Task
from benchmill.spec.values import Count, DeviceKind, Frozen, Gpu

Capability = tuple[int, int]
Real = Literal["fp64", "fp32", "tf32", "fp16", "bf16"]
Shape = TypeVar("Shape", bound=Frozen)

SMOKE_SIDE = 32
SMOKE_BYTES = 2**16
WIDTHS = {"fp64": 8, "fp32": 4, "tf32": 4, "fp16": 2, "bf16": 2, "int8": 1, "fp8": 1}
_RESULT_WIDTHS = WIDTHS | {"int8": 4, "fp8": 2}


class Micro(Task):
    """A task whose run module has `sweep`, which returns the cases to time."""

    calls_per_step: Count | None = None
    """Calls in a row between two waits for the device. By default enough to fill a millisecond
    (20 for `copy`), or 1 where `steps` or `warmup_steps` is set."""

    deployment_keys: ClassVar[tuple[str, ...]] = (
        "precision",
        "threads",
        "cuda_graph",
        "tensor_cores",
        "calls_per_step",
    )
    min_step_ms: ClassVar[int] = 1
    """Waiting for a GPU takes some microseconds, which is under 1% of a step this long."""
    smoke_limits: ClassVar[dict[str, float]] = {}
    """The most that a smoke run allows of each key. A key that is not set gets that value."""

    def smoke_values(self, model: ModelSpec | None) -> dict[str, Any]:
        limits = self.smoke_limits.items()
        sizes = {key: min(getattr(self, key) or limit, limit) for key, limit in limits}
        return super().smoke_values(model) | self._cut(2, "calls_per_step") | sizes

    def skip_reason(
        self, model: ModelSpec | None, device: DeviceKind, gpu: Gpu | None
    ) -> str | None:
        lacking = lacks_precision(self.columns().get("precision", ""), device, gpu)
        return lacking or self.lacks(device == "cuda", gpu.capability if gpu else None)

    def lacks(self, on_gpu: bool, capability: Capability | None) -> str | None:
        """Return why it cannot exist on a device. Only an NVIDIA GPU has a `capability`."""
        return None

    @property
    def captures(self) -> bool:
        """Whether a GPU replays each step as a CUDA graph."""
        return bool(self.__dict__.get("cuda_graph"))

    def _cut(self, limit: int, *keys: str) -> dict[str, Any]:
        return {key: min(value, limit) for key in keys if (value := getattr(self, key))}


class Shapes(Micro):
    cuda_graph: bool = True
    """On a GPU, replay each step as a CUDA graph, since Python is slower than a small kernel."""

    list_keys = ("shapes",)

    def name_parts(self) -> list[str]:
        return [self.columns().get("precision", "")]

    @classmethod
    def peak_metric(cls, params: Mapping[str, Any]) -> str | None:
        return "flops"


def with_precision(
    given: tuple[Shape, ...] | None, default: tuple[Shape, ...], precision: str | None
) -> list[Shape]:
    """Give each shape a precision. A user's shape keeps its own, and a default one does not."""
    shapes = []
    for shape in given or default:
        own = dict(shape)["precision"]
        chosen = (own or precision) if given else (precision or own)
        shapes.append(shape.model_copy(update={"precision": chosen or "fp32"}))
    return shapes


def matmul_bytes(m: int, n: int, k: int, precision: str) -> int:
    return (m + n) * k * WIDTHS[precision] + m * n * _RESULT_WIDTHS[precision]


def matmul_intensity(case: Mapping[str, str], precision: str) -> float:
    m, n, k = (int(case.get(side) or case["size"]) for side in "mnk")
    return 2 * m * n * k / matmul_bytes(m, n, k, precision)
