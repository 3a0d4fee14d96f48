"""The faults that `fleet` reports for a node or a GPU."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from benchmill.results.cells import items_of
from benchmill.results.rows import Row
from benchmill.spec.cases import parse_case
from benchmill.table.measurements import amount_text, group_by, list_text, number_text, pluralize
from benchmill.table.ratios import Ratio


class Kind(StrEnum):
    FAILING = "failing"
    MISSING = "missing-gpu"
    UNHEALTHY = "unhealthy"
    WRONG_RESULT = "wrong-result"
    ECC = "ecc-errors"
    ODD = "odd-inventory"
    SLOW = "slow"
    BELOW_BASELINE = "below-baseline"
    BELOW_FLOOR = "below-floor"
    THROTTLED = "throttled"
    TRANSPORT = "slow-transport"
    UNMEASURED = "not-measured"
    UNCOMPARED = "not-compared"


@dataclass(frozen=True)
class Finding:
    node: str
    device: str
    device_id: str
    device_name: str
    kind: Kind
    detail: str
    target: str = ""
    case: str = ""
    metric: str = ""
    value: float | None = None
    expected: float | None = None
    shortfall: float | None = None
    """The share of the expected speed that is missing."""
    count: int = 1
    """How many metrics or targets show the fault. The other fields describe the worst one."""
    shortfall_low: float | None = None
    """With `shortfall_high`, its 95% interval."""
    shortfall_high: float | None = None
    serial: str = ""
    pci_address: str = ""
    conclusive: bool = True
    """Whether it is evidence about one node, which then fails. Otherwise its nodes are untested."""

    @property
    def nodes(self) -> tuple[str, ...]:
        return items_of(self.node)

    @property
    def place(self) -> str:
        nodes = self.nodes
        if len(nodes) > 3:
            return f"the group of {list_text(nodes)}"
        if len(nodes) > 1:
            return f"the link between {', '.join(nodes[:-1])} and {nodes[-1]}"
        if len(items_of(self.device)) > 1 or self.device == "cpu":
            return self.node
        labels = {"": self.device_id, "serial ": self.serial, "PCI ": self.pci_address}
        known = ", ".join(label + value for label, value in labels.items() if value)
        uuid = f"({known})" if known else ""
        return " ".join(filter(None, [self.node, self.device, uuid])) or "every node"

    @property
    def sentence(self) -> str:
        return f"{self.place} {self.detail}"


def finding_at(row: Row, kind: Kind, detail: str, **fields: Any) -> Finding:
    """Make a finding about a row's device. One with a `value` is about the row's metric."""
    own = row.model_dump(include={"node", "device", "device_id", "device_name", "target", "case"})
    own["metric"] = row.metric if "value" in fields else ""
    return Finding(kind=kind, detail=detail, **own | fields)


def unmeasured_finding(node: str, detail: str, target: str = "") -> Finding:
    return Finding(node, "", "", "", Kind.UNMEASURED, detail, target, conclusive=False)


def shortfall_finding(
    row: Row, kind: Kind, ratio: Ratio, expected: float, relation: str, basis: str = ""
) -> Finding:
    """Make a finding such as "is 10.0% slower than its peers (95% interval ...) in ...".

    `ratio` is the row's speed over the expected one, and `basis` says where that comes from.
    """
    short = 1 - ratio.value
    high, low = (1 - end for end in ratio.interval) if ratio.interval else (None, None)
    interval = f"95% interval {low:.1%} to {high:.1%}" if ratio.interval else "no interval"
    detail = (
        f"is {short:.1%} {relation} ({interval}) in {row.label}: {row.metric} is "
        f"{amount_text(row)}, against {number_text(expected)}{basis and f' ({basis})'}"
    )
    numbers = {"shortfall": short, "shortfall_low": low, "shortfall_high": high}
    return finding_at(row, kind, detail, value=row.value, expected=expected, **numbers)


def worst_of_each(findings: Iterable[Finding], noun: str) -> Iterator[Finding]:
    """Keep the worst finding of each device, and count the others in it."""
    for alike in group_by(findings, lambda f: (f.node, f.device, f.device_id)).values():
        worst = max(alike, key=lambda finding: (finding.conclusive, finding.shortfall or 0))
        more = f" (and {pluralize(len(alike) - 1, f'more {noun}')})" if len(alike) > 1 else ""
        yield replace(worst, detail=worst.detail + more, count=len(alike))


def without_bystanders(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Drop the findings of GPUs that look slow only because their peer in a copy is slow."""
    peers = {finding: parse_case(finding.case).get("peer") for finding in findings}
    links = {(f.node, f.target, f.device, peer) for f, peer in peers.items() if peer}
    count = Counter(link[:3] for link in links)
    for f, peer in peers.items():
        if not (
            peer and count[f.node, f.target, f"cuda:{peer}"] > count[f.node, f.target, f.device]
        ):
            yield f


def attribute_to_nodes(findings: Iterable[Finding], rows: Iterable[Row]) -> Iterator[Finding]:
    """Attribute a multi-node fault to the node that has it with every partner, if there is one.

    `rows` show which groups of nodes ran each target. If none of them is sound, the cause may be
    the network or the software, and no node is singled out.
    """
    findings = list(findings)
    yield from (finding for finding in findings if len(finding.nodes) < 2)
    shared = group_by((f for f in findings if len(f.nodes) > 1), lambda f: f.target)
    tried = group_by((r for r in rows if len(r.nodes) > 1) if shared else (), lambda r: r.target)
    for target, of_target in shared.items():
        bad = {frozenset(finding.nodes) for finding in of_target}
        good = {frozenset(row.nodes) for row in tried.get(target, [])} - bad
        suspects = frozenset().union(*bad) - frozenset().union(*good)
        faulty = {node for node in suspects if good and sum(node in nodes for nodes in bad) > 1}
        for finding in of_target:
            nodes = [node for node in finding.nodes if node in faulty]
            for node in nodes:
                detail = f"{finding.detail}, with every partner"
                yield replace(finding, node=node, device="", device_id="", detail=detail)
            if not nodes:
                yield finding
