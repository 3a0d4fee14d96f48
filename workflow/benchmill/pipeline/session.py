"""One run of a suite: its lock, its environment, its plan, and its jobs in Slurm's queue."""

import errno
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from benchmill.config import ConfigError, exit_on_bad_input
from benchmill.machine import slurm
from benchmill.machine.fingerprint import this_machine
from benchmill.pipeline import lifecycle
from benchmill.pipeline.compat import SlurmExecutor
from benchmill.pipeline.conda import Environment
from benchmill.pipeline.invocation import Invocation
from benchmill.pipeline.ownership import require_own_folder
from benchmill.pipeline.slurm import environment as slurm_environment
from benchmill.pipeline.slurm.requests import (
    Request,
    allocation_request,
    allocations,
    request_for,
    split_by_time_limit,
)
from benchmill.pipeline.slurm.second_round import submit_second_round, with_second_round
from benchmill.pipeline.slurm.survey import survey
from benchmill.pipeline.slurm.waiting import Waiting
from benchmill.pipeline.slurm.watch import UNCERTAIN_STATES, Submission, Watcher
from benchmill.plan import cache, integrity
from benchmill.plan.aggregate import manifest_of
from benchmill.plan.commits import with_commits
from benchmill.plan.devices import require_devices, require_one_node
from benchmill.plan.plan import Plan
from benchmill.plan.pool import shared_jobs
from benchmill.plan.preflight import require_runtimes
from benchmill.plan.state import State
from benchmill.results.files import is_full, reserved, write_text
from benchmill.spec.jobs import JOB_FILE, MeasureJob
from benchmill.spec.target import Suite

REQUEST_FILE = "request.json"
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


