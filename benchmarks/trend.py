"""How often `trend` finds a 10% step in 20 runs, and how often it finds one in a flat history."""

import csv
import io
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks import spinner, targets
from benchmill.regress.levels import find_levels
from benchmill.results.csvfile import read_rows, write_rows
from benchmill.results.outcome import RESULT_FILE
from benchmill.results.rows import Row

_RUNS, _STEP, _MARGIN = 20, 1.1, 0.05


def rates(spread: float, trials: int, at: int = 10, outliers: float = 0.0) -> tuple[float, float]:
    """Return how often a step at `at` is found, give or take a run, and a false one."""
    random, found, false = np.random.default_rng(0), 0, 0
    for _ in range(trials):
        flat = random.lognormal(0, spread, _RUNS) * np.where(
            random.random(_RUNS) < outliers, 1.3, 1
        )
        stepped = flat * np.where(np.arange(_RUNS) < at, 1, _STEP)
        found += any(abs(start - at) <= 1 for start in _starts(stepped.tolist()))
        false += bool(_starts(flat.tolist()))
    return found / trials, false / trials


def _starts(values: Sequence[float]) -> list[int]:
    return [level.start for level in find_levels(values, _MARGIN)[1:]]


def simulated(trials: int = 500) -> None:
    settings = [(spread, 10, 0.0) for spread in (0.01, 0.02, 0.03, 0.05)]
    for spread, at, outliers in (*settings, (0.02, 17, 0.0), (0.02, 10, 0.05)):
        found, false = rates(spread, trials, at, outliers)
        print(
            f"spread {spread:.0%}, {outliers:.0%} outliers, step at run {at + 1}: found in "
            f"{found:.1%}; a flat history has a step in {false:.1%}"
        )


def _measure(number: int, seconds: float) -> list[Row]:
    env = {spinner.SECONDS_VARIABLE: str(seconds)}
    effort = {"repeats": 3, "warmup_steps": 2, "steps": 20}
    job = targets.job_for(results=f"trend-{number}", model="spinner", env=env, **effort)
    targets.run(job)
    return read_rows(job.folder / RESULT_FILE)


def real() -> None:
    """Measure 20 flat runs and then 10 slower ones, so that the last 20 hold a step."""
    spins = [spinner.SECONDS] * _RUNS + [spinner.SECONDS * _STEP] * (_RUNS // 2)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / f"run{number + 1}.csv" for number in range(len(spins))]
        for number, (file, seconds) in enumerate(zip(files, spins, strict=True)):
            write_rows(file, _measure(number, seconds))
        for name, history in (("flat", files[:_RUNS]), ("10% slower from run 11", files[-_RUNS:])):
            command = [sys.executable, "-m", "benchmill", "trend", "--csv", *map(str, history)]
            rows = list(csv.DictReader(io.StringIO(subprocess.check_output(command, text=True))))
            steps = [
                f"{row['change']} from run {number}, at {row['ratio']} times the speed "
                f"({row['ratio_low']} to {row['ratio_high']})"
                for number, row in enumerate(rows, 1)
                if row["change"]
            ]
            times = " ".join(f"{float(row['value']):.2f}" for row in rows)
            print(f"real history, {name}: {'; '.join(steps) or 'no step'}\n  ms: {times}")


def report() -> None:
    simulated()
    real()
