"""Find the nodes that escape the comparison with their peers, and give each node its verdict."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from benchmill.accept.findings import Finding, Kind, unmeasured_finding, worst_of_each
from benchmill.accept.verdicts import NodeVerdict
from benchmill.results.cells import list_cell
from benchmill.results.status import Status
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


def never_finished(m: Measurement) -> bool:
    """Tell whether a target did not start or was ended from outside, which proves nothing."""
    return m.row.status == Status.NOT_RUN or "interrupted" in m.row.flag_names


def unfinished(measurements: Sequence[Measurement], broken: Mapping[str, str]) -> Iterator[Finding]:
    """Find the nodes whose job never ran. `broken` ones lacked the GPUs for it."""
    lost = [m for m in measurements if never_finished(m)]
    done = {(m.row.target, n) for m in measurements if lost and m.ok for n in m.row.nodes}
    alone = {m.row.node for m in lost if len(m.row.nodes) < 2}
    for node in alone & broken.keys():
        yield Finding(node, "", "", "", Kind.FAILING, f"cannot use its GPUs: {broken[node]}")
    findings = []
    for row in {(m.row.target, m.row.node): m.row for m in lost}.values():
        # One that has run the target with another partner lacks nothing.
        nodes = [node for node in row.nodes if (row.target, node) not in done] or [*row.nodes]
        nodes = [node for node in nodes if node not in (alone if len(row.nodes) > 1 else broken)]
        if nodes or not row.node:
            detail = f"has no result of {row.target}: {row.reason or row.status}"
            findings.append(unmeasured_finding(list_cell(nodes), detail, row.target))
    yield from worst_of_each(findings, "target")


def unmeasured(measurements: Sequence[Measurement], expected: Collection[str]) -> Iterator[Finding]:
    """Find the nodes that have no result, or lack a target that most nodes of their kind have."""
    measured = all_nodes([m for m in measurements if m.ok])
    for node in {*expected, *all_nodes(measurements)} - measured:
        yield unmeasured_finding(node, "has no result")
    families: dict[str, set[str]] = {node: set() for node in measured}
    for m in (m for m in measurements if m.row.status != Status.SKIPPED):
        families.get(m.row.node, set()).add(m.stored_as if m.labelled else m.row.target)
    gpus = gpus_of(measurements)
    for models, nodes in group_by(measured, lambda n: frozenset(gpus.get(n, {}).values())).items():
        peers = nodes if models else measured
        counts = Counter(family for node in peers for family in families[node])
        usual = {family for family, count in counts.items() if count > len(peers) / 2}
        for node in nodes:
            if absent := sorted(usual - families[node]):
                detail = f"has no result of {list_text(absent)}, which most nodes have"
                yield unmeasured_finding(node, detail, absent[0])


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
    """Fail each node that a conclusive finding names, and leave those of the others untested.

    A fault of several nodes counts for none of them if a narrower fault explains it.
    """
    against: dict[str, list[Finding]] = {node: [] for node in {*expected, *all_nodes(measurements)}}
    groups = [(f.nodes, f) for f in findings if f.node]
    for finding in (finding for finding in findings if not finding.node):
        failed = {m.row.nodes for m in measurements if m.row.target == finding.target}
        groups += [(nodes, finding) for nodes in failed]
    explaining: set[str] = set()
    for width, alike in sorted(group_by(groups, lambda pair: len(pair[0])).items()):
        narrower = set(explaining)
        for nodes, finding in alike:
            lacks = finding.kind == Kind.UNMEASURED
            if lacks or narrower.isdisjoint(nodes):
                for node in nodes:
                    against.setdefault(node, []).append(finding)
                if finding.conclusive or (width > 1 and finding.node and not lacks):
                    explaining.update(nodes)
    return [_verdict(node, against[node]) for node in sorted(against, key=natural)]


def _verdict(node: str, findings: Sequence[Finding]) -> NodeVerdict:
    evidence = [f for f in findings if f.conclusive and len(f.nodes) == 1]
    own = dict.fromkeys(evidence or findings)
    kinds = sorted({finding.kind.value for finding in own})
    return NodeVerdict(node, kinds, [finding.sentence for finding in own], bool(evidence))


def lost_with_partners(
    measurements: Sequence[Measurement],
    findings: Sequence[Finding],
    verdicts: Sequence[NodeVerdict],
) -> Iterator[str]:
    """Warn of each target that a node passes without, since a failed partner spoilt it."""
    passed = {verdict.node for verdict in verdicts if not verdict.categories}
    shared = (m for m in measurements if len(m.row.nodes) > 1)
    for target, own in group_by(shared, lambda m: m.row.target).items():
        spoilt = {finding.node for finding in findings if finding.target == target}
        sound = [m for m in own if m.ok and m.row.node not in spoilt]
        lost = all_nodes([m for m in own if m.row.fails or m.row.node in spoilt]) - all_nodes(sound)
        if nodes := sorted(lost & passed, key=natural):
            yield f"{target} has no sound result for {list_text(nodes)}, since a partner failed"
