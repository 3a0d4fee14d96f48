"""The keys of `health`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from benchmill.machine.gpus import NVLINK_MAXIMA
from benchmill.spec.metrics import Metric, standard
from benchmill.spec.model import ModelSpec
from benchmill.spec.settings import Effort
from benchmill.spec.task import Display
from benchmill.spec.values import Count, Index, Positive
from benchmill.tasks.reported import Reported

Ignorable = Literal[
    "gpus", "cuda", "xid", "ecc", "remap", "recovery", "nvlink", "pcie", "power", "adapters",
    "kernel", "bios", "driver", "cpu", "numa_layout", "host_memory", "adapter_names", "link",
    "firmware", "vbios", "gpu_memory", "power_limit", "ecc_mode", "pcie_slot", "nvlinks",
    "host_link",
]  # fmt: skip

COUNTERS = {
    "remap": ("remapped_rows", "retired_pages"),
    "nvlink": ("nvlink_replays", "nvlink_recoveries", "nvlink_crc_errors"),
    "pcie": ("pcie_replays",),
    "adapters": ("link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors"),
}
"""The error counters that each check judges."""

_UNIFORM, _COUNT = Metric(uniform=True), Metric()
_NEVER_RISES = Metric(max_rise=0)
# InfiniBand's counters have 8 or 16 bits, and stop at their maximum. Its specification allows a
# bit error rate that NVIDIA's NVSentinel puts at 120 an hour.
_PORT_EVENTS = Metric(max_rise=0, maxima=(2**8 - 1,))
_PORT_ERRORS = Metric(max_rise=120, max_rate=120 / 3600, maxima=(2**16 - 1,))


class HealthSettings(Reported):
    """The inventory and the counters are in the unnamed case of the host and of each GPU, and in
    `adapter=mlx5_0`. Each check is a case of its own, such as `check=nvlink`."""

    task: Literal["health"] = "health"
    when: Literal["before", "after"] = "after"
    """Run before or after the node's other targets. With both, `fleet` compares the counters."""
    load_time: Positive = 5.0
    """Seconds of copies on all GPUs, during which the PCIe links are read."""
    nvlinks: Index | None = None
    """How many NVLinks each GPU must have up. By default those of its model, or else as many as
    the node's other GPUs have."""
    adapters: Count | Annotated[str, Field(pattern=r"^[A-Za-z*?\[]")] | None = None
    """How many ports of the compute fabric must be active, or their names, such as
    `mlx5_[0-3],mlx5_8`. By default the fabric is the ports of one link layer, model and rate that
    have the most bandwidth together, with InfiniBand counted twice."""
    ignore: tuple[Ignorable, ...] = ()
    """Checks, with their error counters, and items of the inventory to leave out."""

    metrics = standard() | {
        "faults": _COUNT,
        "warning": Metric(),
        # The host.
        "gpus": _COUNT,
        "active_ports": _COUNT,
        "fabric": Metric(),
        "fabric_rate": Metric("GB/s"),
        "host_memory": Metric("GiB", uniform=True),
        **dict.fromkeys(("kernel", "bios", "driver", "cpu", "numa_layout"), _UNIFORM),
        "adapter_names": _UNIFORM,
        # An adapter's port.
        **dict.fromkeys(("link", "firmware"), _UNIFORM),
        **dict.fromkeys(("link_downed", "link_error_recovery"), _PORT_EVENTS),
        **dict.fromkeys(("symbol_error", "port_rcv_errors"), _PORT_ERRORS),
        "port_rate": Metric("GB/s"),
        # A GPU.
        **dict.fromkeys(("vbios", "ecc_mode", "pcie_slot", "host_link", "nvlinks"), _UNIFORM),
        "host_link_rate": Metric("GB/s"),
        "gpu_memory": Metric("MiB", uniform=True),
        "power_limit": Metric("W", uniform=True),
        **dict.fromkeys(("pcie_width", "pcie_generation"), _COUNT),
        # The limits of a GPU's links are DCGM's.
        "pcie_replays": Metric(max_rise=80, maxima=(2**32 - 1,)),
        **dict.fromkeys(
            ("nvlink_replays", "nvlink_recoveries"), Metric(max_rise=0, maxima=NVLINK_MAXIMA)
        ),
        "nvlink_crc_errors": Metric(max_rise=100, max_rate=100, maxima=NVLINK_MAXIMA),
        **dict.fromkeys(("ecc_corrected_volatile", "ecc_corrected_lifetime"), _COUNT),
        **dict.fromkeys(("ecc_uncorrected_volatile", "ecc_uncorrected_lifetime"), _COUNT),
        **dict.fromkeys(("remapped_rows", "retired_pages"), _NEVER_RISES),
        "sram_uncorrected_lifetime": _COUNT,
        "logged_xids": _COUNT,
    }
    display = Display("Health")
    list_keys = ("ignore",)

    @property
    def order(self) -> int:
        return -1 if self.when == "before" else 1

    @property
    def sees_gpus(self) -> bool:
        return True

    def name_parts(self) -> list[str]:
        return [self.when]

    def effort_for(self, effort: Effort) -> tuple[Effort, dict[str, str]]:
        effort, ignored = super().effort_for(effort)
        once = effort.model_copy(update={"repeats": 1, "budget": self.load_time})
        return once, ignored | dict.fromkeys(("repeats", "budget"), "health, which runs once")

    def smoke_values(self, model: ModelSpec | None) -> dict[str, Any]:
        return {"load_time": min(self.load_time, 0.5)}
