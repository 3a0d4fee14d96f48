"""The InfiniBand and RoCE adapters of this host, from Linux."""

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
    numa_node: int | None
    pci_path: Path
    """The adapter's folder in Linux's tree of devices, below those of its PCI bridges."""
    counters: dict[str, int]

    @property
    def name(self) -> str:
        return self.adapter if self.number == 1 else f"{self.adapter}:{self.number}"

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"

    def shared_bridges(self, pci_address: str) -> int:
        """Return a number that is larger the nearer another PCI device is to the adapter."""
        other = (SYSFS / "bus/pci/devices" / pci_address).resolve()
        return len(Path(os.path.commonpath([self.pci_path, other])).parts)


def ports() -> list[Port]:
    """List all ports, with mlx5_2 before mlx5_10."""
    found = [_port(folder) for folder in SYSFS.glob("class/infiniband/*/ports/*")]
    return sorted(found, key=lambda port: re.sub(r"\d+", lambda n: n[0].zfill(8), port.name))


def _port(folder: Path) -> Port:
    adapter = folder.parents[1]
    counts = {name: read_or_empty(folder / "counters" / name) for name in _COUNTERS}
    node = read_or_empty(adapter / "device/numa_node")
    return Port(
        adapter=adapter.name,
        number=int(folder.name),
        state=read_or_empty(folder / "state").rpartition(" ")[2],  # Such as "4: ACTIVE".
        rate=read_or_empty(folder / "rate"),
        link_layer=read_or_empty(folder / "link_layer"),
        firmware=read_or_empty(adapter / "fw_ver"),
        numa_node=int(node) if node.isdecimal() else None,
        pci_path=(adapter / "device").resolve(),
        counters={name: int(count) for name, count in counts.items() if count.isdecimal()},
    )
