"""Charts of language models: each user's speed against the total, and TTFT over the prompt."""

from collections.abc import Iterator, Sequence

from benchmill.report.charts import drawing
from benchmill.report.charts.bars import bars
from benchmill.report.charts.drawing import Chart, Lines, Machines, Section, short
from benchmill.table.measurements import Measurement, group_by, relative_width
from benchmill.table.words import settings_of, users_of
from benchmill.table.workloads import model_text

_LOAD_KEYS = ("batch_size", "concurrency", "request_rate")
_HOVERED = ("token_throughput", "ttft_mean", "tpot_mean", "goodput", "bandwidth_share")


def sections(measurements: Sequence[Measurement], machines: Machines) -> Iterator[Section]:
    own = [m for m in measurements if m.positive("token_throughput")]
    charts = []
    for (model, _), alike in group_by(own, lambda m: (m.row.model, machines.name(m))).items():
        # A search has no one load, and its repeats may each have found another.
        fixed = [m for m in alike if m.row.scenario not in ("search", "capacity")]
        for title, ms in group_by(fixed, model_text).items():
            lines = _lines([m for m in ms if m.positive("tpot_mean")], _LOAD_KEYS)
            charts += [_trade_off(title, part, machines) for part in drawing.in_parts(lines)]
            if sum(map(len, lines.values())) < len(ms):
                charts.append(bars(f"{title}: throughput", ms, "token_throughput", machines))
            if timed := [m for m in ms if m.positive("ttft_mean")]:
                charts.append(bars(f"{title}: time to first token", timed, "ttft_mean", machines))
        lines = _lines([m for m in fixed if "prompt_len" in m.settings], ("prompt_len",))
        charts += [_first_token(model, part, machines) for part in drawing.in_parts(lines)]
    searches = (m for m in own if m.positive("users"))
    for model, ms in group_by(searches, lambda m: m.row.model).items():
        charts.append(bars(f"{model}: users within the bounds", ms, "users", machines))
    blurb = (
        "More load raises the total and slows each user, whose speed is 1 over TPOT. A point's "
        "label is its load. Whiskers are 95% intervals between processes."
    )
    yield Section("generation", "Language models", blurb, charts)


def _lines(measurements: Sequence[Measurement], along: Sequence[str]) -> Lines:
    """Group those that differ only in the keys `along`. A line takes two points."""
    return {name: ms for name, ms in drawing.by_name(measurements, along).items() if len(ms) > 1}


def _trade_off(title: str, lines: Lines, machines: Machines) -> Chart:
    data = []
    for index, (name, ms) in enumerate(lines.items()):
        each = {m: short(1e3 / m.positive("tpot_mean")) for m in sorted(ms, key=_load)}
        loads = {m: settings_of(m)["load"] for m in each}
        across = [short(x * (relative_width(m.metrics["tpot_mean"]) or 0)) for m, x in each.items()]
        hovers = [drawing.hover(f"{name}, {loads[m]}", m, *_HOVERED) for m in each]
        trace = drawing.metric_line(index, name, each, "token_throughput", hovertext=hovers)
        trace["error_x"] = {"array": across} | drawing.WHISKER
        data.append(trace | drawing.labelled(loads.values()))
    layout = {
        "xaxis": drawing.axis("tokens/s for each user", rangemode="tozero"),
        "yaxis": drawing.axis("tokens/s in total", rangemode="tozero"),
        "showlegend": True,
    }
    return Chart(f"{title}: each user against the total", machines.note(ms[0]), data, layout)


def _load(m: Measurement) -> float:
    return float(m.settings.get("request_rate") or users_of(m) or m.row.batch_size or 0)


def _first_token(model: str, lines: Lines, machines: Machines) -> Chart:
    data = []
    for index, (name, ms) in enumerate(lines.items()):
        ms = sorted(ms, key=lambda m: m.settings["prompt_len"])
        prompts = {m: m.settings["prompt_len"] for m in ms}
        hovers = [drawing.hover(name, m, "ttft_mean", "ttft_p99", "prompt_tokens") for m in ms]
        data.append(drawing.metric_line(index, name, prompts, "ttft_mean", hovertext=hovers))
    lengths = sorted({x for trace in data for x in trace["x"]})
    layout = {
        "xaxis": drawing.axis("tokens in the prompt", type="log", tickvals=lengths),
        "yaxis": drawing.log_axis("TTFT, ms", [y for trace in data for y in trace["y"]]),
        "showlegend": True,
    }
    return Chart(f"{model}: TTFT over the prompt", machines.note(ms[0]), data, layout)
