"""Run one job in a worker process, and record how it ended, whatever happens to the worker."""

import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import BinaryIO

from filelock import FileLock

from benchmill.machine import host, slurm, sources
from benchmill.machine.fingerprint import code_digest
from benchmill.machine.lock import machine_lock, note_wait
from benchmill.results.cells import items_of, list_cell
from benchmill.results.csvfile import read_rows, write_rows
from benchmill.results.files import atomic, mask_log, remove_partials, reserved, write_text
from benchmill.results.outcome import LOG_FILE, RESULT_FILE, Outcome, is_whole, read_outcome
from benchmill.results.rows import Row, status_row
from benchmill.results.samples import MONITOR_FILE, SAMPLES_FILE
from benchmill.results.status import Status, TargetError
from benchmill.runner import failures, forkserver
from benchmill.runner.deadline import Deadline, activity_below
from benchmill.runner.environment import worker_environment
from benchmill.runner.lease import LEASED_GPU, lease_from
from benchmill.runner.lifetime import kill_descendants
from benchmill.runner.peer import TIMED_OUT_FILE, link_descriptors
from benchmill.runner.processes import Process
from benchmill.spec.jobs import (
    JOB_FILE,
    RANKS_STEP,
    EngineJob,
    GpuPool,
    Job,
    MeasureJob,
    model_of,
    needs,
)
from benchmill.spec.secrets import missing_secret
from benchmill.summary.saved import SUMMARY_CODE

_TRAINED = "trained"
_ONE_KIND = "choose one kind of node with gpu_model, constraint or queue in --default-resources"
_POLL_SECONDS = 2
_PROGRESS = re.compile(rb"epoch \d+/\d+: .*")
_ROOM_FOR_STATUS = 2**16
_SIGNAL_SECONDS = 1
# A log that outgrows MAX_LOG_BYTES keeps this much of its start, and of its end.
MAX_LOG_BYTES, _KEPT_LOG_BYTES = 2**23, 2**20


def run_job(job: Job) -> Outcome:
    """Run a job, and save its status, its log and its products in its folder."""
    job.folder.mkdir(parents=True, exist_ok=True)
    if isinstance(job, MeasureJob):
        return _run(job)
    with FileLock(job.folder / ".build-lock"):  # Runs of different configs share the cache.
        if is_whole(job.folder, job.products) and (outcome := read_outcome(job.folder)):
            return outcome
        return _build_on_pool(job, job.pool) if job.pool else _run(job)


def run_call(job: Job, purpose: str, *call: str) -> Outcome:
    """Have a worker call a function in place of the job's work, with the machine to itself."""
    try:
        with machine_lock(purpose, True, note_wait), reserved(job.folder, _ROOM_FOR_STATUS):
            return _supervise(job, call)
    except TargetError as error:
        return failures.from_exception(error)


def _build_on_pool(job: Job, pool: GpuPool) -> Outcome:
    """A build that fails with its GPU starts again on another."""
    try:
        with lease_from(pool, f"runs the {job.kind} job {job.folder}") as lease:
            while True:
                lease.acquire()
                outcome = _run(job)
                ran = outcome.status != Status.NOT_RUN
                if not (ran and outcome.status.fails and lease.drop_if_broken()):
                    return outcome
    except TargetError as error:
        outcome = failures.from_exception(error).model_copy(update={"ended": time.time()})
        outcome.save(job.folder)
        return outcome


def _run(job: Job) -> Outcome:
    node = _nodes_of(job)
    for name in (RESULT_FILE, SAMPLES_FILE, MONITOR_FILE):
        (job.folder / name).unlink(missing_ok=True)
    if isinstance(job, MeasureJob):
        remove_partials(job.folder)
    write_text(job.folder / JOB_FILE, job.model_dump_json(indent=1))
    with ExitStack() as held:
        outcome = _without_running(job) or _lock_machine(job, node, held)
        started = time.time()
        # This status stays in place if we are killed.
        interrupted = Outcome(status=Status.FAILED, reason="interrupted")
        interrupted.model_copy(update={"started": started, "node": node}).save(job.folder)
        if outcome:
            write_text(job.folder / LOG_FILE, f"{outcome.reason}\n")
        else:
            with reserved(job.folder, _ROOM_FOR_STATUS):
                outcome = _supervise_unchanged(job)
        rows = _rows(job, outcome, node) if isinstance(job, MeasureJob) else []
        if rows:
            worst = max(rows, key=lambda row: (row.fails, row.status == Status.OK))
            status = Status.OK if worst.status.fails and not worst.fails else worst.status
            kept = rows if worst.fails else []
            outcome = Outcome(status=status, reason=worst.reason, rows=kept, cause=outcome.cause)
        if outcome.status.fails and isinstance(job, MeasureJob) and job.queued and not job.skip:
            time.sleep(_SIGNAL_SECONDS)  # If Slurm is ending the job, it signals the worker first.
        outcome.started, outcome.ended, outcome.node = started, time.time(), node
        _record(job, outcome, rows)
    return outcome


