"""Tell the ports of a node's compute fabric from those for storage and management."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from benchmill.machine.adapters import Port

# An HGX B200 or B300 manages its NVSwitches through one InfiniBand card of four functions, at
# 100 Gb/s. Their official mark, SMDL=SW_MNG in the card's VPD, takes root to read.
_BRIDGE_FUNCTIONS, _BRIDGE_RATE = 4, 12.5
# A node that has InfiniBand computes over it, unless its Ethernet is far faster.
_INFINIBAND_WEIGHT = 2


@dataclass(frozen=True)
class Fabric:
    linked: tuple[Port, ...] = ()
    """The ports that have a link at the fabric's rate."""
    broken: tuple[Port, ...] = ()
    """Those that belong to it, but are down or slower."""
    unused: tuple[Port, ...] = ()
    """A port of each other card that has no link at all, which may have no cable."""
    missing: tuple[str, ...] = ()
    """The names that were given for it, and that no port has."""

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.linked + self.broken


def network_ports(ports: Sequence[Port]) -> list[Port]:
    """Leave out the ports that reach only the NVSwitches, and virtual copies of other ports."""
    devices = {port.pci_path for port in ports}
    own = [port for port in ports if port.physical_function not in devices]
    slow = Counter(p.card for p in own if p.infiniband and p.bandwidth <= _BRIDGE_RATE)
    return [port for port in own if slow[port.card] < _BRIDGE_FUNCTIONS]


def named_ports(ports: Sequence[Port], names: str) -> Fabric:
    """Take the ports with these names or patterns, which commas separate, as the fabric."""
    patterns = filter(None, (name.strip() for name in names.split(",")))
    found = {each: [p for p in ports if fnmatchcase(p.name, each)] for each in patterns}
    own = [port for port in ports if any(port in matches for matches in found.values())]
    return Fabric(
        linked=tuple(port for port in own if port.linked),
        broken=tuple(port for port in own if not port.linked),
        missing=tuple(each for each, matches in found.items() if not matches),
    )


def find_fabric(ports: Sequence[Port]) -> Fabric:
    """Take the ports of one link layer, model and rate that have the most bandwidth together."""
    ports = network_ports(ports)
    groups: dict[tuple[str, str, float], list[Port]] = {}
    for port in (port for port in ports if port.linked):
        groups.setdefault((port.link_layer, port.model, port.bandwidth), []).append(port)
    linked = max(groups.values(), key=_rank, default=[])
    broken = _lacking(linked, [port for port in ports if port not in linked])
    known = {port.card for port in ports if port.linked or port in broken}
    unused = {port.card: port for port in reversed(ports) if port.card not in known}
    return Fabric(tuple(linked), tuple(broken), tuple(reversed(unused.values())))


def _rank(group: Sequence[Port]) -> tuple[float, bool, int]:
    weight = _INFINIBAND_WEIGHT if group[0].infiniband else 1
    return weight * group[0].bandwidth * len(group), group[0].infiniband, len(group)


def _lacking(linked: Sequence[Port], others: Sequence[Port]) -> list[Port]:
    """Find the ports that should be among the linked ones.

    Nothing tells a dead cable from none. But fabrics have 1, 2, 4, 8, ... ports on a node, so with
    six linked, two more of the same model are broken. With four of eight, only peers can tell.
    """
    if len(linked).bit_count() < 2:
        return []
    kind, cards = (linked[0].link_layer, linked[0].model), {port.card for port in linked}
    like = [port for port in others if (port.link_layer, port.model) == kind]
    if len(linked) < 1.5 * len(cards):  # The site does not cable a card's second port.
        like = [port for port in like if port.card not in cards]
    size = 2 ** ((len(linked) + len(like)).bit_length() - 1)
    likeliest = sorted(like, key=lambda port: port.linked)[: max(size - len(linked), 0)]
    return [port for port in like if port in likeliest]


def fault_of(port: Port, fabric: Fabric) -> str:
    """Say what is wrong with one of the fabric's broken ports."""
    if not port.linked:
        return f"{port.name} is {port.state}"
    return f"{port.name} runs at {port.rate}, and the fabric at {fabric.linked[0].rate}"
