"""Charts of the micro-benchmarks: a metric over a size, under the vendor's peak."""

from collections.abc import Iterator, Sequence

from benchmill.report.charts import drawing
from benchmill.report.charts.bars import bars
from benchmill.report.charts.drawing import Chart, Machines, Section, Trace
from benchmill.spec.cases import case_name
from benchmill.table.ceilings import peak_of
from benchmill.table.measurements import Measurement, group_by, number_text, unit_of

_SUBTITLES = {
    "busbw": ": bus bandwidth",
    "latency": ": latency",
    "latency_mean": ": time of a call",
}
_SIZE_KEYS = ("size", "bytes", "min_bytes", "max_bytes")
_MAX_LINES = len(drawing.COLOURS)


def sections(measurements: Sequence[Measurement], machines: Machines) -> Iterator[Section]:
    kinds = {m: (m.row.task, m.headline.metric) for m in measurements if m.row.case and m.headline}
    charts = []
    for (task, metric), own in group_by(kinds, kinds.__getitem__).items():
        title, swept = (own[0].display.title or task) + _SUBTITLES.get(metric, ""), set()
        for alike in group_by((m for m in own if _size(m)), machines.name).values():
            series = [(name, ms) for name, ms in _series(alike) if _size(ms[0]) != _size(ms[-1])]
            swept |= {m for _, ms in series for m in ms}
            charts += [
                _lines(title, metric, series[start : start + _MAX_LINES], machines)
                for start in range(0, len(series), _MAX_LINES)
            ]
        if rest := [m for m in own if m not in swept]:
            charts.append(bars(title, rest, metric, machines))
    blurb = (
        "A dashed line or a tick is the vendor's peak, where one is known. A hollow point "
        "fits in a cache, and so is not the speed of memory."
    )
    yield Section("hardware", "Hardware", blurb, charts)


def _size(m: Measurement) -> int:
    case = dict(m.row.point)
    size = case.get("size") or case.get("bytes") or ""
    return int(size) if size.isdecimal() else 0


def _series(measurements: Sequence[Measurement]) -> Iterator[tuple[str, list[Measurement]]]:
    """A list under `size` makes several targets, which are points of one line all the same."""
    named = drawing.names(measurements, without=(*_SIZE_KEYS, "case", "test"))
    lines: dict[str, list[Measurement]] = {}
    for name, m in zip(named, measurements, strict=True):
        rest = {k: v for k, v in m.row.point.items() if k not in _SIZE_KEYS}
        lines.setdefault(f"{name} {case_name(**rest)}".strip(), []).append(m)
    for name, ms in lines.items():
        yield name, sorted(ms, key=_size)


def _lines(
    title: str, metric: str, series: Sequence[tuple[str, list[Measurement]]], machines: Machines
) -> Chart:
    first = series[0][1][0]
    size_title, sizes = first.display.size_title, sorted({_size(m) for _, ms in series for m in ms})
    data: list[Trace] = []
    peaks: dict[float, str] = {}
    for index, (name, ms) in enumerate(series):
        hovers = [drawing.hover(f"{name} {m.row.case}", m, metric, "peak_share") for m in ms]
        points = list(map(_size, ms)), [m.positive(metric) for m in ms]
        trace = drawing.line(index, name, *points, hovertext=hovers)
        symbol = trace["marker"]["symbol"]
        trace["marker"]["symbol"] = [symbol + "-open" * ("cache-resident" in m.flags) for m in ms]
        data.append(trace | {"error_y": drawing.whiskers(ms, metric)})
        if peak := peak_of(ms[0]):
            peaks[peak] = drawing.GREY if peak in peaks else drawing.colour_of(index)
    for peak, colour in peaks.items():
        level = drawing.guide("peak", [sizes[0], sizes[-1]], [peak, peak], colour)
        label = {"text": [f"peak {number_text(peak)}", ""], "textposition": "top right"}
        data.insert(
            0, level | label | {"mode": "lines+text", "showlegend": False, "cliponaxis": False}
        )
    units = " or ".join(dict.fromkeys(unit_of(ms[0].metrics[metric]) for _, ms in series))
    ticks = sizes[:: 1 + len(sizes) // 8]
    in_bytes = not size_title
    labels = [_bytes_text(size) if in_bytes else _count_text(size) for size in ticks]
    values = [y for trace in data for y in trace["y"]]
    # Precisions differ by orders of magnitude in a matmul, and hardly at all in a bandwidth.
    apart = bool(peaks) and max(peaks) > 10 * min(peaks)
    layout = {
        "xaxis": drawing.axis(size_title or "size", type="log", tickvals=ticks, ticktext=labels),
        "yaxis": drawing.log_axis(units, values)
        if apart
        else drawing.axis(units, rangemode="tozero"),
        "showlegend": True,
    }
    unknown = "no vendor peak is known" if first.display.reaches_peak and not peaks else ""
    return Chart(title, machines.note(first, unknown), data, layout)


def _bytes_text(size: int) -> str:
    power = min((size.bit_length() - 1) // 10, 3)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _count_text(size: int) -> str:
    return f"{size / 1e6:,.3g}M" if 1e6 <= size < 1e9 else f"{size:,}"
