"""The report's tables, and its list of failures."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmill.accept.findings import Finding
from benchmill.accept.verdicts import NodeVerdict
from benchmill.report.charts.drawing import Machines
from benchmill.report.evidence import Evidence
from benchmill.results.rows import UNITS
from benchmill.spec.cases import CaseKind
from benchmill.table.choices import Speedups
from benchmill.table.measurements import Measurement, group_by, list_text, unit_of, value_text
from benchmill.table.ratios import baseline_of, speed_ratio, speedup_of
from benchmill.table.words import device_text, metric_title, operation_of, short_names

_METRICS = (
    "latency_mean", "latency_p99", "step_time", "throughput", "busbw", "algbw", "bandwidth",
    "latency", "flops", "speedup", "peak_share", "ceiling_share", "hidden_share", "output_error",
    "int8_share", "fp8_share", "top1", "top5", "loss", "data_time", "scaling_efficiency",
    "ray_ratio", "peak_memory", "energy",
)  # fmt: skip
_SETTINGS = ("model", "runtime", "precision", "scenario", "batch_size", "ranks")
_PLACE = ("node", "device", "device_name")
_BRIEF_LOG = 300


@dataclass(frozen=True)
class Listing:
    title: str
    columns: list[str]
    cells: list[list[str]]
    numeric: list[bool]
    prose: bool = False
    """Its cells are sentences, and may wrap."""

    @classmethod
    def of(
        cls,
        title: str,
        texts: dict[str, list[str]],
        numeric: Sequence[str] = (),
        prose: bool = False,
    ) -> "Listing":
        """From columns, of which the empty ones are left out."""
        used = {name: cells for name, cells in texts.items() if any(cells)}
        cells = [list(line) for line in zip(*used.values(), strict=True)]
        return cls(title, list(used), cells, [name in numeric for name in used], prose)


@dataclass(frozen=True)
class Failure:
    targets: list[str]
    where: str
    status: str
    reason: str
    log: str
    """Relative to the report."""
    tail: str

    @property
    def target(self) -> str:
        return list_text(self.targets)


def metric_tables(measurements: Sequence[Measurement], speedups: Speedups) -> Iterator[Listing]:
    """One for each task. Epochs are left to their curves."""
    shown = [
        m
        for m in measurements
        if m.ok
        and m.row.kind != CaseKind.EPOCH
        and any(name in _METRICS or name not in UNITS for name in m.metrics)
    ]
    short = short_names({m.row.target for m in measurements})
    for task, own in group_by(shown, lambda m: m.row.task).items():
        texts = {"run": [m.source for m in own], "operation": list(map(operation_of, own))}
        texts |= {name: [str(getattr(m.row, name) or "") for m in own] for name in _SETTINGS}
        texts |= {"params": [m.params for m in own], "case": [m.row.case for m in own]}
        for name in _PLACE:
            cells = [_place(m, name) for m in own]
            texts[name] = cells if len(set(cells)) > 1 or cells[0].startswith("median of") else []
        if set(texts["ranks"]) <= {"1", ""}:
            del texts["ranks"]
        units = {name: row.unit for m in own for name, row in m.metrics.items()} | {"speedup": ""}
        names = [*(x for x in units if x not in UNITS), *(x for x in _METRICS if x in units)]
        titles = {name: metric_title(name, units[name]) for name in names}
        if "flops" in titles and any(m.row.precision == "int8" for m in own):
            titles["flops"] = "flops (TFLOP/s, TOP/s)"
        metrics = {title: [m.shown(name) for m in own] for name, title in titles.items()}
        ratios, baselines = zip(*(_speedup_cells(m, speedups) for m in own), strict=True)
        metrics[titles["speedup"]] = list(ratios)
        texts |= metrics | {"against": list(baselines), "flags": [" ".join(m.flags) for m in own]}
        # A model's row has its settings in columns, so the end of its name is enough.
        texts["target"] = [short[m.row.target] if m.row.model else m.row.target for m in own]
        yield Listing.of(task.capitalize(), texts, [*metrics, "batch_size", "ranks"])


def _speedup_cells(m: Measurement, speedups: Speedups) -> tuple[str, str]:
    """Return its speed-up, and the baseline of that."""
    if speedups.is_baseline(m):
        return "1 (baseline)", ""
    if found := speedups.of(m):
        return found.ratio.cell, found.baseline
    if (ratio := speedup_of(m)) is None:
        return m.shown("speedup"), ""
    return "1 (baseline)" if baseline_of(m) == m.row.target else ratio.cell, baseline_of(m)


def _place(m: Measurement, column: str) -> str:
    if m.peers > 1 and column != "device_name":
        return f"median of {m.peers}" if column == "device" else ""
    cell: str = getattr(m.row, column)
    return device_text(cell) if column == "device" else cell


def shared_metrics(
    measurements: Sequence[Measurement], machines: Machines
) -> list[dict[str, Measurement]]:
    """Each target and case that two machines or more have measured, by machine."""
    timed = [m for m in measurements if m.headline]
    metrics = group_by(
        timed, lambda m: (m.row.target, m.row.case, m.smoke, m.headline and m.headline.metric)
    )
    found = [{machines.name(m): m for m in own} for own in metrics.values()]
    return [metric for metric in found if len(metric) > 1]


def side_by_side(metrics: Sequence[dict[str, Measurement]]) -> Listing:
    names = list(dict.fromkeys(name for metric in metrics for name in metric))
    firsts = [row for metric in metrics if (row := next(iter(metric.values())).headline)]
    texts = {
        "target": [row.target for row in firsts],
        "case": [row.case for row in firsts],
        "metric": [f"{row.metric} ({unit_of(row)})" for row in firsts],
    }
    labels = list(texts)
    for name in names:
        title = f"{name} (run)" if name in labels else name
        texts[title] = [value_text(f[name].headline) if name in f else "" for f in metrics]
    for name in names[1:]:
        texts[f"speed of {name} over {names[0]}"] = [
            speed_ratio(f[name], f[names[0]]).cell if name in f and names[0] in f else ""
            for f in metrics
        ]
    return Listing.of("Side by side", texts, [name for name in texts if name not in labels])


def verdicts_table(runs: Sequence[tuple[str, Sequence[NodeVerdict]]]) -> Listing:
    """The nodes that fail come first, and then the untested ones."""
    pairs = [(run, verdict) for run, own in runs for verdict in own]
    pairs.sort(key=lambda pair: (not pair[1].fails, not pair[1].untested))
    texts = {"run": [run for run, _ in pairs], "node": [v.node for _, v in pairs]}
    texts |= {"verdict": [v.word for _, v in pairs]}
    texts |= {"findings": [", ".join(v.categories) for _, v in pairs]}
    return Listing.of("Verdicts", texts)


def findings_table(findings: Sequence[tuple[str, Finding]]) -> Listing:
    texts = {"run": [source for source, _ in findings]}
    texts |= {"kind": [f.kind.value for _, f in findings]}
    texts |= {"finding": [f.sentence for _, f in findings]}
    return Listing.of("Bad nodes and GPUs", texts, prose=True)


def failures(
    measurements: Sequence[Measurement], evidence: Evidence, folder: Path
) -> list[Failure]:
    """With the log of the first device that had it. Targets that ended alike share one."""
    failed = [m for m in measurements if m.row.fails]
    found: dict[tuple[str, ...], Failure] = {}
    for own in group_by(
        failed, lambda m: (m.source, m.row.target, m.row.status, m.row.reason)
    ).values():
        row, log = own[0].row, evidence.log(own[0])
        places = list_text((f"{m.row.node} {m.row.device}".strip() for m in own), most=8)
        where = "; ".join(filter(None, [own[0].source, places, list_text(m.row.case for m in own)]))
        path = os.path.relpath(log.path, folder) if log else ""
        alike = where, row.status, row.reason, path, log.tail if log else ""
        found.setdefault(alike, Failure([], *alike)).targets.append(row.target)
    return list(found.values())


def failures_table(found: Sequence[Failure]) -> Listing:
    texts = {"targets": [", ".join(failure.targets) for failure in found]}
    texts |= {
        name: [str(getattr(f, name)) for f in found] for name in ("where", "status", "reason")
    }
    texts["end of the log"] = ["\n".join(f.tail.splitlines()[-3:])[-_BRIEF_LOG:] for f in found]
    return Listing.of("All failures", texts, prose=True)


def unmeasured_table(measurements: Sequence[Measurement]) -> Listing:
    """What was skipped, and cases that did not fit in memory, by reason."""
    left = [m for m in measurements if not m.ok and not m.row.fails]
    reasons = group_by(left, lambda m: (m.source, str(m.row.status), m.row.reason))
    each = [dict.fromkeys(m.row.label for m in ms) for ms in reasons.values()]
    texts = {x: [key[i] for key in reasons] for i, x in enumerate(("run", "status", "reason"))}
    texts["count"] = [str(len(own)) for own in each]
    texts["targets"] = [list_text(own, 12) for own in each]
    return Listing.of("Not measured", texts, ["count"], prose=True)
