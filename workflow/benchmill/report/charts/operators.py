"""Where a call's time goes, by kind of operator."""

import re
from collections.abc import Iterator, Mapping, Sequence

from benchmill.report.charts import drawing
from benchmill.report.charts.drawing import Chart, Machines, Section, short
from benchmill.report.evidence import Evidence
from benchmill.table.measurements import Measurement, group_by
from benchmill.table.workloads import workload_keys, workload_of

# Each runtime has its own names for operators. The first kind that matches is taken.
_KINDS = {
    "attention": r"attention|mha|softmax",
    "convolution": r"conv(?!ert)|correlation",
    "matmul": r"matmul|gem[mv]|(?<!bi)(?<!quantize)(?<!tri)linear$|qlinear_|mm$|fully|lstm|gru|rnn",
    "quantize and cast": r"quantize|cast|convert|^_?to(_copy)?$",
    "normalization and pooling": r"norm|pool|reduce|mean|mvn",
    "layout": r"transpose|permute|re(shape|order|format)|view|concat|^cat$|split|slice|gather"
    r"|contiguous|copy|squeeze|expand|flatten|embedding",
    "elementwise": r"add|mul|sub|div|elu|sigmoid|tanh|silu|swish|clip|clamp|erf|pow|where|wise",
}
_OTHER = "other"
_MAX_SAMPLE_FILES = 150


def kind_of(operator: str) -> str:
    matches = (kind for kind, names in _KINDS.items() if re.search(names, operator, re.IGNORECASE))
    return next(matches, _OTHER)


def sections(
    measurements: Sequence[Measurement], machines: Machines, evidence: Evidence
) -> Iterator[Section]:
    own = measurements[:_MAX_SAMPLE_FILES]
    times = {m: ms for m in own if (ms := evidence.operator_ms(m))}
    groups = group_by(times, lambda m: (m.row.model, workload_of(m), machines.name(m)))
    yield Section(
        "operators",
        "Time by kind of operator",
        "Shares of a call, by each runtime's own profiler. A fused kernel counts as its main "
        "operator. “benchmill profile” gives the time of each layer.",
        [
            _chart(f"{model} ({work})" if work else model, ms[: drawing.MAX_BARS], times, machines)
            for (model, work, _), ms in groups.items()
        ],
    )


def _chart(
    title: str,
    measurements: Sequence[Measurement],
    times: Mapping[Measurement, Mapping[str, float]],
    machines: Machines,
) -> Chart:
    data = []
    for index, kind in enumerate([*_KINDS, _OTHER]):
        of_kind = [[name for name in times[m] if kind_of(name) == kind] for m in measurements]
        shares = [
            100 * sum(times[m][name] for name in names) / sum(times[m].values())
            for m, names in zip(measurements, of_kind, strict=True)
        ]
        hovers = [
            drawing.text(f"{kind}, {share:.1f}%: {', '.join(names[:4])}")
            for share, names in zip(shares, of_kind, strict=True)
        ]
        bar = {"type": "bar", "orientation": "h", "name": kind, "hovertext": hovers}
        values = {"x": list(map(short, shares)), "y": list(range(len(shares)))}
        data += [bar | values | {"marker": {"color": drawing.colour_of(index)}}] * any(shares)
    labels = drawing.names(measurements, without=workload_keys(measurements[0]))
    layout = {
        "height": drawing.list_height(len(labels) + 3),
        "barmode": "stack",
        "showlegend": True,
        "legend": {"traceorder": "normal"},
        "xaxis": drawing.axis("% of a call", range=[0, 100]),
        "yaxis": drawing.label_axis(dict(enumerate(labels)), len(labels)),
    }
    return Chart(title, machines.note(measurements[0]), data, layout)
