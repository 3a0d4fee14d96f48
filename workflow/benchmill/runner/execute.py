"""Run jobs outside Snakemake's rules, in the way that those run them.

Each runs under the guard, which takes the machine's lock, keeps the job's deadline and its log,
and ends with this process. `turns.take_turns` measures jobs under the same guard.
"""

import os
import subprocess
import sys
from collections.abc import Sequence

from benchmill.results.files import write_text
from benchmill.results.outcome import Outcome
from benchmill.runner import failures
from benchmill.runner.lifetime import PARENT
from benchmill.spec.jobs import JOB_FILE, Job

# With this first argument, the guard prints the outcome as JSON in place of its line for people.
REPORT = "--report"
_ENTRY = "benchmill.runner.entry"


def build(job: Job, python: Sequence[str] = (sys.executable,)) -> Outcome:
    """Run a job, unless it is a build that the cache has."""
    return _guarded(job, python)


def call(
    function: str,
    job: Job,
    *arguments: object,
    purpose: str,
    python: Sequence[str] = (sys.executable,),
) -> Outcome:
    """Run `function(job, *arguments)`, named as `module:function`, as if it were the job's work.

    It has the machine to itself. Its log and its status go to the job's folder, which should
    therefore be a new one. `purpose` is shown to the runs that wait for it.
    """
    return _guarded(job, python, purpose, function, *arguments)


def run_module(
    module: str,
    *arguments: object,
    python: Sequence[str] = (sys.executable,),
    timeout: float | None = None,
    stderr: int | None = subprocess.PIPE,
) -> subprocess.CompletedProcess[str]:
    """Run a module's `main` in a fresh process, which is a fork if a server is running."""
    command = [*python, "-P", "-m", "benchmill.runner.client", module, *map(str, arguments)]
    environment = os.environ | {PARENT: str(os.getpid())}
    return subprocess.run(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        errors="replace",
        timeout=timeout,
    )


def _guarded(job: Job, python: Sequence[str], *call: object) -> Outcome:
    """The outcome comes through a pipe, which works on a full disk too."""
    write_text(file := job.folder / JOB_FILE, job.model_dump_json(indent=1))
    done = run_module(_ENTRY, REPORT, file.absolute(), *call, python=python, stderr=None)
    try:
        return Outcome.model_validate_json(done.stdout.strip().rpartition("\n")[2])
    except ValueError:
        return failures.from_exit_code(done.returncode, 0)
