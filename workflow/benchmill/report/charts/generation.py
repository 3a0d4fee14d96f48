"""Charts of language models: each user's speed against the total, and TTFT over the prompt."""

from collections.abc import Iterator, Sequence

from benchmill.report.charts import drawing
from benchmill.report.charts.bars import bars
from benchmill.report.charts.drawing import Chart, Machines, Section
from benchmill.table.measurements import Measurement, group_by, relative_width
from benchmill.table.words import settings_of, users_of
from benchmill.table.workloads import workload_of

_LOAD_KEYS = ("batch_size", "concurrency", "request_rate")
_HOVERED = ("token_throughput", "ttft_mean", "tpot_mean", "goodput", "bandwidth_share")

Lines = dict[str, list[Measurement]]


def sections(measurements: Sequence[Measurement], machines: Machines) -> Iterator[Section]:
    own = [m for m in measurements if m.positive("token_throughput")]
    charts = []
    for (model, _), alike in group_by(own, lambda m: (m.row.model, machines.name(m))).items():
        # A search has no one load, and its repeats may each have found another.
        fixed = [m for m in alike if m.row.scenario != "search"]
        for workload, ms in group_by(fixed, workload_of).items():
            lines = _lines([m for m in ms if m.positive("tpot_mean")], _LOAD_KEYS)
            title = f"{model} ({workload})"
            charts += [_trade_off(title, part, machines) for part in _parts(lines)]
            if sum(map(len, lines.values())) < len(ms):
                charts.append(bars(f"{title}: throughput", ms, "token_throughput", machines))
            if timed := [m for m in ms if m.positive("ttft_mean")]:
                charts.append(bars(f"{title}: time to first token", timed, "ttft_mean", machines))
        lines = _lines([m for m in fixed if "prompt_len" in m.settings], ("prompt_len",))
        charts += [_first_token(model, part, machines) for part in _parts(lines)]
    if searches := [m for m in own if m.positive("users")]:
        for model, ms in group_by(searches, lambda m: m.row.model).items():
            charts.append(bars(f"{model}: users within the bounds", ms, "users", machines))
    blurb = (
        "More load raises the total and slows each user, whose speed is 1 over TPOT. A point's "
        "label is its load. Whiskers are 95% intervals between processes."
    )
    yield Section("generation", "Language models", blurb, charts)


def _lines(measurements: Sequence[Measurement], along: Sequence[str]) -> Lines:
    """Group those that differ only in the keys `along`. A line takes two points."""
    if not measurements:
        return {}
    named = zip(drawing.names(measurements, without=along), measurements, strict=True)
    lines = {name: [m for _, m in own] for name, own in group_by(named, lambda x: x[0]).items()}
    return {name: ms for name, ms in lines.items() if len(ms) > 1}


def _parts(lines: Lines) -> Iterator[Lines]:
    items, most = list(lines.items()), len(drawing.COLOURS)
    return (dict(items[start : start + most]) for start in range(0, len(items), most))


def _trade_off(title: str, lines: Lines, machines: Machines) -> Chart:
    data = []
    for index, (name, ms) in enumerate(lines.items()):
        ms = sorted(ms, key=_load)
        each = [1e3 / m.positive("tpot_mean") for m in ms]
        widths = [(relative_width(m.metrics["tpot_mean"]) or 0) for m in ms]
        across = [drawing.short(speed * width) for speed, width in zip(each, widths, strict=True)]
        trace = drawing.line(
            index,
            name,
            list(map(drawing.short, each)),
            [m.positive("token_throughput") for m in ms],
            mode="lines+markers+text",
            text=list(map(_load_text, ms)),
            textposition="top center",
            cliponaxis=False,
            hovertext=[drawing.hover(f"{name}, {_load_text(m)}", m, *_HOVERED) for m in ms],
            error_x={"array": across} | drawing.WHISKER,
            error_y=drawing.whiskers(ms, "token_throughput"),
        )
        data.append(trace)
    layout = {
        "xaxis": drawing.axis("tokens/s for each user", rangemode="tozero"),
        "yaxis": drawing.axis("tokens/s in total", rangemode="tozero"),
        "showlegend": True,
    }
    return Chart(f"{title}: each user against the total", machines.note(ms[0]), data, layout)


def _load(m: Measurement) -> float:
    return float(m.settings.get("request_rate") or users_of(m) or m.row.batch_size or 0)


def _load_text(m: Measurement) -> str:
    return settings_of(m)["load"]


def _first_token(model: str, lines: Lines, machines: Machines) -> Chart:
    data = []
    for index, (name, ms) in enumerate(lines.items()):
        ms = sorted(ms, key=lambda m: m.settings["prompt_len"])
        points = [m.settings["prompt_len"] for m in ms], [m.positive("ttft_mean") for m in ms]
        hovers = [drawing.hover(name, m, "ttft_mean", "ttft_p99", "prompt_tokens") for m in ms]
        errors = drawing.whiskers(ms, "ttft_mean")
        data.append(drawing.line(index, name, *points, hovertext=hovers, error_y=errors))
    lengths = sorted({x for trace in data for x in trace["x"]})
    layout = {
        "xaxis": drawing.axis("tokens in the prompt", type="log", tickvals=lengths),
        "yaxis": drawing.log_axis("TTFT, ms", [y for trace in data for y in trace["y"]]),
        "showlegend": True,
    }
    return Chart(f"{model}: TTFT over the prompt", machines.note(ms[0]), data, layout)
