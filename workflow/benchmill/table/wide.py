"""tables/: one wide CSV for each task, with a column for each metric."""

import csv
from collections.abc import Sequence
from pathlib import Path

from benchmill.results.csvfile import csv_text
from benchmill.results.files import remove_partials, write_text
from benchmill.results.rows import COLUMNS, UNITS, Row
from benchmill.spec.hashing import slug

TABLES_FOLDER = "tables"
_SHARED = [*COLUMNS[: COLUMNS.index("metric")], "repeats"]
_WITH_INTERVAL = ("latency_mean", "step_time", "latency", "speedup")


def table_of(folder: Path, task: str) -> Path:
    return folder / f"{slug(task)}.csv"


def is_table(path: Path) -> bool:
    """Tell whether `write_tables` wrote this file, under this name."""
    try:
        with path.open(encoding="utf-8", newline="") as file:
            first = next(csv.DictReader(file), {})
    except (OSError, ValueError, csv.Error):
        return False
    ours = list(first)[:3] == _SHARED[:3]
    return ours and path == table_of(path.parent, first["task"] or "")


def remove_tables(folder: Path) -> None:
    """Whatever else is in the folder stays."""
    for path in filter(is_table, list(folder.glob("*.csv"))):
        path.unlink()
    remove_partials(folder)


def write_tables(folder: Path, rows: Sequence[Row]) -> None:
    """A line for each target, device and case."""
    # A dry run need not import these.
    from benchmill.table.measurements import RATES, group, group_by
    from benchmill.table.words import metric_title

    for task, own in group_by(rows, lambda row: row.task).items():
        records = []
        for measurement in group(own):
            record = {name: getattr(measurement.row, name) for name in _SHARED}
            record["reason"] = "" if measurement.row.text else record["reason"]
            for metric, row in measurement.metrics.items():
                record[metric_title(metric, row.unit)] = row.text or row.value
                if metric in (*_WITH_INTERVAL, *RATES) or metric not in UNITS:
                    record |= {f"{metric} ci_low": row.ci_low, f"{metric} ci_high": row.ci_high}
            records.append(record)
        units = UNITS | {row.metric: row.unit for row in own if row.metric}
        metrics = (
            name
            for m, unit in units.items()
            for name in (metric_title(m, unit), f"{m} ci_low", f"{m} ci_high")
        )
        used = {
            name for record in records for name, cell in record.items() if cell not in (None, "")
        }
        columns = [name for name in (*_SHARED, *metrics) if name in used]
        write_text(table_of(folder, task), csv_text(columns, records))
