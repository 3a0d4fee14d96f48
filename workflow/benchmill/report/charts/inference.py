"""Charts of inference. Each model has its own, since models differ too much to share an axis."""

import math
from collections.abc import Iterable, Iterator, Sequence

from benchmill.report.charts import drawing
from benchmill.report.charts.bars import bars
from benchmill.report.charts.drawing import GREY, SHAPES, Chart, Machines, Section, Trace, short
from benchmill.report.evidence import Evidence
from benchmill.table.choices import Speedups
from benchmill.table.measurements import Measurement, group_by
from benchmill.table.ratios import Ratio
from benchmill.table.words import name_of
from benchmill.table.workloads import model_text, workload_keys

_SCENARIOS = {
    "offline": ("throughput", "throughput"),
    "online": ("latency_mean", "latency of one sample"),
    "server": ("throughput", "highest rate within its bound"),
}
_MARKS = {
    "latency_p50": "circle",
    "latency_p90": "diamond",
    "latency_p99": "square",
    "latency_max": "x",
}
# A log axis has no place for 0, and fp32 cannot show an error much smaller than this.
_MIN_ERROR = 1e-7
_RUG_TICKS = 40
_MAX_LABELS = 5


def sections(
    measurements: Sequence[Measurement],
    speedups: Speedups,
    machines: Machines,
    evidence: Evidence,
) -> Iterator[Section]:
    titled = group_by(measurements, model_text)
    yield Section(
        "inference",
        "Inference",
        "Whiskers are 95% intervals, and brackets hold the speed-up over the fastest plain fp32.",
        [
            bars(f"{title}: {words}", found, metric, machines, speedups)
            for title, ms in titled.items()
            for scenario, (metric, words) in _SCENARIOS.items()
            if (found := [m for m in ms if m.row.scenario == scenario and m.positive(metric)])
        ],
    )
    alone = [own for ms in titled.values() for own in group_by(ms, machines.name).values()]
    yield Section(
        "trade-offs",
        "Latency against throughput",
        "Up and to the left is better. Nothing beats a ringed point on both counts.",
        [chart for ms in alone if (chart := _trade_off(ms, machines))],
    )
    yield Section(
        "arrivals",
        "Latency under load",
        "Each point is one trial of Poisson arrivals, and an open one missed the dashed bound. A "
        "trial ends once it has missed, so its p99 would have risen further.",
        [chart for ms in alone if (chart := _under_load(ms, machines, evidence))],
    )
    yield Section(
        "speed-up",
        "Speed-up against output error",
        "Each point is set against the fastest plain fp32. Up and to the left is better. The "
        "error is relative L2 against PyTorch fp32, and anything under 1e-7 is drawn there. "
        "Whiskers are 95% intervals, and a point's label says whether its ratio is paired.",
        [chart for ms in alone if (chart := _speed_up(ms, speedups, machines))],
    )
    spared = iter(range(drawing.MAX_SAMPLE_FILES))
    yield Section(
        "distributions",
        "Latency distributions",
        "Marks are percentiles of single calls; p90 needs 64 calls and p99 662. Where the calls "
        "themselves are at hand, thin ticks show where they lie.",
        [chart for ms in alone if (chart := _distribution(ms, machines, evidence, spared))],
    )


def _points(
    measurements: Sequence[Measurement], x: Iterable[float], y: Iterable[float], hovers: list[str]
) -> list[Trace]:
    """Colour is the runtime and shape the precision, each with a legend of its own."""

    def shape(precision: str) -> str:
        return SHAPES[drawing.precision_index(precision) % len(SHAPES)]

    def key(name: str, colour: str, symbol: str) -> Trace:
        marker = {"color": colour, "symbol": symbol, "size": 9}
        return {"mode": "markers", "x": [None], "name": drawing.text(name), "marker": marker}

    runtimes = {m.row.runtime: drawing.runtime_colour(m) for m in measurements}
    precisions = sorted({m.row.precision for m in measurements}, key=drawing.precision_index)
    marker = {
        "color": list(map(drawing.runtime_colour, measurements)),
        "symbol": [shape(m.row.precision) for m in measurements],
        "size": 9,
    }
    return [
        drawing.dots(x, y, marker, showlegend=False, hovertext=hovers),
        *(key(runtime, colour, "circle") for runtime, colour in sorted(runtimes.items())),
        *(key(precision, GREY, shape(precision)) for precision in precisions),
    ]


