"""A trend as the terminal's tables, as CSV, and as a section of a run's report."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from benchmill.regress.trend import HISTORY_FOLDER, History, Point, Trend, history_files, trend
from benchmill.report.charts import drawing
from benchmill.report.charts.drawing import Chart, Section
from benchmill.report.listings import Listing
from benchmill.report.summary import Sentence
from benchmill.report.terminal import Line, console, print_table, say
from benchmill.results.csvfile import RESULTS_FILE, ResultsError, print_csv, six_digits
from benchmill.table.measurements import number_text, pluralize, unit_of, value_text
from benchmill.table.sources import Source, load_source

_ROW_COLUMNS = (
    "target", "case", "device_name", "metric", "unit", "value", "ci_low", "ci_high", "flags",
)  # fmt: skip
_STEP_COLUMNS = ("change", "ratio", "ratio_low", "ratio_high", "note")
_COLUMNS = ("run", "measured_at", *_ROW_COLUMNS, "level", *_STEP_COLUMNS)
_MAX_TABLES = _MAX_POINTS = 30
_MAX_CHARTS = 60
_MAX_SENTENCES = 3
# Every run ends with a report, so it reads only the latest of a long or large history.
_MAX_REPORT_RUNS = 50
_MAX_REPORT_BYTES = 30 * 2**20


def show_trend(found: Trend, csv: bool) -> None:
    if csv:
        records = (_record(point) for series in found.series for point in series.points)
        print_csv(_COLUMNS, records)
        return
    out, hidden = console(), sum(len(series.points) for series in found.series)
    for series in found.series[:_MAX_TABLES]:
        first, unit = len(series.points) - _MAX_POINTS, unit_of(series.row) or "value"
        lines = [
            Line(
                {
                    "measured (UTC)": _time_text(point),
                    "run": point.run.name,
                    unit: value_text(point.row),
                    "level": number_text(point.level),
                    "change": point.step.change if point.step else "",
                },
                notes=[*point.measurement.flags, *point.settings],
            )
            for index, point in enumerate(series.points)
            if index >= first or point.step
        ]
        fixed = "measured (UTC)", unit, "level", "change"
        print_table(out, lines, fixed, f"{series.name}: {series.row.metric}")
        hidden -= len(lines)
    if hidden:
        say(out, f"... and {pluralize(hidden, 'more measurement')}; --csv lists all")
    steps = list(_steps(found))
    for series, point in steps:
        say(out, f"{series.name} {_step_text(point)}")
    count = pluralize(len(steps), "change") if steps else "No change"
    say(out, f"{count} of level in {pluralize(len(found.series), 'metric')}.")


def history_of(source: Source) -> Trend:
    """Follow a run's metrics through its history/. Damage there only gives a warning."""
    files = history_files(source.file.with_name(HISTORY_FOLDER))[::-1][:_MAX_REPORT_RUNS]
    if source.file.name != RESULTS_FILE or not files:
        return Trend([], [])
    try:
        totals = accumulate(file.stat().st_size for file in files)
        files = [
            file for file, total in zip(files, totals, strict=True) if total <= _MAX_REPORT_BYTES
        ]
        runs = [replace(load_source(f), name=f"{HISTORY_FOLDER}/{f.name}") for f in reversed(files)]
        found = trend([*runs, replace(source, name="this run")])
    except (ResultsError, OSError) as error:
        return Trend([], [f"There is no trend, because {error}"])
    current = {m.row.target for m in source.measurements}
    return Trend([s for s in found.series if len(s.points) > 1 and s.row.target in current], [])


def about_steps(found: Trend) -> Iterator[Sentence]:
    for series, point in sorted(_steps(found), key=lambda s: s[1].time)[::-1][:_MAX_SENTENCES]:
        yield Sentence("caution", series.name, _step_text(point), "trend")


def trend_table(found: Trend) -> Listing:
    shown = found.series
    texts = {
        "target": [series.name for series in shown],
        "metric": [f"{series.row.metric} ({unit_of(series.row)})" for series in shown],
        "runs": [str(len(series.points)) for series in shown],
        "first": [value_text(series.points[0].row) for series in shown],
        "latest": [value_text(series.row) for series in shown],
        "level": [number_text(series.points[-1].level) for series in shown],
        "last change": [_step_text(s.steps[-1]) if s.steps else "" for s in shown],
    }
    return Listing.of("Trend", texts, ["runs", "first", "latest", "level"], prose=True)


def trend_section(found: Trend) -> Section:
    blurb = "Each measurement in this run and its history/, in order. The dashed line is the level."
    if len(found.series) > _MAX_CHARTS:
        blurb += f" The command benchmill trend has all {len(found.series):,} metrics."
    return Section("trend", "Trend", blurb, list(map(_chart, found.series[:_MAX_CHARTS])))


def _chart(series: History) -> Chart:
    points, metric = series.points, series.row.metric
    x = range(1, len(points) + 1)
    hovers = [
        drawing.hover(f"{_time_text(p)}, {p.run.name}", p.measurement, metric) for p in points
    ]
    errors = drawing.whiskers([point.measurement for point in points], metric)
    level = drawing.guide("level", x, [point.level for point in points])
    level["line"]["shape"] = "hvh"
    values = drawing.line(0, metric, x, [p.value for p in points], hovertext=hovers, error_y=errors)
    span = f"runs from {_time_text(points[0])} to {_time_text(points[-1])} UTC"
    layout = {
        "xaxis": drawing.axis(span, dtick=1 + len(points) // 12),
        "yaxis": drawing.axis(f"{metric}, {unit_of(series.row)}"),
        "showlegend": False,
    }
    note = "; ".join(
        f"{what} from run {at}"
        for at, point in zip(x, points, strict=True)
        for what in filter(None, [point.change, *point.settings])
    )
    return Chart(series.name, note, [level, values], layout)


def _steps(found: Trend) -> Iterator[tuple[History, Point]]:
    return ((series, point) for series in found.series for point in series.steps)


def _time_text(point: Point) -> str:
    return f"{point.time:%Y-%m-%d %H:%M:%S}"


def _step_text(point: Point) -> str:
    assert point.step
    return (
        f"became {point.change} at {point.run.name} ({_time_text(point)} UTC): "
        f"{point.step.against('before')}; {'; '.join([*point.settings, *point.changed])}."
    )


def _record(point: Point) -> dict[str, object]:
    record: dict[str, object] = {name: getattr(point.row, name) for name in _ROW_COLUMNS}
    record |= point.step.columns if point.step else {}
    return record | {
        "level": six_digits(point.level),
        "run": point.run.name,
        "measured_at": f"{point.time:%Y-%m-%dT%H:%M:%SZ}",
        "change": point.change,
        "note": "; ".join([*point.settings, *point.changed]),
    }
