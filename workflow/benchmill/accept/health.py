"""Find the faults that need no statistics: failures, missing GPUs, errors and throttling."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import chain, repeat

from benchmill.accept.findings import (
    Finding,
    Kind,
    attribute_to_nodes,
    finding_at,
    unmeasured_finding,
    worst_of_each,
)
from benchmill.accept.nodes import all_nodes, never_finished
from benchmill.machine.xid import Xid, describe_faults, describe_warnings
from benchmill.results.cells import items_of, list_cell, reasons_in
from benchmill.results.rows import Row
from benchmill.results.status import Status
from benchmill.spec.cases import CaseKind, case_name
from benchmill.spec.metrics import Metric
from benchmill.spec.registry import task_named
from benchmill.table.measurements import Measurement, group_by, list_text, pluralize
from benchmill.table.pairing import natural

Inventory = dict[tuple[str, str], dict[str, dict[str, str]]]
"""Each device's UUID, by target and GPU model and then by node."""
# A GPU corrects the odd flipped bit by design. So many in one run point to a weak cell.
_MAX_CORRECTED = 100
_CUDA_CHECK = case_name(check="cuda")


def failures(measurements: Sequence[Measurement]) -> Iterator[Finding]:
    findings: list[Finding] = []
    ran = [m for m in measurements if m.row.kind != CaseKind.CHECK and not never_finished(m)]
    for group in group_by(ran, lambda m: m.row.target).values():
        if all(m.ok for m in group):
            continue
        if shared := _failing_everywhere(group):
            if (finding := _shared_failure(shared)).node:
                findings.append(finding)
            else:
                yield finding
            group = [m for m in group if m not in shared]
        failing = {(m.row.node, m.row.device): m for m in reversed(group) if m.row.fails}
        for peers in group_by(group, lambda m: (m.row.case, m.row.device_name)).values():
            if sum(m.ok for m in peers) > len(peers) / 2:  # Then even an `oom` is a fault.
                failing = {(m.row.node, m.row.device): m for m in peers if not m.ok} | failing
        findings += map(_failure, failing.values())
    # A node that is down takes its partners' shared targets with it.
    down = {f.node for f in findings if f.conclusive and not f.device and len(f.nodes) < 2}
    findings = [f for f in findings if len(f.nodes) < 2 or down.isdisjoint(f.nodes)]
    yield from worst_of_each(attribute_to_nodes(findings, (m.row for m in ran)), "target")


def _failing_everywhere(of_target: Sequence[Measurement]) -> dict[Measurement, None]:
    """Find the failures that the target or the software may cause, since no node got through."""
    failing = [m for m in of_target if m.row.fails]
    places = {m.row.node for m in of_target}
    if not any(m.ok for m in of_target):
        # On a lone node, wrong bits or a hang are the best evidence that there can be.
        proofs = (Status.INVALID, Status.TIMEOUT) if len(places) == 1 else ()
        return dict.fromkeys(m for m in failing if m.row.status not in proofs)
    sound = {m.row.case for m in of_target if m.ok}
    cases = group_by((m for m in failing if m.row.case not in sound), lambda m: m.row.case).values()
    everywhere = (own for own in cases if len({m.row.node for m in own}) == len(places) > 1)
    return dict.fromkeys(chain.from_iterable(everywhere))


def _shared_failure(shared: Collection[Measurement]) -> Finding:
    finding = replace(_failure(next(iter(shared))), conclusive=False)
    if len(places := {(m.row.node, m.row.device) for m in shared}) > 1:
        finding = replace(finding, device="", device_id="", count=len(places))
    return replace(finding, node="") if len({node for node, _ in places}) > 1 else finding


def _failure(m: Measurement) -> Finding:
    return finding_at(m.row, Kind.FAILING, f"failed {m.row.label}, as {m.row.state}")


def missing_gpus(
    measurements: Sequence[Measurement], baseline: Sequence[Measurement]
) -> Iterator[Finding]:
    """Find nodes that ran a target on fewer GPUs than similar nodes, or than in the baseline."""
    before, findings = _inventory(baseline), {}
    for (target, name), nodes in _inventory(measurements).items():
        earlier = before.get((target, name), {})
        fullest = max([*nodes.values(), *earlier.values()], key=len)
        for node, gpus in nodes.items():
            expected = earlier.get(node, fullest)
            if len(gpus) >= len(expected):
                continue
            # CUDA numbers what is left from 0, so only a UUID can say which one is gone.
            absent = sorted(expected.keys() - gpus.keys(), key=natural)
            gone = {d: uuid for d, uuid in earlier.get(node, {}).items() if uuid}
            gone = {d: uuid for d, uuid in gone.items() if uuid not in gpus.values()}
            against = "the baseline has" if earlier else "other nodes have"
            detail = "is missing: the node " * (len(gone or absent) == 1)
            detail += f"shows {pluralize(len(gpus), 'GPU')}, and {against} {len(expected)}"
            where = node, list_cell(gone or absent), list_cell(gone.values()), name
            findings[node] = Finding(
                *where, Kind.MISSING, detail, target, value=len(gpus), expected=len(expected)
            )
    yield from ({finding.node: finding for finding in _gaps(measurements)} | findings).values()
    # If most nodes are absent, this is another fleet, or a rerun of a few nodes.
    known = all_nodes(baseline)
    if len(gone_nodes := known - all_nodes(measurements)) < len(known) / 2:
        for node in sorted(gone_nodes, key=natural):
            yield unmeasured_finding(node, "is in the baseline, and has no rows")


