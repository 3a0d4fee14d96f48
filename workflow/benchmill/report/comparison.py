"""What `compare` and `ab` print: for people, as CSV, and as a pull request's summary."""

import math
import sys
from collections import Counter
from collections.abc import Sequence

from benchmill.regress.compare import Change, Comparison, Verdict
from benchmill.report.terminal import Line, console, print_table, say
from benchmill.results.csvfile import print_csv, six_digits
from benchmill.table.measurements import (
    amount_text,
    chosen_settings,
    group_by,
    is_rate,
    number_text,
    unit_of,
)
from benchmill.table.ratios import Ratio
from benchmill.table.words import device_text

_CHANGE_COLUMNS = (
    "target", "node", "device", "case", "metric", "unit", "base", "new", "ratio", "ratio_low",
    "ratio_high", "p_value", "verdict", "note",
)  # fmt: skip
_MAX_QUIET_LINES = 30
# A longer label may be cut, so that of a failing row is repeated in a footnote.
_ROOM_FOR_LABEL = 30
# "±" would misstate the lower end of a wider interval, so a footnote gives its ends.
_MAX_SYMMETRIC_WIDTH = 0.1
_ADVICE = "To settle what is inconclusive, raise `budget` or `--margin`, or use a quieter machine."


def show_comparison(comparison: Comparison, margin: float, csv: bool) -> None:
    out = console(sys.stderr if csv else None)
    for line in comparison.software:
        say(out, f"software differs: {line}")
    if csv:
        print_csv(_CHANGE_COLUMNS, map(_record, comparison.changes))
        return
    shown = _worst_first(comparison)
    alike = group_by(shown, lambda c: (c.row.model or c.row.benchmark, c.new and unit_of(c.new)))
    for (name, unit), own in alike.items():
        labels, shared = _labels(own)
        lines = list(map(_terminal_line, own, labels))
        title = f"{name} {shared}".strip() + (f", in {unit}" if unit else "")
        print_table(out, lines, ("base", "new", "change", "95%"), title)
    if hidden := len(comparison.changes) - len(shown):
        say(out, f"... and {hidden:,} more, of which none is `slower`; --csv lists all")
    for line in filter(None, [_advice(shown), _tally(comparison, margin)]):
        say(out, line)


def summary_of(comparison: Comparison, margin: float) -> str:
    """Return the Markdown for a pull request."""
    from benchmill.report.pages import markdown_of  # `compare` can do without its imports.

    shown = _worst_first(comparison)
    places = {(c.row.target, c.row.node, c.row.device) for c in shown}
    several = len(places) > len({c.row.target for c in shown})
    lines = [
        (
            c.verdict,
            " ".join(filter(None, [c.row.label, c.label, _place(c) * several])),
            *(amount_text(row) if row else "" for row in (c.base, c.new)),
            _change_text(c),
            c.speedup.change_interval if c.speedup else "",
            "; ".join(c.notes),
        )
        for c in shown
    ]
    texts = {"tally": _tally(comparison, margin), "inconclusive": bool(_advice(shown))}
    return markdown_of("ab", vars(comparison) | texts | {"lines": lines})


def _worst_first(comparison: Comparison) -> list[Change]:
    """Keep all that fail, and the largest of each other verdict."""
    order = list(Verdict)
    changes = sorted(comparison.changes, key=lambda c: (order.index(c.verdict), -abs(c.slowdown)))
    alike = group_by(changes, lambda change: change.verdict).values()
    return [c for own in alike for n, c in enumerate(own) if c.fails or n < _MAX_QUIET_LINES]


def _tally(comparison: Comparison, margin: float) -> str:
    counts = Counter(change.verdict for change in comparison.changes)
    parts = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in Verdict if counts[verdict])
    return f"{parts}, at a margin of {margin * 100:g}%"


def _advice(changes: Sequence[Change]) -> str:
    return _ADVICE * any(c.verdict == Verdict.INCONCLUSIVE and c.speedup for c in changes)


def _labels(changes: Sequence[Change]) -> tuple[list[str], str]:
    """Describe each change by what sets it apart, and return what they all share too."""
    parts = [
        {
            "benchmark": c.row.benchmark,
            "runtime": c.row.runtime,
            "precision": c.row.precision,
            "scenario": c.row.scenario,
            "batch": f"b{c.row.batch_size}" if c.row.batch_size else "",
            **{f"{k}=": f"{k}={v}" for k, v in chosen_settings(c.row.task, c.row.params).items()},
            **{f"case {key}": f"{key}={value}" for key, value in c.row.point.items()},
            "metric": c.label,
            "place": _place(c),
        }
        for c in changes
    ]
    keys = dict.fromkeys(key for own in parts for key in own)
    varied = [key for key in keys if len({own.get(key, "") for own in parts}) > 1]
    labels = [" ".join(filter(None, map(own.get, varied))) for own in parts]
    constant = (key for key in keys if key not in (*varied, "benchmark", "place"))
    shared = " ".join(filter(None, map(parts[0].get, constant)))
    if len(set(labels)) < len(labels) or not (any(labels) or shared):
        rest = [key for key in varied if key.startswith("case ") or key in ("metric", "place")]
        ends = (filter(None, map(own.get, rest)) for own in parts)
        labels = [" ".join([c.row.target, *end]) for c, end in zip(changes, ends, strict=True)]
    return labels, shared


def _place(change: Change) -> str:
    return f"{change.row.node} {device_text(change.row.device)}".strip()


def _terminal_line(change: Change, label: str) -> Line:
    ratio = change.speedup if change.verdict != Verdict.INCONCLUSIVE else None
    width, ends = "", []
    if ratio and ratio.half_width is not None and ratio.half_width <= _MAX_SYMMETRIC_WIDTH:
        width = f"±{math.expm1(ratio.half_width):.1%}"
    elif ratio and ratio.interval:
        ends = [f"95% interval: {ratio.change_interval}"]
    sides = {"base": change.base, "new": change.new}
    cells = {
        "verdict": change.verdict,
        "target": label,
        **{side: number_text(row.value or 0) if row else "" for side, row in sides.items()},
        "change": _change_text(change),
        "95%": width,
    }
    whole = [label] * (change.fails and len(label) > _ROOM_FOR_LABEL)
    return Line(cells, notes=[*whole, *ends, *change.notes], style="red" * change.fails)


def _change_text(change: Change) -> str:
    """Of an inconclusive change, give what has been ruled out in place of an estimate."""
    if not (ratio := change.speedup):
        return ""
    if change.verdict != Verdict.INCONCLUSIVE:
        return ratio.change
    if not ratio.interval:
        return "too few repeats"
    worst = Ratio(ratio.interval[0], None)
    return f"at {'most' if worst.value < 1 else 'least'} {worst.change}"


def _record(change: Change) -> dict[str, object]:
    record = {name: getattr(change.row, name) for name in _CHANGE_COLUMNS[:4]}
    if change.base and change.new and change.speedup:
        rate = is_rate(change.new.task, change.new.metric)
        ratio = change.speedup if rate else change.speedup.inverse  # That of the two values.
        record |= {"metric": change.new.metric, "unit": change.new.unit}
        record |= {"base": change.base.value, "new": change.new.value} | ratio.columns
    record |= {"p_value": six_digits(change.p_value), "verdict": change.verdict}
    return record | {"note": "; ".join(change.notes)}
