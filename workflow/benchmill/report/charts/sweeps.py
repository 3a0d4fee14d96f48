"""Charts of the micro-benchmarks: a metric over a size, under the vendor's peak."""

from collections.abc import Iterator, Sequence

from benchmill.report.charts import drawing
from benchmill.report.charts.bars import bars
from benchmill.report.charts.drawing import Chart, Lines, Machines, Section, Trace
from benchmill.spec.cases import case_name
from benchmill.table.ceilings import peak_of
from benchmill.table.measurements import Measurement, group_by, number_text, unit_of

_SUBTITLES = {
    "busbw": ": bus bandwidth",
    "latency": ": latency",
    "latency_mean": ": time of a call",
}
_SIZE_KEYS = ("size", "bytes", "min_bytes", "max_bytes")


def sections(measurements: Sequence[Measurement], machines: Machines) -> Iterator[Section]:
    kinds = {m: (m.row.task, m.headline.metric) for m in measurements if m.row.case and m.headline}
    charts = []
    for (task, metric), own in group_by(kinds, kinds.__getitem__).items():
        title, swept = (own[0].display.title or task) + _SUBTITLES.get(metric, ""), set()
        for alike in group_by((m for m in own if _size(m)), machines.name).values():
            series = _series(alike)
            swept |= {m for ms in series.values() for m in ms}
            charts += [_lines(title, metric, part, machines) for part in drawing.in_parts(series)]
        if rest := [m for m in own if m not in swept]:
            charts.append(bars(title, rest, metric, machines))
    blurb = (
        "A dashed line or a tick is the vendor's peak, where one is known. A hollow point "
        "fits in a cache, and so is not the speed of memory."
    )
    yield Section("hardware", "Hardware", blurb, charts)


def _size(m: Measurement) -> int:
    case = m.row.point
    size = case.get("size") or case.get("bytes") or ""
    return int(size) if size.isdecimal() else 0


def _series(measurements: Sequence[Measurement]) -> Lines:
    """A list under `size` makes several targets, which are points of one line all the same."""
    named = drawing.names(measurements, without=(*_SIZE_KEYS, "case", "test"))

    def name_of_line(m: Measurement) -> str:
        rest = {k: v for k, v in m.row.point.items() if k not in _SIZE_KEYS}
        return f"{named[m]} {case_name(**rest)}".strip()

    lines = {name: sorted(ms, key=_size) for name, ms in group_by(named, name_of_line).items()}
    return {name: ms for name, ms in lines.items() if _size(ms[0]) != _size(ms[-1])}


def _lines(title: str, metric: str, series: Lines, machines: Machines) -> Chart:
    points = [m for ms in series.values() for m in ms]
    first, sizes = points[0], sorted(set(map(_size, points)))
    data: list[Trace] = []
    peaks: dict[float, str] = {}
    for index, (name, ms) in enumerate(series.items()):
        hovers = [drawing.hover(f"{name} {m.row.case}", m, metric, "peak_share") for m in ms]
        across = {m: _size(m) for m in ms}
        trace = drawing.metric_line(index, name, across, metric, hovertext=hovers)
        symbol = trace["marker"]["symbol"]
        trace["marker"]["symbol"] = [symbol + "-open" * ("cache-resident" in m.flags) for m in ms]
        data.append(trace)
        if peak := peak_of(ms[0]):
            peaks[peak] = drawing.GREY if peak in peaks else drawing.colour_of(index)
    for peak, colour in peaks.items():
        level = drawing.guide("peak", [sizes[0], sizes[-1]], [peak, peak], colour)
        label = {"text": [f"peak {number_text(peak)}", ""], "textposition": "top right"}
        level |= {"mode": "lines+text", "showlegend": False, "cliponaxis": False}
        data.insert(0, level | label)
    units = " or ".join(dict.fromkeys(unit_of(m.metrics[metric]) for m in points))
    size_title, ticks = first.display.size_title, sizes[:: 1 + len(sizes) // 8]
    labels = list(map(_count_text if size_title else _bytes_text, ticks))
    values = [y for trace in data for y in trace["y"]]
    # Precisions differ by orders of magnitude in a matmul, and hardly at all in a bandwidth.
    apart = bool(peaks) and max(peaks) > 10 * min(peaks)
    up = drawing.log_axis(units, values) if apart else drawing.axis(units, rangemode="tozero")
    layout = {
        "xaxis": drawing.axis(size_title or "size", type="log", tickvals=ticks, ticktext=labels),
        "yaxis": up,
        "showlegend": True,
    }
    unknown = "no vendor peak is known" if first.display.reaches_peak and not peaks else ""
    return Chart(title, machines.note(first, unknown), data, layout)


def _bytes_text(size: int) -> str:
    power = min((size.bit_length() - 1) // 10, 3)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _count_text(size: int) -> str:
    return f"{size / 1e6:,.3g}M" if 1e6 <= size < 1e9 else f"{size:,}"
