"""The entry point of the rules' scripts, which runs jobs under the guard one after another."""

import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from types import FrameType
from typing import cast

from benchmill.machine import host
from benchmill.results.outcome import (
    FAILED_LOG_FILE,
    FAILED_STATUS_FILE,
    LOG_FILE,
    RESULT_FILE,
    STATUS_FILE,
    Outcome,
    read_outcome,
)
from benchmill.results.status import Cause, Status, TargetError
from benchmill.runner import failures
from benchmill.runner.execute import REPORT
from benchmill.runner.guard import run_call, run_job
from benchmill.runner.lease import lease_from
from benchmill.runner.lifetime import adopt_orphans, die_with_starter, kill_descendants
from benchmill.runner.members import with_baselines
from benchmill.runner.peer import link_descriptors
from benchmill.spec.jobs import JOB_FILE, KEEP_GOING, GpuPool, Job, MeasureJob, read_job, units

_FLAGS = (KEEP_GOING, REPORT)
# After this many hangs in a row, a node's other targets would only wait out their deadlines too.
_MAX_HANGS = 2
_AFTER_HANGS = f"a GPU or a rank hung in each of the {_MAX_HANGS} targets before it"


def main(*arguments: str) -> int:
    """Run the job, or the list of jobs, in a file. Return 1 if a status fails the run."""
    file, *call = (word for word in arguments if word not in _FLAGS)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _interrupt)
    try:
        die_with_starter(signal.SIGTERM)
        adopt_orphans()
        if REPORT in arguments:
            print(_attempt(read_job(Path(file)), call).model_dump_json())
            return 0
        failed = _run(*_work(file))
    except KeyboardInterrupt:
        return 130
    return int(failed and KEEP_GOING not in arguments)


def preload(*arguments: str) -> None:
    """Import what these jobs will need, in the fork server."""
    from benchmill.runner import worker

    file = next(word for word in arguments if word not in _FLAGS)
    for job in chain.from_iterable(_work(file)[0]):
        worker.preload(job)


def _work(file: str) -> tuple[Iterable[Sequence[Job]], GpuPool | None]:
    """Of a list, only the unfinished targets count: Slurm starts it again after a preemption."""
    if not isinstance(folders := json.loads(Path(file).read_bytes()), list):
        return [[read_job(Path(file))]], None
    jobs = [cast(MeasureJob, read_job(Path(folder, JOB_FILE))) for folder in folders]
    left = (u for u in units(jobs) if not all((job.folder / RESULT_FILE).exists() for job in u))
    return left, jobs[0].pool


def _run(work: Iterable[Sequence[Job]], pool: GpuPool | None = None) -> bool:
    """With a `pool`, all of the work runs on one of its GPUs, for as long as that one is sound."""
    failed, hangs, lease = False, 0, None
    with ExitStack() as held:
        for jobs in work:
            try:
                if hangs >= _MAX_HANGS:
                    raise TargetError(_AFTER_HANGS)
                if pool:
                    purpose = f"measures the workload of {jobs[0].folder}"
                    lease = lease or held.enter_context(lease_from(pool, purpose))
                    lease.acquire()
            except TargetError as error:
                _leave_out(jobs, str(error))
                failed = True
                continue
            if len(jobs) > 1 or (getattr(jobs[0], "baseline", None) and not link_descriptors()):
                fails, ran = _group_fails(jobs), True
            else:
                _announce(jobs[0], outcome := _attempt(jobs[0]))
                fails, ran = outcome.status.fails, outcome.status != Status.NOT_RUN
                hangs = hangs + 1 if outcome.cause == Cause.HANG else 0
            failed |= fails
            if fails and ran and lease and lease.drop_if_broken():
                hangs = 0
    return failed


def _leave_out(jobs: Sequence[Job], reason: str) -> None:
    for job in jobs:
        Outcome(status=Status.NOT_RUN, reason=reason, ended=time.time()).save(job.folder)


def _group_fails(jobs: Sequence[Job]) -> bool:
    from benchmill.runner.turns import Member, take_turns

    try:
        take_turns([Member(job) for job in with_baselines(cast(Sequence[MeasureJob], jobs))])
    except (OSError, TargetError) as error:
        print(f"error: {failures.from_exception(error).reason}", file=sys.stderr)
    finally:
        kill_descendants(os.getpid())
    return not all((job.folder / RESULT_FILE).exists() for job in jobs)


def _attempt(job: Job, call: Sequence[str] = ()) -> Outcome:
    if isinstance(job, MeasureJob) and job.owns_nodes:
        host.use_all_cpus()
    try:
        if call:
            return run_call(job, *call)
        return _measure(job) if isinstance(job, MeasureJob) else run_job(job)
    except OSError as error:  # Not even the status could be written.
        return failures.from_exception(error)
    finally:
        kill_descendants(os.getpid())


def _announce(job: Job, outcome: Outcome) -> None:
    name = f"{job.target.name}: " if isinstance(job, MeasureJob) and job.nodes else ""
    reason = f": {outcome.reason}" if outcome.reason else ""
    print(f"  {name}{outcome.status}{reason}", file=sys.stderr)


def _measure(job: MeasureJob) -> Outcome:
    """Measure a target, unless this is a retry after a wrong output, which must not be hidden.

    Snakemake deletes the status and the log before a retry, so a failure keeps copies of them.
    """
    copies = {STATUS_FILE: FAILED_STATUS_FILE, LOG_FILE: FAILED_LOG_FILE}
    earlier = read_outcome(job.folder, FAILED_STATUS_FILE)
    if earlier and Status.INVALID in (earlier.status, *(row.status for row in earlier.rows)):
        for name, copy in copies.items():
            shutil.copy(job.folder / copy, job.folder / name)
        return earlier
    outcome = run_job(job)
    if outcome.status.fails:
        for name, copy in copies.items():
            shutil.copy(job.folder / name, job.folder / copy)
    return outcome


def _interrupt(number: int, frame: FrameType | None) -> None:
    for each in (signal.SIGTERM, signal.SIGINT):  # A second one must not cut the cleaning up short.
        signal.signal(each, signal.SIG_IGN)
    raise KeyboardInterrupt


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
