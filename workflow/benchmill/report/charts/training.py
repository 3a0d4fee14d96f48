"""Charts of training: throughput, phases, scaling over ranks, and curves over epochs."""

from collections.abc import Iterator, Sequence

from benchmill.report.charts import drawing
from benchmill.report.charts.bars import bars, stacked
from benchmill.report.charts.drawing import Chart, Machines, Section
from benchmill.report.phases import PHASES, phase_shares
from benchmill.spec.cases import CaseKind
from benchmill.table.measurements import Measurement, group_by, number_text
from benchmill.table.ratios import speed_ratio

_SPREAD_KEYS = ("ranks", "nodes", "gpu_affinity")
_CURVES = {"loss": ("loss", "val_loss"), "accuracy, %": ("top1", "top5")}


def sections(measurements: Sequence[Measurement], machines: Machines) -> Iterator[Section]:
    whole = [m for m in measurements if not m.row.case and m.positive("throughput")]
    charts = []
    for model, ms in group_by(whole, lambda m: m.row.model).items():
        charts.append(bars(f"{model}: throughput", ms, "throughput", machines))
        for alike in group_by(ms, machines.name).values():
            charts += _scaling(model, alike, machines)
    blurb = "Throughput is over all ranks. Dashes are perfect scaling; percentages are of that."
    yield Section("training", "Training", blurb, charts)

    split = sorted(filter(phase_shares, whole), key=lambda m: -m.speed)
    by_model = group_by(split, lambda m: (m.row.model, machines.name(m))).values()
    blurb = (
        "Communication counts only where no compute hides it. “benchmill profile” gives the time "
        "of each layer."
    )
    phases = [_phases(ms[: drawing.MAX_BARS], machines) for ms in by_model]
    yield Section("phases", "Where a training step's time goes", blurb, phases)

    epochs = [m for m in measurements if m.row.kind == CaseKind.EPOCH]
    runs = group_by(epochs, lambda m: (machines.name(m), m.row.target)).values()
    curves = [chart for run in runs if len(run) > 1 for chart in _curves(run, machines)]
    yield Section("curves", "Training curves", "Each point is the end of an epoch.", curves)


def _phases(measurements: Sequence[Measurement], machines: Machines) -> Chart:
    first, named = measurements[0], drawing.names(measurements)
    labels = [f"{name}: {number_text(m.positive('step_time'))} ms" for m, name in named.items()]
    parts = {
        phase.label: [
            (phase_shares(m)[metric], f"{number_text(m.positive(metric))} ms") for m in measurements
        ]
        for metric, phase in PHASES.items()
    }
    return stacked(first.row.model, machines.note(first), labels, parts, "a step")


def _scaling(model: str, measurements: Sequence[Measurement], machines: Machines) -> list[Chart]:
    data: list[drawing.Trace] = []
    for name, own in drawing.by_name(measurements, (*_SPREAD_KEYS, "benchmark")).items():
        ranks = {m: m.row.ranks or 1 for m in sorted(own, key=lambda m: m.row.ranks or 1)}
        (first, *others), counts = ranks, list(ranks.values())
        if counts[0] == counts[-1]:
            continue
        index, shares = len(data) // 2, [""]
        for m in others:
            gain = speed_ratio(m, first)
            shares.append(drawing.share_text(gain.value * counts[0] / ranks[m], gain.half_width))
        ideal = [first.positive("throughput") * count / counts[0] for count in counts]
        perfect = drawing.guide("perfect", counts, ideal, drawing.colour_of(index))
        hovers = [drawing.hover(name, m, "throughput", "scaling_efficiency") for m in ranks]
        labels = {"mode": "lines+markers+text", "text": shares, "textposition": "bottom center"}
        line = drawing.metric_line(index, name, ranks, "throughput", hovertext=hovers, **labels)
        data += [perfect | {"showlegend": False}, line]
    if not data:
        return []
    ticks = sorted({x for trace in data for x in trace["x"]})
    layout = {
        "xaxis": drawing.log_axis("ranks", ticks, room=0.2)
        | {"tickvals": ticks, "ticktext": ticks},
        "yaxis": drawing.log_axis("samples/s", [y for trace in data for y in trace["y"]]),
        "showlegend": True,
    }
    return [Chart(f"{model}: scaling", machines.note(measurements[0]), data, layout)]


def _curves(epochs: Sequence[Measurement], machines: Machines) -> Iterator[Chart]:
    numbered = dict(sorted({int(m.row.point["epoch"]): m for m in epochs}.items()))
    for title, metrics in _CURVES.items():
        data = []
        for index, metric in enumerate(metrics):
            points = {n: v for n, m in numbered.items() if (v := m.value(metric)) is not None}
            mode = "lines" if len(points) > 30 else "lines+markers"
            trace = drawing.line(index, metric, list(points), list(points.values()), mode=mode)
            data += [trace | {"hoverinfo": "x+y+name"}] if points else []
        if data:
            step = {"dtick": 1} if len(numbered) <= 10 else {}
            axes = {"xaxis": drawing.axis("epoch", **step), "yaxis": drawing.axis(title)}
            row, layout = epochs[0].row, axes | {"height": 260, "showlegend": True}
            note = machines.note(epochs[0], row.target)
            yield Chart(f"{row.model}: {title.removesuffix(', %')}", note, data, layout)
