"""What a speed-up is measured against: the fastest plain fp32.

Plain is fp32 without `compile`, on PyTorch. Where PyTorch has no such valid row, as for an ONNX
file, it is fp32 on any runtime.
"""

from collections.abc import Iterable, Iterator, Sequence

from benchmill.results.cells import baseline_cell
from benchmill.results.rows import Row
from benchmill.runtimes.registry import BASELINE
from benchmill.table.measurements import Measurement, group, group_by, median_devices
from benchmill.table.ratios import baseline_of, group_of, paired_ratio


def plain(measurements: Iterable[Measurement]) -> list[Measurement]:
    """Return the plain fp32 among the measurements of one workload, in their order."""
    fp32 = [
        m for m in measurements if m.ok and m.row.precision == "fp32"
        if not m.settings.get("compile")
    ]  # fmt: skip
    return [m for m in fp32 if m.row.runtime == BASELINE] or fp32


def can_replace(baseline: Measurement, m: Measurement) -> bool:
    """Tell whether `baseline` does the job of `m`: single calls can serve a batch's samples, but
    a batch does not answer one request, and a server is held to its own bound on latency."""
    scenario = baseline.row.scenario
    if m.row.scenario == "offline":
        return scenario in ("offline", "online")
    bounds = (each.settings.get("max_latency") for each in (baseline, m))
    return scenario == m.row.scenario and len(set(bounds)) == 1


def rebased(rows: Sequence[Row]) -> list[Row]:
    """Set each model's `speedup` against the fastest plain fp32 of its group that does its job.

    A group is timed against its first member, since the fastest is known only afterwards.
    """
    paired = [m for m in group(rows) if m.row.model and baseline_of(m)]
    groups = group_by(paired, group_of).values()
    changed = {id(old): new for members in groups for old, new in _rebased_speedups(members)}
    return [changed.get(id(row), row) for row in rows]


def _rebased_speedups(members: Sequence[Measurement]) -> Iterator[tuple[Row, Row]]:
    candidates = median_devices(members)

    def baseline_for(m: Measurement) -> Measurement | None:
        able = plain(each for each in candidates if can_replace(each, m))
        return max(able or plain(candidates), key=lambda x: x.positive("speedup"), default=None)

    for best, served in group_by(members, baseline_for).items():
        if best:
            yield from _against(best, served, members)


def _against(
    best: Measurement, served: Sequence[Measurement], members: Sequence[Measurement]
) -> Iterator[tuple[Row, Row]]:
    if (name := best.row.target) == baseline_of(best):
        return
    on_device = {m.row.device: m for m in members if m.row.target == name}
    if len(on_device) == 1:  # With `gpus: any`, a member may have been paired on another GPU.
        on_device = dict.fromkeys((m.row.device for m in members), *on_device.values())
    if any(m.row.device not in on_device for m in served):
        return
    for m in served:
        ratio = paired_ratio(m, on_device[m.row.device])
        assert ratio
        low, high = (ratio.interval if m.row.target != name else None) or (None, None)
        reason = baseline_cell(name)
        update = {"value": ratio.value, "ci_low": low, "ci_high": high, "reason": reason}
        yield m.metrics["speedup"], m.metrics["speedup"].model_copy(update=update)
