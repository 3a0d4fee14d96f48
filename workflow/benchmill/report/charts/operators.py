"""Where a call's time goes, by kind of operator."""

import re
from collections.abc import Iterator, Mapping, Sequence

from benchmill.report.charts import drawing
from benchmill.report.charts.bars import stacked
from benchmill.report.charts.drawing import Chart, Machines, Section
from benchmill.report.evidence import Evidence
from benchmill.table.measurements import Measurement, group_by
from benchmill.table.workloads import model_text, workload_keys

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


def kind_of(operator: str) -> str:
    matches = (kind for kind, names in _KINDS.items() if re.search(names, operator, re.IGNORECASE))
    return next(matches, _OTHER)


def sections(
    measurements: Sequence[Measurement], machines: Machines, evidence: Evidence
) -> Iterator[Section]:
    own = measurements[: drawing.MAX_SAMPLE_FILES]
    times = {m: ms for m in own if (ms := evidence.operator_ms(m))}
    groups = group_by(times, lambda m: (model_text(m), machines.name(m))).values()
    yield Section(
        "operators",
        "Time by kind of operator",
        "Shares of a call, by each runtime's own profiler. A fused kernel counts as its main "
        "operator. “benchmill profile” gives the time of each layer.",
        [_chart({m: times[m] for m in ms[: drawing.MAX_BARS]}, machines) for ms in groups],
    )


def _chart(times: Mapping[Measurement, Mapping[str, float]], machines: Machines) -> Chart:
    ms = list(times)
    parts: dict[str, list[tuple[float, str]]] = {kind: [] for kind in (*_KINDS, _OTHER)}
    for kind, shares in parts.items():
        for own in times.values():
            names = [name for name in own if kind_of(name) == kind]
            share = sum(own[name] for name in names) / sum(own.values())
            shares.append((share, ", ".join(names[:4])))
    labels = list(drawing.names(ms, without=workload_keys(ms[0])).values())
    return stacked(model_text(ms[0]), machines.note(ms[0]), labels, parts, "a call")
