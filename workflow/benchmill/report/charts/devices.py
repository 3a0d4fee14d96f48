"""Charts that tell devices apart: maps of nodes by GPUs, and power and heat over time."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

from benchmill.accept.findings import Finding
from benchmill.report.charts import drawing
from benchmill.report.charts.drawing import Chart, Section, Trace, text
from benchmill.report.evidence import Evidence
from benchmill.results.samples import Reading
from benchmill.table.measurements import Measurement, amount_text, group_by, number_text, unit_of
from benchmill.table.pairing import natural

# The ends of the scale, in percent from the median.
_REACH = 12
_MAX_CELLS = 40_000
_MAX_TIMELINES = 12
_MAX_POINTS = 240
_READINGS = {"power_w": ("power", "W"), "temperature": ("temperature", "°C")}


def sections(
    measurements: Sequence[Measurement], findings: Sequence[Finding], evidence: Evidence
) -> Iterator[Section]:
    maps, left_out = _maps(measurements, findings)
    blurb = (
        "Each cell is a device's speed against the median of its model: orange is slower and blue "
        "faster. A cross is a failure, and a ring a device with no result. A sweep is shown by its "
        "fastest case, or by that of a finding."
    )
    cut = f" {left_out:,} more targets have no map, to keep this file small." * bool(left_out)
    yield Section("devices", "Nodes and GPUs", blurb + cut, maps)
    blurb = "From the monitor: targets that throttled, and then the longest."
    yield Section("power", "Power and temperature", blurb, list(_timelines(measurements, evidence)))


def _maps(
    measurements: Sequence[Measurement], findings: Sequence[Finding]
) -> tuple[list[Chart], int]:
    noted = {f.target: f.case for f in reversed(findings) if f.shortfall}
    rank = {target: index for index, target in enumerate(reversed(noted))}
    targets = group_by(measurements, lambda m: (m.source, m.row.target))
    several = [(key, own) for key, own in targets.items() if len(own) > 1]
    charts: list[Chart] = []
    cells = left_out = 0
    for (source, target), own in sorted(several, key=lambda t: rank.get(t[0][1], len(rank))):
        cases = group_by((m for m in own if m.speed), lambda m: m.row.case)
        cases = {case: ms for case, ms in cases.items() if len(ms) > 1}
        if not cases:
            continue
        case = max(cases, key=lambda c: (c == noted.get(target), _merit(cases[c])))
        failed = [m for m in own if m.row.fails and m.row.case in ("", case)]
        if (cells := cells + len(cases[case])) > _MAX_CELLS and charts:
            left_out += 1
        else:
            charts.append(_map(source, cases[case], failed))
    return charts, left_out


def _merit(peers: Sequence[Measurement]) -> tuple[bool, float]:
    return "cache-resident" not in peers[0].flags, median(m.speed for m in peers)


def _map(source: str, timed: Sequence[Measurement], failed: Sequence[Measurement]) -> Chart:
    def slot(m: Measurement) -> str:
        return "all" if len(m.row.devices) > 1 else m.row.device

    models = group_by(timed, lambda m: m.row.device_name)
    middle = {name: median(m.speed for m in ms) for name, ms in models.items()}
    nodes = sorted({m.row.node for m in (*timed, *failed)}, key=natural)
    slots = sorted({slot(m) for m in timed} | {slot(m) for m in failed if slot(m)}, key=natural)
    # Many nodes lie along the page's width, and few down it.
    wide = len(nodes) > 12
    columns, lines = (nodes, slots) if wide else (slots, nodes)
    across, down = ({name: i for i, name in enumerate(names)} for names in (columns, lines))

    def cell(node: str, device: str) -> tuple[int, int]:
        return (across[node], down[device]) if wide else (across[device], down[node])

    z: list[list[float | None]] = [[None] * len(columns) for _ in lines]
    hovers = [[""] * len(columns) for _ in lines]
    for m in timed:
        assert m.headline
        x, y = cell(m.row.node, slot(m))
        z[y][x] = off = round(100 * (m.speed / middle[m.row.device_name] - 1), 1) + 0.0  # No -0.
        hovers[y][x] = text(f"{m.row.node} {slot(m)}: {amount_text(m.headline)}, {off:+}%")
    bar = {"thickness": 10, "ticksuffix": "%", "outlinewidth": 0, "tickvals": [-10, 0, 10]}
    heat: Trace = {"type": "heatmap", "z": z, "hovertext": hovers, "hoverongaps": False}
    heat |= {"zmin": -_REACH, "zmax": _REACH, "colorbar": bar}
    heat |= {"xgap": 2 if len(columns) < 100 else 0, "ygap": 2}
    if not wide:
        heat |= {"texttemplate": "%{z:+.1f}", "textfont": {"size": 11}}
    crosses = {
        cell(m.row.node, device): text(f"{m.row.node} {device}: {m.row.status}")
        for m in failed
        for device in ([slot(m)] if slot(m) else slots)
    }
    empty = ((x, y) for y, line in enumerate(z) for x, off in enumerate(line) if off is None)
    holes = {place: "no result" for place in empty if place not in crosses}
    data = [heat]
    for symbol, marks in (("x", crosses), ("circle-open", holes)):
        if marks:
            marker = {"symbol": symbol, "color": "ink", "size": 8}
            at = {"x": [x for x, _ in marks], "y": [y for _, y in marks]}
            data.append(at | {"mode": "markers", "marker": marker, "hovertext": [*marks.values()]})
    step = math.ceil(len(columns) / 64)
    layout = {
        "height": (90 if wide else 44) + 24 * max(len(lines), 3),
        "showlegend": False,
        "xaxis": {
            "tickvals": list(range(0, len(columns), step)),
            "ticktext": list(map(text, columns[::step])),
            "range": [-0.5, len(columns) - 0.5],
            "showgrid": False,
            "tickangle": -90 if wide else 0,
        },
        "yaxis": drawing.label_axis(dict(enumerate(lines)), len(lines))
        | {"range": [len(lines) - 0.5, -0.5]},
    }
    row = timed[0].headline
    assert row
    medians = [
        f"{number_text(median(m.positive(row.metric) for m in ms))} {unit_of(row)}"
        + f" on {name}" * (len(models) > 1)
        for name, ms in models.items()
    ]
    note = "; ".join(filter(None, [source, row.case, f"median {row.metric} {', '.join(medians)}"]))
    return Chart(row.target, note, data, layout, wide)


def _timelines(measurements: Sequence[Measurement], evidence: Evidence) -> Iterator[Chart]:
    jobs = group_by(
        (m for m in measurements if m.row.device_id), lambda m: (m.source, m.row.target, m.row.node)
    )
    watched = [(own, size) for own in jobs.values() if (size := evidence.monitor_bytes(own[0]))]
    watched.sort(key=lambda job: (not any("throttled" in m.flags for m in job[0]), -job[1]))
    for own, _ in watched[:_MAX_TIMELINES]:
        rows = {m.row.device_id: m.row for m in own}.values()
        labels = {
            uuid: device
            for row in rows
            for uuid, device in zip(row.device_ids, row.devices, strict=False)
        }
        readings = [reading for reading in evidence.readings(own[0]) if reading.device_id]
        note = "; ".join(filter(None, [own[0].source, own[0].row.target]))
        for field, (words, unit) in _READINGS.items():
            if data := _traces(readings, field, labels):
                axes = {"xaxis": drawing.axis("seconds"), "yaxis": drawing.axis(unit)}
                title = f"{own[0].row.node}: {words}"
                yield Chart(title, note, data, axes | {"height": 280, "showlegend": True})


def _traces(readings: Sequence[Reading], field: str, labels: dict[str, str]) -> list[Trace]:
    known = [reading for reading in readings if getattr(reading, field) is not None]
    if len({reading.time for reading in known}) < 2:
        return []
    start, data = min(reading.time for reading in known), []
    for index, (uuid, own) in enumerate(group_by(known, lambda reading: reading.device_id).items()):
        # The highest of each stretch, so that thinning hides no peak.
        step = math.ceil(len(own) / _MAX_POINTS)
        stretches = (own[at : at + step] for at in range(0, len(own), step))
        kept = [max(part, key=lambda reading: getattr(reading, field)) for part in stretches]
        x, y = [round(r.time - start, 1) for r in kept], [getattr(r, field) for r in kept]
        name = labels.get(uuid, uuid)
        data.append(drawing.line(index, name, x, y, mode="lines", hoverinfo="x+y+name"))
    if field == "power_w" and (limit := max(r.power_limit_w or 0 for r in known)):
        end = max(reading.time for reading in known) - start
        data.append(drawing.guide("limit", [0, end], [limit, limit]))
    return data