def _lock_machine(job: Job, node: str, held: ExitStack) -> Outcome | None:
    """Wait until no other run is in the way. Jobs that time nothing may run side by side."""
    # Slurm has given it whole nodes, or its group's coordinator or its lease holds the lock.
    if (
        (isinstance(job, MeasureJob) and job.owns_nodes)
        or link_descriptors()
        or LEASED_GPU in os.environ
    ):
        return None

    def on_wait(holder: str) -> None:
        reason = f"waiting for {holder}"
        Outcome(status=Status.NOT_RUN, reason=reason, node=node).save(job.folder)
        note_wait(holder)

    purpose = f"runs the {job.kind} job {job.folder}"
    try:
        held.enter_context(machine_lock(purpose, isinstance(job, MeasureJob | EngineJob), on_wait))
    except TargetError as error:
        return failures.from_exception(error)
    return None


def _record(job: Job, outcome: Outcome, rows: list[Row]) -> None:
    """Save the outcome. result.csv comes last, since it marks the target as done."""
    if outcome.status.fails:
        outcome.save(job.folder)
        return
    made = [job.folder / name for name in (*job.products, SAMPLES_FILE)]
    outcome.sizes = {path.name: path.stat().st_size for path in made if path.exists()}
    if not isinstance(job, MeasureJob):
        outcome.save(job.folder)
        return
    with atomic(job.folder / RESULT_FILE) as result:
        write_rows(result, rows)
        outcome.sizes[RESULT_FILE] = result.stat().st_size
        outcome.summarised_by = code_digest(*SUMMARY_CODE)
        outcome.save(job.folder)
    if job.checkpoints.exists():  # Keep the weights, but let no later run resume from them.
        shutil.rmtree(job.folder / _TRAINED, ignore_errors=True)
        job.checkpoints.rename(job.folder / _TRAINED)


def _nodes_of(job: Job) -> str:
    """Return the value of the `node` column."""
    if not isinstance(job, MeasureJob) or not job.queued:
        return host.node_name()
    if job.nodes or job.skip:
        return list_cell(job.nodes)
    return list_cell(slurm.own_nodes()) if job.node_count > 1 else host.node_name()


def _without_running(job: Job) -> Outcome | None:
    if isinstance(job, MeasureJob) and job.skip:
        status = Status.SKIPPED if job.target.settings.supported else Status.UNSUPPORTED
        return Outcome(status=status, reason=job.skip)
    if isinstance(job, MeasureJob) and job.nodes and host.node_name() not in job.nodes:
        reason = f"it was meant for {', '.join(job.nodes)}, but started on {host.node_name()}"
        return Outcome(status=Status.FAILED, reason=reason)
    if isinstance(job, MeasureJob) and job.planned_cpu not in ("", host.cpu_name()):
        reason = f"it was planned for {job.planned_cpu}, but started on {host.cpu_name()}"
        return Outcome(status=Status.FAILED, reason=f"{reason}; {_ONE_KIND}")
    if isinstance(job, MeasureJob) and (missing := missing_secret(job.target.placement.env)):
        return Outcome(status=Status.FAILED, reason=missing)
    for path in needs(job):
        if not path.exists():
            return failures.from_missing_input(path)
    return None


def _rows(job: MeasureJob, outcome: Outcome, node: str) -> list[Row]:
    if outcome.status != Status.OK:
        on_host = job.device == "cpu" and not (job.queued and job.skip)
        where = {"device": "cpu", "device_name": host.cpu_name()} if on_host else {}
        return [status_row(job.target, outcome.status, outcome.reason, node=node, **where)]
    rows = outcome.rows
    gpu_names = {name for row in rows for name in items_of(row.device_name)}
    if job.gpu_models and (others := gpu_names - set(job.gpu_models)):
        reason = (
            f"it was planned for {', '.join(job.gpu_models)}, but ran on {', '.join(others)}; "
            + _ONE_KIND
        )
        return [status_row(job.target, Status.FAILED, reason, node=node)]
    return rows