class Session:
    def __init__(self, suite: Suite, invocation: Invocation) -> None:
        self._suite, self.state = suite, State(suite.folder.absolute())
        self.environment: Environment | None = None
        self._lock: FileLock | None = None
        self._watcher: Watcher | None = None
        self._live: lifecycle.LiveResults | None = None
        self._second_round_due = False
        self._reserve = ExitStack()
        self.forced = False
        """Whether Snakemake was told to run jobs again that are not due."""
        if not invocation.lints:
            _require_working_folder()
        suite = with_commits(suite, required=invocation.runs is not False)
        self._dropped_fleet = invocation.site is None and bool(suite.fleet or suite.only_nodes)
        if self._dropped_fleet:
            if not invocation.runs or all(target.smoke for target in suite.targets):
                print(f"note: {_NEEDS_SLURM}; this is for this machine alone", file=sys.stderr)
            suite = suite.model_copy(update={"fleet": None, "only_nodes": None})
        elif suite.only_nodes is not None and suite.fleet is None:
            raise ConfigError(
                "only_nodes chooses among the nodes of a fleet, but `fleet` is not set"
            )
        if invocation.conda:
            nvidia = bool(invocation.site) or any(Path("/dev").glob("nvidia[0-9]*"))
            environment = Environment.of(suite, invocation.conda, nvidia)
            if invocation.creates_environment or environment.ready:
                environment.create()
                self.environment = environment
        self.python = self.environment.python if self.environment else [sys.executable]

        if invocation.site:
            if served := [target.name for target in suite.selected if target.settings.remote]:
                raise ConfigError(
                    f"{served[0]} measures a server, which Slurm's jobs would all load at once; "
                    "run it without Slurm, or leave it out with `only`"
                )
            if invocation.runs:
                slurm_environment.prepare_login_process()
                self._take_lock()
                if suite.fresh and not self.state.fresh.exists():  # With it, the run is resuming.
                    self.state.second_round.unlink(missing_ok=True)
            cluster = survey(
                suite, invocation.site, self.state, self.python if invocation.runs else None
            )
            self.plan = Plan(suite, cluster.machine, cluster)
        else:
            look = any(target.placement.device != "cpu" for target in suite.targets)
            machine = self.environment.machine(look) if self.environment else this_machine(look)
            self.plan = Plan(suite, machine)
        if invocation.runs:
            self.admit()

    def admit(self) -> None:
        """Refuse a run that cannot work here. Otherwise lock its folder, and repair its files."""
        plan = self.plan
        targets = [job.target for job in plan.selected]
        if self._dropped_fleet and not all(target.smoke for target in targets):
            raise ConfigError(f"{_NEEDS_SLURM}; to measure this machine alone, set fleet=null")
        if plan.survey is None:
            require_one_node(targets)
            require_devices(targets, plan.machine.gpus)
        elif not plan.fleet:  # In a fleet, a node that falls short gets rows that say so.
            require_devices(targets, plan.machine.gpus, f"the node {plan.machine.node}")
        plan.require_memory()
        self._take_lock()
        lifecycle.repair(plan)
        integrity.remove_outdated(plan)
        require_runtimes(plan, self.python)
        cache.discard_distrusted(plan)

    def retire_results(self) -> None:
        """Keep results.csv in history/, before `--delete-all-output` would delete it."""
        if self.plan.folder.exists():
            self._take_lock()
            lifecycle.retire_results(self.plan)

    def _take_lock(self) -> None:
        if self._lock is None:
            require_own_folder(self._suite)
            self._lock = self.state.lock()
            lifecycle.cancel_leftovers(self.state)

    @cached_property
    def allocations(self) -> dict[Path, list[MeasureJob]]:
        """Where targets share jobs: those still to be measured, by the folder of their job."""
        plan = self.plan
        if not plan.shares_jobs:
            return {}
        runnable = (job for job in plan.selected if not (job.queued and job.skip))
        due = [job for job in runnable if self.forced or plan.is_due(job)]
        if plan.survey and plan.fleet:
            shared = allocations(plan.survey, due)
            return {self.state.queue / "nodes" / name: jobs for name, jobs in shared.items()}
        skipped = [job for job in due if job.skip]
        shares = shared_jobs(job for job in due if not job.skip)
        if plan.survey:
            shares = [part for jobs in shares for part in split_by_time_limit(plan.survey, jobs)]
        parts = filter(None, [skipped, *shares])
        return {self.state.queue / "groups" / jobs[0].target.name: jobs for jobs in parts}

    def request(self, folder: Path) -> Request:
        assert self.plan.survey
        if folder in self.allocations:
            return allocation_request(self.plan.survey, self.allocations[folder])
        return request_for(self.plan, self.plan.survey, self.plan.jobs[folder])

    def start(self, folders: set[Path], gathering: bool) -> None:
        """Prepare the `folders` of the jobs and allocations that Snakemake is about to run."""
        self._take_lock()
        due = {work for folder in folders for work in self.work_of(folder)}
        self.manifest = lifecycle.start(self.plan, due, gathering)
        if gathering and self.plan.survey:
            self._live = lifecycle.LiveResults(self.plan, self.manifest)
            self._second_round_due = True
        for folder in folders & self.allocations.keys():
            write_text(folder / JOB_FILE, json.dumps(list(map(str, self.work_of(folder)))))
        self._reserve.enter_context(reserved(self.state.folder, _ROOM_FOR_RESULTS))

    def watch_slurm(self, executor: SlurmExecutor, queued: Mapping[str, Path]) -> None:
        """Follow the run's Slurm jobs. `queued` gives the folder of each by its comment."""
        write_text(self.state.job_names, executor.job_name)
        slurm_environment.write_wrappers(self.state.wrappers)
        submissions = {}
        for comment, folder in queued.items():
            request = self.request(folder)
            write_text(folder / REQUEST_FILE, json.dumps(request.resources))
            submissions[comment] = Submission(request, self.work_of(folder))
        cluster = self.plan.survey
        assert cluster
        waiting = Waiting(self.plan.suite.max_wait, len(cluster.chosen))
        watcher = Watcher(executor.job_name, submissions, executor.logs, cluster.site, waiting)

        def succeeded(job: str) -> bool | None:
            state = watcher.ended.get(job)
            return None if state is None else state in ("COMPLETED", *UNCERTAIN_STATES)

        def on_poll() -> None:
            executor.reset_backoff()
            if self._live:
                self._live.update()

        executor.submit_by_priority()
        executor.end_missed_jobs(succeeded)
        self._watcher = watcher
        watcher.start(executor.poll_seconds, on_poll)

    def run_second_round(self) -> bool:
        """Once all jobs are over, measure suspect nodes with sound ones. Return whether any was."""
        due, self._second_round_due = self._second_round_due, False
        if not (due and self._watcher):
            return False
        self._watcher.poll()
        if (plan := with_second_round(before := self.plan)) is before:
            return False
        self.plan = plan
        submit_second_round(before, plan, self._watcher, self.python)
        self._live = lifecycle.LiveResults(plan, manifest_of(plan))
        self._watcher.wait_for_own_jobs()
        return True

    def interrupt(self) -> None:
        """Stop waiting for a second round, which Snakemake would not do for a rule's thread."""
        if self._watcher:
            self._watcher.interrupt()

    def finish(self, stopped: bool) -> None:
        """End the run. `stopped` is for one that has jobs left, as after Ctrl-C."""
        disk_was_full = is_full(self.state.folder)
        self._reserve.close()
        if self._watcher:
            self._watcher.stop(last_poll=not stopped)
        try:
            lifecycle.cancel_leftovers(self.state)
        except slurm.SlurmError as error:  # The results matter more, and the next run tries again.
            print(f"note: {error}", file=sys.stderr)
        lifecycle.finish(self.plan, stopped, disk_was_full)

    def work_of(self, folder: Path) -> list[Path]:
        """Return the folders of an allocation's targets, or else the job's own folder."""
        targets = self.allocations.get(folder)
        return [job.folder for job in targets] if targets else [folder]


def _require_working_folder() -> None:
    """Snakemake keeps its records in the working folder, and ends in a traceback if it cannot."""
    records = Path(".snakemake")
    writable = os.access(records if records.exists() else ".", os.W_OK)
    if not writable or is_full(records):
        problem = "is on a full disk" if writable else "cannot be written to"
        raise ConfigError(
            f"the working folder {Path.cwd()} {problem}, and Snakemake keeps its records there; "
            "run from another folder, or give one with --directory"
        )
