"""Metrics and flags that set one target against another, or against a ceiling."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchmill.results.cells import list_cell
from benchmill.results.rows import UNITS, Row
from benchmill.table import ceilings
from benchmill.table.baselines import rebased
from benchmill.table.measurements import Measurement, group, group_by, key_of, relative_width
from benchmill.table.noise import NOISY, noisy
from benchmill.table.ratios import Ratio, speed_ratio
from benchmill.table.speedups import NO_SPEEDUP, missing_speedups

# The pass mark of Ray's own release test.
_SLOW_LAUNCHER = 1.15
_LAUNCH = {"launcher": "torchrun", "nodes": 1, "gpu_affinity": "none"}


def with_derived(rows: Sequence[Row]) -> list[Row]:
    rows = rebased(list(map(_without_noisy, rows)))
    measurements = group(rows)
    ranked = (m for m in measurements if m.speed and "step_time" in m.metrics and not m.row.case)
    alike = group_by(ranked, lambda m: (m.row.device_name, m.key_without("ranks", *_LAUNCH)))
    extra = [row for peers in alike.values() for m in peers for row in _compare(m, peers)]
    ray_ratios = [row for row in extra if row.metric == "ray_ratio"]
    slow = {r.target for r in ray_ratios if (r.value or 0) > _SLOW_LAUNCHER}
    extra += ceilings.shares(rows)
    order = {target: index for index, target in enumerate(dict.fromkeys(r.target for r in rows))}
    merged = sorted([*rows, *extra], key=lambda row: order[row.target])
    flags = defaultdict(list, {key_of(r): ["slow-launcher"] for r in merged if r.target in slow})
    for key, flag in ceilings.doubts(merged):
        flags[key].append(flag)
    for found in missing_speedups(measurements):
        flags[key_of(found.narrow.row)].append(NO_SPEEDUP)
    unsure = (r for r in ray_ratios if (r.ci_low or 0) < _SLOW_LAUNCHER < (r.ci_high or 0))
    for row in (*unsure, *(m.row for m in noisy(measurements))):
        flags[key_of(row)] += [NOISY] * ("smoke" not in row.flag_names)
    return [row.flagged(flags[key]) if (key := key_of(row)) in flags else row for row in merged]


def _without_noisy(row: Row) -> Row:
    """An earlier release flagged every wide interval of a result that is now reused."""
    if NOISY not in row.flag_names:
        return row
    return row.model_copy(update={"flags": list_cell(x for x in row.flag_names if x != NOISY)})


def _launch(m: Measurement) -> dict[str, object]:
    return {key: m.settings.get(key, default) for key, default in _LAUNCH.items()}


def _compare(own: Measurement, peers: Sequence[Measurement]) -> Iterator[Row]:
    count, launch = own.row.ranks or 1, _launch(own)

    def distance(other: Measurement) -> tuple[bool, bool]:
        """In a fleet, a node is set against itself."""
        apart = other.row.node not in (own.row.node, *own.row.nodes)
        return apart, other.row.benchmark != own.row.benchmark

    def find(ranks: int, launcher: object) -> Measurement | None:
        wanted = launch | {"launcher": launcher} | ({"nodes": 1} if ranks == 1 else {})
        if (ranks, launcher) == (1, "torchrun"):
            wanted["gpu_affinity"] = "none"  # It is not launched, and so is never bound.
        found = [m for m in peers if (m.row.ranks, _launch(m)) == (ranks, wanted)]
        return min(found, key=distance, default=None)

    if count > 1 and (single := find(1, launch["launcher"])):
        gain = speed_ratio(own, single)
        per_rank = gain._replace(value=gain.value / count)
        yield _ratio_row("scaling_efficiency", own.metrics["throughput"], per_rank)
    if launch["launcher"] == "ray" and (plain := find(count, "torchrun")):
        time = "run_time" if "run_time" in own.metrics else "step_time"
        widths = (relative_width(m.metrics[time]) for m in (own, plain))
        ratio = Ratio.unpaired(own.positive(time) / plain.positive(time), *widths)
        yield _ratio_row("ray_ratio", own.metrics[time], ratio)


def _ratio_row(metric: str, like: Row, ratio: Ratio) -> Row:
    low, high = ratio.interval or (None, None)
    numbers = {"value": ratio.value, "ci_low": low, "ci_high": high}
    return like.model_copy(update={"metric": metric, "unit": UNITS[metric], **numbers})