def _supervise_unchanged(job: Job) -> Outcome:
    """Run the worker, and discard what it made if the user's files changed since the plan."""
    if not ((model := model_of(job)) and model.sources):
        return _supervise(job)
    try:
        at_start = sources.require_same_content(model.sources)
    except sources.SourceChanged as error:
        write_text(job.folder / LOG_FILE, f"{error}\n")
        return failures.from_exception(error)
    cached = set(model.folder.glob("[!.]*"))
    try:
        outcome = _supervise(job)
    finally:  # Also when the job is interrupted.
        try:
            sources.require_untouched(at_start)
        except sources.SourceChanged as error:
            outcome = failures.from_exception(error)
            made = [job.folder / name for name in (*job.products, SAMPLES_FILE)]
            for path in (*made, *set(model.folder.glob("[!.]*")) - cached):
                path.unlink(missing_ok=True)
            if isinstance(job, MeasureJob):
                shutil.rmtree(job.checkpoints, ignore_errors=True)
    return outcome


def _supervise(job: Job, call: Sequence[str] = ()) -> Outcome:
    shutil.rmtree(job.scratch, ignore_errors=True)
    job.scratch.mkdir(parents=True, exist_ok=True)  # NFS keeps a file that is still open.
    oom_kills = host.oom_kills()
    with (job.folder / LOG_FILE).open("ab") as log:
        log.truncate(0)
        python = forkserver.python_for(job)
        worker = Process(
            python,
            "benchmill.runner.worker",
            [job.folder / JOB_FILE, *call],
            ({} if python else forkserver.library_variables()) | worker_environment(job),
            (None, log.fileno(), log.fileno()),
            passed=link_descriptors(),
            ending=signal.SIGKILL,
            setup=os.setsid,
        )
    try:
        if overdue := _wait(worker, job):
            return overdue
        if (outcome := read_outcome(job.scratch)) is None:
            crash = failures.from_exit_code(worker.returncode or 0, host.oom_kills() - oom_kills)
            return failures.on_full_disk(crash, job.folder)
        if isinstance(job, MeasureJob) and outcome.status == Status.OK and not call:
            outcome.rows = read_rows(job.scratch / RESULT_FILE)
        return outcome
    finally:
        if not worker.has_ended(0):
            kill_descendants(worker.pid)
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.has_ended()
        mask_log(job.folder / LOG_FILE)
        if isinstance(job, MeasureJob) and job.node_count > 1 and slurm.own_job():
            with suppress(slurm.SlurmError):
                slurm.end_own_steps(RANKS_STEP)
        shutil.rmtree(job.scratch, ignore_errors=True)


def _wait(worker: Process, job: Job) -> Outcome | None:
    """Wait, and show a training run's progress meanwhile. Return an outcome if it is overdue."""

    def has_ended(seconds: float) -> bool:
        worker.has_ended(seconds)
        mask_log(job.folder / LOG_FILE)
        _shorten(log)
        for line in _PROGRESS.findall(log.read()):
            print(f"  {line.decode(errors='replace')}", file=sys.stderr)
        return worker.returncode is not None

    with (job.folder / LOG_FILE).open("a+b", buffering=0) as log:
        log.seek(0)
        if not link_descriptors():
            return Deadline(job, partial(activity_below, os.getpid())).wait(has_ended)
        while not has_ended(_POLL_SECONDS):  # Only its group's coordinator knows its own time.
            if overdue := read_outcome(job.scratch, TIMED_OUT_FILE):
                return overdue
    return None


def _shorten(log: BinaryIO) -> None:
    """Cut the middle out of a log that is too long. Its writers append, and so carry on."""
    if os.fstat(log.fileno()).st_size > MAX_LOG_BYTES:
        log.seek(-_KEPT_LOG_BYTES, os.SEEK_END)
        end = log.read(_KEPT_LOG_BYTES)
        log.truncate(_KEPT_LOG_BYTES)
        log.write(b"\n[benchmill cut the middle of this log, which was too long]\n" + end)
