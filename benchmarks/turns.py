"""What measuring in turns gains, on real runs."""

import csv
import math
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import yaml

from benchmarks.neighbour import bursts
from benchmarks.targets import job_for, run
from benchmill.results.csvfile import read_rows
from benchmill.results.outcome import RESULT_FILE
from benchmill.results.rows import Row
from benchmill.results.samples import read_samples
from benchmill.runner.turns import Member, take_turns
from benchmill.spec.jobs import MeasureJob
from benchmill.table.uncertainty import combined, error_of

_LAYERS = 25


def against_itself(trials: int = 3) -> None:
    job = job_for(model="resnet50", runtime="onnxruntime", precision="int8")
    jobs = [job.model_copy(update={"folder": job.folder / side}) for side in "ab"]
    apart, paired = [], []
    for _ in range(trials):
        for each in jobs:
            run(each)
        first, second = (_row(each, "throughput") for each in jobs)
        error = combined(*filter(None, map(error_of, (first, second))))
        ratio = (second.value or math.nan) / (first.value or math.nan)
        apart.append(_show("one after the other", ratio, error.critical_distance(0.025), jobs))
        take_turns([Member(each) for each in jobs], quiet=True)
        row = _row(jobs[1], "speedup")
        assert row.value and row.ci_high
        paired.append(_show("in turns", row.value, math.log(row.ci_high / row.value), jobs))
    print(f"median half-width: {median(paired):.1%} in turns, {median(apart):.1%} apart")


def _row(job: MeasureJob, metric: str) -> Row:
    return next(row for row in read_rows(job.folder / RESULT_FILE) if row.metric == metric)


def _show(how: str, ratio: float, half_width: float, jobs: list[MeasureJob]) -> float:
    repeats = [repeat for job in jobs for repeat in read_samples(job.folder).devices[0].repeats]
    seconds = sum(repeat.measuring_seconds for repeat in repeats)
    print(f"  {how}: {ratio - 1:+.1%} ±{half_width:.1%}, in {seconds:.1f} s", flush=True)
    return half_width


def gate(*layers: int, runs: int = 20) -> None:
    """Run `benchmill ab` beside a bursty load on two cores.

    Identical code spends its whole budget, so four of those run at once, and add to the load.
    """
    with bursts(seeds=(0, 1), seconds=0.5, busy=0.5):
        for count in layers or (27, _LAYERS):
            with ThreadPoolExecutor(4 if count == _LAYERS else 1) as pool:
                started = [pool.submit(_ab, LAYERS=count) for _ in range(runs)]
                verdicts = Counter(each.result() for each in started)
            print(f"{count / _LAYERS - 1:.0%} more work: {dict(verdicts)}")


def stall() -> None:
    print(f"one call in 200 stalls for 0.2 s: {_ab(STALL_SHARE=0.005)}")


def _ab(**change: float) -> str:
    model = {"stack": {"factory": f"{Path(__file__).with_name('stack.py')}:build"}}
    with tempfile.TemporaryDirectory() as folder:
        for side, env in (("base", {}), ("new", {k: str(v) for k, v in change.items()})):
            keys = {"task": "inference", "model": "stack", "budget": 60, "threads": 1, "env": env}
            config = {"device": "cpu", "models": model, "benchmarks": {"b": keys}}
            Path(folder, f"{side}.yaml").write_text(yaml.safe_dump(config))
        command = ["-m", "benchmill", "ab", "base.yaml", "new.yaml", "--margin", "2%", "--csv"]
        start = time.perf_counter()
        unlocked = os.environ | {"BENCHMILL_LOCK_DIR": folder}
        done = subprocess.run(
            [sys.executable, *command], cwd=folder, env=unlocked, capture_output=True, text=True
        )
    (line,) = csv.DictReader(done.stdout.splitlines())
    shown = " ".join(line[name] for name in ("verdict", "ratio", "ratio_low", "ratio_high", "note"))
    print(f"  {shown}; {time.perf_counter() - start:.0f} s", flush=True)
    return line["verdict"]
