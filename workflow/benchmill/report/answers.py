"""What `recommend`, `compare` and `fleet` print, for people or as CSV."""

import dataclasses
import math
import sys
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from benchmill.accept.findings import Finding
from benchmill.report.terminal import console, print_table
from benchmill.report.verdicts import show_verdicts
from benchmill.results.csvfile import print_csv
from benchmill.table.choices import Advice, Option
from benchmill.table.generation_choices import GenerationOption, metrics_text
from benchmill.table.measurements import (
    Measurement,
    group_by,
    list_text,
    number_text,
    pluralize,
    unit_of,
    value_text,
)
from benchmill.table.words import device_text, devices_text

if TYPE_CHECKING:  # These two import SciPy, which `recommend` can do without.
    from benchmill.accept.fleet import Inspection
    from benchmill.regress.compare import Change, Comparison

_SETTINGS = ("target", "runtime", "precision", "scenario", "batch_size", "params")
_ADVICE_COLUMNS = (
    "model", "workload", "device_name", *_SETTINGS, "throughput", "latency", "latency_metric",
    "output_error", "top1_loss", "peak_memory", "tied_with", "note",
)  # fmt: skip
_GENERATION_COLUMNS = ("token_throughput", "ttft", "tpot")
_CHANGE_COLUMNS = (
    "target", "node", "device", "case", "metric", "unit", "base", "new", "ratio", "ratio_low",
    "ratio_high", "p_value", "verdict", "note",
)  # fmt: skip
_MAX_QUIET_LINES = 30


def show_advice(advice: Sequence[Advice], csv: bool) -> None:
    if csv:
        generates = any(isinstance(one.best, GenerationOption) for one in advice)
        columns = (*_ADVICE_COLUMNS, *(_GENERATION_COLUMNS if generates else ()))
        print_csv(columns, map(_advice_record, advice))
        return
    out = console()
    for one in advice:
        title = one.model + (f" ({one.workload})" if one.workload else "")
        title += f" on {one.device_name}" if one.device_name else ""
        verdict = one.best.name if one.best else "nothing fits"
        out.print(f"{title}: {verdict}", style="bold" if one.best else "red", soft_wrap=True)
        lines = []
        if one.best:
            lines += [evidence_of(one.best), f"target {one.best.measurement.row.target}"]
            if (plain := one.baseline) and plain is not one.best:
                lines.append(one.best.over(plain).against(plain.name))
            if others := [f"({option.name})" for option in one.tied if option is not plain]:
                lines.append(f"tied with {list_text(others)}")
        for line in (*lines, *one.notes):
            out.print(f"  {line}", soft_wrap=True)


def evidence_of(option: Option) -> str:
    if isinstance(option, GenerationOption):
        return metrics_text(option.measurement)
    width = "" if option.width is None else f" ±{option.width:.1%}"
    tail = "p99" if option.latency_metric == "latency_p99" else "slowest call"
    values = {
        f"{tail} {{}} ms": option.latency,
        "output error {}": option.error,
        "top1 lost {} points": option.top1_loss,
        "{} MiB": option.memory,
    }
    known = [text.format(number_text(v)) for text, v in values.items() if v is not None]
    return ", ".join([f"{number_text(option.throughput)}{width} samples/s", *known])


def _advice_record(advice: Advice) -> dict[str, object]:
    record: dict[str, object] = {
        "model": advice.model,
        "workload": advice.workload,
        "device_name": advice.device_name,
        "tied_with": ";".join(option.measurement.row.target for option in advice.tied),
        "note": ". ".join(advice.notes),
    }
    if best := advice.best:
        record |= {name: getattr(best.measurement.row, name) for name in _SETTINGS}
        record |= vars(best) | {"output_error": best.error, "peak_memory": best.memory}
    if isinstance(best, GenerationOption):
        requests = best.measurement.value("throughput")
        record |= {"throughput": requests, "token_throughput": best.throughput}
    return record


