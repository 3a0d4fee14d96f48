"""A bar for each measurement, with its interval, and its peak where one is known."""

from collections.abc import Mapping, Sequence

from benchmill.report.charts import drawing
from benchmill.report.charts.drawing import Chart, Machines, Trace, runtime_colour, short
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


def bars(
    title: str,
    measurements: Sequence[Measurement],
    metric: str,
    machines: Machines,
    speedups: Speedups | None = None,
) -> Chart:
    """The fastest first. Several machines' bars for the same settings stand together."""
    named = drawing.names(measurements)
    groups = group_by(measurements, named.__getitem__).values()
    mixed = len({machines.name(m) for m in measurements}) > 1
    placed: dict[Measurement, float] = {}  # Each one's line, counted from the top.
    ticks, line = {}, 0.0
    for own in sorted(groups, key=lambda own: -max(m.speed for m in own)):
        if len(placed) >= drawing.MAX_BARS:
            break
        ticks[line + (len(own) - 1) / 2] = named[own[0]]
        placed |= {m: line + index for index, m in enumerate(own)}
        line += len(own) + 0.5 * mixed
    data = [
        {
            "type": "bar",
            "name": drawing.text(name),
            "orientation": "h",
            "width": 0.9 if mixed else 0.72,
            "y": [placed[m] for m in ms],
            "x": [short(m.positive(metric)) for m in ms],
            "error_x": drawing.whiskers(ms, metric),
            "marker": {"color": machines.colour(name) if mixed else list(map(runtime_colour, ms))},
            "hovertext": [drawing.hover(named[m], m, metric) for m in ms],
        }
        for name, ms in group_by(placed, machines.name).items()
    ]
    marks = _marks(placed, metric, speedups or Speedups([]))
    reach = max(marks[0]["x"]) * (1.8 if len(marks) > 1 else 1.5 if speedups else 1.22)
    units = " or ".join(dict.fromkeys(unit_of(m.metrics[metric]) for m in placed))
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


def stacked(
    title: str,
    note: str,
    labels: Sequence[str],
    parts: Mapping[str, Sequence[tuple[float, str]]],
    whole: str,
) -> Chart:
    """A bar for each label, split into parts. A part has a share and a hover text in each bar."""
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "hovertext": [drawing.text(f"{name}, {share:.1%}: {text}") for share, text in own],
            "x": [short(100 * share) for share, _ in own],
            "y": list(range(len(own))),
            "marker": {"color": drawing.colour_of(index)},
        }
        for index, (name, own) in enumerate(parts.items())
        if any(share for share, _ in own)
    ]
    layout = {
        "height": drawing.list_height(len(labels) + 3),
        "barmode": "stack",
        "showlegend": True,
        "legend": {"traceorder": "normal"},
        "xaxis": drawing.axis(f"% of {whole}", range=[0, 100]),
        "yaxis": drawing.label_axis(dict(enumerate(labels)), len(labels)),
    }
    return Chart(title, note, data, layout)


def _marks(placed: Mapping[Measurement, float], metric: str, speedups: Speedups) -> list[Trace]:
    """Each value in words, past its whisker and its peak; and then the peaks."""
    ends, words, peaks = [], [], {}
    for m, y in placed.items():
        value, share = m.positive(metric), peak_share(m)
        if share and (peak := peak_of(m)):
            peaks[y] = peak
        width = relative_width(m.metrics[metric])
        ends.append(short(max(value * (1 + (width or 0)), peaks.get(y, 0))))
        of_peak = f", {drawing.share_text(share, width)} of peak" if share else ""
        speedup = speedups.of(m)
        gain = f" ({speedup.ratio.text}\N{MULTIPLICATION SIGN})" if speedup else ""
        words.append(f"  {number_text(value)}{gain}{of_peak}")
    quiet = drawing.QUIET | {"cliponaxis": False}
    labels = {"x": ends, "y": list(placed.values()), "text": words}
    found = [quiet | labels | {"mode": "text", "textposition": "middle right"}]
    if peaks:
        tick = {"symbol": "line-ns", "size": 14, "line": {"width": 2, "color": drawing.GREY}}
        found.append(drawing.dots(peaks.values(), peaks, tick, **quiet))
    return found


def _note(measurements: Sequence[Measurement], shown: int) -> str:
    """What all the bars share, and so their names leave out."""
    batch, *others = {m.row.batch_size or 1 for m in measurements}
    parts = [f"batch {batch}"] if batch > 1 and not others else []
    cases = [m.row.case.split() for m in measurements]
    parts.append(" ".join(pair for pair in cases[0] if all(pair in case for case in cases)))
    if shown < len(measurements):
        parts.append(f"the fastest {shown} of {len(measurements)}")
    return "; ".join(filter(None, parts))
