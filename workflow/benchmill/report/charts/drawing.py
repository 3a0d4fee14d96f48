"""The parts that charts share: colours, names, axes, bars and lines."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

from benchmill.runtimes.registry import RUNTIMES
from benchmill.table.measurements import (
    Measurement,
    group_by,
    number_text,
    relative_width,
    unit_of,
    value_text,
)
from benchmill.table.words import OPERATION_KEYS, operation_of, settings_of

Trace = dict[str, Any]
Lines = dict[str, list[Measurement]]

# Okabe and Ito's colours, which colour-blind eyes can tell apart. Shapes and names repeat them.
COLOURS = ("#2b8ccc", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#b3a200", "#8c8c8c")
SHAPES = ("circle", "square", "diamond", "triangle-up", "x", "triangle-down", "cross", "star")
GREY = "#858b94"
WHISKER = {"color": "ink", "thickness": 1, "width": 3}
QUIET = {"hoverinfo": "skip", "showlegend": False}
_PRECISIONS = ("fp32", "tf32", "fp16", "int8", "bf16", "amp-fp16", "amp-bf16", "fp8", "fp64")
# Their values speak for themselves.
_BARE_KEYS = ("method", "launcher", "memory_format", "direction", "test", "mix", "part", "op")
_LONGEST_LABEL = 72
MAX_BARS = 24
# A large run has only so many of its files of samples opened, for each kind of chart.
MAX_SAMPLE_FILES = 150
_LINE_HEIGHT = 22


@dataclass
class Chart:
    title: str
    note: str
    data: list[Trace]
    layout: dict[str, Any]
    wide: bool = False


@dataclass
class Section:
    id: str
    title: str
    blurb: str
    charts: list[Chart] = field(default_factory=list)


class Machines:
    """Names and colours for the runs, and for the models of device within one."""

    def __init__(self, measurements: Iterable[Measurement]) -> None:
        kinds = list(dict.fromkeys((m.source, m.row.device_name) for m in measurements))
        self._names = {}
        for source, own in group_by(kinds, lambda kind: kind[0]).items():
            for _, device in own:
                with_device = len(own) > 1 or not source
                self._names[source, device] = ": ".join(
                    filter(None, [source, device * with_device])
                )
        self._colours = {name: colour_of(i) for i, name in enumerate(self._names.values())}
        self.several = len(kinds) > 1

    def name(self, m: Measurement) -> str:
        return self._names[m.source, m.row.device_name]

    def note(self, m: Measurement, *more: str) -> str:
        """What goes under the title of a chart of one machine."""
        devices = f"median of {m.peers:,} devices" * (m.peers > 1)
        return "; ".join(filter(None, [*more, self.name(m) * self.several, devices]))

    def colour(self, name: str) -> str:
        return self._colours[name]


def text(words: str) -> str:
    """Plotly reads tags in text."""
    return escape(words, quote=False)


def short(value: float) -> float:
    return float(f"{value:.4g}")


def share_text(share: float, width: float | None) -> str:
    """Return text such as "85% ±3.0%", from a share and its relative half-width."""
    return f"{share:.0%}" + ("" if width is None else f" ±{share * width:.1%}")


def colour_of(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def precision_index(precision: str) -> int:
    return _PRECISIONS.index(precision) if precision in _PRECISIONS else len(_PRECISIONS)


def runtime_colour(m: Measurement) -> str:
    runtime = RUNTIMES.usable.get(m.row.runtime)
    return (runtime and runtime.colour) or COLOURS[0]


def names(
    measurements: Sequence[Measurement], without: Sequence[str] = ()
) -> dict[Measurement, str]:
    """Runtime and precision, and whatever else tells these measurements apart."""
    without = (*without, *OPERATION_KEYS)
    keys = dict.fromkeys(k for m in measurements for k in m.chosen if k not in without)
    cases = [m.row.point.items() for m in measurements]
    plain = set(cases[0]).intersection(*cases) if cases else set()
    parts: dict[str, Callable[[Measurement], str]] = {
        "batch_size": lambda m: f"batch {m.row.batch_size}" if m.row.batch_size else "",
        "ranks": lambda m: f"{m.row.ranks} rank{'s' * (m.row.ranks != 1)}",
        "scenario": lambda m: m.row.scenario * (m.row.scenario == "server"),
        "case": lambda m: _case_words(m, plain),
    }
    columns = [[part(m) for m in measurements] for k, part in parts.items() if k not in without]
    columns += [[_setting(m, key) for m in measurements] for key in keys]
    first = [f"{m.row.runtime or operation_of(m)} {m.row.precision}".strip() for m in measurements]
    told = [first, *(column for column in columns if len(set(column)) > 1)]
    found = [", ".join(filter(None, words)) for words in zip(*told, strict=True)]
    benchmarks = [m.row.benchmark for m in measurements]
    if "benchmark" not in without:  # Two benchmarks can hold the same settings.
        owners = Counter(name for name, _ in {*zip(found, benchmarks, strict=True)})
        pairs = zip(found, benchmarks, strict=True)
        found = [f"{n}, {owner}".strip(", ") if owners[n] > 1 else n for n, owner in pairs]
    return {m: name or m.row.task for name, m in zip(found, measurements, strict=True)}


def by_name(measurements: Sequence[Measurement], without: Sequence[str] = ()) -> Lines:
    """Group those that differ only in their machine, or in the keys `without`."""
    return group_by(measurements, names(measurements, without).__getitem__)


def in_parts(lines: Lines) -> list[Lines]:
    """Split lines among charts, so that none has a colour twice."""
    items, most = list(lines.items()), len(COLOURS)
    return [dict(items[start : start + most]) for start in range(0, len(items), most)]


def _case_words(m: Measurement, shared: Collection[tuple[str, str]]) -> str:
    """Without what all have, or what the name holds already."""
    pairs = [pair for pair in m.row.point.items() if pair not in shared]
    return " ".join(v if k in _BARE_KEYS else f"{k}={v}" for k, v in pairs if k != "precision")


def _setting(m: Measurement, key: str) -> str:
    value = m.chosen.get(key)
    if key in ("concurrency", "request_rate") and value:
        return settings_of(m)["load"]
    if value is None or value is True:
        return key if value else ""
    return str(value) if key in _BARE_KEYS else f"{key}={value}"


def hover(name: str, m: Measurement, *metrics: str) -> str:
    rows = [m.metrics[metric] for metric in metrics if metric in m.metrics]
    lines = [name, *(f"{r.metric}: {value_text(r)} {unit_of(r)}" for r in rows), " ".join(m.flags)]
    return "<br>".join(text(line) for line in lines if line)


def whiskers(measurements: Iterable[Measurement], metric: str) -> dict[str, Any]:
    rows = [m.metrics[metric] for m in measurements]
    above = [(relative_width(row) or 0) * (row.value or 0) for row in rows]
    ends: dict[str, Any] = {"array": list(map(short, above))}
    below = [min(width, row.value or 0) for width, row in zip(above, rows, strict=True)]
    if below != above:  # No metric can be negative.
        ends["arrayminus"] = list(map(short, below))
    return ends | WHISKER


def log_axis(title: str, values: Iterable[float], room: float = 0.06) -> dict[str, Any]:
    """With its own ticks: Plotly's write 20, 200 and 2,000 all as 2."""
    logs = [math.log10(value) for value in values if value > 0] or [0.0]
    span = max(max(logs) - min(logs), 0.3)
    middle = (max(logs) + min(logs)) / 2
    low, high = middle - span * (0.5 + room), middle + span * (0.5 + room)
    steps = (1, 1.5, 2, 3, 5, 7) if span < 0.9 else (1, 2, 5) if span < 2.4 else (1,)
    powers = range(math.floor(low), math.ceil(high) + 1, 1 + int(span / 8))
    ticks = [short(step * 10.0**power) for power in powers for step in steps]
    labels = [
        f"{tick:.0e}".replace("e-0", "e-") if tick < 1e-3 else number_text(tick) for tick in ticks
    ]
    return axis(title) | {
        "type": "log",
        "range": [round(low, 3), round(high, 3)],
        "tickvals": ticks,
        "ticktext": labels,
    }