def frontier(measurements: Sequence[Measurement]) -> list[Measurement]:
    """Those that no other beats in both latency and throughput, the lowest latency first."""
    best: list[Measurement] = []
    for m in sorted(
        measurements, key=lambda m: (m.positive("latency_mean"), -m.positive("throughput"))
    ):
        if not best or m.positive("throughput") > best[-1].positive("throughput"):
            best.append(m)
    return best


def _trade_off(measurements: Sequence[Measurement], machines: Machines) -> Chart | None:
    ms = [m for m in measurements if m.positive("latency_mean") and m.positive("throughput")]
    if len({(m.row.scenario, m.row.batch_size) for m in ms}) < 2:
        return None  # At one batch size, throughput is only latency upside down.
    x, y = ({m: m.positive(metric) for m in ms} for metric in ("latency_mean", "throughput"))
    named = drawing.names(ms, without=workload_keys(ms[0]))
    best = frontier(ms)
    labelled = best[:: math.ceil(len(best) / _MAX_LABELS)]
    ring = drawing.dots(
        (x[m] for m in best),
        (y[m] for m in best),
        {"symbol": "circle-open", "size": 19, "color": GREY, "line": {"width": 1.5}},
        line={"color": GREY, "width": 1, "dash": "dot"},
        **drawing.labelled([f"batch {m.row.batch_size}" * (m in labelled) for m in best]),
        **drawing.QUIET,
    )
    hovers = [drawing.hover(named[m], m, "latency_mean", "throughput") for m in ms]
    layout = {
        "height": 380,
        "xaxis": drawing.log_axis("mean latency of a call, ms", x.values(), room=0.08),
        "yaxis": drawing.log_axis("samples/s", y.values(), room=0.16),
    }
    data = [ring, *_points(ms, x.values(), y.values(), hovers)]
    return Chart(model_text(ms[0]), machines.note(ms[0]), data, layout)


def _under_load(
    measurements: Sequence[Measurement], machines: Machines, evidence: Evidence
) -> Chart | None:
    served = [m for m in measurements if m.row.scenario == "server"]
    best = sorted(served, key=lambda m: -m.positive("throughput"))[: len(drawing.COLOURS)]
    tried = {m: trials for m in best if (trials := evidence.trials(m))}
    if not tried:
        return None
    named, data = drawing.names([*tried], without=workload_keys(best[0])), list[Trace]()
    for index, (m, trials) in enumerate(tried.items()):
        shape = SHAPES[index % len(SHAPES)]
        symbols = [shape if trial.held else f"{shape}-open" for trial in trials]
        marker = {"color": drawing.colour_of(index), "symbol": symbols, "size": 8}
        x, y = [trial.rate for trial in trials], [trial.p99_ns / 1e6 for trial in trials]
        data.append(drawing.dots(x, y, marker, name=drawing.text(named[m]), showlegend=True))
    rates = [rate for trace in data for rate in trace["x"]]
    for bound in sorted({m.settings["max_latency"] for m in tried}):
        ends = [min(rates) / 2, max(rates) * 2]
        data.append(drawing.guide(f"max_latency {bound:g}", ends, [bound, bound]))
    layout = {
        "height": 380,
        "xaxis": drawing.log_axis("requests/s", rates),
        "yaxis": drawing.log_axis("p99 latency, ms", [y for trace in data for y in trace["y"]]),
    }
    cut = f"the fastest {len(best)} of {len(served)}" * (len(best) < len(served))
    return Chart(model_text(best[0]), machines.note(best[0], cut), data, layout)


