"""Gather every target's rows into results.csv, tables/ and run.json."""

import json
import sys
import threading
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from benchmill.machine.software import version
from benchmill.planning.plan import Plan
from benchmill.results.cells import list_cell
from benchmill.results.csvfile import RESULTS_FILE, read_rows, write_rows
from benchmill.results.files import is_full, write_text
from benchmill.results.outcome import (
    FAILED_STATUS_FILE,
    LOG_FILE,
    RESULT_FILE,
    Outcome,
    read_outcome,
)
from benchmill.results.rows import Row, status_row
from benchmill.results.run import RUN_FILE, RunInfo, TargetFiles
from benchmill.results.status import Cause, Status, TargetError
from benchmill.spec.jobs import Job, MeasureJob, needs
from benchmill.spec.secrets import masked, redacted, secrets_of
from benchmill.summary.saved import current_rows
from benchmill.table.wide import TABLES_FOLDER, write_tables

# After Ctrl-C, a rule's thread may still be writing when the run's end gathers what there is.
WRITING_RESULTS = threading.Lock()
_UNFINISHED = "it had not finished when these results were gathered, during the run"
RowsAndLog = tuple[list[Row], Path | None]
"""A target's rows, and the log that explains them."""


class TargetEntry(BaseModel):
    """Where to find one target's rows. In a fleet, there is one for each node or group."""

    folder: Path | None
    """It is None where the target's node cannot run it, and `fallback` then says why."""
    selected: bool
    kept: bool = False
    """`only_nodes` leaves it out, and so its last rows stay even if they are failures."""
    fallback: Row
    """The target's row if it left none, with its status and reason still to be found."""
    builds: list[tuple[str, Path]] = Field(default_factory=list)
    """What it needs built, in order: the kind of job and its folder."""

    @property
    def unfinished(self) -> bool:
        if not (self.folder and self.selected) or (self.folder / RESULT_FILE).exists():
            return False
        outcome = read_outcome(self.folder)
        return not (outcome and outcome.ended and outcome.status.fails)

    def counts(self, outcome: Outcome | None) -> bool:
        """Check whether the target gets a row although it has no result."""
        return self.selected or (self.kept and outcome is not None)


class RunManifest(BaseModel):
    """All that gathering needs to know about a plan."""

    folder: Path
    stamp: Path
    fleet: bool
    run: RunInfo
    entries: list[TargetEntry]
    summary: dict[str, Any] | None = None
    disk_was_full: bool = False
    live: bool = False
    """The run is still going on."""


def manifest_of(plan: Plan) -> RunManifest:
    selected = {job.folder for job in plan.selected}
    machines = plan.survey.machines.values() if plan.survey else [plan.machine]
    run = RunInfo(
        name=plan.suite.name,
        config=redacted(plan.suite.config),
        software=plan.machine.versions(),
        machines=[
            m.model_dump(mode="json", exclude={"int8_saturates", "packages"}) for m in machines
        ],
    )
    if plan.fleet and sys.argv[1:2] == ["run"]:
        secrets = secrets_of(plan.suite.config).values()
        run.command = ["benchmill", *(masked(word, secrets) for word in sys.argv[1:])]
    if our_version := version("benchmill"):  # A conda environment borrows this installation's.
        run.software["benchmill"] = our_version
    entries = [_entry(plan, job, job.folder in selected) for job in plan.measures]
    for each in plan.blocked:
        row = status_row(each.target, Status.NOT_RUN, each.reason, node=list_cell(each.nodes))
        entries.append(TargetEntry(folder=None, selected=True, fallback=row))
    order = {target.name: place for place, target in enumerate(plan.suite.targets)}
    return RunManifest(
        folder=plan.folder,
        stamp=plan.gathered,
        fleet=plan.fleet,
        run=run,
        entries=sorted(entries, key=lambda entry: order[entry.fallback.target]),
        summary=plan.suite.summary,
    )


