"""A run's jobs in Slurm's queue: those that Snakemake submits, and then a second round."""

import json
import shlex
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmill.machine import slurm
from benchmill.pipeline.compat import SlurmExecutor
from benchmill.pipeline.queued import REQUEST_FILE, Resources
from benchmill.pipeline.resources import script_command
from benchmill.pipeline.slurm.environment import write_wrappers
from benchmill.pipeline.slurm.requests import allocations, request_for
from benchmill.pipeline.slurm.suspects import with_second_round
from benchmill.pipeline.slurm.waiting import Waiting
from benchmill.pipeline.slurm.watch import Submission, Watcher
from benchmill.planning.aggregate import WRITING_RESULTS, aggregate, manifest_of
from benchmill.planning.folder import prepare_jobs
from benchmill.planning.plan import Plan
from benchmill.planning.state import State
from benchmill.results.files import write_text
from benchmill.runner.lifetime import PARENT
from benchmill.spec.jobs import JOB_FILE, Job
from benchmill.spec.text import print_note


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
            print_note(f"cancelled {count} Slurm jobs that this run had left")
        state.job_names.unlink()
    shutil.rmtree(state.queue, ignore_errors=True)


class Queue:
    def __init__(
        self,
        plan: Plan,
        executor: SlurmExecutor,
        jobs: Mapping[str, tuple[Path, Sequence[Job]]],
        gathering: bool,
    ) -> None:
        """Follow the Slurm jobs. `jobs` has the folder and the work of each, by its comment."""
        assert plan.survey
        self.plan, self._executor, self._second_round_due = plan, executor, gathering
        self._live = LiveResults(plan) if gathering else None
        write_text(plan.state.job_names, executor.job_name)
        write_wrappers(plan.state.wrappers)
        submissions = {}
        for comment, (folder, work) in jobs.items():
            request = request_for(plan, work)
            write_text(folder / REQUEST_FILE, json.dumps(request.resources))
            submissions[comment] = Submission(request, [job.folder for job in work])
        waiting, site = Waiting(plan.suite.max_wait), plan.survey.site
        self.watcher = Watcher(executor.job_name, submissions, executor.logs, site, waiting)
        executor.submit_by_priority()
        executor.end_missed_jobs(self.watcher.succeeded)
        self.watcher.start(executor.poll_seconds, self._on_poll)

    def run_second_round(self, python: Sequence[str]) -> bool:
        """Measure suspect nodes with sound partners, and return whether there were any.

        Snakemake's graph is fixed before the suspects are known, so these go to sbatch directly.
        """
        if not self._second_round_due:
            return False
        self._second_round_due = False
        self.watcher.poll()
        if (plan := with_second_round(self.plan)) is self.plan:
            return False
        added = [job for job in plan.selected if job.folder not in self.plan.jobs]
        due = [job for job in added if plan.is_due(job) and not job.skip]
        self.plan = plan
        prepare_jobs(plan, [job.folder for job in due])
        assert plan.survey
        for name, jobs in allocations(plan.survey, due).items():
            folders, listing = [job.folder for job in jobs], plan.state.queue / name / JOB_FILE
            write_text(listing, json.dumps(list(map(str, folders))))
            work = Submission(request_for(plan, jobs), folders)
            log = plan.state.folder / "nodes" / f"{name}.log"
            log.parent.mkdir(exist_ok=True)
            options = [*plan.survey.site.sbatch_options(), *_options(work.request.resources, log)]
            command = shlex.join([*script_command(python), str(listing)])
            self.watcher.submit(f"second_round_{name}", work, f"unset {PARENT}\n{command}", options)
        self._live = LiveResults(plan)
        self.watcher.wait_for_own_jobs()
        return True

    def _on_poll(self) -> None:
        self._executor.reset_backoff()
        if self._live:
            self._live.update()


class LiveResults:
    """Writes results.csv during a run, so that a stuck node keeps no other's rows from view."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._manifest = plan, manifest_of(plan).model_copy(update={"live": True})
        self._unfinished = sum(entry.unfinished for entry in self._manifest.entries)
        self._not_before = 0.0

    def update(self) -> None:
        if (started := time.monotonic()) < self._not_before:
            return
        with WRITING_RESULTS:
            try:
                unfinished = sum(entry.unfinished for entry in self._manifest.entries)
                if 0 < unfinished != self._unfinished and not self._plan.gathered.exists():
                    aggregate(self._manifest)
                    self._unfinished = unfinished
            except Exception as error:  # The jobs must still be followed, and the end tries again.
                print_note(f"could not gather the results so far: {error}")
        # Gathering a large fleet is slow, and gets a fifth of the login node's core at most.
        self._not_before = started + 5 * (time.monotonic() - started)


def _options(resources: Resources, log: Path) -> list[str]:
    return [
        f"--nodes={resources['nodes']}",
        "--ntasks-per-node=1",
        f"--mem={resources['mem_mb']}",
        f"--time={resources['runtime']}",
        *([f"--gres={resources['gres']}"] if resources["gres"] else []),
        *shlex.split(str(resources["slurm_extra"])),
        f"--output={str(log).replace('%', '%%')}",
    ]
