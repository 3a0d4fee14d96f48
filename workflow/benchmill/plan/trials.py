"""Run one convolution on a runtime, in a process of its own, since a broken one can crash.

python -m benchmill.plan.trials RUNTIME cpu|cuda
"""

import subprocess
import sys
from collections.abc import Sequence

from benchmill.runtimes.trial import main

_SECONDS = 300


def run_trial(python: Sequence[str], runtime: str, device: str) -> str | None:
    """Return why the runtime cannot run a convolution on the device, or None if it can."""
    command = [*python, "-P", "-m", "benchmill.plan.trials", runtime, device]
    try:
        trial = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"it did not finish a convolution in {_SECONDS} s"
    if trial.returncode == 0:
        return None
    # A crash leaves no line of its own, and the last one may be a harmless warning.
    lines = trial.stderr.strip().splitlines() if trial.returncode > 0 else []
    return lines[-1] if lines else f"it crashed with exit code {trial.returncode}"


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
