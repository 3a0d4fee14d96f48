"""The InfiniBand, RoCE and EFA adapters of this host, from Linux."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from benchmill.machine.host import read_or_empty

SYSFS = Path("/sys")
_COUNTERS = ("link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors")


@dataclass(frozen=True)
class Port:
    adapter: str
    number: int
    state: str
    """`ACTIVE`; `INIT`, for a link that no subnet manager has set up; `ARMED`; or `DOWN`."""
    rate: str
    link_layer: str
    firmware: str
    model: str
    """The board's id, such as MT_0000000838. It is empty where the driver has none."""
    numa_node: int | None
    pci_path: Path
    """The adapter's folder in Linux's tree of devices, below those of its PCI bridges."""
    physical_function: Path | None
    """Of an SR-IOV virtual function, the folder of the device that it shares."""
    counters: dict[str, int]

    @property
    def name(self) -> str:
        return self.adapter if self.number == 1 else f"{self.adapter}:{self.number}"

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"

    @property
    def linked(self) -> bool:
        return self.state in ("INIT", "ARMED", "ACTIVE")

    @property
    def infiniband(self) -> bool:
        return self.link_layer == "InfiniBand"

    @property
    def bandwidth(self) -> float:
        """Its `rate`, such as "400 Gb/sec (4X NDR)", in GB/s."""
        return float(found[0]) / 8 if (found := re.match(r"\d+(\.\d+)?", self.rate)) else 0.0

    @property
    def card(self) -> Path:
        """A key that the PCI functions of one card share."""
        return self.pci_path.with_suffix("")

    def shared_bridges(self, pci_address: str) -> int:
        """Return a number that is larger the nearer another PCI device is to the adapter."""
        return len(Path(os.path.commonpath([self.pci_path, pci_path(pci_address)])).parts)


def pci_path(address: str) -> Path:
    return (SYSFS / "bus/pci/devices" / address).resolve()


def numa_node_of(device: Path) -> int | None:
    node = read_or_empty(device / "numa_node")
    return int(node) if node.isdecimal() else None


def has_peer_memory() -> bool:
    """Tell whether a kernel module lets adapters reach a GPU's memory, as NCCL tells it."""
    modules = ["module/nvidia_peermem", "kernel/mm/memory_peers/nv_mem"]
    modules += ["kernel/mm/memory_peers/nv_mem_nc"]
    return any((SYSFS / module / "version").exists() for module in modules)


def ports() -> list[Port]:
    """List all ports, with mlx5_2 before mlx5_10."""
    found = [_port(folder) for folder in SYSFS.glob("class/infiniband/*/ports/*")]
    return sorted(found, key=lambda port: re.sub(r"\d+", lambda n: n[0].zfill(8), port.name))


def _port(folder: Path) -> Port:
    adapter = folder.parents[1]
    counts = {name: read_or_empty(folder / "counters" / name) for name in _COUNTERS}
    physical = adapter / "device/physfn"
    return Port(
        adapter=adapter.name,
        number=int(folder.name),
        state=read_or_empty(folder / "state").rpartition(" ")[2],  # Such as "4: ACTIVE".
        rate=read_or_empty(folder / "rate"),
        link_layer=read_or_empty(folder / "link_layer"),
        firmware=read_or_empty(adapter / "fw_ver"),
        model=read_or_empty(adapter / "board_id"),
        numa_node=numa_node_of(adapter / "device"),
        pci_path=(adapter / "device").resolve(),
        physical_function=physical.resolve() if physical.exists() else None,
        counters={name: int(count) for name, count in counts.items() if count.isdecimal()},
    )
