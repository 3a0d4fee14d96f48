"""One run of a suite, from the lock on its folder to its summary."""

import errno
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from statistics import mode

from filelock import FileLock

from benchmill.config import ConfigError, exit_on_bad_input
from benchmill.machine import slurm
from benchmill.machine.fingerprint import this_machine
from benchmill.pipeline import invocation
from benchmill.pipeline.apptainer.image import Image
from benchmill.pipeline.compat import DagJob, Snakemake
from benchmill.pipeline.conda import Environment
from benchmill.pipeline.generic.commands import JobIds
from benchmill.pipeline.signals import stop_jobs_on_signal
from benchmill.pipeline.slurm.environment import prepare_login_process
from benchmill.pipeline.slurm.queue import Queue, cancel_leftovers
from benchmill.pipeline.slurm.requests import allocations, split_by_time_limit
from benchmill.pipeline.slurm.survey import survey
from benchmill.planning import cache, integrity
from benchmill.planning.aggregate import WRITING_RESULTS, aggregate, manifest_of
from benchmill.planning.commits import with_commits
from benchmill.planning.devices import require_devices, require_one_node
from benchmill.planning.folder import outdate_reports, prepare_jobs, retire_results
from benchmill.planning.ownership import require_own_folder
from benchmill.planning.plan import Plan
from benchmill.planning.pool import shared_jobs
from benchmill.planning.preflight import require_runtimes
from benchmill.planning.state import State
from benchmill.report import write_reports
from benchmill.report.display import LiveDisplay
from benchmill.results.csvfile import read_rows
from benchmill.results.files import is_full, reserved, write_text
from benchmill.runner import forkserver
from benchmill.runner.startup import importing
from benchmill.spec.jobs import JOB_FILE, Job, MeasureJob
from benchmill.spec.target import Suite
from benchmill.spec.text import print_note

_NEEDS_SLURM = "`fleet` and `only_nodes` need Slurm (--profile profiles/slurm)"
# Room for results.csv and the reports, with Plotly's 5 MB, in case the disk fills up.
_ROOM_FOR_RESULTS = 2**23


@contextmanager
def exit_on_refusal() -> Iterator[None]:
    """Exit with a message and no traceback on bad input, a refusal by Slurm or a full disk."""
    with exit_on_bad_input():
        try:
            yield
        except slurm.SlurmError as error:
            raise ConfigError(str(error)) from None
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            print(
                "error: the disk is full. Finished targets are kept: free some space, as with "
                "`benchmill clean`, and run the same command again.",
                file=sys.stderr,
            )
            raise SystemExit(1) from None