def show_comparison(comparison: "Comparison", margin: float, csv: bool) -> None:
    for line in comparison.software:
        print(f"software differs: {line}", file=sys.stderr if csv else sys.stdout)
    if csv:
        print_csv(_CHANGE_COLUMNS, map(_change_record, comparison.changes))
        return
    lines, hidden, tally = comparison_table(comparison, margin)
    out = console()
    print_table(out, lines, right=("base", "new", "new/base"))
    if hidden:
        out.print(f"... and {hidden:,} more, of which none is `slower`; --csv lists all")
    out.print(tally)


def comparison_table(
    comparison: "Comparison", margin: float
) -> tuple[list[dict[str, str]], int, str]:
    """Return the lines with the worst first, the number left out, and the count of each verdict."""
    from benchmill.regress.compare import Verdict

    order = list(Verdict)
    changes = sorted(comparison.changes, key=lambda c: (order.index(c.verdict), -abs(c.slowdown)))
    quiet = group_by(
        (change for change in changes if not change.fails), lambda change: change.verdict
    )
    hidden = {id(change) for alike in quiet.values() for change in alike[_MAX_QUIET_LINES:]}
    places = {(c.row.target, c.row.node, c.row.device) for c in changes}
    several = len(places) > len({c.row.target for c in changes})
    lines = [_change_line(change, several) for change in changes if id(change) not in hidden]
    counts = Counter(change.verdict for change in changes)
    parts = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in order if counts[verdict])
    return lines, len(hidden), f"{parts}, at a margin of {margin * 100:g}%"


def _change_line(change: "Change", with_place: bool) -> dict[str, str]:
    row, interval = change.row, change.interval
    place = f"{row.node} {device_text(row.device)}" if with_place else ""
    return {
        "verdict": change.verdict,
        "target": " ".join(filter(None, [row.target, row.case, change.label, place])),
        "base": value_text(change.base),
        "new": value_text(change.new),
        "unit": unit_of(change.new) if change.new else "",
        "new/base": f"{change.ratio:.3f}" if change.ratio else "",
        "95% interval": f"{interval[0]:.3f} to {interval[1]:.3f}" if interval else "",
        "note": "; ".join(change.notes),
    }


def _change_record(change: "Change") -> dict[str, object]:
    low, high = change.interval or (None, None)
    numbers = {"ratio": change.ratio, "ratio_low": low, "ratio_high": high}
    record = {name: getattr(change.row, name) for name in _CHANGE_COLUMNS[:4]}
    record |= {name: _short(v) for name, v in (numbers | {"p_value": change.p_value}).items()}
    if change.base and change.new:
        record |= {"metric": change.new.metric, "unit": change.new.unit}
        record |= {"base": change.base.value, "new": change.new.value}
    return record | {"verdict": change.verdict, "note": "; ".join(change.notes)}


def show_inspection(
    inspection: "Inspection", measurements: Sequence[Measurement], csv: bool
) -> None:
    findings = inspection.findings
    if csv:
        columns = [field.name for field in dataclasses.fields(Finding)]
        rounded = ("expected", "shortfall", "shortfall_low", "shortfall_high")
        records = (vars(f) | {key: _short(vars(f)[key]) for key in rounded} for f in findings)
        print_csv(columns, records)
        return
    out = console()
    for finding in findings:
        out.print(f"{finding.kind}: {finding.sentence}", style="red", soft_wrap=True)
    count = pluralize(len(findings), "finding") if findings else "No finding"
    out.print(f"{count} in {devices_text(measurements)}.", soft_wrap=True)
    if inspection.sensitivity is not None:
        out.print(sensitivity_text(inspection.sensitivity), soft_wrap=True)
    show_verdicts(inspection.verdicts, with_details=False)


def sensitivity_text(share: float) -> str:
    percent = math.ceil(round(share * 100, 6))
    return f"In a typical metric, a device would be named at {percent}% below its peers."


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")
