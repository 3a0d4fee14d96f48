"""Everything that the Snakefile and its rules call."""

import json
import os
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from benchmill.config import ConfigError
from benchmill.pipeline import conda, lifecycle
from benchmill.pipeline.compat import DagJob, Snakemake, ancient, touch
from benchmill.pipeline.display import Display
from benchmill.pipeline.invocation import (
    Invocation,
    require_one_config,
    require_plain_paths,
    suite_of,
)
from benchmill.pipeline.resources import workflow_folder
from benchmill.pipeline.session import REQUEST_FILE, Session, exit_on_refusal
from benchmill.pipeline.signals import stop_jobs_on_signal
from benchmill.pipeline.slurm.environment import keep_config_on_node
from benchmill.pipeline.slurm.requests import RESOURCE_NAMES, Resources
from benchmill.plan import aggregate
from benchmill.plan.estimate import due_jobs, host_mib, job_seconds
from benchmill.plan.state import State
from benchmill.report import REPORT_FILES, write_reports
from benchmill.results.outcome import RESULT_FILE
from benchmill.runner.lifetime import PARENT
from benchmill.runner.members import with_baselines
from benchmill.spec.hashing import digest
from benchmill.spec.jobs import JOB_FILE, KEEP_GOING, ExportJob, Job, QuantizeJob, needs
from benchmill.spec.target import Suite

# The resource `machine`: a job that times anything takes all of it, unless it has a GPU of a pool.
# Every other job takes 1.
WHOLE_MACHINE = 1000
_FOLDER_OF = {"fetch": "models", "export": "onnx", "quantize": "int8", "engine": "engines"}
_QUEUED = ("export", "quantize", "engine", "measure", "measure_group", "measure_nodes")

# `benchmill run` starts Snakemake in its own process, and passes the Snakefile these.
LAUNCHED: ContextVar[tuple[Suite, Display | None] | None] = ContextVar("launched", default=None)


class Handoff(BaseModel):
    """All that a Slurm job needs to read the Snakefile again on its node.

    It is passed in the environment. So a node plans nothing, and ignores an edited config.
    """

    results: Path
    name: str
    stamp: str
    python: list[str]
    conda: str | None
    queued: bool
    shares_jobs: bool


def open_pipeline(workflow: Any) -> "Rules":
    """Plan the run, or in a process that Snakemake has spawned, pick up the plan's paths."""
    os.environ[PARENT] = str(os.getpid())
    with exit_on_refusal():
        snakemake = Snakemake(workflow)
        # Each module of a larger workflow has its own variable.
        variable = f"BENCHMILL_RUN_{digest(snakemake.rule_name('all'), 8)}"
        if not snakemake.is_main_process:
            rules = Rules(Handoff.model_validate_json(os.environ[variable]))
            if rules.handoff.queued:
                keep_config_on_node(rules.state.wrappers)
            return rules
        pipeline = Pipeline(snakemake)
    os.environ[variable] = pipeline.handoff.model_dump_json()
    return pipeline


