"""A bar for each measurement, with its interval, and its peak where one is known."""

from collections.abc import Sequence

from benchmill.report.charts import drawing
from benchmill.report.charts.drawing import Chart, Machines, Trace, short
from benchmill.table.ceilings import peak_of, peak_share
from benchmill.table.choices import Speedups
from benchmill.table.measurements import (
    Measurement,
    group_by,
    is_rate,
    number_text,
    relative_width,
    unit_of,
)

_NARROW_LABEL = 36

Bar = tuple[float, str, Measurement]
"""Its line, counted from the top, and its name."""


def bars(
    title: str,
    measurements: Sequence[Measurement],
    metric: str,
    machines: Machines,
    speedups: Speedups | None = None,
) -> Chart:
    """The fastest first. Several machines' bars for the same settings stand together."""
    named = list(zip(drawing.names(measurements), measurements, strict=True))
    groups = sorted(
        group_by(named, lambda n: n[0]).values(), key=lambda g: -max(m.speed for _, m in g)
    )
    mixed = len({machines.name(m) for m in measurements}) > 1
    placed: list[Bar] = []
    ticks, line = {}, 0.0
    for own in groups:
        if len(placed) >= drawing.MAX_BARS:
            break
        ticks[line + (len(own) - 1) / 2] = own[0][0]
        placed += [(line + index, name, m) for index, (name, m) in enumerate(own)]
        line += len(own) + 0.5 * mixed
    data = [
        _trace(own, metric, machine, machines.colour(machine) if mixed else None)
        for machine, own in group_by(placed, lambda bar: machines.name(bar[2])).items()
    ]
    marks = _marks(placed, metric, speedups or Speedups([]))
    reach = max(marks[0]["x"]) * (1.8 if len(marks) > 1 else 1.5 if speedups else 1.22)
    units = " or ".join(dict.fromkeys(unit_of(m.metrics[metric]) for _, _, m in placed))
    better = "longer" if is_rate(measurements[0].row.task, metric) else "shorter"
    layout = {
        "height": drawing.list_height(line + mixed),
        "barmode": "overlay",
        "showlegend": mixed,
        "xaxis": drawing.axis(f"{units}; {better} is better", range=[0, short(reach)]),
        "yaxis": drawing.label_axis(ticks, line),
    }
    note = _note(measurements, len(placed))
    note = note if mixed else machines.note(measurements[0], note)
    wide = max(map(len, ticks.values())) > _NARROW_LABEL
    return Chart(title, note, [*data, *marks], layout, wide)


def _trace(own: Sequence[Bar], metric: str, machine: str, colour: str | None) -> Trace:
    ms = [m for _, _, m in own]
    return {
        "type": "bar",
        "name": drawing.text(machine),
        "orientation": "h",
        "width": 0.9 if colour else 0.72,
        "y": [y for y, _, _ in own],
        "x": [short(m.positive(metric)) for m in ms],
        "error_x": drawing.whiskers(ms, metric),
        "marker": {"color": colour or list(map(drawing.runtime_colour, ms))},
        "hovertext": [drawing.hover(name, m, metric) for _, name, m in own],
    }


def _marks(placed: Sequence[Bar], metric: str, speedups: Speedups) -> list[Trace]:
    """Each value in words, past its whisker and its peak; and then the peaks."""
    ends, words, peaks = [], [], {}
    for y, _, m in placed:
        value, share = m.positive(metric), peak_share(m)
        if share and (peak := peak_of(m)):
            peaks[y] = peak
        width = relative_width(m.metrics[metric])
        ends.append(short(max(value * (1 + (width or 0)), peaks.get(y, 0))))
        of_peak = f", {drawing.share_text(share, width)} of peak" if share else ""
        gain = (
            f" ({speedup.ratio.text}\N{MULTIPLICATION SIGN})" if (speedup := speedups.of(m)) else ""
        )
        words.append(f"  {number_text(value)}{gain}{of_peak}")
    quiet = {"showlegend": False, "hoverinfo": "skip", "cliponaxis": False}
    labels = {"x": ends, "y": [y for y, _, _ in placed], "text": words}
    found = [quiet | labels | {"mode": "text", "textposition": "middle right"}]
    if peaks:
        tick = {"symbol": "line-ns", "size": 14, "line": {"width": 2, "color": drawing.GREY}}
        at = {"x": list(peaks.values()), "y": list(peaks)}
        found.append(quiet | at | {"mode": "markers", "marker": tick})
    return found


def _note(measurements: Sequence[Measurement], shown: int) -> str:
    """What all the bars share, and so their names leave out."""
    first, parts = measurements[0].row, []
    if (first.batch_size or 1) > 1 and all(
        m.row.batch_size == first.batch_size for m in measurements
    ):
        parts.append(f"batch {first.batch_size}")
    cases = [m.row.case.split() for m in measurements]
    parts.append(" ".join(pair for pair in cases[0] if all(pair in case for case in cases)))
    if shown < len(measurements):
        parts.append(f"the fastest {shown} of {len(measurements)}")
    return "; ".join(filter(None, parts))
