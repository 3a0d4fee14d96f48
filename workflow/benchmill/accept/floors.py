"""Hold each node to the pass marks, so that a fault that all nodes share shows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchmill.accept.findings import Finding, Kind, finding_at, shortfall_finding
from benchmill.accept.nodes import gpus_of
from benchmill.config.pass_marks import Floor, PassMarks, builtin_floors
from benchmill.results.peaks import vendor_peak
from benchmill.results.status import Status
from benchmill.table.measurements import (
    Measurement,
    defaults_of,
    group_by,
    list_text,
    pluralize,
    relative_width,
)
from benchmill.table.ratios import Ratio

# Each flag, what it means, and the pass marks that allow it.
_TRANSPORTS = {
    "plain-sockets": ("over plain sockets", ("sockets",)),
    "no-gpudirect": ("without GPUDirect", ("sockets", "rdma")),
}


def too_few_gpus(measurements: Sequence[Measurement], expected: int) -> Iterator[Finding]:
    gpus = gpus_of(measurements)
    for node, own in group_by(measurements, lambda m: m.row.node).items():
        count = len(gpus.get(node, ()))
        # A node whose targets failed may not have got as far as listing its GPUs.
        unknown = not count and any(m.row.fails or m.smoke for m in own)
        if len(own[0].row.nodes) < 2 and count < expected and not unknown:
            detail = f"shows {pluralize(count, 'GPU')}, and the pass mark is {expected}"
            name = next(iter(gpus.get(node, {}).values()), "")
            yield Finding(node, "", "", name, Kind.MISSING, detail, value=count, expected=expected)


def slow_transports(measurements: Sequence[Measurement], slowest: str) -> Iterator[Finding]:
    """Find the targets whose nodes were joined by less than the slowest transport that passes."""
    for flag, (what, allowed_by) in _TRANSPORTS.items():
        flagged = (m for m in measurements if slowest not in allowed_by and flag in m.flags)
        for m, *_ in group_by(flagged, lambda m: (m.row.target, m.row.node)).values():
            detail = f"ran {m.row.target} {what}, and `pass_marks.transport` is {slowest}"
            yield finding_at(m.row, Kind.TRANSPORT, detail)


def held_to_floors(
    measurements: Sequence[Measurement], marks: PassMarks, warnings: list[str]
) -> list[tuple[Floor, Measurement]]:
    """Pair floors with the measurements that must reach them: the best of sizes and NUMA nodes."""
    gpus = gpus_of(measurements)
    floors = [*marks.floors, *(builtin_floors() if marks.builtin_floors else ())]
    by_task = group_by(enumerate(floors), lambda pair: pair[1].task)
    best: dict[tuple[object, ...], tuple[Floor, Measurement]] = {}
    used, without = set(), set()
    for m in measurements:
        own = gpus.get(m.row.nodes[0], {}) if m.row.node else {}
        model = own.get(m.row.device) or next(iter(own.values()), m.row.device_name)
        candidates = [pair for pair in by_task.get(m.row.task, []) if _is_for(pair[1], model)]
        facts = _facts(m, len(own)) if candidates else {}
        for index, floor in candidates:
            # A site's floor is a demand, which a target that was skipped has not met.
            skipped = m.row.status == Status.SKIPPED and index < len(marks.floors)
            if (skipped or (m.ok and m.positive(floor.metric))) and _holds(floor, facts, skipped):
                case = m.row.point.items()
                route = [pair for pair in case if pair[0] not in ("numa", *floor.at_least)]
                key = index, m.row.target, m.row.node, m.row.device, m.row.device_id, *route
                if m.positive(floor.metric) >= best.get(key, (floor, m))[1].positive(floor.metric):
                    best[key] = floor, m
                used.add(index)
                break
        if own and not any(floor.gpu and _is_for(floor, model) for floor in floors):
            without.add(model)
    if without and marks.builtin_floors:
        warnings.append(f"no floor is known for {list_text(sorted(without))}; add your own")
    models = {name for own in gpus.values() for name in own.values()}
    for index, floor in enumerate(marks.floors if measurements else ()):
        if index not in used and (not floor.gpu or any(_is_for(floor, name) for name in models)):
            warnings.append(f"the floor of {floor.min:g} on {floor.task} applies to no result")
    return list(best.values())


def below_floors(
    held: Sequence[tuple[Floor, Measurement]], warnings: list[str]
) -> Iterator[Finding]:
    unsure = []
    for floor, m in held:
        if not m.ok:
            detail = f"skipped {m.row.label}, which has a floor: {m.row.reason}"
            yield finding_at(m.row, Kind.BELOW_FLOOR, detail)
            continue
        row = m.metrics[floor.metric]
        ratio = Ratio(m.positive(floor.metric) / floor.min, relative_width(row))
        if ratio.interval and not ratio.distinct:
            unsure.append(f"{row.label} on {row.node}")
        if ratio.value < 1:
            words = "below its floor", floor.source
            yield shortfall_finding(row, Kind.BELOW_FLOOR, ratio, floor.min, *words)
    if unsure:
        warnings.append(
            f"noise could put {list_text(unsure)} on the other side of the floor; raise `budget`"
        )


def _is_for(floor: Floor, device_name: str) -> bool:
    peak = vendor_peak(device_name)
    return not floor.gpu or device_name in floor.gpu or (peak is not None and peak.gpu in floor.gpu)


def _facts(m: Measurement, gpus: int) -> dict[str, Any]:
    """Return all that a floor can ask of a measurement."""
    columns = ("benchmark", "model", "runtime", "precision", "scenario", "batch_size", "ranks")
    facts = {**defaults_of(m.row.task), **m.settings, "nodes": len(m.row.nodes), "gpus": gpus}
    facts |= {name: value for name in columns if (value := getattr(m.row, name))}
    return facts | m.row.point


def _holds(floor: Floor, facts: Mapping[str, Any], skipped: bool) -> bool:
    """A target that was skipped has no cases, so what only a case could say is taken to hold."""
    for key, wanted in floor.when.items():
        if str(facts.get(key, wanted if skipped else None)).lower() != str(wanted).lower():
            return False
    for key, least in floor.at_least.items():
        given = str(facts.get(key) or (least if skipped else ""))
        if not (given.isdecimal() and int(given) >= least):
            return False
    return True