def axis(title: str, **more: object) -> dict[str, Any]:
    return {"title": {"text": text(title)}, **more}


def label_axis(ticks: Mapping[float, str], extent: float) -> dict[str, Any]:
    """Lines of a list, from the top down."""
    labels = [n if len(n) <= _LONGEST_LABEL else f"{n[:_LONGEST_LABEL]}…" for n in ticks.values()]
    return {
        "tickvals": list(ticks),
        "ticktext": list(map(text, labels)),
        "range": [extent - 0.3, -0.7],
        "showgrid": False,
    }


def list_height(lines: float) -> int:
    return 64 + round(_LINE_HEIGHT * lines)


def line(index: int, name: str, x: Sequence[float], y: Sequence[float], **more: object) -> Trace:
    return {
        "mode": "lines+markers",
        "name": text(name),
        "x": list(x),
        "y": list(map(short, y)),
        "line": {"color": colour_of(index), "width": 2},
        "marker": {"color": colour_of(index), "symbol": SHAPES[index % len(SHAPES)], "size": 7},
        **more,
    }


def metric_line(
    index: int, name: str, x: Mapping[Measurement, float], metric: str, **more: object
) -> Trace:
    """A line through each measurement's value of a metric, with its interval."""
    y = [m.positive(metric) for m in x]
    return line(index, name, list(x.values()), y, error_y=whiskers(x, metric), **more)


def dots(x: Iterable[float], y: Iterable[float], marker: Trace, **more: object) -> Trace:
    points = {"x": list(map(short, x)), "y": list(map(short, y))}
    return {"mode": "markers", "marker": marker, **points, **more}


def labelled(words: Iterable[str]) -> Trace:
    """The keys that write a word above each point of a line."""
    place = {"textposition": "top center", "cliponaxis": False}
    return {"mode": "lines+markers+text", "text": list(words), **place}


def guide(name: str, x: Sequence[float], y: Sequence[float], colour: str = GREY) -> Trace:
    """A dashed line of what could be, rather than of what was measured."""
    return {
        "mode": "lines",
        "name": text(name),
        "x": list(map(short, x)),
        "y": list(map(short, y)),
        "line": {"color": colour, "width": 1.2, "dash": "dash"},
        "hoverinfo": "name+y",
    }