def _speed_up(
    measurements: Sequence[Measurement], speedups: Speedups, machines: Machines
) -> Chart | None:
    found = {m: speedups.of(m) for m in measurements if m.value("output_error") is not None}
    if not any(found.values()):
        return None
    ms = [m for m, speedup in found.items() if speedup or speedups.is_baseline(m)]
    x = [max(m.positive("output_error"), _MIN_ERROR) for m in ms]
    y, ends, hovers = [], [], []
    for m in ms:
        baseline, ratio = found[m] or ("", Ratio(1.0, None))
        words = ratio.against(baseline) if baseline else "the baseline"
        y.append(ratio.value)
        ends.append(ratio.interval or (ratio.value, ratio.value))
        hovers.append(drawing.hover(f"{name_of(m)}: {words}", m, "output_error"))
    data = _points(ms, x, y, hovers)
    data[0]["error_y"] = drawing.WHISKER | {
        "array": [short(high - value) for value, (_, high) in zip(y, ends, strict=True)],
        "arrayminus": [short(value - low) for value, (low, _) in zip(y, ends, strict=True)],
    }
    top = min(max(high for _, high in ends), 2 * max(y))  # One wild interval must not squash all.
    level = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": 1, "y1": 1}
    layout = {
        "xaxis": drawing.log_axis("output error", x),
        "yaxis": drawing.axis("times as fast as plain fp32", range=[0, short(top * 1.12)]),
        "shapes": [level | {"line": {"color": GREY, "width": 1.2, "dash": "dash"}}],
    }
    return Chart(model_text(ms[0]), machines.note(ms[0]), data, layout)


def _distribution(
    measurements: Sequence[Measurement],
    machines: Machines,
    evidence: Evidence,
    spared: Iterator[int],
) -> Chart | None:
    """`spared` runs out when a large run has had its share of files opened."""
    known = [m for m in measurements if m.positive("latency_p50")]
    known = [m for m in known if m.row.scenario != "offline"] or known
    ms = sorted(known, key=lambda m: m.positive("latency_p50"))[: drawing.MAX_BARS]
    if not ms:
        return None
    labels = drawing.names(ms, without=workload_keys(ms[0])).values()
    data: list[Trace] = []
    for index, m in enumerate(ms):
        calls = evidence.calls_ms(m) if next(spared, None) is not None else []
        if ticks := calls[:: math.ceil(len(calls) / _RUG_TICKS) or 1]:
            pen = {"width": 1, "color": drawing.runtime_colour(m)}
            marker = {"symbol": "line-ns", "size": 13, "line": pen}
            data.append(drawing.dots(ticks, [index] * len(ticks), marker, **drawing.QUIET))
    for metric, symbol in _MARKS.items():
        if own := {index: m for index, m in enumerate(ms) if m.positive(metric)}:
            x, name = (m.positive(metric) for m in own.values()), metric.removeprefix("latency_")
            marker = {"symbol": symbol, "size": 7, "color": "ink"}
            hovers = [f"{metric}: {m.shown(metric)} ms" for m in own.values()]
            data.append(drawing.dots(x, own, marker, name=name, hovertext=hovers))
    layout = {
        "height": drawing.list_height(len(ms) + 1),
        "xaxis": drawing.log_axis("ms", [x for trace in data for x in trace["x"]]),
        "yaxis": drawing.label_axis(dict(enumerate(labels)), len(ms)) | {"showgrid": True},
    }
    cut = f"the fastest {len(ms)} of {len(known)}" * (len(ms) < len(known))
    scenarios = " and ".join(dict.fromkeys(m.row.scenario for m in ms))
    return Chart(f"{model_text(ms[0])}: {scenarios}", machines.note(ms[0], cut), data, layout)
