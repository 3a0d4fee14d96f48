"""Rows by hand, and the commands in this process."""

import csv
import io

from scipy.stats import t
from typer.testing import CliRunner

from benchmill.cli import app
from benchmill.results.csvfile import write_rows
from benchmill.results.rows import UNITS, Row


def figure(target, value, spread=0.01, metric="throughput", repeats=7, **columns):
    """`spread` is between processes."""
    width = t.ppf(0.975, repeats - 1) * value * spread / repeats**0.5 if repeats > 1 else None
    ends = {} if width is None else {"ci_low": value - width, "ci_high": value + width}
    numbers = {"metric": metric, "unit": UNITS.get(metric, ""), "value": value, "repeats": repeats}
    return ended(target, "ok", **numbers | ends | columns)


def ended(target, status, /, **columns):
    shared = {"benchmark": "b", "task": "inference", "node": "n0", "device": "cuda:0"}
    given = shared | {"device_name": "NVIDIA L4", "target": target, "status": status} | columns
    uuid = f"GPU-{given['node']}-{given['device']}" if given["device"].startswith("cuda") else ""
    return Row(**{"device_id": uuid} | given)


def saved(folder, rows, name="results.csv"):
    write_rows(folder / name, rows)
    return folder / name


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def records(result):
    return list(csv.DictReader(io.StringIO(result.stdout)))