def aggregate(manifest: RunManifest) -> list[Row]:
    """Write results.csv and the files beside it, and return its rows."""
    from benchmill.table.derived import with_derived  # A dry run need not import this.

    rows, run = [], manifest.run.model_copy(deep=True)
    failed = set()
    for entry in manifest.entries:
        rows_and_log: RowsAndLog | None
        if manifest.live and entry.unfinished:
            rows_and_log = [entry.fallback.model_copy(update={"reason": _UNFINISHED})], None
        elif not (rows_and_log := rows_of(entry, manifest.disk_was_full)):
            continue
        target_rows, log = rows_and_log
        rows += target_rows
        name, fails = entry.fallback.target, any(row.fails for row in target_rows)
        files = TargetFiles.of(
            manifest.folder, entry.folder or manifest.folder / "targets" / name, log
        )
        whole = run.targets.setdefault(name, files.model_copy(deep=True))
        if manifest.fleet:
            whole.nodes |= {row.node: files for row in target_rows}
        if fails and name not in failed:
            whole.folder, whole.log = files.folder, files.log
            failed.add(name)
    rows = with_derived(rows)
    write_tables(manifest.folder / TABLES_FOLDER, rows)
    run.save(manifest.folder)
    if manifest.summary:
        from benchmill.config.superbench.summary import write_summary  # It imports SciPy.

        write_summary(manifest.folder, manifest.summary, rows, run)
    write_rows(manifest.folder / RESULTS_FILE, rows)
    return rows


def gather(manifest_file: Path) -> None:
    """Run the rule `aggregate`. It fails if a row fails the run, even though no job failed."""
    manifest = RunManifest.model_validate_json(manifest_file.read_bytes())
    if failed := {(row.target, row.node) for row in aggregate(manifest) if row.fails}:
        raise TargetError(f"{len(failed)} targets could not be measured")
    sizes = {name: (manifest.folder / name).stat().st_size for name in (RESULTS_FILE, RUN_FILE)}
    write_text(manifest.stamp, json.dumps(sizes))


def rewrite_tables(folder: Path) -> None:
    write_tables(folder / TABLES_FOLDER, read_rows(folder))


def _entry(plan: Plan, job: MeasureJob, selected: bool) -> TargetEntry:
    def builds_for(needing: Job) -> list[tuple[str, Path]]:
        direct = [plan.jobs[path.parent] for path in needs(needing)]
        return [
            step for build in direct for step in (*builds_for(build), (build.kind, build.folder))
        ]

    machine = plan.survey.machines[job.nodes[0]] if plan.survey and job.nodes else plan.machine
    where = {"device": "cpu", "device_name": machine.cpu} if job.device == "cpu" else {}
    node = list_cell(job.nodes) if job.queued else machine.node
    return TargetEntry(
        folder=job.folder,
        selected=selected,
        kept=job.target.name in plan.wanted,
        fallback=status_row(job.target, Status.NOT_RUN, "", node=node, **where),
        builds=builds_for(job),
    )


def rows_of(entry: TargetEntry, disk_was_full: bool = False) -> RowsAndLog | None:
    """Return a target's rows, whether or not it succeeded. None means that it gets no row."""
    if entry.folder and (entry.folder / RESULT_FILE).exists():
        rows = current_rows(entry.folder)
        if (entry.folder / FAILED_STATUS_FILE).exists():
            rows = [row.flagged(["retried"]) for row in rows]
        return rows, entry.folder / LOG_FILE
    if not entry.counts(read_outcome(entry.folder) if entry.folder else None):
        return None
    full = disk_was_full or (entry.folder and is_full(entry.folder))
    reason = "the disk is full" if full else "the run stopped before its turn"
    return failure_of(entry) or ([entry.fallback.model_copy(update={"reason": reason})], None)


def failure_of(entry: TargetEntry, ended_only: bool = False) -> RowsAndLog | None:
    """Explain why a target has no result.csv, or return None if nothing has gone wrong so far."""
    row = entry.fallback
    if entry.folder is None:
        return [row], None
    if outcome := read_outcome(entry.folder):
        # Without rows, the guard itself was stopped.
        update = {
            "status": outcome.status if outcome.status.fails else Status.FAILED,
            "reason": outcome.reason or "its result.csv is missing",
            "node": outcome.node or row.node,
        }
        log = entry.folder / LOG_FILE
        rows = outcome.rows or [row.model_copy(update=update)]
        killed = outcome.started and not outcome.ended
        if killed or outcome.cause in (Cause.INTERRUPTED, Cause.DISK_FULL):
            rows = [each.flagged(["interrupted"] * each.fails) for each in rows]
        return rows, log if log.exists() else None
    for kind, folder in entry.builds:
        outcome = read_outcome(folder)
        if outcome and outcome.status.fails and (outcome.ended or not ended_only):
            reason = f"its {kind} job ended as {outcome.status}: {outcome.reason}"
            return [row.model_copy(update={"reason": reason})], folder / LOG_FILE
    return None
