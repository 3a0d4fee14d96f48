"""The keys of `kernel-launch`."""

from typing import ClassVar, Literal

from benchmill.spec.metrics import standard
from benchmill.spec.task import Display
from benchmill.spec.values import Count, NonNegative
from benchmill.tasks.micro import Micro


class KernelLaunchSettings(Micro):
    task: Literal["kernel-launch"] = "kernel-launch"
    calls_per_step: Count = 1
    """Launches in a row between two waits for the device."""
    pause: NonNegative = 0.0
    """Seconds of rest between the pass by events and the pass by the host's clock."""

    metrics = standard("latency_mean")
    display = Display("Kernel launches")
    smoke_limits: ClassVar[dict[str, float]] = {"pause": 0.0}
