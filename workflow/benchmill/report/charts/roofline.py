"""The roofline: each kernel's rate against its FLOPs for each byte, under the device's limits."""

from collections.abc import Iterator, Sequence

from benchmill.report.charts import drawing
from benchmill.report.charts.drawing import Chart, Machines, Section, Trace
from benchmill.results.peaks import vendor_peak
from benchmill.table.measurements import Measurement, group_by, number_text


def sections(measurements: Sequence[Measurement], machines: Machines) -> Iterator[Section]:
    placed = {m: x for m in measurements if m.display.marker and (x := intensity(m))}
    alike = group_by(placed, machines.name).values()
    charts = [_roofline({m: placed[m] for m in own}, machines) for own in alike]
    blurb = (
        "Under the slope a kernel waits for memory, and under the flat for arithmetic. Bytes count "
        "each operand once. Circles are square matmuls, squares other shapes, diamonds "
        "convolutions and triangles vectors."
    )
    yield Section("roofline", "Roofline", blurb, list(filter(None, charts)))


def intensity(m: Measurement) -> float | None:
    """FLOPs for each byte that has to be read or written."""
    if not m.positive("flops") or "cache-resident" in m.flags:
        return None
    flops = m.positive("flops") * m.positive("latency_mean") * 1e9
    try:
        return m.task.intensity(m.row.point, m.row.precision, flops)
    except (KeyError, ValueError, ZeroDivisionError):  # A case of a form that we do not know.
        return None


def _roofline(placed: dict[Measurement, float], machines: Machines) -> Chart | None:
    first = next(iter(placed))
    if peak := vendor_peak(first.row.device_name):
        bandwidth, tops, whose = peak.bandwidth, peak.tflops, "the vendor's peaks"
    else:
        bandwidth = max(m.positive("bandwidth") for m in placed)
        # No point may lie above a roof, and a convolution can beat the matmuls.
        fastest = sorted(placed, key=lambda m: m.positive("flops"))
        matmuls = (m for m in placed if m.display.reaches_peak and not m.positive("bandwidth"))
        peaked = {m.row.precision for m in matmuls}
        tops = {m.row.precision: m.positive("flops") for m in fastest if m.row.precision in peaked}
        whose = "the best that was measured"
    precisions = group_by(placed, lambda m: m.row.precision)
    tops = {precision: top for precision, top in tops.items() if precision in precisions}
    if not (bandwidth and tops):
        return None
    slope = bandwidth / 1e3
    left = min(*placed.values(), min(tops.values()) / slope) / 2
    right = max(*placed.values(), max(tops.values()) / slope) * 2
    data: list[Trace] = []
    for index, (precision, ms) in enumerate(precisions.items()):
        colour, name = drawing.colour_of(index), precision
        if top := tops.get(precision):
            name += f": {number_text(top)}"
            roof = drawing.guide(precision, [top / slope, right], [top, top], colour)
            data.append(roof | {"showlegend": False})
        x, y = (placed[m] for m in ms), (m.positive("flops") for m in ms)
        marker = {"color": colour, "symbol": [m.display.marker for m in ms], "size": 8}
        hovers = [drawing.hover(f"{m.row.target} {m.row.case}", m, "flops") for m in ms]
        data.append(drawing.dots(x, y, marker, name=drawing.text(name), hovertext=hovers))
    knee, name = max(tops.values()) / slope, f"{number_text(bandwidth)} GB/s"
    data.append(drawing.guide(name, [left, knee], [left * slope, knee * slope]))
    layout = {
        "height": 380,
        "xaxis": drawing.log_axis("FLOPs for each byte", [left, right], room=0),
        "yaxis": drawing.log_axis("TFLOP/s", [y for trace in data for y in trace["y"]]),
    }
    return Chart(first.row.device_name, machines.note(first, f"roofs are {whose}"), data, layout)
