"""results-summary.jsonl: a flat object for each node, keyed as SuperBench keys it.

    <entry>[/<framework>-<model>][/<run>]/<metric>[:<rank>]

A key has the parts that the config calls for, even where a smoke run had fewer runs or ranks.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmill.config import SUMMARY_FILE
from benchmill.config.superbench.metrics import FROM_ROWS, NAMES, Measured
from benchmill.results.files import write_text
from benchmill.results.rows import Row
from benchmill.results.run import RunInfo
from benchmill.results.samples import SAMPLES_FILE, Reading, read_monitor, read_samples
from benchmill.results.status import Status

Record = Mapping[str, Any]

_CODES = {
    Status.OK: 0,
    Status.UNSUPPORTED: 1,
    Status.INVALID: 3,
    Status.SKIPPED: 34,
    Status.TIMEOUT: 124,
}
_OTHER_FAILURE = 4
_ONCE = ("matmul", "nccl", "dist-inference")
_MONITOR = {
    "gpu_temperature": ("temperature", max),
    "gpu_power": ("power_w", max),
    "gpu_power_limit": ("power_limit_w", min),
    "gpu_corrected_ecc": ("ecc_corrected", lambda values: values[-1]),
    "gpu_uncorrected_ecc": ("ecc_uncorrected", lambda values: values[-1]),
}


def write_summary(root: Path, records: Mapping[str, Record], rows: list[Row], run: RunInfo) -> None:
    """Write the summary into the run's folder `root`. `records` is `Suite.summary`."""
    groups: dict[tuple[str, str], list[Row]] = {}
    hosts: dict[str, set[str]] = {}
    for row in rows:
        groups.setdefault((row.target, row.node), []).append(row)
        hosts.setdefault(row.target, set()).update(row.nodes)
    nodes: dict[str, _NodeSummary] = {}
    for (target, names), target_rows in groups.items():
        files, record = run.targets[target], records[target]
        folder = root / files.nodes.get(names, files).folder
        for number, name in enumerate(target_rows[0].nodes or [""]):
            node = nodes.setdefault(name, _NodeSummary())
            node.add_codes(record, target_rows)
            if number == 0:  # Rank 0 reports for all.
                in_order = sorted(hosts[target], key=lambda host: (len(host), host))
                node.add_metrics(record, target_rows, folder, in_order)
                node.add_readings(target_rows, folder)
        if from_rows := FROM_ROWS.get(record["names"]):
            for name, metric, value in from_rows(record, target_rows):
                key = f"{target_rows[0].benchmark}/{metric}"
                nodes.setdefault(name, _NodeSummary()).metrics[key] = value
    lines = (json.dumps(node.values() | {"node": name}) + "\n" for name, node in nodes.items())
    write_text(root / SUMMARY_FILE, "".join(lines))


class _NodeSummary:
    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}
        self._outcomes: dict[str, list[Row]] = {}
        self._readings: dict[int, list[Reading]] = {}

    def add_codes(self, record: Record, rows: Sequence[Row]) -> None:
        for row in rows:
            for suffix in _suffixes(record, row):
                key = f"{_scope(record, row)}/return_code{suffix}"
                self._outcomes.setdefault(key, []).append(row)

    def add_metrics(
        self, record: Record, rows: Sequence[Row], folder: Path, hosts: list[str]
    ) -> None:
        measured = {row.device: row for row in rows if row.status == Status.OK}
        if not measured or record["names"] in FROM_ROWS or not (folder / SAMPLES_FILE).exists():
            return
        runs, kind = record["runs"], record["names"]
        for device in read_samples(folder).devices:
            if (row := measured.get(device.device)) is None:
                continue
            # SuperBench reports these once: the slowest rank, or the one that speaks for all.
            once = kind in _ONCE or (kind == "training" and _together(row))
            suffixes = [record.get("suffix", "")]
            if not (once or "suffix" in record):
                suffixes = _suffixes(record, row)
            each_run = {f"/{i}": [repeat] for i, repeat in enumerate(device.repeats[:runs])}
            for index, repeats in (each_run if runs > 1 else {"": device.repeats}).items():
                run = Measured(record, row, _gpus(row)[0], repeats, hosts)
                for metric, value in NAMES[kind](run):
                    for suffix in suffixes:
                        key = f"{_scope(record, row)}{index}/{metric}{suffix}"
                        if metric.endswith("_sum_bw"):  # Each GPU gives its part.
                            value += self.metrics.get(key, 0.0)
                        before = self.metrics.get(key, value) if kind == "matmul" else value
                        self.metrics[key] = float(max(before, value))

    def add_readings(self, rows: Sequence[Row], folder: Path) -> None:
        gpus = {
            uuid: gpu
            for row in rows
            for uuid, gpu in zip(row.device_ids, _gpus(row), strict=False)
            if uuid
        }
        for reading in read_monitor(folder) if gpus else []:
            if reading.device_id in gpus:
                self._readings.setdefault(gpus[reading.device_id], []).append(reading)

    def values(self) -> dict[str, float]:
        codes = {key: return_code(rows) for key, rows in self._outcomes.items()}
        return codes | self.metrics | dict(self._monitor())

    def _monitor(self) -> Iterator[tuple[str, float]]:
        for gpu, readings in self._readings.items():
            readings.sort(key=lambda reading: reading.time)
            for name, (field, combine) in _MONITOR.items():
                if values := [v for r in readings if (v := getattr(r, field)) is not None]:
                    yield f"monitor/{name}:{gpu}", combine(values)  # type: ignore[operator]


def _scope(record: Record, row: Row) -> str:
    scope: str = record.get("scope", "")
    return row.benchmark + (scope.format(model=row.model) if row.model else scope)


def _together(row: Row) -> bool:
    return (row.ranks or 1) > 1


def _gpus(row: Row) -> list[int]:
    return [int(device.partition(":")[2] or 0) for device in row.devices] or [0]


def _suffixes(record: Record, row: Row) -> list[str]:
    """Return a suffix for each of SuperBench's processes that the row covers on a node."""
    if (count := record["processes"]) == 1:
        return [""]
    if "rank" in record:  # The target is one process's work.
        return [f":{record['rank']}"]
    if _together(row):
        count = min(count, max((row.ranks or 1) // (len(row.nodes) or 1), 1))
    elif row.device and row.status != Status.UNSUPPORTED:
        return [f":{_gpus(row)[0]}"]
    return [f":{rank}" for rank in range(count)]


def return_code(rows: Sequence[Row]) -> int:
    """Return the exit code of the worst row. A skip counts only if nothing else ran."""
    worst = max(rows, key=lambda row: (row.fails, row.status == Status.OK))
    return _CODES.get(worst.status, _OTHER_FAILURE)
