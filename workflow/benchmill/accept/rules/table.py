"""What rules are applied to: a table with a row for each node, and a column for each metric."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from benchmill.config import SUMMARY_FILE
from benchmill.results.csvfile import RESULTS_FILE, ResultsError
from benchmill.table.measurements import Measurement, group_by
from benchmill.table.sources import load_source


def load_table(path: Path) -> pd.DataFrame:
    """Read a results-summary.jsonl, or a run. A run of a SuperBench config has that file."""
    summary = (path if path.is_dir() else path.parent) / SUMMARY_FILE
    if (path.is_dir() or path.name == RESULTS_FILE) and summary.exists():
        path = summary
    if path.is_dir() or path.suffix.lower() == ".csv":
        nodes = _flattened(load_source(path).measurements)
    else:
        nodes = _read_summary(path)
    table = pd.DataFrame(list(nodes.values()), index=list(nodes))
    # Text, such as "N/A", is a missing value.
    text = table.select_dtypes(exclude=["number", "bool"]).columns
    table[text] = table[text].apply(pd.to_numeric, errors="coerce")
    if table.empty:
        raise ResultsError(f"{path}: holds no results")
    return pd.DataFrame(table.to_numpy(float), table.index, table.columns)


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise ResultsError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ResultsError(f"{path}: this is not UTF-8 text; save it as UTF-8") from None


def _read_summary(path: Path) -> dict[str, dict[str, Any]]:
    nodes: dict[str, dict[str, Any]] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            values = json.loads(line, parse_int=float)
        except (ValueError, RecursionError):
            values = None
        if not isinstance(values, dict):
            raise ResultsError(f"{path}:{number}: is not a JSON object; each line is one node's")
        if not isinstance(node := values.pop("node", None), str) or not node.strip():
            raise ResultsError(f'{path}:{number}: has no name under "node"')
        if nodes.setdefault(node.strip(), values) is not values:
            raise ResultsError(f"{path}:{number}: the node {node} has two lines; keep one")
    return nodes


def _flattened(measurements: Sequence[Measurement]) -> dict[str, dict[str, Any]]:
    """Key our own results. A node that ran a target with several partners keeps its best."""
    nodes: dict[str, dict[str, Any]] = {}
    for own in group_by(measurements, lambda m: (m.row.target, m.row.node)).values():
        for key, value, higher_is_better in _values(own):
            for values in (nodes.setdefault(node, {}) for node in own[0].row.nodes or [""]):
                values[key] = (max if higher_is_better else min)(value, values.get(key, value))
    return nodes


def _values(target: Sequence[Measurement]) -> Iterator[tuple[str, float, bool]]:
    from benchmill.config.superbench.summary import return_code  # It imports SciPy.

    scope = f"{target[0].row.benchmark}/{target[0].row.target}"
    yield f"{scope}/return_code", return_code([m.row for m in target]), False
    for m in (m for m in target if m.ok):
        gpu = f":{m.row.gpu_numbers[0]}" if len(m.row.gpu_numbers) == 1 else ""
        for name in m.metrics:
            if (value := m.value(name)) is not None:
                key = "/".join(filter(None, [scope, m.row.case.replace(" ", ","), name]))
                metric = m.task.metrics.get(name)
                higher_is_better = metric is not None and metric.better == "higher"
                yield key + gpu, value, higher_is_better
