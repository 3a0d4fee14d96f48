"""Set metrics against what the device could do at most."""

import json
from collections.abc import Iterator, Sequence

from benchmill.results.peaks import vendor_peak
from benchmill.results.rows import Row
from benchmill.spec.registry import task_named
from benchmill.table.measurements import Measurement, RowKey, group, key_of

# Cards boost above the clock that their peaks are given for.
_BOOST = 1.1
_STILL_RISING = 1.1
_MFU = "forward and backward FLOPs over the dense peak; causal attention whole, no recomputation"


def shares(rows: Sequence[Row]) -> Iterator[Row]:
    """`peak_share` for micro-benchmarks, and `ceiling_share` and `mfu` for models."""
    for m in group(rows):
        if m.row.model and (ceiling := _ceiling(m)):
            yield _share("ceiling_share", m.metrics["flops"], ceiling)
        if "mfu" in m.task.metrics and (peak := _dense_peak(m)):
            yield _share("mfu", m.metrics["flops"], peak).model_copy(update={"reason": _MFU})
    for row in rows:
        if not row.model and row.metric in ("flops", "bandwidth") and (peak := _peak(row)):
            yield _share("peak_share", row, peak)


def doubts(rows: Sequence[Row]) -> Iterator[tuple[RowKey, str]]:
    """Flags for measurements. `rows` includes their shares."""
    sweeps: dict[str, list[tuple[int, Row]]] = {}
    for row in rows:
        display = task_named(row.task).display
        if row.metric == "peak_share" and not display.passes_peak:
            yield from [(key_of(row), "implausible")] if (row.value or 0) > _BOOST else []
        if row.metric == "ceiling_share" and (row.value or 0) > 1:
            yield key_of(row), "implausible"
        metric, size = display.plateau or (None, "")
        if row.metric == metric and size in (case := row.point):
            point = int(case.pop(size)), row
            params = {k: v for k, v in json.loads(row.params).items() if k != "size"}
            what = [row.benchmark, row.task, row.precision, row.ranks, params, case]
            sweep = [*what, row.node, row.device]
            sweeps.setdefault(json.dumps(sweep, sort_keys=True), []).append(point)
    for points in sweeps.values():
        *others, (size_at_end, last) = sorted(points, key=lambda point: point[0])
        before = [row.value or 0.0 for size, row in others if size < size_at_end]
        least = last.value if last.ci_low is None else last.ci_low
        if before and "smoke" not in last.flag_names and (least or 0) > _STILL_RISING * max(before):
            yield key_of(last), "still-rising"


def _ceiling(m: Measurement) -> float | None:
    """Return the TFLOP/s that no runtime can pass with this model, or None if none is known.

    A measured matmul is no such bound, since one library's kernels can beat another's.
    """
    peak, precision = vendor_peak(m.row.device_name), m.row.precision.removeprefix("amp-")
    least = m.positive("min_flops_per_sample")
    if peak is None or not least or "flops" not in m.metrics:
        return None
    if "emulated" in m.flags:  # A GPU's imitation of int8 runs in the graph's fp16.
        precision = "fp16" if precision == "int8" else ""
    # GeForce cards double their fp16 rate where a runtime also sums in fp16.
    rate = peak.tflops.get(precision, 0) * (
        2 if precision == "fp16" and "GeForce" in m.row.device_name else 1
    )
    return rate * _BOOST * m.positive("flops_per_sample") / least


def _dense_peak(m: Measurement) -> float | None:
    """Return one device's TFLOP/s. With fp8, each share of the FLOPs has its own peak."""
    peak, precision = vendor_peak(m.row.device_name), m.row.precision.removeprefix("amp-")
    if peak is None or "flops" not in m.metrics or "emulated" in m.flags:
        return None
    rate = peak.tflops.get(precision)
    if rate and precision == "fp8":
        share = m.value("fp8_share") or 0
        return 1 / (share / rate + (1 - share) / peak.tflops["bf16"])
    return rate


def _peak(row: Row) -> float | None:
    peak = vendor_peak(row.device_name)
    if peak is None or row.metric != task_named(row.task).peak_metric(json.loads(row.params)):
        return None
    if row.metric == "flops":
        return peak.tflops.get("fp32" if row.precision == "complex64" else row.precision)
    return None if "cache-resident" in row.flag_names else peak.bandwidth


def peak_of(m: Measurement) -> float | None:
    """Return the vendor's peak in the headline's unit, for a task that is built to reach it."""
    if not (m.display.reaches_peak and m.headline):
        return None
    return _peak(m.headline.model_copy(update={"flags": ""}))


def peak_share(m: Measurement) -> float | None:
    if not m.display.reaches_peak or "cache-resident" in m.flags or not m.speed:
        return None
    return m.value("peak_share") or (m.speed / peak if (peak := peak_of(m)) else None)


def _share(metric: str, row: Row, of_one_device: float) -> Row:
    # Ranks on a CPU share their node's; on GPUs, each has its own.
    devices = len(row.nodes if row.device == "cpu" else row.devices) or 1
    values = {name: getattr(row, name) for name in ("value", "ci_low", "ci_high")}
    scaled = {name: v and v / (of_one_device * devices) for name, v in values.items()}
    return row.model_copy(update={"metric": metric, "unit": "", **scaled})
