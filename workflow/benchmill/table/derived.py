"""Metrics and flags that set one target against another, or against a ceiling."""

import json
import math
from collections.abc import Iterator, Sequence

from benchmill.results.rows import UNITS, Row
from benchmill.table import ceilings
from benchmill.table.baselines import rebased
from benchmill.table.measurements import Measurement, chosen_settings, group
from benchmill.table.speedups import NO_SPEEDUP, missing_speedups

# The pass mark of Ray's own release test.
_SLOW_LAUNCHER = 1.15
_LAUNCH = {"launcher": "torchrun", "nodes": 1, "gpu_affinity": "none"}


def with_derived(rows: Sequence[Row]) -> list[Row]:
    rows = rebased(rows)
    measurements = group(rows)
    trained = [
        m for m in measurements if m.display.section == "training" and m.ok and not m.row.case
    ]
    alike: dict[str, list[Measurement]] = {}
    for measurement in trained:
        alike.setdefault(_workload(measurement.row), []).append(measurement)
    extra = [row for peers in alike.values() for m in peers for row in _compare(m, peers)]
    slow = {r.target for r in extra if r.metric == "ray_ratio" and (r.value or 0) > _SLOW_LAUNCHER}
    extra += ceilings.shares(rows)
    order = {target: index for index, target in enumerate(dict.fromkeys(r.target for r in rows))}
    merged = sorted([*rows, *extra], key=lambda row: order[row.target])
    flags = {ceilings.key_of(row): ["slow-launcher"] for row in merged if row.target in slow}
    for key, flag in ceilings.doubts(merged):
        flags.setdefault(key, []).append(flag)
    for found in missing_speedups(measurements):
        flags.setdefault(ceilings.key_of(found.narrow.row), []).append(NO_SPEEDUP)
    return [_flagged(row, flags.get(ceilings.key_of(row), [])) for row in merged]


def _workload(row: Row) -> str:
    """What must be equal for two targets to be compared."""
    chosen = chosen_settings(row.task, row.params)
    params = {key: value for key, value in chosen.items() if key not in _LAUNCH}
    what = [row.model, row.precision, row.batch_size, row.device_name, params]
    return json.dumps(what, sort_keys=True)


def _launch(measurement: Measurement) -> dict[str, object]:
    params = json.loads(measurement.row.params)
    return {key: params.get(key, default) for key, default in _LAUNCH.items()}


def _compare(own: Measurement, peers: Sequence[Measurement]) -> Iterator[Row]:
    count, launch = own.row.ranks or 1, _launch(own)

    def distance(other: Measurement) -> tuple[bool, bool]:
        """In a fleet, a node is set against itself."""
        apart = other.row.node != own.row.node and other.row.node not in own.row.node.split(";")
        return apart, other.row.benchmark != own.row.benchmark

    def find(ranks: int, launcher: object) -> Measurement | None:
        wanted = launch | {"launcher": launcher} | ({"nodes": 1} if ranks == 1 else {})
        if (ranks, launcher) == (1, "torchrun"):
            wanted["gpu_affinity"] = "none"  # It is not launched, and so is never bound.
        found = [m for m in peers if (m.row.ranks, _launch(m)) == (ranks, wanted)]
        return min(found, key=distance, default=None)

    if count > 1 and (single := find(1, launch["launcher"])):
        throughputs = own.metrics["throughput"], single.metrics["throughput"]
        yield _ratio("scaling_efficiency", *throughputs, factor=1 / count)
    if launch["launcher"] == "ray" and (plain := find(count, "torchrun")):
        time = "run_time" if "run_time" in own.metrics else "step_time"
        yield _ratio("ray_ratio", own.metrics[time], plain.metrics[time])


def _ratio(metric: str, above: Row, below: Row, factor: float = 1.0) -> Row:
    """The two are independent, so their relative half-widths add in quadrature."""
    value = factor * (above.value or 0.0) / (below.value or math.nan)
    widths = [r.ci_high / r.value - 1 for r in (above, below) if r.ci_high and r.value]
    width = value * math.hypot(*widths) if len(widths) == 2 else None
    return above.model_copy(
        update={
            "metric": metric,
            "unit": UNITS[metric],
            "value": value,
            "ci_low": None if width is None else max(value - width, 0.0),
            "ci_high": None if width is None else value + width,
        }
    )


def _flagged(row: Row, flags: list[str]) -> Row:
    if not flags:
        return row
    return row.model_copy(
        update={"flags": ";".join(sorted({*row.flags.split(";"), *flags} - {""}))}
    )
