"""Find the slow or failing nodes and GPUs. docs/accept.md gives the rules."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmill.accept import floors, health, nodes, votes
from benchmill.accept.expected import Expected
from benchmill.accept.findings import (
    Finding,
    Kind,
    attribute_to_nodes,
    shortfall_finding,
    without_bystanders,
    worst_of_each,
)
from benchmill.accept.hosts import Hosts
from benchmill.accept.outliers import (
    FAMILY_ALPHA,
    MAX_DEVIATIONS,
    Core,
    core_of,
    is_outlier,
    usual_spread,
)
from benchmill.accept.verdicts import NodeVerdict
from benchmill.results.csvfile import ResultsError
from benchmill.results.rows import Row
from benchmill.spec.cases import CaseKind, case_name, parse_case
from benchmill.table.measurements import (
    Measurement,
    group_by,
    is_rate,
    list_text,
    pluralize,
    relative_width,
    speed_of,
)
from benchmill.table.pairing import natural
from benchmill.table.ratios import Ratio
from benchmill.table.uncertainty import StandardError, combined, error_of

MIN_PEERS = 3
# A task with fewer metrics than this takes its usual spread from all tasks.
_MIN_METRICS = 8
# A GPU is rightly slower with a far NUMA node or a far peer.
_ROUTE_KEYS = ("numa", "peer")


class PeerKey(NamedTuple):
    """Devices are peers if they have all of these in common."""

    device_name: str
    task: str
    target: str
    case: str
    metric: str
    ranks: int | None
    slot: str


@dataclass
class Inspection:
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    judged: int = 0
    """How many values were compared with peers, the baseline or the floor."""
    sensitivity: float | None = None
    """The smallest shortfall against peers that the median metric would detect."""
    judged_nodes: set[str] = field(default_factory=set)
    """The nodes on which a speed was judged."""
    checked: bool = False
    """Whether any node's health was checked, outside a smoke run."""
    verdicts: list[NodeVerdict] = field(default_factory=list)

    def count(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self.judged += 1
            self.judged_nodes.update(row.nodes)


def inspect(
    measurements: Sequence[Measurement],
    margin: float = 0.05,
    baseline: Sequence[Measurement] = (),
    expected: Expected | None = None,
) -> Inspection:
    expected = expected or Expected()
    result, latest = Inspection(), list(map(nodes.by_link, _latest(measurements)))
    if len(latest) < len(measurements):
        result.warnings.append("some devices are in several runs; their latest results are used")
    real = [m for m in latest if not m.smoke]
    if len(real) < len(latest):
        result.warnings.append("the speed of smoke rows means nothing, and is not judged")
    result.checked = any(m.ok and m.row.kind == CaseKind.CHECK for m in real)
    metrics = peer_metrics(real)
    slow = list(_against_peers(metrics, margin, result))
    behind = list(_against_baseline(metrics, baseline, margin, result)) if baseline else []
    marks, hosts = expected.marks, Hosts(latest)
    held = floors.held_to_floors(real, marks, hosts, result.warnings) if marks else []
    result.count(m.row for _, m in held)
    result.findings += health.failures(latest)
    result.findings += nodes.unfinished(latest, expected.broken)
    result.findings += health.missing_gpus(latest, baseline)
    result.findings += health.faults(latest, result.warnings)
    result.findings += worst_of_each(votes.wrong_results(latest), "target")
    result.findings += votes.odd_inventory(latest, result.warnings)
    for findings in (slow, behind, list(floors.below_floors(held, real, result.warnings))):
        # The best of a GPU's routes is also one of its routes.
        once = {(f.node, f.device, f.device_id, f.target, f.case): f for f in findings}.values()
        located = attribute_to_nodes(without_bystanders(once), (m.row for m in real if m.ok))
        result.findings += worst_of_each(located, "metric")
    slow_links = floors.slow_transports(latest, marks, hosts)
    tried = (m.row for m in latest if m.ok)
    result.findings += worst_of_each(attribute_to_nodes(slow_links, tried), "result")
    if marks and marks.gpus:
        named = {finding.node for finding in result.findings if finding.kind == Kind.MISSING}
        short = floors.too_few_gpus(latest, marks.gpus)
        result.findings += (finding for finding in short if finding.node not in named)
    result.findings += _escapes(latest, result, expected.nodes)
    result.findings = health.identified(result.findings, [*baseline, *latest])
    result.findings = [
        replace(f, conclusive=False) if len(f.nodes) > 1 else f for f in result.findings
    ]
    order = list(Kind)
    result.findings.sort(key=lambda f: (order.index(f.kind), -(f.shortfall or 0), natural(f.node)))
    result.verdicts = nodes.node_verdicts(latest, result.findings, expected.nodes)
    result.warnings += nodes.lost_with_partners(latest, result.findings, result.verdicts)
    passed = (verdict.node for verdict in result.verdicts if not verdict.categories)
    rest = [node for node in passed if node not in result.judged_nodes]
    if result.judged_nodes and rest:
        result.warnings.append(f"no speed was judged on {list_text(rest)}")
    return result


def _escapes(
    measurements: Sequence[Measurement], result: Inspection, expected: frozenset[str]
) -> Iterator[Finding]:
    """Find the nodes that would pass because they have fewer results to judge than their peers."""
    kinds = (Kind.FAILING, Kind.MISSING, Kind.UNMEASURED)
    verdicts = nodes.node_verdicts(
        measurements, [f for f in result.findings if f.kind in kinds], ()
    )
    explained, failed = (
        {v.node for v in verdicts if v.categories},
        {v.node for v in verdicts if v.fails},
    )
    yield from (f for f in nodes.unmeasured(measurements, expected) if f.node not in explained)
    odd = nodes.uncompared([m for m in measurements if not m.smoke], result.warnings)
    yield from (f for f in worst_of_each(odd, "target") if f.node not in failed)


def _latest(measurements: Sequence[Measurement]) -> list[Measurement]:
    """Keep only the latest run of each target on each node, such as the one after a repair."""
    if len({m.source for m in measurements}) < 2:
        return list(measurements)
    latest = []
    for on_node in group_by(measurements, lambda m: (m.row.target, m.row.node)).values():
        seen: set[str] = set()
        runs = list(group_by(on_node, lambda m: m.source).values())
        for run in reversed(sorted(runs, key=lambda run: run[0].row.measured_at)):  # noqa: C413
            uuids = {m.row.device_id for m in run}
            # Containers on different machines can share a host name, but not a GPU.
            if not seen or not ("" in uuids | seen or uuids & seen):
                latest += run
            seen |= uuids
    return latest


def peer_metrics(measurements: Sequence[Measurement]) -> dict[PeerKey, list[Row]]:
    """Group rows with their peers: a copy route across nodes, and each GPU's best across GPUs."""
    groups: dict[PeerKey, list[Row]] = {}
    best: dict[tuple[PeerKey, str, str, str], Row] = {}
    for row in filter(None, (m.headline for m in measurements)):
        general = _without_route(row.case)
        slot = row.device if general != row.case else ""
        metric = PeerKey(
            row.device_name, row.task, row.target, row.case, row.metric, row.ranks, slot
        )
        groups.setdefault(metric, []).append(row)
        if slot:
            key = metric._replace(case=general, slot=""), row.node, row.device, row.device_id
            best[key] = max(best.get(key, row), row, key=speed_of)
    for (metric, *_), row in best.items():
        groups.setdefault(metric, []).append(row)
    return groups


@cache
def _without_route(case: str) -> str:
    pairs = parse_case(case)
    kept = {key: value for key, value in pairs.items() if key not in _ROUTE_KEYS}
    return case if len(kept) == len(pairs) else case_name(**kept)


def _against_peers(
    metrics: dict[PeerKey, list[Row]], margin: float, result: Inspection
) -> Iterator[Finding]:
    enough = {metric: rows for metric, rows in metrics.items() if len(rows) >= MIN_PEERS}
    if not enough:
        return
    if lone := {f.device_name for f in metrics} - {f.device_name for f in enough}:
        result.warnings.append(
            f"fewer than {MIN_PEERS} of {list_text(sorted(lone))}: too few to compare"
        )
    tests = sum(map(len, enough.values()))
    speeds = {f: np.log([speed_of(row) for row in rows]) for f, rows in enough.items()}
    noise = {f: _median_error(rows) for f, rows in enough.items()}
    first = {f: core_of(speeds[f], FAMILY_ALPHA / tests, noise[f]) for f in enough}
    limits = []
    for of_model in group_by(enough, lambda metric: metric.device_name).values():
        overall = usual_spread([first[f] for f in of_model]) if len(of_model) > 1 else 0.0
        for of_task in group_by(of_model, lambda metric: metric.task).values():
            many = len(of_task) >= _MIN_METRICS
            usual = usual_spread([first[f] for f in of_task]) if many else overall
            for metric in of_task:
                core = core_of(speeds[metric], FAMILY_ALPHA / tests, noise[metric], usual)
                limits.append(core.critical_distance)
                for index in np.flatnonzero(is_outlier(speeds[metric], core)):
                    row = enough[metric][index]
                    short = 1 - speed_of(row) / math.exp(core.centre)
                    # One stalled process moves a mean, but widens its interval by more.
                    if short > max(margin, _explained_shortfall(row)):
                        yield _slow(row, Kind.SLOW, short, "its peers", _centre_error(core))
    result.count(row for rows in enough.values() for row in rows)
    result.sensitivity = max(margin, -math.expm1(-median(limits)))


def _centre_error(core: Core) -> StandardError:
    """Return the standard error of the core's median, as that of normal values."""
    return StandardError(core.spread * math.sqrt(math.pi / 2 / core.size), core.size - 1)


def _explained_shortfall(row: Row) -> float:
    """Return the shortfall that the row's own interval could explain."""
    width = relative_width(row) or 0.0
    return width / (1 + width)


def _median_error(rows: Sequence[Row]) -> float:
    return median([error.size for error in map(error_of, rows) if error] or [0.0])


def _against_baseline(
    metrics: dict[PeerKey, list[Row]],
    baseline: Sequence[Measurement],
    margin: float,
    result: Inspection,
) -> Iterator[Finding]:
    earlier = peer_metrics([m for m in baseline if not m.smoke])
    shared = [metric for metric in metrics if metric in earlier]
    if not shared:
        raise ResultsError(
            "the baseline has no measured metric in common with these results; it needs the same "
            "targets, measured on the same model of device"
        )
    if unknown := len(metrics) - len(shared):
        result.warnings.append(
            f"the baseline lacks {pluralize(unknown, 'metric')} of these results"
        )
    tests = sum(len(metrics[metric]) for metric in shared)
    result.count(row for metric in shared for row in metrics[metric])
    for metric in shared:
        olds = sorted(earlier[metric], key=speed_of)
        by_device = {(old.node, old.device, old.device_id): old for old in olds}
        between = None
        if len(olds) >= MIN_PEERS:
            core = core_of(np.log([speed_of(old) for old in olds]), FAMILY_ALPHA / len(olds), 0.0)
            between = StandardError(core.spread, core.size - 1)
        for row in metrics[metric]:
            itself = by_device.get((row.node, row.device, row.device_id))
            old = itself or olds[len(olds) // 2]
            short = 1 - speed_of(row) / speed_of(old)
            if short <= margin:
                continue
            errors = list(filter(None, [error_of(old), None if itself else between]))
            reference = combined(*errors) if errors else None
            error = combined(*filter(None, [error_of(row), reference]))
            critical_distance = min(
                error.critical_distance(FAMILY_ALPHA / tests), MAX_DEVIATIONS * error.size
            )
            if -math.log1p(-short) > critical_distance:
                yield _slow(row, Kind.BELOW_BASELINE, short, "the baseline", reference)


def _slow(
    row: Row, kind: Kind, short: float, against: str, reference: StandardError | None
) -> Finding:
    """`reference` is the error of the speed that the row is held against."""
    assert row.value
    rate = is_rate(row.task, row.metric)
    expected = row.value / (1 - short) if rate else row.value * (1 - short)
    own = error_of(row)
    ratio = Ratio(1 - short, combined(own, reference).half_width if own and reference else None)
    return shortfall_finding(row, kind, ratio, expected, f"slower than {against}")
