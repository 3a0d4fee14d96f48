"""The keys of `device-memory`."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from benchmill.spec.metrics import Metric, standard
from benchmill.spec.task import Display
from benchmill.spec.values import Bytes, Positive
from benchmill.tasks.micro import SMOKE_BYTES, Capability, Micro


class DeviceMemorySettings(Micro):
    """A case is named `fill=address`."""

    task: Literal["device-memory"] = "device-memory"
    fill: Literal["all", "solid", "checkerboard", "address", "random"] = "all"
    """The pattern to write and read back. Each is followed by its inverse."""
    size: Annotated[Bytes, Field(ge=8)] | None = None
    """Bytes to test, as a number or like `8G`. A CPU needs this; a GPU takes `free_share`."""
    free_share: Annotated[Positive, Field(le=0.98)] = 0.9
    """The share of a GPU's free memory to test."""

    metrics = standard("latency_mean", "bandwidth", "output_error") | {
        "tested_memory": Metric("MiB")
    }
    display = Display("Memory test")
    smoke_limits: ClassVar[dict[str, float]] = {"size": SMOKE_BYTES}
    deployment_keys = ()

    def name_parts(self) -> list[str]:
        return [self.fill, str(self.size or "")]

    def unused_keys(self) -> list[str]:
        return ["free_share"] if self.size else []

    def lacks(self, on_gpu: bool, capability: Capability | None) -> str | None:
        return None if on_gpu or self.size else "on a CPU, `size` must say how much memory to test"
