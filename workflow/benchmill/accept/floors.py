"""Hold each node to the pass marks, so that a fault that all nodes share shows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchmill.accept.findings import Finding, Kind, finding_at, shortfall_finding
from benchmill.accept.hosts import Hosts
from benchmill.accept.nodes import gpus_of, never_finished
from benchmill.config.pass_marks import Floor, Link, PassMarks, builtin_floors
from benchmill.results.peaks import vendor_peak
from benchmill.results.status import Status
from benchmill.table.measurements import (
    Measurement,
    defaults_of,
    group_by,
    list_text,
    number_text,
    pluralize,
    relative_width,
)
from benchmill.table.pairing import natural
from benchmill.table.ratios import Ratio

# Each flag, what it means, and the pass marks that allow it.
_TRANSPORTS = {
    "plain-sockets": ("over plain sockets", ("sockets",)),
    "no-gpudirect": ("without GPUDirect", ("sockets", "rdma")),
}
_LINKS = {"pcie": "the PCIe link to the CPU", "port": "the port", "fabric": "the fabric"}


def too_few_gpus(measurements: Sequence[Measurement], expected: int) -> Iterator[Finding]:
    gpus = gpus_of(measurements)
    for node, own in group_by(measurements, lambda m: m.row.node).items():
        count = len(gpus.get(node, ()))
        # A node whose targets failed may not have got as far as listing its GPUs.
        unknown = any(never_finished(m) if count else m.row.fails or m.smoke for m in own)
        if len(own[0].row.nodes) < 2 and count < expected and not unknown:
            detail = f"shows {pluralize(count, 'GPU')}, and the pass mark is {expected}"
            name = next(iter(gpus.get(node, {}).values()), "")
            yield Finding(node, "", "", name, Kind.MISSING, detail, value=count, expected=expected)


def slow_transports(
    measurements: Sequence[Measurement], marks: PassMarks | None, hosts: Hosts
) -> Iterator[Finding]:
    """Find the targets whose nodes were joined by less than the slowest transport that passes."""
    for flag, (what, allowed_by) in _TRANSPORTS.items():
        flagged = (m for m in measurements if flag in m.flags)
        for m, *_ in group_by(flagged, lambda m: (m.row.target, m.row.node)).values():
            slowest = (marks and marks.transport) or hosts.transport(m.row.nodes, bool(marks))
            if slowest not in allowed_by:
                detail = f"ran {m.row.target} {what}, and `pass_marks.transport` is {slowest}"
                yield finding_at(m.row, Kind.TRANSPORT, detail)


def held_to_floors(
    measurements: Sequence[Measurement], marks: PassMarks, hosts: Hosts, warnings: list[str]
) -> list[tuple[Floor, Measurement]]:
    """Pair floors with the measurements that must reach them: the best of sizes and NUMA nodes."""
    gpus = gpus_of(measurements)
    floors = [*marks.floors, *(builtin_floors() if marks.builtin_floors else ())]
    by_task = group_by(enumerate(floors), lambda pair: pair[1].task)
    metrics = {floor.metric for floor in floors}
    best: dict[tuple[object, ...], tuple[Floor, Measurement]] = {}
    used = set()
    of_other_gpus: dict[tuple[object, ...], bool] = {}  # Whether another model has a floor.
    notes: dict[str, set[str]] = {}

    def note(m: Measurement, text: str) -> None:
        notes.setdefault(text, set()).update(m.row.nodes)

    for m in (m for m in measurements if m.row.task in by_task):
        own = gpus.get(m.row.nodes[0], {}) if m.row.node else {}
        model = own.get(m.row.device) or next(iter(own.values()), m.row.device_name)
        facts = _facts(m, len(own)) | {"nvls": hosts.used_nvls(m.row)}
        # A site's floor is a demand, which a target that was skipped has not met.
        skipped = m.row.status == Status.SKIPPED
        measured = {name for name in metrics & m.metrics.keys() if m.ok and m.positive(name)}
        of_metric = [
            (index, floor)
            for index, floor in by_task[m.row.task]
            if (index < len(marks.floors) if skipped else floor.metric in measured)
        ]
        found = _first_floor(of_metric, model, facts, skipped)
        if found is None:
            if (alike := (m.row.target, m.row.case, m.ok, len(own))) not in of_other_gpus:
                others = (floor for index, floor in of_metric if index >= len(marks.floors))
                of_other_gpus[alike] = any(_holds(floor, facts, False) for floor in others)
            if own and of_other_gpus[alike]:
                note(m, f"no floor is known for {m.row.task} on {model}, so only peers judge it")
            continue
        index, floor = found
        used.add(index)
        rates = {link: hosts.rate(link, m.row) for link in floor.scales_with if not skipped}
        if unknown := [_LINKS[link] for link, rate in rates.items() if not rate]:
            note(m, f"`health` found no rate for {unknown[0]}, so only peers judge {m.row.task}")
            continue
        if found != _first_floor(of_metric, model, facts | {"nvls": True}, skipped):
            note(m, f"NCCL did not report NVLink SHARP (NVLS), so the floor is {floor.min:g}")
        route = [pair for pair in m.row.point.items() if pair[0] not in ("numa", *floor.at_least)]
        key = index, m.row.target, m.row.node, m.row.device, m.row.device_id, *route
        if m.positive(floor.metric) >= best.get(key, (floor, m))[1].positive(floor.metric):
            best[key] = _scaled(floor, rates), m
    warnings += (f"{list_text(sorted(on, key=natural))}: {x}" for x, on in notes.items())
    models = {name for own in gpus.values() for name in own.values()}
    for index, floor in enumerate(marks.floors if measurements else ()):
        if index not in used and (not floor.gpu or any(_is_for(floor, name) for name in models)):
            warnings.append(f"the floor of {floor.min:g} on {floor.task} applies to no result")
    return list(best.values())


def _first_floor(
    floors: Sequence[tuple[int, Floor]], model: str, facts: Mapping[str, Any], skipped: bool
) -> tuple[int, Floor] | None:
    own = (pair for pair in floors if _is_for(pair[1], model))
    return next((pair for pair in own if _holds(pair[1], facts, skipped)), None)


def _scaled(floor: Floor, rates: Mapping[Link, float]) -> Floor:
    """Lower a floor for the link that falls furthest short of the one that it was made for."""
    shares = {link: rate / floor.scales_with[link] for link, rate in rates.items()}
    if min(shares.values(), default=1) >= 1:
        return floor
    link = min(shares, key=shares.__getitem__)
    source = f"{floor.source}, scaled to the {number_text(rates[link])} GB/s of {_LINKS[link]}"
    return floor.model_copy(update={"min": floor.min * shares[link], "source": source})


def below_floors(
    held: Sequence[tuple[Floor, Measurement]],
    measurements: Sequence[Measurement],
    warnings: list[str],
) -> Iterator[Finding]:
    can_run = {m.row.target for m in measurements if m.ok}
    unsure = []
    for floor, m in held:
        if not m.ok:
            detail = f"skipped {m.row.label}, which has a floor: {m.row.reason}"
            yield finding_at(m.row, Kind.BELOW_FLOOR, detail, conclusive=m.row.target in can_run)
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
    facts["all_gpus"] = m.row.ranks == gpus * len(m.row.nodes)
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