class Run:
    """Snakemake takes it through `open`, `start` and `finish`. `benchmill run` adds a display."""

    def __init__(self, suite: Suite, display: LiveDisplay | None = None) -> None:
        self._suite, self.display = suite, display
        self.environment: Environment | Image | None = None
        self._started = self.stopped = self.gathered = False
        self._lock: FileLock | None = None
        self._queue: Queue | None = None
        self._signals, self._for_jobs = ExitStack(), ExitStack()

    def open(self, snakemake: Snakemake) -> None:
        """Make the plan. If it is known that jobs will run, also admit the run."""
        self.snakemake, runs = snakemake, snakemake.runs_jobs
        self.state = State(self._suite.folder.absolute())
        invocation.check(snakemake)
        self.deployment = invocation.deployment_of(snakemake, self._suite)
        site = invocation.site_of(snakemake, self._suite)
        self.scheduler = invocation.scheduler_of(snakemake, self._suite)
        for note in self._suite.notes:
            print_note(note)
        suite = with_commits(self._suite, required=runs is not False)
        if site is None and (suite.fleet or suite.only_nodes):
            if not runs or all(target.smoke for target in suite.targets):
                print_note(f"{_NEEDS_SLURM}; this is for this machine alone")
            suite = suite.model_copy(update={"fleet": None, "only_nodes": None})
        elif suite.only_nodes is not None and suite.fleet is None:
            raise ConfigError(
                "only_nodes chooses among the nodes of a fleet, but `fleet` is not set"
            )
        if self.deployment == "apptainer":
            self.environment = Image.of(suite, *snakemake.apptainer_settings())
        elif self.deployment == "conda":
            nvidia = bool(site or self.scheduler) or any(Path("/dev").glob("nvidia[0-9]*"))
            environment = Environment.of(suite, snakemake.conda_folder(), nvidia)
            if runs is not False or snakemake.flags["conda_create_envs_only"] or environment.ready:
                environment.create()
                self.environment = environment
        self.python = self.environment.python if self.environment else [sys.executable]
        if site:
            if runs:
                prepare_login_process()
                self._take_lock()
                if suite.fresh and not self.state.fresh.exists():  # With it, the run is resuming.
                    self.state.second_round.unlink(missing_ok=True)
            cluster = survey(suite, site, self.state, self.python if runs else None)
            self.plan = Plan(suite, cluster.machine, cluster)
        elif self.scheduler:
            if runs:
                self._require_one_node()
                self._take_lock()
            node = self.scheduler.survey(self.python if runs else None)
            self.plan = Plan(suite, node, queued=True)
        else:
            look = any(target.placement.device != "cpu" for target in suite.targets)
            machine = self.environment.machine(look) if self.environment else this_machine(look)
            self.plan = Plan(suite, machine)
        if runs:
            self.admit()

    def admit(self) -> None:
        """Refuse a run that cannot work here. Otherwise lock its folder, and repair its files."""
        plan = self.plan
        targets = [job.target for job in plan.selected]
        if not plan.queued:
            self._require_one_node()
            require_devices(targets, plan.machine.gpus)
        elif not plan.fleet:  # In a fleet, a node that falls short gets rows that say so.
            require_devices(targets, plan.machine.gpus, f"the node {plan.machine.node}")
        plan.require_memory()
        self._take_lock()
        integrity.repair(plan)
        if not plan.queued and any(plan.is_due(job) for job in plan.selected if not job.skip):
            if not self.environment:
                threads = mode(target.settings.threads for target in targets)
                self._for_jobs.enter_context(forkserver.serving(threads))
            with importing():  # Until the server has torch, there is nothing else to do.
                import benchmill.report.pages  # noqa: F401
        require_runtimes(plan, self.python)
        cache.discard_distrusted(plan)

    def keep_results(self) -> None:
        """Move results.csv to history/, before `--delete-all-output` would delete it."""
        if self.plan.folder.exists():
            self._take_lock()
            retire_results(self.plan)

    @cached_property
    def allocations(self) -> dict[Path, list[MeasureJob]]:
        """Where targets share jobs: those still to be measured, by the folder of their job."""
        plan = self.plan
        if not plan.shares_jobs:
            return {}
        forced = not plan.fleet and self.snakemake.forces_measuring()
        runnable = (job for job in plan.selected if not (job.queued and job.skip))
        due = [job for job in runnable if forced or plan.is_due(job)]
        if plan.survey and plan.fleet:
            shared = allocations(plan.survey, due)
            return {self.state.queue / "nodes" / name: jobs for name, jobs in shared.items()}
        skipped = [job for job in due if job.skip]
        shares = shared_jobs(job for job in due if not job.skip)
        if plan.survey:
            shares = [part for jobs in shares for part in split_by_time_limit(plan.survey, jobs)]
        elif self.scheduler:
            shares = [part for jobs in shares for part in self.scheduler.limits.split(jobs)]
        parts = filter(None, [skipped, *shares])
        return {self.state.queue / "groups" / jobs[0].target.name: jobs for jobs in parts}

    def jobs_in(self, folder: Path) -> Sequence[Job]:
        """Return the targets of an allocation, or else the one job that has this folder."""
        return self.allocations.get(folder) or [self.plan.jobs[folder]]

    def start(self, folders: Mapping[DagJob, Path], gathering: bool) -> None:
        """Prepare for the jobs that Snakemake is about to run, each of which has a folder."""
        snakemake, plan = self.snakemake, self.plan
        if snakemake.is_remote() != plan.queued:
            raise ConfigError("to use a cluster, start benchmill with the `snakemake` command")
        self._take_lock()
        if gathering:
            retire_results(plan)
        work = {job: [each.folder for each in self.jobs_in(at)] for job, at in folders.items()}
        manifest = prepare_jobs(plan, {folder for each in work.values() for folder in each})
        for job in (job for job in folders if folders[job] in self.allocations):
            write_text(folders[job] / JOB_FILE, json.dumps(list(map(str, work[job]))))
        self._for_jobs.enter_context(reserved(self.state.folder, _ROOM_FOR_RESULTS))
        self._started = True
        queued = {job: (at, self.jobs_in(at)) for job, at in folders.items() if not job.is_local}
        if plan.survey:
            jobs = {job.slurm_comment: each for job, each in queued.items()}
            self._queue = Queue(plan, snakemake.slurm_executor(), jobs, gathering)
        elif self.scheduler:
            self.scheduler.follow(plan, snakemake, queued)
        if not snakemake.is_module:  # A larger workflow keeps Snakemake's own behaviour.
            # Snakemake would not end the wait for a second round, which is in a rule's thread.
            interrupt = self._queue.watcher.interrupt if self._queue else lambda: None
            self._signals.enter_context(stop_jobs_on_signal(interrupt))
            if not plan.queued:
                snakemake.stop_polling()
        if self.display:
            self.display.follow(plan, manifest, work, snakemake.running_jobs, snakemake.ended_jobs)

    def run_second_round(self) -> bool:
        """Once all jobs are over, measure suspect nodes with sound ones. Return whether any was."""
        return bool(self._queue and self._queue.run_second_round(self.python))

    def finish(self) -> None:
        """Gather what there is. This is `onsuccess` and `onerror`."""
        if not self._started:
            return
        self.stopped = self.snakemake.has_jobs_left()
        with exit_on_refusal():
            try:
                with self._signals:  # After a failure, Snakemake has skipped `aggregate`.
                    if not self.stopped and self.run_second_round():
                        outdate_reports(self.plan)
            except KeyboardInterrupt:
                self.stopped = True
            disk_was_full = is_full(self.state.folder)
            self._for_jobs.close()
            if self._queue:
                self._queue.watcher.stop(last_poll=not self.stopped)
                self.plan = self._queue.plan  # It has the second round's jobs.
            try:
                self._cancel_leftovers()
            except (slurm.SlurmError, ConfigError) as error:  # The next run tries again.
                print_note(error)
            if not self.stopped:
                self.state.fresh.unlink(missing_ok=True)
            write_missing_results(self.plan, disk_was_full)
        self.gathered = True
        if not self.display:  # With one, the summary comes after Snakemake's last words.
            print_summary(self.plan)

    def _take_lock(self) -> None:
        if self._lock is None:
            require_own_folder(self._suite)
            self._lock = self.state.lock()
            self._cancel_leftovers()

    def _cancel_leftovers(self) -> None:
        JobIds(self.state).cancel(self.scheduler.commands if self.scheduler else None)
        cancel_leftovers(self.state)

    def _require_one_node(self) -> None:
        suite = self._suite
        if (suite.fleet or suite.only_nodes) and not all(t.smoke for t in suite.selected):
            raise ConfigError(f"{_NEEDS_SLURM}; to measure this machine alone, set fleet=null")
        require_one_node(suite.selected)


def write_missing_results(plan: Plan, disk_was_full: bool) -> None:
    """Gather and report, if Snakemake skipped those rules after a failure."""
    with WRITING_RESULTS:
        if not plan.state.is_reported():
            aggregate(manifest_of(plan).model_copy(update={"disk_was_full": disk_was_full}))
            write_reports(plan.folder)


def print_summary(plan: Plan) -> None:
    from benchmill.report.targets import show_run  # A Slurm job prints no summary.

    show_run(plan.folder, read_rows(plan.results_file))
