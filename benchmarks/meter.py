"""What a fresh Python costs."""

import subprocess
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

# A child's peak memory starts from its parent's, so a small parent stands between.
_METER = """import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
sys.exit(code)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    """A busy machine disturbs these less."""
    mib: float


def cost(
    *arguments: object,
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
    codes: Collection[int] = (0,),
) -> Cost:
    """Run Python with these arguments. It must exit with one of `codes`."""
    command = [sys.executable, "-S", "-c", _METER, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode not in codes or "Traceback" in done.stderr:
        raise SystemExit(f"{arguments} exited with {done.returncode}: {done.stderr[-2000:]}")
    return Cost(*map(float, done.stdout.split()))
