"""PCIe links, and what the ports between a device and the CPU are built for, from Linux."""

from dataclasses import dataclass
from pathlib import Path

from benchmill.machine.host import read_or_empty

# By generation: gigatransfers each second, and a lane's GB/s in one direction after its encoding.
_TRANSFERS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}
_LANE_RATES = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}


@dataclass(frozen=True)
class PcieLink:
    width: int | None = None
    generation: int | None = None

    @property
    def rate(self) -> float:
        """GB/s in one direction, or 0 if it is unknown."""
        return (self.width or 0) * _LANE_RATES.get(self.generation or 0, 0.0)

    @property
    def text(self) -> str:
        return f"Gen{self.generation} x{self.width}" if self.generation and self.width else ""


def lowest(*links: PcieLink) -> PcieLink:
    """Return the most that all of these can do, as the two ends of one link must agree on."""
    return PcieLink(
        min(filter(None, (link.width for link in links)), default=None),
        min(filter(None, (link.generation for link in links)), default=None),
    )


def highest(*links: PcieLink) -> PcieLink:
    return PcieLink(
        max(filter(None, (link.width for link in links)), default=None),
        max(filter(None, (link.generation for link in links)), default=None),
    )


def links_to_cpu(device: Path) -> list[PcieLink]:
    """Return the most that each link can do, from the device's own up to the root port's.

    The list is empty unless Linux shows both ends of every link.
    """
    chain = [folder for folder in (device, *device.parents) if (folder / "class").is_file()]
    ends = list(map(_capability, chain))
    if len(ends) % 2 or not all(end.rate for end in ends):
        return []
    return list(map(lowest, ends[::2], ends[1::2]))


def _capability(folder: Path) -> PcieLink:
    width = read_or_empty(folder / "max_link_width")
    speed = read_or_empty(folder / "max_link_speed").partition(" ")[0]  # "16.0 GT/s PCIe"
    known = width.isdecimal() and speed[:1].isdecimal()
    return PcieLink(int(width), _TRANSFERS.get(float(speed))) if known else PcieLink()
