"""The time, memory and size of a report for 10,000 targets."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from benchmarks.invented import Inventor
from benchmarks.meter import cost
from benchmill.results.csvfile import RESULTS_FILE, write_rows
from benchmill.results.rows import Row
from benchmill.results.run import RunInfo, TargetFiles


def write_run(folder: Path, made: Iterable[Row]) -> int:
    """Return the number of rows."""
    folder.mkdir(exist_ok=True)
    write_rows(folder / RESULTS_FILE, rows := list(made))
    files = {row.target: TargetFiles(folder=f"targets/{row.target}", log=None) for row in rows}
    RunInfo(name=folder.name, config={}, software={}, machines=[], targets=files).save(folder)
    return len(rows)


def report(targets: int = 10_000, rounds: int = 3) -> None:
    with tempfile.TemporaryDirectory(prefix="benchmill-") as name:
        folder = Path(name)
        rows, file = write_run(folder, Inventor().inference(targets)), folder / RESULTS_FILE
        reading = "import sys, pandas; pandas.read_csv(sys.argv[1])"
        costs = [
            (cost("-c", reading, str(file)), cost("-m", "benchmill", "report", name))
            for _ in range(rounds)
        ]
        pandas, ours = (median(pair[side][0] for pair in costs) for side in (0, 1))
        print(f"{targets:,} targets, {rows:,} rows, {file.stat().st_size / 1e6:.0f} MB of CSV")
        print(f"pandas starts and reads it in {pandas:.2f} s; the median of {rounds}")
        print(f"benchmill report: {ours:.2f} s, {ours / pandas:.1f} times that")
        print(f"  at most {max(pair[1].mib for pair in costs):.0f} MiB of memory")
        print(f"  {(folder / 'report.html').stat().st_size / 1e6:.1f} MB of HTML")
