"""Find the nodes that escape the comparison with their peers, and give each node its verdict."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from benchmill.accept.findings import Finding, Kind
from benchmill.accept.verdicts import NodeVerdict
from benchmill.results.cells import list_cell
from benchmill.spec.cases import CaseKind
from benchmill.table.measurements import Measurement, group_by, list_text
from benchmill.table.pairing import natural


def all_nodes(measurements: Iterable[Measurement]) -> set[str]:
    return {node for m in measurements for node in m.row.nodes}


def by_link(m: Measurement) -> Measurement:
    """Put a case that is about two nodes of its group down to those two."""
    if m.row.kind != CaseKind.LINK:
        return m
    ends = [node for node in m.row.nodes if node in map(m.row.point.get, ("from", "to"))]
    place = {"node": list_cell(ends), "device": "cpu", "device_id": ""}
    return replace(m, row=m.row.model_copy(update=place)) if ends else m


def gpus_of(measurements: Sequence[Measurement]) -> dict[str, dict[str, str]]:
    """Return the model of each GPU that has rows, by node and then by device."""
    gpus: dict[str, dict[str, str]] = {}
    for row in {
        (m.row.node, m.row.device, m.row.device_name): m.row for m in measurements
    }.values():
        if len(row.nodes) < 2 and row.gpu_numbers:
            own = gpus.setdefault(row.node, {})
            own |= {device: own.get(device) or row.device_name for device in row.devices}
    return gpus


def unmeasured(measurements: Sequence[Measurement], expected: Collection[str]) -> Iterator[Finding]:
    """Find the nodes that have no result, or lack a target that most nodes of their kind have."""
    measured = all_nodes([m for m in measurements if m.ok])
    for node in {*expected, *all_nodes(measurements)} - measured:
        yield Finding(node, "", "", "", Kind.UNMEASURED, "has no result")
    families: dict[str, set[str]] = {node: set() for node in measured}
    for m in measurements:
        families.get(m.row.node, set()).add(m.stored_as if m.labelled else m.row.target)
    gpus = gpus_of(measurements)
    for models, nodes in group_by(measured, lambda n: frozenset(gpus.get(n, {}).values())).items():
        peers = nodes if models else measured
        counts = Counter(family for node in peers for family in families[node])
        usual = {family for family, count in counts.items() if count > len(peers) / 2}
        for node in nodes:
            if absent := sorted(usual - families[node]):
                detail = f"has no rows for {list_text(absent)}, which most nodes have"
                yield Finding(node, "", "", "", Kind.UNMEASURED, detail, absent[0])


def uncompared(measurements: Sequence[Measurement], warnings: list[str]) -> Iterator[Finding]:
    """Find the nodes whose cases are not their peers', as with another layout of NUMA nodes."""
    alone = (m for m in measurements if len(m.row.nodes) < 2)
    alike = group_by(alone, lambda m: (m.row.target, m.row.device_name))
    for (target, name), group in alike.items():
        cases = {
            node: frozenset(m.row.case for m in own) - {""}
            for node, own in group_by(group, lambda m: m.row.node).items()
            if any(m.headline for m in own)
        }
        if len(counts := Counter(cases.values())) < 2:
            continue
        ((usual, count),) = counts.most_common(1)
        if count <= len(cases) / 2:
            warnings.append(f"nodes have different cases of {target}; not all were compared")
            continue
        for node in (node for node in cases if cases[node] != usual):
            parts = {"has": cases[node] - usual, "lacks": usual - cases[node]}
            how = " and ".join(
                f"{verb} {min(own, key=natural)}" for verb, own in parts.items() if own
            )
            detail = f"has other cases of {target} than most nodes, and so no peers: it {how}"
            yield Finding(node, "", "", name, Kind.UNCOMPARED, detail, target)


def node_verdicts(
    measurements: Sequence[Measurement], findings: Sequence[Finding], expected: Collection[str]
) -> list[NodeVerdict]:
    """Fail each node that a finding names.

    A finding of several nodes fails them all, unless one of them fails for a narrower reason.
    """
    against: dict[str, list[Finding]] = {node: [] for node in {*expected, *all_nodes(measurements)}}
    widths = group_by((f for f in findings if f.node), lambda finding: len(finding.nodes))
    for width in sorted(widths):
        failed = {node for node, own in against.items() if own} if width > 1 else set()
        for finding in widths[width]:
            if failed.isdisjoint(finding.nodes):
                for node in finding.nodes:
                    against.setdefault(node, []).append(finding)
    for finding in (finding for finding in findings if not finding.node):
        for node in all_nodes([m for m in measurements if m.row.target == finding.target]):
            against[node].append(finding)
    return [
        NodeVerdict(node, sorted({f.kind.value for f in own}), [f.sentence for f in own])
        for node, own in sorted(against.items(), key=lambda pair: natural(pair[0]))
    ]


def lost_with_partners(
    measurements: Sequence[Measurement],
    findings: Sequence[Finding],
    verdicts: Sequence[NodeVerdict],
) -> Iterator[str]:
    """Warn of each target that a node passes without, since a failed partner spoilt it."""
    passed = {verdict.node for verdict in verdicts if not verdict.fails}
    shared = (m for m in measurements if len(m.row.nodes) > 1)
    for target, own in group_by(shared, lambda m: m.row.target).items():
        spoilt = {finding.node for finding in findings if finding.target == target}
        sound = [m for m in own if m.ok and m.row.node not in spoilt]
        lost = all_nodes([m for m in own if m.row.fails or m.row.node in spoilt]) - all_nodes(sound)
        if nodes := sorted(lost & passed, key=natural):
            yield f"{target} has no sound result for {list_text(nodes)}, since a partner failed"
