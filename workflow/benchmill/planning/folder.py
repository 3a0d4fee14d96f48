"""Make a run's folder ready for its jobs. All of this happens under the folder's lock."""

import json
import shutil
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from benchmill.config import SUMMARY_FILE
from benchmill.planning.aggregate import RunManifest, manifest_of
from benchmill.planning.plan import Plan
from benchmill.results.files import remove_partials, write_text
from benchmill.results.outcome import FAILED_LOG_FILE, FAILED_STATUS_FILE, RESULT_FILE, STATUS_FILE
from benchmill.results.run import RUN_FILE
from benchmill.spec.jobs import JOB_FILE, MeasureJob
from benchmill.spec.secrets import redacted
from benchmill.table.wide import TABLES_FOLDER, remove_tables


def prepare_jobs(plan: Plan, due: Collection[Path]) -> RunManifest:
    """Write the files that the jobs whose folders are `due` will read, and remove stale ones."""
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


def outdate_reports(plan: Plan) -> None:
    """Remove what was made from results.csv, so that it is gathered again."""
    summary = [plan.folder / SUMMARY_FILE] if plan.suite.summary else []
    for path in (*plan.state.folder.glob("*.gathered"), *plan.state.reports, *summary):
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
