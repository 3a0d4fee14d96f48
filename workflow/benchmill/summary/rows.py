"""Compute a target's rows from its saved samples."""

import math
from collections.abc import Mapping, Sequence

from benchmill.results.cells import baseline_cell, items_of, list_cell
from benchmill.results.rows import Row, plan_columns
from benchmill.results.samples import Blocks, DeviceSamples, Findings, Paired, Reading, Samples
from benchmill.results.status import Status
from benchmill.spec.cases import parse_case
from benchmill.spec.metrics import METRICS, Metric
from benchmill.spec.target import Target
from benchmill.summary.cases import Summary, summarise_cases
from benchmill.summary.paired import STALL_ALPHA, log_speedups, stalls
from benchmill.summary.readings import judge
from benchmill.timing.intervals import Estimate, student


def summarise(target: Target, samples: Samples, readings: Sequence[Reading]) -> list[Row]:
    rows, metrics = [], target.settings.metrics
    order = [name for name in METRICS | metrics if name in metrics]
    for record in samples.devices:
        watched = _watched(record, readings, samples.group_size)
        shared = {
            **plan_columns(target.applying(record.findings.applied)),
            "node": record.node or samples.node,
            "measured_at": samples.measured_at,
            **record.model_dump(include={"device", "device_name", "device_id"}),
        }
        for key, case in _cases(target, record, watched).items():
            if undeclared := sorted(case.estimates.keys() - metrics.keys()):
                raise ValueError(f"the task does not declare the metric {undeclared[0]!r}")
            pairs = _pairs(record, key) if case.status == Status.OK else []
            if pairs and pairs[0].baseline and stalls(pairs).p_value < STALL_ALPHA:
                case.flags.add("stalls")
            flags = {*watched.flags, *case.flags, *(["smoke"] if target.smoke else [])}
            name, where, identity = _located(record, key)
            precision = parse_case(name).get("precision", shared["precision"])
            row = Row(
                **shared | where | {"precision": precision},
                status=case.status,
                reason=case.reason,
                flags=list_cell(sorted(flags)),
                case=name,
            )
            if case.status != Status.OK:
                rows.append(row)
                row = row.model_copy(update={"status": Status.OK, "reason": ""})
            for metric in (metric for metric in order if metric in case.estimates):
                columns = _columns(metric, metrics, case.estimates[metric])
                rows.append(row.model_copy(update=columns | {"repeats": len(record.repeats)}))
            rows += [row.model_copy(update=_speedup(pairs))] if pairs else []
            texts = case.texts | (identity if not name and case.status != Status.SKIPPED else {})
            rows += [
                row.model_copy(update={"metric": metric, "reason": text})
                for metric, text in texts.items()
                if any(items_of(text))
            ]
    return rows


def _located(record: DeviceSamples, key: str) -> tuple[str, dict[str, str], dict[str, str]]:
    """Return a case's name, the columns of a GPU of its own, and what identifies its GPUs."""
    case = record.repeats[0].cases.get(key) if record.repeats else None
    if not (case and (place := case.place)):
        return key, {}, record.model_dump(include={"serial", "pci_address"})
    where = {"device": place.device, "device_name": place.name, "device_id": place.uuid}
    return Blocks.case_of(key), where, place.model_dump(include={"serial", "pci_address"})


def _cases(target: Target, record: DeviceSamples, watched: Findings) -> dict[str, Summary]:
    """Summarise the cases, and add what was found out once about the whole target."""
    if record.status != Status.OK:
        return {"": _with_errors(Summary(record.status, record.reason), watched)}
    cases = summarise_cases(record.repeats, target.settings.metrics)
    whole = cases.setdefault("", Summary())
    if whole.status != Status.OK:
        return {"": _with_errors(whole, watched)}
    whole.texts |= watched.texts
    whole.reason = whole.reason or "; ".join(record.findings.notes)
    noted = next(filter(None, (repeat.whole.reason for repeat in record.repeats)), "")
    values = {name: estimate.value for name, estimate in whole.estimates.items()}
    if failure := target.settings.failure(values, noted):
        return {"": Summary(Status.FAILED, failure)}
    for name, value in (record.findings | watched).metrics.items():
        whole.estimates[name] = Estimate(
            max(value, whole.estimates.get(name, Estimate(value)).value)
        )
    for case in cases.values():
        case.flags = case.flags | set(record.findings.flags)
    return cases


def _with_errors(ended: Summary, watched: Findings) -> Summary:
    """Keep the errors that the monitor saw on a GPU that failed, since they may be the cause."""
    if ended.status.fails:
        ended.texts = watched.texts
        if watched.metrics.get("ecc_errors"):
            names = watched.metrics.keys() & {"ecc_errors", "ecc_uncorrected"}
            ended.estimates = {name: Estimate(watched.metrics[name]) for name in names}
    return ended


def _pairs(record: DeviceSamples, case: str) -> list[Paired]:
    """Where a baseline failed part-way, only the rounds against its successor count."""
    rounds = (repeat.cases.get(case) for repeat in record.repeats)
    pairs = [each.paired for each in rounds if each and each.paired]
    return [pair for pair in pairs if pair.against == pairs[-1].against]


def _speedup(pairs: Sequence[Paired]) -> dict[str, object]:
    """The interval is Student's over the rounds' logarithms. The baseline itself has none."""
    log = student(log_speedups(pairs)) if pairs[0].baseline else Estimate(0.0)
    columns = {"value": log.value}
    if log.half_width is not None:
        columns |= {"ci_low": log.value - log.half_width, "ci_high": log.value + log.half_width}
    return {name: _rounded(math.exp(value)) for name, value in columns.items()} | {
        "metric": "speedup",
        "reason": baseline_cell(pairs[0].against),
        "repeats": len(pairs),
    }


def _watched(record: DeviceSamples, readings: Sequence[Reading], group_size: int) -> Findings:
    """Combine the ranks' devices: any one's flags, the hottest, the errors of all, and a list of
    their texts."""
    seen = [*readings, *(reading for repeat in record.repeats for reading in repeat.readings)]
    uuids = items_of(record.device_id) or [""]  # A CPU has none, like the host's readings.
    each = [judge([r for r in seen if r.device_id == uuid], group_size) for uuid in uuids]
    findings = Findings(flags=[flag for one in each for flag in one.flags])
    for name in dict.fromkeys(name for one in each for name in one.metrics):
        values = [one.metrics[name] for one in each if name in one.metrics]
        findings.metrics[name] = sum(values) if name.startswith("ecc") else max(values)
    for name in dict.fromkeys(name for one in each for name in one.texts):
        findings.texts[name] = list_cell(one.texts.get(name, "") for one in each)
    return findings


def _columns(name: str, metrics: Mapping[str, Metric], estimate: Estimate) -> dict[str, object]:
    value, width = estimate.value, estimate.half_width
    return {
        "metric": name,
        "unit": metrics[name].unit,
        "value": _rounded(value),
        # No metric can be negative. `ci_high` always keeps the full half-width.
        "ci_low": None if width is None else _rounded(max(value - width, 0.0)),
        "ci_high": None if width is None else _rounded(value + width),
    }


def _rounded(value: float) -> float:
    return float(f"{value:.12g}")
