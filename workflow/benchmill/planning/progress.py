"""How far a run has come, from the files that its jobs leave. It works during a run too."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from benchmill.machine import slurm
from benchmill.planning.aggregate import RunManifest, TargetEntry, failure_of
from benchmill.planning.state import State
from benchmill.results.csvfile import RESULTS_FILE, ResultsError, read_rows
from benchmill.results.outcome import RESULT_FILE, read_outcome

Stage = Literal["done", "running", "failed", "left"]
STAGES: tuple[Stage, ...] = ("done", "running", "failed", "left")


@dataclass(frozen=True)
class Item:
    stage: Stage
    name: str
    node: str = ""
    reason: str = ""
    started: float | None = None


@dataclass(frozen=True)
class RunProgress:
    live: bool
    orphans: int
    """Slurm jobs that are still queued or running, though their run was killed."""
    targets: list[Item]
    building: list[Item]
    gathered: bool = True
    """Whether results.csv and the reports have been written."""
    left_jobs: tuple[str, ...] = ()
    """The jobs that a killed run had in the queue of another scheduler, which is not asked."""


def progress_of(results: Path) -> RunProgress:
    """Read the state of the run whose folder, or results.csv, is `results`."""
    folder = results if results.is_dir() else results.parent
    state = State(folder)
    live = state.is_live()
    if not results.exists():
        raise ResultsError(f"{results}: there is no such run")
    if not state.manifest.exists():
        never_started = state.folder.is_dir() and not (folder / RESULTS_FILE).exists()
        return RunProgress(live, 0, [] if live or never_started else _from_rows(results), [])
    try:
        manifest = RunManifest.model_validate_json(state.manifest.read_bytes())
    except ValidationError:
        return RunProgress(live, 0, _from_rows(results), [])
    if manifest.folder.resolve() != folder.resolve():  # It has been moved or copied.
        return RunProgress(live, 0, _from_rows(results), [])
    orphans = 0 if live else _orphans(state)
    active = live or orphans > 0
    items = [item for entry in manifest.entries if (item := _item(entry, active))]
    builds = dict.fromkeys(build for entry in manifest.entries for build in entry.builds)
    building = [
        Item("running", f"{kind} {build.name}", outcome.node, outcome.reason, outcome.started)
        for kind, build in (builds if active else ())
        if (outcome := read_outcome(build)) and outcome.ended is None
    ]
    left_jobs = () if live else tuple(state.queued_jobs())
    return RunProgress(live, orphans, items, building, state.is_reported(), left_jobs)


def _item(entry: TargetEntry, active: bool) -> Item | None:
    row = entry.fallback
    if entry.folder and (entry.folder / RESULT_FILE).exists():
        return Item("done", row.target)
    outcome = read_outcome(entry.folder) if entry.folder else None
    if not entry.counts(outcome):
        return None
    if outcome and outcome.ended is None and active:
        return Item("running", row.target, outcome.node, outcome.reason, outcome.started)
    if outcome and not (outcome.started or outcome.ended):  # It was waiting for another run.
        return Item("left", row.target)
    if outcome and not outcome.status.fails:  # Its result.csv is about to appear, or was deleted.
        return Item("left", row.target)
    if not (failure := failure_of(entry, ended_only=True)):
        return Item("left", row.target)
    worst = next(row for row in failure[0] if row.fails)
    return Item("failed", row.target, worst.node, f"{worst.status}: {worst.reason}")


def _from_rows(results: Path) -> list[Item]:
    items: dict[tuple[str, str], Item] = {}
    for row in read_rows(results):
        if row.fails:
            reason = f"{row.status}: {row.reason}"
            items[row.target, row.node] = Item("failed", row.target, row.node, reason)
        items.setdefault((row.target, row.node), Item("done", row.target))
    return list(items.values())


def _orphans(state: State) -> int:
    names = state.slurm_names()
    try:
        return sum(not job.ended for job in slurm.jobs(names)) if names else 0
    except slurm.SlurmError:  # Results are often read away from their cluster.
        return 0
