"""Let like devices vote on their inventory, and on the hash of a burn-in's result."""

from collections import Counter
from collections.abc import Iterator, Sequence

from benchmill.accept.findings import Finding, Kind, finding_at
from benchmill.accept.health import declared_rows
from benchmill.results.rows import Row
from benchmill.table.measurements import Measurement, amount_text, group_by, list_text

# The memory that Linux reports differs a little from boot to boot. One module of 32 is 3%.
_SAME_AMOUNT = 0.01


def odd_inventory(measurements: Sequence[Measurement], warnings: list[str]) -> Iterator[Finding]:
    """Find the hosts and GPUs with another version or amount of something than their peers.

    GPUs are peers if they are of one model, and hosts if their GPUs are.
    """
    items = declared_rows(measurements, lambda metric: metric.uniform)
    latest = {(row.node, row.device, row.case, row.metric): row for row in items}.values()
    model = {row.node: row.device_name for row in latest if row.device != "cpu"}

    def peer_key(row: Row) -> tuple[str, ...]:
        like = model.get(row.node, "") if row.device == "cpu" else row.device_name
        return like, row.case, row.metric, "host" if row.device == "cpu" else "GPU"

    for (*_, metric, noun), rows in group_by(latest, peer_key).items():
        camps = _camps(rows)
        what = " ".join([*rows[0].point.values(), metric])
        if len(camps) > 1 and len(camps[0]) == len(camps[1]):
            sides = (f"{_shown(c[0])} on {list_text(row.node for row in c)}" for c in camps)
            warnings.append(f"{what} differs, and no value is the usual one: {'; '.join(sides)}")
            continue
        usual = camps[0]
        for row in (row for camp in camps[1:] for row in camp):
            detail = (
                f"has {what} {_shown(row)}, and {len(usual)} of {len(rows)} like {noun}s have "
                f"{_shown(usual[0])}"
            )
            yield finding_at(row, Kind.ODD, detail, value=row.value, expected=usual[0].value)


def _camps(rows: Sequence[Row]) -> list[list[Row]]:
    """Group the rows that agree, with the largest group first."""
    camps: list[list[Row]] = []
    for row in sorted(rows, key=lambda row: (row.text, row.value or 0)):
        first = camps[-1][0] if camps else None
        same_text = first and first.text == row.text
        if first and same_text and (row.value or 0) <= (first.value or 0) * (1 + _SAME_AMOUNT):
            camps[-1].append(row)
        else:
            camps.append([row])
    return sorted(camps, key=len, reverse=True)


def _shown(row: Row) -> str:
    return row.text or amount_text(row)


def wrong_results(measurements: Sequence[Measurement]) -> Iterator[Finding]:
    """Find the GPUs whose result has other bits than that of most GPUs of their model.

    CPUs do not vote, since their libraries choose kernels by more than the CPU's name.
    """
    voters = [m for m in measurements if "output_hash" in m.metrics and m.row.device != "cpu"]

    def peer_key(m: Measurement) -> tuple[object, ...]:
        software = m.metrics["software"].text if "software" in m.metrics else ""
        return m.row.target, m.row.case, m.row.device_name, m.smoke, software

    for peers in group_by(voters, peer_key).values():
        rows = [m.metrics["output_hash"] for m in peers]
        ((usual, votes),) = Counter(row.text for row in rows).most_common(1)
        majority = votes > len(rows) / 2
        for row in (row for row in rows if row.text != usual or not majority):
            detail = (
                f"computed other bits in {row.label} than {votes} of {len(rows)} like GPUs"
                if majority
                else f"is one of {len(rows)} like GPUs that disagree on the bits of {row.label}, "
                "with no majority to say which is right"
            )
            yield finding_at(row, Kind.WRONG_RESULT, detail, metric="output_hash")