def _gaps(measurements: Sequence[Measurement]) -> Iterator[Finding]:
    """Find gaps in a node's GPU numbers, which needs no other node to compare with."""
    numbers: dict[str, set[int]] = {}
    single = (m.row for m in measurements if len(m.row.nodes) == 1)
    for (node, _), rows in group_by(single, lambda row: (row.node, row.target)).items():
        if len(own := {n for row in rows for n in row.gpu_numbers}) > 1:  # One may be any free GPU.
            numbers.setdefault(node, set()).update(own)
    for node, seen in numbers.items():
        if len(seen) > 2 and (absent := set(range(min(seen), max(seen))) - seen):
            gpus = list_cell(f"cuda:{number}" for number in sorted(absent))
            detail = f"has no rows for {gpus}" if len(absent) > 1 else "has no rows"
            detail += f", though cuda:{max(seen)} has"
            yield Finding(node, gpus, "", "", Kind.MISSING, detail)


def _inventory(measurements: Sequence[Measurement]) -> Inventory:
    inventory: Inventory = {}
    # A target that failed as a whole may not have got as far as listing its GPUs.
    ran = {(m.row.target, m.row.node) for m in measurements if m.ok and len(m.row.nodes) < 2}
    for row in (m.row for m in measurements):
        if row.gpu_numbers and (row.target, row.node) in ran:
            gpus = inventory.setdefault((row.target, row.device_name), {}).setdefault(row.node, {})
            gpus |= zip(row.devices, chain(row.device_ids, repeat("")), strict=False)
    return inventory


def faults(measurements: Sequence[Measurement], warnings: list[str]) -> Iterator[Finding]:
    """Find the devices that failed a check of their health, had errors, or were throttled."""
    yield from _failed_checks(measurements)
    warnings += _warnings_of_checks(measurements)
    yield from _counters(measurements)
    yield from _xids(measurements, warnings)
    yield from _ecc_errors(measurements, warnings)
    yield from _throttled(measurements)


def _failed_checks(measurements: Sequence[Measurement]) -> Iterator[Finding]:
    """Name each fault once, though it may be seen both before and after the run."""
    failed = [m.row for m in measurements if m.row.kind == CaseKind.CHECK and m.row.fails]
    # CUDA that starts on none of several nodes points to the software.
    of_cuda = [m for m in measurements if m.row.case == _CUDA_CHECK]
    if len(all_nodes(of_cuda)) > 1 and all(m.row.fails for m in of_cuda):
        yield _shared_failure(of_cuda)
        failed = [row for row in failed if row.case != _CUDA_CHECK]
    for rows in group_by(failed, lambda row: (row.node, row.device, row.case)).values():
        reasons = dict.fromkeys(part for row in rows for part in row.reason.split("; "))
        detail = f"fails the {rows[0].point['check']} check: {'; '.join(reasons)}"
        yield finding_at(rows[0], Kind.UNHEALTHY, detail, count=len(rows))


def _warnings_of_checks(measurements: Sequence[Measurement]) -> Iterator[str]:
    checks = (m for m in measurements if m.row.kind == CaseKind.CHECK)
    rows = (m.metrics["warning"] for m in checks if "warning" in m.metrics)
    for text, own in group_by(rows, lambda row: row.text).items():
        places = {f"{row.node} {row.device}".removesuffix(" cpu") for row in own}
        places = places if len(places) < 3 else {row.node for row in own}
        yield f"{list_text(sorted(places, key=natural))}: {text}"


def declared_rows(
    measurements: Sequence[Measurement], wanted: Callable[[Metric], bool]
) -> list[Row]:
    """Return the rows of the metrics that their task declares in some way, the oldest first."""
    names = {
        task: [name for name, metric in task_named(task).metrics.items() if wanted(metric)]
        for task in {m.row.task for m in measurements}
    }
    rows = (m.metrics.get(name) for m in measurements for name in names[m.row.task])
    return sorted(filter(None, rows), key=lambda row: row.measured_at)