class Rules:
    """The paths and the commands, which are the same wherever the Snakefile is read."""

    def __init__(self, handoff: Handoff) -> None:
        self.handoff, self.conda, self.shares_jobs = handoff, handoff.conda, handoff.shares_jobs
        # These are relative where the user's path is, since Snakemake prints them.
        self.cache, self.run = handoff.results / "cache", handoff.results / handoff.name
        self.state = State(self.run)
        self.reports = [self.run / name for name in REPORT_FILES]
        self.gathered = self.state.gathered(handoff.stamp)
        self.fresh: list[Path] = []
        self._marks_builds = handoff.shares_jobs
        self._parents = {kind: (self.cache / name).absolute() for kind, name in _FOLDER_OF.items()}
        self._parents["measure"] = self.run.absolute() / "targets"
        self._parents["measure_group"] = self.state.queue.absolute() / "groups"
        self._parents["measure_nodes"] = self.state.queue.absolute() / "nodes"

    def script(self, name: str, keep_going: bool = False) -> list[str]:
        """Return the command for a file in scripts/. With `keep_going`, a failed job exits 0."""
        command = [*self.handoff.python, "-P", str(workflow_folder() / "scripts" / f"{name}.py")]
        return [*command, KEEP_GOING] if keep_going else command

    def built(self, rule: str, *names: str) -> list[Any]:
        """Return a build's outputs.

        In a fleet or a group, targets share a job, which must not fail with a build that only
        some of them need. So there the output is only a marker that the build was tried.
        """
        if self._marks_builds:
            return [touch(self._tried(_FOLDER_OF[rule], "{artifact}"))]
        return [self.cache / _FOLDER_OF[rule] / "{artifact}" / name for name in names]

    def folder(self, rule: str, wildcards: Any) -> Path:
        names = ("target", "key") if rule == "measure" else wildcards.keys()
        return self._parents[rule].joinpath(*map(wildcards.get, names))

    def job_file(self, rule: str) -> Callable[[Any], str]:
        return lambda wildcards: f"{self.folder(rule, wildcards)}/{JOB_FILE}"

    def input(self, rule: str, made_by: Collection[str]) -> Callable[[Any], list[Any]]:
        """Return a function that lists the files that a job of `rule` needs from other rules."""
        return lambda wildcards: []

    def results(self, wildcards: Any) -> list[str]:
        """List the file that marks each selected target as done."""
        return []

    def resources(self, rule: str) -> dict[str, Any]:
        if not (self.handoff.queued and rule in _QUEUED):
            return {}

        def resource(name: str) -> Callable[[Any], object]:
            return lambda wildcards: self._request(self.folder(rule, wildcards)).get(name)

        return {name: resource(name) for name in RESOURCE_NAMES}

    def group_message(self, wildcards: Any) -> str:
        """Name each target of a group on a line of its own."""
        return f"Measuring the group of {wildcards.target}"

    def priority(self, wildcards: Any) -> int:
        """Return Snakemake's priority for a target. The highest runs first."""
        return 0

    def pool_priority(self, rule: str) -> Callable[[Any], float]:
        """Return a function for the priority of a job that may need only one GPU."""
        return lambda wildcards: 0

    def round_priority(self, wildcards: Any) -> int:
        """Return the priority of a fleet's allocation, which is higher in an earlier round."""
        return 0

    def gather(self, log: str) -> None:
        lifecycle.run_rule(aggregate.gather, self.state.manifest, log)

    def write_report(self, log: str) -> None:
        lifecycle.run_rule(write_reports, self.run, log)

    def write_tables(self, log: str) -> None:
        lifecycle.run_rule(aggregate.rewrite_tables, self.run, log)

    def _request(self, folder: Path) -> Resources:
        return json.loads((folder / REQUEST_FILE).read_bytes())

    def _tried(self, kind_folder: str, artifact: str) -> str:
        return str(self.state.queue / kind_folder / artifact)


