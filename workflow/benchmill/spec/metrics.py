"""What a metric is, and the standard ones that tasks share."""

import math
from typing import Literal, NamedTuple


class Metric(NamedTuple):
    unit: str = ""
    better: Literal["higher", "lower"] | None = None
    """Set only for a measure of speed: `higher` for a rate, and `lower` for a time."""
    scale: float = 1.0
    """The unit's size: in work each second for a rate, and in seconds for a time."""
    combine: Literal["mean", "max", "some"] = "mean"
    """How the processes' values become one. A mean has an interval, and needs a value from
    each process. `some` is the mean of those that have one."""
    uniform: bool = False
    """Like devices have the same value, and `fleet` names the one that differs."""
    max_rise: float | None = None
    """For an error counter, the most that it may rise during a run."""
    max_rate: float = 0.0
    """The rise each second that is allowed as well, where that comes to more."""
    maxima: tuple[int, ...] = ()
    """The values at which an error counter may stop, and then say nothing."""

    def allowed_rise(self, seconds: float) -> float:
        return math.inf if self.max_rise is None else max(self.max_rise, self.max_rate * seconds)

    def is_saturated(self, count: float) -> bool:
        # A row keeps 12 digits.
        return any(math.isclose(count, most, rel_tol=1e-11) for most in self.maxima)


_TIME, _BYTE_RATE = Metric("ms", "lower", 1e-3), Metric("GB/s", "higher", 1e9)

# Rows are written in this order.
METRICS = {
    **{f"latency_{name}": _TIME for name in ("mean", "p50", "p90", "p95", "p99", "max")},
    **dict.fromkeys(("step_time", "data_time", "compute_time", "device_time"), _TIME),
    "throughput": Metric("samples/s", "higher"),
    "speedup": Metric(),
    "output_error": Metric(combine="max"),
    **dict.fromkeys(("int8_share", "fp8_share"), Metric()),
    **dict.fromkeys(("top1", "top5", "agreement", "neighbor_recall"), Metric("%")),
    "cosine": Metric(),
    **dict.fromkeys(("loss", "val_loss", "learning_rate"), Metric()),
    **dict.fromkeys(("scaling_efficiency", "ray_ratio"), Metric()),
    **dict.fromkeys(("run_time", "startup_time"), Metric("s")),
    "parameters": Metric(),
    **dict.fromkeys(("flops_per_sample", "min_flops_per_sample"), Metric("GFLOP")),
    "flops": Metric("TFLOP/s", "higher", 1e12),
    **dict.fromkeys(("bandwidth", "algbw", "busbw"), _BYTE_RATE),
    "latency": Metric("ns", "lower", 1e-9),
    **dict.fromkeys(("hidden_share", "peak_share", "ceiling_share"), Metric()),
    "peak_memory": Metric("MiB", combine="some"),
    "energy": Metric("J/sample"),
    "temperature": Metric("°C"),
    "memory_temperature": Metric("°C"),
    **dict.fromkeys(("ecc_errors", "ecc_uncorrected"), Metric()),
    **dict.fromkeys(("load_time", "compile_time"), Metric("s")),
    "first_call_time": Metric("ms"),
    "remeasured": Metric(),
    # These are texts, which their rows have in `reason`.
    **dict.fromkeys(("output_hash", "software", "xids", "throttle_reasons"), Metric()),
    **dict.fromkeys(("serial", "pci_address", "nvls"), Metric()),
}
_OF_THE_RUNNER = (
    "startup_time", "temperature", "memory_temperature", "ecc_errors", "ecc_uncorrected",
    "remeasured",
)  # fmt: skip


def standard(*names: str) -> dict[str, Metric]:
    """Return these standard metrics, and those that the runner can add to any task."""
    return {name: METRICS[name] for name in (*names, *_OF_THE_RUNNER)}