def _counters(measurements: Sequence[Measurement]) -> Iterator[Finding]:
    """Find the error counters that rose too far, and those that can rise no further."""
    counters = declared_rows(measurements, lambda metric: metric.max_rise is not None)
    for rows in group_by(counters, lambda r: (r.node, r.device_id, r.case, r.metric)).values():
        first, last = rows[0], rows[-1]
        metric, count = task_named(first.task).metrics[first.metric], last.value or 0
        rise, what = count - (first.value or 0), " ".join([*first.point.values(), first.metric])
        if rise > 0 and rise > (limit := metric.allowed_rise(_seconds_between(first, last))):
            detail = f"had errors during the run: {what} rose by {rise:,.0f}"
            yield finding_at(last, Kind.UNHEALTHY, detail, value=rise, expected=limit)
        elif metric.is_saturated(count):
            detail = f"may hide errors: {what} has stopped at its maximum. Reset the counter"
            yield finding_at(last, Kind.UNMEASURED, detail, value=count, conclusive=False)


def _seconds_between(first: Row, last: Row) -> float:
    try:
        start, end = (datetime.fromisoformat(row.measured_at) for row in (first, last))
        return (end - start).total_seconds()
    except (ValueError, TypeError):  # A spreadsheet has rewritten the times.
        return 0.0


def _xids(measurements: Sequence[Measurement], warnings: list[str]) -> Iterator[Finding]:
    """Name the GPU that had an Xid of the hardware's, even if it was one of several ranks."""
    findings: list[Finding] = []
    doubts: list[Finding] = []
    for row in (m.metrics["xids"] for m in measurements if "xids" in m.metrics):
        each = zip(row.devices, row.device_ids, items_of(row.text), strict=False)
        for index, (device, uuid, numbers) in enumerate(each):
            xids = [Xid(int(number)) for number in re.findall(r"[0-9]{1,4}", numbers)]
            # Each node has the same number of ranks, in this order.
            node = (row.nodes or [""])[index * len(row.nodes) // len(row.devices)]
            where = {"node": node, "device": device, "device_id": uuid}
            for into, text in (findings, describe_faults(xids)), (doubts, describe_warnings(xids)):
                detail = f"had {text} in {row.target}"
                into += [finding_at(row, Kind.UNHEALTHY, detail, **where)] if text else []
    warnings += (doubt.sentence for doubt in worst_of_each(doubts, "target"))
    yield from worst_of_each(findings, "target")


def _ecc_errors(measurements: Sequence[Measurement], warnings: list[str]) -> Iterator[Finding]:
    errors = [m for m in measurements if "ecc_errors" in m.metrics and m.positive("ecc_errors")]
    for group in _by_place(errors):
        total = int(sum(m.positive("ecc_errors") for m in group))
        uncorrected = int(sum(m.positive("ecc_uncorrected") for m in group))
        told_apart = all("ecc_uncorrected" in m.metrics for m in group)
        kinds = f" ({uncorrected:,} uncorrected)" if told_apart else ""
        detail = f"had {pluralize(total, 'new ECC error')}{kinds}, first in {group[0].row.target}"
        row = group[0].metrics["ecc_errors"]
        finding = finding_at(row, Kind.ECC, detail, value=total, expected=0, count=len(group))
        if told_apart and not uncorrected and total <= _MAX_CORRECTED:
            warnings.append(finding.sentence)
        else:
            yield finding


def _throttled(measurements: Sequence[Measurement]) -> Iterator[Finding]:
    for group in _by_place([m for m in measurements if "throttled" in m.flags]):
        hottest = max(group, key=lambda m: m.positive("temperature"))
        targets, heat = len({m.row.target for m in group}), hottest.positive("temperature")
        detail = f"throttled itself in {pluralize(targets, 'target')}"
        texts = (
            m.metrics["throttle_reasons"].text for m in group if "throttle_reasons" in m.metrics
        )
        if reasons := sorted({each for text in texts for each in reasons_in(text)}):
            detail += f" ({', '.join(reasons)})"
        if heat:
            row, detail = hottest.metrics["temperature"], f"{detail}, at up to {heat:.0f} °C"
            yield finding_at(row, Kind.THROTTLED, detail, value=heat, count=targets)
        else:
            yield finding_at(hottest.row, Kind.THROTTLED, detail, count=targets)


def identified(findings: Iterable[Finding], measurements: Iterable[Measurement]) -> list[Finding]:
    """Give each finding the serial numbers and PCI addresses of its GPUs, where rows have them."""
    known: dict[str, dict[str, str]] = {"serial": {}, "pci_address": {}}
    for m in measurements:
        for name, values in known.items():
            if row := m.metrics.get(name):
                values |= zip(row.device_ids, items_of(row.text), strict=False)

    def of(finding: Finding, name: str) -> str:
        values = [known[name].get(uuid, "") for uuid in items_of(finding.device_id) if uuid]
        return list_cell(values) if any(values) else ""

    return [replace(f, serial=of(f, "serial"), pci_address=of(f, "pci_address")) for f in findings]


def _by_place(measurements: Sequence[Measurement]) -> Iterator[list[Measurement]]:
    """Group by device, and drop a multi-GPU row if one of its GPUs shows the fault alone."""
    alone = {m.row.device_id for m in measurements}
    for own in group_by(
        measurements, lambda m: (m.row.node, m.row.device, m.row.device_id)
    ).values():
        if len(uuids := own[0].row.device_ids) < 2 or alone.isdisjoint(uuids):
            yield own
