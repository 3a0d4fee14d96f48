"""Default runs of ResNet-50 on a CPU: at batch 1 and 4, and beside a bursty neighbour.

python -m benchmarks.neighbour [batches] [bursts] [--python PATH]
"""

import argparse
import csv
import multiprocessing
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import yaml

from benchmill.machine import host

_CLOSE = 0.1
_BUSY_SHARE, _BURST_SECONDS = 0.2, 1.0


@dataclass
class Runs:
    """Runs of one interpreter's benchmill. They share the model's cache, and no result."""

    folder: Path
    python: str = sys.executable
    keys: dict[str, Any] = field(default_factory=dict)

    def rows(self, **keys: Any) -> list[dict[str, str]]:
        benchmark = {"task": "inference", "model": "resnet50", **self.keys, **keys}
        config = {"device": "cpu", "results": "results", "benchmarks": {"b": benchmark}}
        (self.folder / "run.yaml").write_text(yaml.safe_dump(config))
        shutil.rmtree(self.folder / "results/run", ignore_errors=True)
        command = [self.python, "-m", "benchmill", "run", "run.yaml"]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
        with (self.folder / "results/run/results.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    def latency(self, label: str) -> tuple[float, bool]:
        """Return one run's mean latency, and whether it is flagged `shared-device`."""
        start = time.perf_counter()
        rows = {row["metric"]: row for row in self.rows()}
        mean, again = rows["latency_mean"], rows.get("remeasured", {}).get("value", 0)
        print(
            f"  {label}: {float(mean['value']):.2f} ms, {mean['repeats']} processes, "
            f"{float(again):g} remeasured, [{mean['flags']}]; {time.perf_counter() - start:.0f} s",
            flush=True,
        )
        return float(mean["value"]), "shared-device" in mean["flags"]


def batches(runs: Runs) -> None:
    rows = runs.rows(scenario="offline", batch_size=[1, 4])
    speed = {x["batch_size"]: float(x["value"]) for x in rows if x["metric"] == "throughput"}
    print(
        f"batch 1: {speed['1']:.1f} samples/s; batch 4: {speed['4']:.1f}, which is "
        f"{speed['4'] / speed['1']:.2f} times as many",
        flush=True,
    )


def beside_bursts(
    runs: Runs, count: int = 10, idle_count: int = 3, busy: float = _BUSY_SHARE
) -> None:
    idle = [runs.latency("idle") for _ in range(idle_count)]
    truth = median(value for value, _ in idle)
    with bursts([0] * host.usable_cpus(), _BURST_SECONDS, busy):
        found = [runs.latency("beside it") for _ in range(count)]
    verdicts = [(abs(value / truth - 1) <= _CLOSE, flagged) for value, flagged in found]
    print(
        f"idle: {truth:.2f} ms, with {sum(flag for _, flag in idle)} of {idle_count} runs flagged\n"
        f"beside a neighbour that is busy {busy:.0%} of the time, of {count} runs: "
        f"{sum(close for close, _ in verdicts)} within {_CLOSE:.0%}, "
        f"{sum(flagged for _, flagged in verdicts)} flagged, {sum(map(any, verdicts))} either"
    )


@contextmanager
def bursts(seeds: Sequence[int], seconds: float, busy: float) -> Iterator[None]:
    """Keep a CPU for each seed busy in bursts of this mean length. Equal seeds burst together."""
    start = time.monotonic()
    loads = [multiprocessing.Process(target=_burst, args=(x, start, seconds, busy)) for x in seeds]
    for load in loads:
        load.start()
    try:
        yield
    finally:
        for load in loads:
            load.kill()


def _burst(seed: int, end: float, seconds: float, busy: float) -> None:
    times = random.Random(seed)
    while True:
        end += times.expovariate(1 / seconds)
        while time.monotonic() < end:
            pass
        end += times.expovariate(busy / (1 - busy) / seconds)
        time.sleep(max(end - time.monotonic(), 0))


def report(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="batches, bursts, or by default both")
    parser.add_argument("--python", default=sys.executable, help="the benchmill to measure")
    parser.add_argument("--runs", type=int, default=10, help="runs beside the neighbour")
    parser.add_argument("--idle-runs", type=int, default=3)
    parser.add_argument("--busy", type=float, default=_BUSY_SHARE, help="its share of the time")
    parser.add_argument("--keys", type=yaml.safe_load, default={}, help="more keys, as YAML")
    options = parser.parse_args(arguments)
    if unknown := set(parts := options.parts or ["batches", "bursts"]) - {"batches", "bursts"}:
        parser.error(f"unknown part {unknown.pop()!r}")
    with tempfile.TemporaryDirectory(prefix="benchmill-") as folder:
        runs = Runs(Path(folder), options.python, options.keys)
        if "batches" in parts:
            batches(runs)
        if "bursts" in parts:
            beside_bursts(runs, options.runs, options.idle_runs, options.busy)


if __name__ == "__main__":
    report(sys.argv[1:])
