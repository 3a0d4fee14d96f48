"""What `benchmill run` shows: a progress bar, and a line for each finished target."""

import sys
import threading
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from benchmill.planning.aggregate import RunManifest, TargetEntry, rows_of
from benchmill.planning.bounds import format_duration
from benchmill.planning.estimate import TimeLeft, estimate_jobs
from benchmill.planning.plan import Plan
from benchmill.report import targets, terminal
from benchmill.report.capture import Capture
from benchmill.results.outcome import LOG_FILE, RESULT_FILE, Outcome, read_outcome
from benchmill.spec.text import printable
from benchmill.table.varied import varied_settings

LOG_NAME = "snakemake.log"
# A job's lines that start like this are for the user.
_SHOWN_LINES = ("note: ", "  epoch ")
# The display runs beside the measurements, so it stays nearly idle.
_REFRESH_SECONDS, _CLUSTER_REFRESH_SECONDS = 1, 5


# The folders of the builds and targets that each of Snakemake's jobs runs.
Work = Mapping[Any, Sequence[Path]]
Jobs = Collection[Hashable]


class LiveDisplay:
    """With `verbose`, Snakemake prints to the terminal too, and there is no bar."""

    def __init__(self, verbose: bool) -> None:
        self._wake, self._over = threading.Event(), threading.Event()
        self._capture = None if verbose else Capture(self._on_line)
        self._thread: threading.Thread | None = None
        self._tracker: Tracker | None = None
        self._log: Path | None = None

    def take_streams(self) -> None:
        """Send our own messages to the terminal again. Snakemake's logger keeps the old streams."""
        if self._capture:
            sys.stdout, sys.stderr = self._capture.stdout, self._capture.stderr

    def follow(
        self,
        plan: Plan,
        manifest: RunManifest,
        work: Work,
        running: Callable[[], Jobs],
        ended: Callable[[], Jobs],
    ) -> None:
        if self._capture:
            self._log = plan.folder / LOG_NAME
            self._capture.log_to(self._log)
        self._tracker = tracker = Tracker(plan, manifest, work, bar=bool(self._capture))

        def refresh() -> None:
            while not self._over.is_set():
                tracker.update(running(), ended())
                self._wake.wait(_CLUSTER_REFRESH_SECONDS if plan.queued else _REFRESH_SECONDS)
                self._wake.clear()
            tracker.update((), ended())

        self._thread = threading.Thread(target=refresh, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Remove the bar, and end the capture."""
        self._over.set()
        self._wake.set()
        if self._thread:
            self._thread.join()
        if self._tracker:
            self._tracker.close()
        if self._capture:
            self._capture.close()
            self.take_streams()

    def explains_failure(self) -> bool:
        return bool(self._tracker and self._tracker.explains_failure())

    def show_log(self) -> None:
        """Print the end of what Snakemake said, unless the user has seen it."""
        if self._capture:
            log = f" ({self._log})" if self._log else ""
            print(f"error: Snakemake failed. Its log{log} ends with:", file=sys.stderr)
            sys.stderr.writelines(map(printable, self._capture.tail))

    def _on_line(self, line: str) -> None:
        if line.startswith(_SHOWN_LINES):
            sys.stderr.write(printable(line))
        self._wake.set()  # Snakemake logs the end of each job.


class Tracker:
    """Prints a line for each build and target as it ends, and keeps the bar up to date."""

    def __init__(self, plan: Plan, manifest: RunManifest, work: Work, bar: bool) -> None:
        self._plan, self._out = plan, terminal.console(sys.stdout)
        self._pending = {job: list(folders) for job, folders in work.items()}
        folders = {folder for each in work.values() for folder in each}
        self._targets = {e.folder: e for e in manifest.entries if e.folder and e.folder in folders}
        self._count, self._done = len(self._targets), 0
        self._lost = False
        self._failed = any(entry.folder is None for entry in manifest.entries)
        self._varied = varied_settings([entry.fallback for entry in manifest.entries], "benchmark")
        self._time = TimeLeft(estimate_jobs(plan, folders), time.monotonic())
        wall_time = "" if plan.queued else f", about {format_duration(self._time.total)}"
        if self._count:
            self._print(f"{self._count:,} of {len(plan.selected):,} targets to measure{wall_time}")
        self._bar = Progress(
            BarColumn(20),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=self._out,
            auto_refresh=False,
            transient=True,
            redirect_stderr=sys.stderr.isatty(),
            disable=not (bar and self._out.is_interactive),
        )
        self._task = self._bar.add_task("", total=self._time.total or None)
        self._bar.start()

    def update(self, running: Jobs, ended: Jobs) -> None:
        doing = []
        for job in [job for job in self._pending if job in running or job in ended]:
            folders = self._pending[job]
            while folders:
                outcome = read_outcome(folders[0])
                if not (outcome and outcome.ended and self._is_final(job, outcome, ended)):
                    doing += [self._describe(folders[0], outcome)] if outcome else []
                    break
                self._report(folders.pop(0), outcome)
            if not folders:
                del self._pending[job]
        self._lost = any(job in ended for job in self._pending)
        left = self._time.left(time.monotonic())
        text = f"{self._done:,}/{self._count:,} targets, about {format_duration(left)} left"
        self._bar.update(
            self._task,
            completed=self._time.done,
            description="  ".join([text, *doing[:1], *(["..."] if doing[1:] else [])]),
            refresh=True,
        )

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def explains_failure(self) -> bool:
        """Check that a target failed, and that no job ended without saving its status."""
        return self._failed and not self._lost

    def _is_final(self, job: Hashable, outcome: Outcome, ended: Jobs) -> bool:
        """Check the outcome of the job's next folder."""
        folder, *later = self._pending[job]
        if outcome.status.fails:  # Snakemake may retry it, unless the job goes on to other targets.
            return job in ended or bool(later)
        # A target's result is renamed into place just after its status.
        return job in ended or folder not in self._targets or (folder / RESULT_FILE).exists()

    def _describe(self, folder: Path, outcome: Outcome) -> str:
        if outcome.started is None:
            return "waiting for another run"
        entry = self._targets.get(folder)
        return entry.fallback.target if entry else f"{self._plan.jobs[folder].kind} {folder.name}"

    def _report(self, folder: Path, outcome: Outcome) -> None:
        self._time.finish(folder, time.monotonic())
        self._failed |= outcome.status.fails
        if folder in self._targets:
            self._report_target(self._targets[folder])
            return
        name = f"{self._plan.jobs[folder].kind} {folder.name}"
        if not outcome.status.fails:
            seconds = (outcome.ended or 0) - (outcome.started or 0)
            self._print(f"built: {name}, in {format_duration(seconds)}", "dim")
            return
        line = targets.failure_line(outcome.status, name, outcome.reason, folder / LOG_FILE)
        self._print(line, "red")
        if not self._plan.shares_jobs:  # There, the targets' own jobs still run, and say so.
            for target, entry in self._targets.items():
                builds = [build for _, build in entry.builds]
                if folder in builds and self._time.drop([*builds, target]):
                    self._report_target(entry)

    def _report_target(self, entry: TargetEntry) -> None:
        self._done += 1
        rows, log = rows_of(entry) or ([entry.fallback], None)
        varied = self._varied(entry.fallback)
        line = targets.target_line(rows, varied, log, with_node=self._plan.fleet)
        style = "red" if any(row.fails for row in rows) else None
        self._print(f"[{self._done}/{self._count}] {line}", style)

    def _print(self, line: str, style: str | None = None) -> None:
        if style == "red":  # A failure stays on one line, for grep.
            self._out.print(line, style=style, soft_wrap=True)
        else:
            terminal.say(self._out, line, style or "")
