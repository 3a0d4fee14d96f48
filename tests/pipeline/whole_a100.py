"""All of a100.yaml on eight fake GPUs, with a `kill -9` halfway. It takes about five minutes.

python -m tests.pipeline.whole_a100 FOLDER

Snakemake, the plan, the guards and the leases are real. The workers only hold their GPUs and wait.
"""

import os
import subprocess
import sys
import time
from collections import Counter
from itertools import accumulate
from pathlib import Path

import psutil

from benchmill.results.csvfile import read_rows
from tests.doubles import machine as fake
from tests.support import ROOT, wait_until

SECONDS = 2.0


def main(folder):
    gpus, log = folder / "gpus", folder / "log"
    environment = os.environ | fake.environment(gpus) | {"BENCHMILL_LOCK_DIR": str(folder)}
    (gpus / "pretend").write_text(str(SECONDS))
    command = [sys.executable, "-m", "snakemake", "--snakefile", ROOT / "Snakefile", "--cores", "8"]
    command += ["--configfile", ROOT / "configs/a100.yaml", "--config", "smoke=true"]
    command += ["--resources", "mem_mb=1000000", "--rerun-incomplete"]

    def start():
        with log.open("a") as out:
            return subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=out)

    def measuring():
        return [x for x in fake.workers(gpus) if x.kind == "measure" and len(x.gpus) == 1]

    first = start()
    try:
        wait_until(lambda: len(measuring()) >= 80, first, 1200)
        below = psutil.Process(first.pid).children(recursive=True)
    finally:
        first.kill()
    killed_at, _ = time.time(), first.wait()
    alive = [x for x in psutil.wait_procs(below, timeout=10)[1] if x.status() != "zombie"]
    results = folder / "results/a100-smoke"
    done = {path.parents[1].name for path in results.glob("targets/*/*/result.csv")}
    code = start().wait()

    workers, rows = fake.workers(gpus), read_rows(results)
    runs = Counter(worker.name for worker in workers)
    again = {name for name, count in runs.items() if count > 1}
    collisions = [worker.name for worker in workers if worker.taken]
    statuses = Counter({row.target: str(row.status) for row in rows}.values())
    print(f"exit code {code}; targets: {dict(statuses)}")
    print(f"{len(runs)} jobs: {dict(Counter({x.name: x.kind for x in workers}.values()))}")
    print(
        f"killed with {len(done)} targets done; {len(alive)} of {len(below)} processes outlived it"
    )
    print(f"{len(again)} jobs ran again, {len(again & done)} of them finished ones")
    print(f"{len(collisions)} collisions")
    for kind in ("engine", "measure"):
        leased = [x for x in workers if x.kind == kind and len(x.gpus) == 1]
        peak, mean = _busy(leased, killed_at)
        print(
            f"{len(leased)} {kind} workers on one GPU: {peak} GPUs at most, {mean:.1f} on average"
        )
        assert peak == 8
    assert (code, alive, collisions, again & done) == (0, [], [], set())


def _busy(workers, killed_at):
    """Return the most GPUs at work, and their mean over the time in which any was."""
    ends = (
        x.time + SECONDS if x.time > killed_at else min(x.time + SECONDS, killed_at)
        for x in workers
    )
    times, changes = zip(
        *sorted([*((x.time, 1) for x in workers), *((x, -1) for x in ends)]), strict=True
    )
    spans = [
        (n, b - a) for n, a, b in zip(accumulate(changes), times, times[1:], strict=False) if n
    ]
    return max(spans)[0], sum(n * length for n, length in spans) / sum(x for _, x in spans)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
