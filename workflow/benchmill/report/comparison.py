"""What `compare` and `ab` print, for people or as CSV."""

import sys
from collections import Counter

from benchmill.regress.compare import Change, Comparison, Verdict
from benchmill.report.terminal import console, print_table
from benchmill.results.csvfile import print_csv
from benchmill.table.measurements import group_by, unit_of, value_text
from benchmill.table.words import device_text

_CHANGE_COLUMNS = (
    "target", "node", "device", "case", "metric", "unit", "base", "new", "ratio", "ratio_low",
    "ratio_high", "p_value", "verdict", "note",
)  # fmt: skip
_MAX_QUIET_LINES = 30


def show_comparison(comparison: Comparison, margin: float, csv: bool) -> None:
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
    comparison: Comparison, margin: float
) -> tuple[list[dict[str, str]], int, str]:
    """Return the lines with the worst first, the number left out, and the count of each verdict."""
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


def _change_line(change: Change, with_place: bool) -> dict[str, str]:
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


def _change_record(change: Change) -> dict[str, object]:
    low, high = change.interval or (None, None)
    numbers = {"ratio": change.ratio, "ratio_low": low, "ratio_high": high}
    record = {name: getattr(change.row, name) for name in _CHANGE_COLUMNS[:4]}
    record |= {name: six_digits(v) for name, v in (numbers | {"p_value": change.p_value}).items()}
    if change.base and change.new:
        record |= {"metric": change.new.metric, "unit": change.new.unit}
        record |= {"base": change.base.value, "new": change.new.value}
    return record | {"verdict": change.verdict, "note": "; ".join(change.notes)}


def six_digits(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")
