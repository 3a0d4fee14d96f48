"""The start and the end of a run. All of it happens under the lock on the run's folder."""

import json
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from benchmill.config import SUMMARY_FILE
from benchmill.machine import slurm
from benchmill.plan import integrity
from benchmill.plan.aggregate import Manifest, aggregate, manifest_of
from benchmill.plan.plan import Plan
from benchmill.plan.state import State
from benchmill.report import REPORT_FILES, write_reports
from benchmill.results.csvfile import read_rows
from benchmill.results.files import remove_partials, write_text
from benchmill.results.outcome import FAILED_LOG_FILE, FAILED_STATUS_FILE, RESULT_FILE, STATUS_FILE
from benchmill.results.run import RUN_FILE
from benchmill.spec.jobs import JOB_FILE, MeasureJob
from benchmill.spec.secrets import redacted
from benchmill.table.wide import TABLES_FOLDER, remove_tables

# After Ctrl-C, a rule's thread may still be writing when `finish` is called.
_WRITING_RESULTS = threading.Lock()


def cancel_leftovers(state: State) -> None:
    """Cancel the jobs that a killed run left in Slurm's queue, where they would run twice."""
    if names := state.slurm_names():
        try:
            count = slurm.cancel(names)
        except slurm.SlurmError as error:
            raise slurm.SlurmError(
                f"this run may have jobs left in Slurm, but {error}. If you know that it has none, "
                f"delete {state.job_names}"
            ) from None
        if count:
            print(f"note: cancelled {count} Slurm jobs that this run had left", file=sys.stderr)
        state.job_names.unlink()
    shutil.rmtree(state.queue, ignore_errors=True)


def repair(plan: Plan) -> None:
    """Remove what is damaged or outdated before Snakemake looks, so that it is seen as missing."""
    for subject, files in integrity.damaged(plan):
        print(f"note: {subject} is damaged, and will be made again", file=sys.stderr)
        for path in files:
            path.unlink(missing_ok=True)
    for job in plan.outdated_states():
        (job.folder / RESULT_FILE).unlink(missing_ok=True)
    if not plan.gathered.exists():
        return
    if not integrity.gathered_is_whole(plan):
        plan.gathered.unlink()
        if plan.results_file.exists():  # Not into history/, where it would pass for a whole one.
            aside = plan.results_file.replace(plan.results_file.with_suffix(".csv.damaged"))
            print(f"note: gathering the results again; what was there is {aside}", file=sys.stderr)
    elif _reported(plan):  # A run that left the marker was killed with nothing left to do.
        plan.state.fresh.unlink(missing_ok=True)


def start(plan: Plan, due: Collection[Path], gathering: bool) -> Manifest:
    """Write the files that the jobs whose folders are `due` will read, and remove stale ones."""
    if gathering:
        retire_results(plan)
    skipped = [job for job in plan.selected if job.queued and job.skip and plan.is_due(job)]
    for folder in due:
        job = plan.jobs[folder]
        write_text(folder / JOB_FILE, job.model_dump_json(indent=1))
        for stale in (FAILED_STATUS_FILE, FAILED_LOG_FILE):
            (folder / stale).unlink(missing_ok=True)
        # Another run may have made a shared build since it was found missing.
        if isinstance(job, MeasureJob) or not (folder / job.products[0]).exists():
            for stale in (RESULT_FILE, STATUS_FILE):
                (folder / stale).unlink(missing_ok=True)
    if plan.remeasures and not plan.state.fresh.exists():  # With the marker, it is resuming.
        for job in plan.selected:
            shutil.rmtree(job.checkpoints, ignore_errors=True)
        if plan.shares_jobs:
            plan.state.fresh.touch()
    if skipped:  # They are not worth a place in the queue.
        from benchmill.runner.guard import run_job

        for job in skipped:
            run_job(job)
    manifest = manifest_of(plan)
    write_text(plan.state.manifest, manifest.model_dump_json())
    return manifest


def run_rule(work: Callable[[Path], object], path: Path, log: str) -> None:
    """Do the work of a rule that runs in Snakemake's process, and log its failure."""
    with _WRITING_RESULTS, Path(log).open("w") as file:
        try:
            work(path)
        except Exception:
            traceback.print_exc(file=file)
            raise


class LiveResults:
    """Writes results.csv during a run, so that a stuck node keeps no other's rows from view."""

    def __init__(self, plan: Plan, manifest: Manifest) -> None:
        self._plan, self._manifest = plan, manifest.model_copy(update={"live": True})
        self._unfinished = sum(entry.unfinished for entry in manifest.entries)
        self._not_before = 0.0

    def update(self) -> None:
        if (started := time.monotonic()) < self._not_before:
            return
        with _WRITING_RESULTS:
            try:
                unfinished = sum(entry.unfinished for entry in self._manifest.entries)
                if 0 < unfinished != self._unfinished and not self._plan.gathered.exists():
                    aggregate(self._manifest)
                    self._unfinished = unfinished
            except Exception as error:  # The jobs must still be followed, and the end tries again.
                print(f"note: could not gather the results so far: {error}", file=sys.stderr)
        # Gathering a large fleet is slow, and gets a fifth of the login node's core at most.
        self._not_before = started + 5 * (time.monotonic() - started)


def finish(plan: Plan, stopped: bool, disk_was_full: bool = False) -> None:
    """Gather and report, if Snakemake skipped those rules after a failure."""
    if not stopped:
        plan.state.fresh.unlink(missing_ok=True)
    with _WRITING_RESULTS:
        if not (_reported(plan) and plan.results_file.exists()):
            aggregate(manifest_of(plan).model_copy(update={"disk_was_full": disk_was_full}))
            write_reports(plan.folder)


def print_summary(plan: Plan) -> None:
    from benchmill.report import terminal

    terminal.show(plan.folder, read_rows(plan.results_file))


def _reported(plan: Plan) -> bool:
    return all((plan.folder / name).exists() for name in REPORT_FILES)


def outdate_reports(plan: Plan) -> None:
    """Remove what was made from results.csv, so that it is gathered again."""
    names = [*REPORT_FILES, SUMMARY_FILE] if plan.suite.summary else REPORT_FILES
    reports = (plan.folder / name for name in names)
    for path in (*plan.state.folder.glob("*.gathered"), *reports):
        path.unlink(missing_ok=True)


def retire_results(plan: Plan) -> None:
    """Move results.csv to history/ and remove what was made from it, so that none looks current."""
    outdate_reports(plan)
    if plan.results_file.exists():
        written = datetime.fromtimestamp(plan.results_file.stat().st_mtime, UTC)
        history = plan.folder / "history"
        history.mkdir(exist_ok=True)
        stem = f"{written:%Y%m%dT%H%M%S.%f}Z"
        if (plan.folder / RUN_FILE).exists():
            _redact(plan.folder / RUN_FILE)
            (plan.folder / RUN_FILE).replace(history / f"run-{stem}.json")
        plan.results_file.replace(history / f"results-{stem}.csv")
    remove_tables(plan.folder / TABLES_FOLDER)
    for folder in (plan.folder, plan.state.folder):
        remove_partials(folder)


def _redact(run_file: Path) -> None:
    """An earlier release saved secrets in run.json."""
    with suppress(ValueError, KeyError):
        run = json.loads(run_file.read_bytes())
        if (config := redacted(run["config"])) != run["config"]:
            write_text(run_file, json.dumps(run | {"config": config}, indent=1))