class Pipeline(Rules):
    """The rules in the process that the user started, which has the whole plan."""

    def __init__(self, snakemake: Snakemake) -> None:
        self._snakemake = snakemake
        self._dag_begun = self._started = False
        self._during_run = ExitStack()
        self._display: Display | None = None
        if launched := LAUNCHED.get():
            suite, self._display = launched
            if self._display:
                self._display.take_streams()
            require_one_config(1 + len(snakemake.config_files()))
        else:
            suite = suite_of(snakemake)
        self._invocation = invocation = Invocation.of(snakemake)
        for note in suite.notes:
            print(f"note: {note}", file=sys.stderr)
        if invocation.site:
            require_plain_paths(Path.cwd(), suite.folder, workflow_folder())
            if not snakemake.is_module:
                snakemake.keep_config_from_nodes()
        self._session = session = Session(suite, invocation)
        self.plan = plan = session.plan
        if self._display:
            self._display.plan = plan
        super().__init__(
            Handoff(
                results=suite.results,
                name=suite.name,
                stamp=plan.stamp,
                python=session.python,
                conda=_conda_directive(session, invocation),
                queued=plan.survey is not None,
                shares_jobs=plan.shares_jobs,
            )
        )
        self.fresh = [self.state.fresh] if plan.remeasures and not plan.shares_jobs else []
        # A dry run deletes nothing, so only markers can show the builds that `fresh` discards.
        self._marks_builds |= suite.fresh and invocation.is_dry_run
        self._orders = {target.name: target.settings.order for target in suite.targets}
        self._requests: dict[Path, Resources] = {}
        self._root = str(self.cache.absolute()).removesuffix("cache")
        self._shown_root = str(self.cache).removesuffix("cache")
        self._memory = plan.usable_mib
        if plan.survey is None:
            snakemake.limit_resource("machine", WHOLE_MACHINE)
            snakemake.limit_resource("mem_mb", self._memory)
        # Snakemake counts the free GPUs, and a job picks one by its lock.
        self._gpu_limits = {f"gpu_{gpu.index}": 1 for gpu in plan.pooled}
        self._gpu_limits |= {"gpu": len(plan.pooled)} if plan.pooled else {}
        for name, limit in self._gpu_limits.items():
            snakemake.limit_resource(name, limit)
        self._rules = {snakemake.rule_name(rule): rule for rule in (*_QUEUED, "fetch")}

    def results(self, wildcards: Any) -> list[str]:
        self._begin_dag()
        if self._invocation.deletes_outputs:
            with exit_on_refusal():
                self._session.retire_results()
        if self.plan.shares_jobs:
            return [self._shown(folder / "done") for folder in self._session.allocations]
        jobs = (job for job in self.plan.selected if not (job.queued and job.skip))
        return [f"{self._shown(job.folder)}/{RESULT_FILE}" for job in jobs]

    def input(self, rule: str, made_by: Collection[str]) -> Callable[[Any], list[Any]]:
        def files(wildcards: Any) -> list[Any]:
            self._begin_dag()
            plan, folder = self.plan, self.folder(rule, wildcards)
            jobs: Sequence[Job] = with_baselines(self._session.allocations.get(folder, ()))
            jobs = jobs or [plan.jobs[folder]]
            paths = dict.fromkeys(path for job in jobs for path in needs(job))
            needed = [path for path in paths if plan.jobs[path.parent].kind in made_by]
            if self._marks_builds:
                due = [path.parent for path in needed if plan.is_due(plan.jobs[path.parent])]
                if jobs[0].pool and "export" in made_by:
                    # Counted resources cannot keep two kinds of job apart, so these come first.
                    due = [each for each in self._due if plan.jobs[each].kind in made_by]
                return [self._tried(*each.parts[-2:]) for each in due]
            if needed and not (plan.is_due(jobs[0]) or self._snakemake.forces_jobs()):
                return []  # Omit the inputs, so that a rebuilt graph does not trigger a rerun.
            # Paths change with content, so a file that was only rebuilt changes nothing.
            return [ancient(self._shown(path)) for path in needed]

        return files

    def resources(self, rule: str) -> dict[str, Any]:
        if self.handoff.queued:
            return super().resources(rule)
        if rule in ("export", "quantize"):
            return {"machine": 1, "mem_mb": lambda wildcards: self._mib(rule, wildcards)}
        if rule in ("engine", "measure_group") and self.plan.pooled:

            def claim(name: str) -> Callable[[Any], int]:
                return lambda wildcards: self._claims(self.folder(rule, wildcards)).get(name, 0)

            return {name: claim(name) for name in ("machine", "mem_mb", *self._gpu_limits)}
        return {"machine": WHOLE_MACHINE if rule in _QUEUED else 1}

    def group_message(self, wildcards: Any) -> str:
        jobs = self._session.allocations[self.folder("measure_group", wildcards)]
        return "\n".join(f"Measuring {job.target.name}" for job in jobs)

    def priority(self, wildcards: Any) -> int:
        return -self._orders[wildcards.target]

    def pool_priority(self, rule: str) -> Callable[[Any], float]:
        def priority(wildcards: Any) -> float:
            jobs = self._jobs_in(self.folder(rule, wildcards))
            if not (pool := jobs[0].pool):
                return self.priority(wildcards) if rule == "measure_group" else 0
            # Engines go first, then workloads that wait for one GPU, and of each the longest.
            rank = 2 if rule == "engine" else int(bool(pool.home))
            seconds = sum(job_seconds(self.plan, job) for job in jobs)
            return (rank + seconds / (seconds + 1)) / 3

        return priority

    def round_priority(self, wildcards: Any) -> int:
        jobs = self._session.allocations[self.folder("measure_nodes", wildcards)]
        return -self.plan.rounds.get(jobs[0].nodes, 0)

    def gather(self, log: str) -> None:
        self._session.run_second_round()
        super().gather(log)

    def start(self) -> None:
        """Prepare for the jobs that Snakemake is about to run. This is its `onstart`."""
        snakemake, session = self._snakemake, self._session
        if not snakemake.is_executing():  # `--touch` calls the handlers, but runs nothing.
            return
        due = snakemake.due_jobs()
        ours = {
            job: self.folder(self._rules[job.rule], job.wildcards)
            for job in due
            if job.rule in self._rules
        }
        final = {str(self.gathered), *map(str, self.reports)}
        outputs = {path for job in due if job not in ours for path in job.outputs} & final
        if not (ours or outputs):  # As a module, it may have nothing to do.
            return
        with exit_on_refusal():
            if snakemake.is_remote() != self.handoff.queued:
                raise ConfigError("to use Slurm, start benchmill with the `snakemake` command")
            session.start(set(ours.values()), gathering=str(self.gathered) in outputs)
            self._started = True
            if self.handoff.queued:
                self._watch_slurm(ours)
        if not snakemake.is_module:  # A larger workflow keeps Snakemake's own behaviour.
            self._during_run.enter_context(stop_jobs_on_signal(session.interrupt))
            if not self.handoff.queued:
                snakemake.stop_polling()
        if self._display:
            work = {job: session.work_of(folder) for job, folder in ours.items()}
            self._display.start(snakemake, session.manifest, work)

    def finish(self) -> None:
        """Gather what there is, and print the summary. This is `onsuccess` and `onerror`."""
        if not self._started:
            return
        stopped = self._snakemake.has_jobs_left()
        with exit_on_refusal():
            try:
                with self._during_run:  # After a failure, Snakemake has skipped `aggregate`.
                    if not stopped and self._session.run_second_round():
                        lifecycle.outdate_reports(self.plan)
            except KeyboardInterrupt:
                stopped = True
            self._session.finish(stopped)
        if self._display:  # It prints the summary after Snakemake's last words.
            self._display.finish(stopped)
        else:
            lifecycle.print_summary(self.plan)

    def _begin_dag(self) -> None:
        """Do what has to wait until Snakemake has read all Snakefiles and knows its executor."""
        if self._dag_begun:
            return
        self._dag_begun = True
        self._session.forced = not self.plan.fleet and self._snakemake.forces_measuring()
        if self._snakemake.is_module:  # Snakemake ignores a module's own handlers.
            self._snakemake.add_handlers(start=self.start, success=self.finish, error=self.finish)
        if self._invocation.runs is None and self._snakemake.is_executing():
            with exit_on_refusal():
                self._session.admit()

    def _watch_slurm(self, folders: dict[DagJob, Path]) -> None:
        executor = self._snakemake.slurm_executor()
        queued = {job.slurm_comment: folder for job, folder in folders.items() if not job.is_local}
        self._session.watch_slurm(executor, queued)

    def _request(self, folder: Path) -> Resources:
        if folder not in self._requests:
            self._requests[folder] = self._session.request(folder).resources
        return self._requests[folder]

    @cached_property
    def _due(self) -> list[Path]:
        return sorted(due_jobs(self.plan))

    def _jobs_in(self, folder: Path) -> Sequence[Job]:
        return self._session.allocations.get(folder) or [self.plan.jobs[folder]]

    def _claims(self, folder: Path) -> dict[str, int]:
        jobs = self._jobs_in(folder)
        if not (pool := jobs[0].pool):
            return {"machine": WHOLE_MACHINE}
        home = {f"gpu_{gpu.index}": 1 for gpu in pool.gpus if gpu.uuid == pool.home}
        mib = min(host_mib(self.plan, jobs), self._memory)
        return {"machine": 1, "gpu": 1, "mem_mb": mib, **home}

    def _mib(self, rule: str, wildcards: Any) -> int:
        job = self.plan.jobs[self.folder(rule, wildcards)]
        assert isinstance(job, ExportJob | QuantizeJob)
        return min(self.plan.memory_mib(job), self._memory)

    def _shown(self, path: Path) -> str:
        return self._shown_root + str(path).removeprefix(self._root)


def _conda_directive(session: Session, invocation: Invocation) -> str | None:
    """Return None where conda would be ignored, since Snakemake still looks it up for each job."""
    if session.environment:
        return str(session.environment.prefix)
    return str(conda.default_file()) if invocation.conda or invocation.lints else None
