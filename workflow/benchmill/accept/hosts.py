"""What the results say of each node's links, from which its pass marks follow."""

from collections.abc import Sequence

from benchmill.config.pass_marks import Link
from benchmill.results.rows import Row
from benchmill.table.measurements import Measurement

_RATES = {"pcie": "host_link_rate", "port": "port_rate", "fabric": "fabric_rate"}


class Hosts:
    def __init__(self, measurements: Sequence[Measurement]) -> None:
        self._rates: dict[tuple[str, str, str], float] = {}
        self._with_nvlinks: set[str] = set()
        self._with_nvls: set[tuple[str, str]] = set()
        for m in measurements:
            row = m.row
            for name in m.metrics.keys() & _RATES.values():
                self._rates[name, row.node, _part(row, name)] = m.positive(name)
            if m.positive("nvlinks"):
                self._with_nvlinks.add(row.node)
            if "nvls" in m.metrics and m.metrics["nvls"].text == "on":
                self._with_nvls.add((row.target, row.node))

    def rate(self, link: Link, row: Row) -> float:
        """Return the GB/s of the slowest such link under a result, or 0 if one is unknown."""
        name = _RATES[link]
        rates = (self._rates.get((name, node, _part(row, name)), 0.0) for node in row.nodes)
        return min(rates, default=0.0)

    def used_nvls(self, row: Row) -> bool:
        return (row.target, row.node) in self._with_nvls

    def transport(self, nodes: Sequence[str], strict: bool) -> str:
        """Return the slowest transport that suits these nodes.

        Only nodes that are known to have no adapter and no NVLink are meant to use sockets. With
        both they are meant to have GPUDirect, which only `strict` demands.
        """
        rates = [self._rates.get(("fabric_rate", node, "")) for node in nodes]
        if self._with_nvlinks.isdisjoint(nodes):
            return "sockets" if all(rate == 0 for rate in rates) else "rdma"
        return "gpudirect" if strict and all(rates) else "rdma"


def _part(row: Row, name: str) -> str:
    """Return the GPU or the port of a row that a rate is of."""
    if name == "port_rate":
        return row.point.get("adapter", "")
    return row.device if name == "host_link_rate" else ""
