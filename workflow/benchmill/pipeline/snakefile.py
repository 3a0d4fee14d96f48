"""Everything that the Snakefile and its rules call."""

import json
import os
import traceback
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from benchmill.pipeline import conda
from benchmill.pipeline.compat import Snakemake, ancient, touch
from benchmill.pipeline.generic.scheduler import REQUESTED
from benchmill.pipeline.invocation import require_one_config, suite_of
from benchmill.pipeline.queued import REQUEST_FILE
from benchmill.pipeline.resources import script_command
from benchmill.pipeline.run import Run, exit_on_refusal
from benchmill.pipeline.slurm import requests as slurm
from benchmill.pipeline.slurm.environment import keep_config_on_node
from benchmill.planning import aggregate
from benchmill.planning.durations import job_seconds
from benchmill.planning.estimate import due_jobs
from benchmill.planning.state import State
from benchmill.report import write_reports
from benchmill.results.outcome import RESULT_FILE
from benchmill.runner.lifetime import PARENT
from benchmill.runner.members import with_baselines
from benchmill.spec.hashing import digest
from benchmill.spec.jobs import JOB_FILE, KEEP_GOING, Job, MeasureJob, needs

# The resource `machine`: a job that times anything takes all of it, unless it has a GPU of a pool.
# Every other job takes 1.
WHOLE_MACHINE = 1000
_FOLDER_OF = {"fetch": "models", "export": "onnx", "quantize": "int8", "engine": "engines"}
_QUEUED = ("export", "quantize", "engine", "measure", "measure_group", "measure_nodes")

# `benchmill run` starts Snakemake in its own process, and passes the Snakefile this.
LAUNCHED: ContextVar[Run | None] = ContextVar("launched", default=None)


class Handoff(BaseModel):
    """All that a queued job needs to read the Snakefile again on its node.

    It is passed in the environment. So a node plans nothing, and ignores an edited config.
    """

    results: Path
    name: str
    stamp: str
    python: list[str]
    conda: str | None
    requested: tuple[str, ...]
    """The resources that each queued rule sets. There are none without a scheduler."""
    slurm: bool
    marks_builds: bool
    """Where targets share a job, that must not fail with a build that only some of them need. So
    there a build's rule always succeeds, and its output is only a marker that it was tried."""


def open_pipeline(workflow: Any) -> "Rules":
    """Plan the run, or in a process that Snakemake has spawned, pick up the plan's paths."""
    os.environ[PARENT] = str(os.getpid())
    with exit_on_refusal():
        snakemake = Snakemake(workflow)
        # Each module of a larger workflow has its own variable.
        variable = f"BENCHMILL_RUN_{digest(snakemake.rule_name('all'), 8)}"
        if not snakemake.is_main_process:
            rules = Rules(Handoff.model_validate_json(os.environ[variable]))
            if rules.handoff.slurm:
                keep_config_on_node(rules.state.wrappers)
            return rules
        if run := LAUNCHED.get():
            if run.display:
                run.display.take_streams()
            require_one_config(1 + len(snakemake.config_files()))
        run = run or Run(suite_of(snakemake))
        run.open(snakemake)
    rules = PlannedRules(run)
    os.environ[variable] = rules.handoff.model_dump_json()
    return rules


class Rules:
    """The paths and the commands, which are the same wherever the Snakefile is read."""

    def __init__(self, handoff: Handoff) -> None:
        self.handoff, self.conda = handoff, handoff.conda
        # These are relative where the user's path is, since Snakemake prints them.
        self.cache, self.run = handoff.results / "cache", handoff.results / handoff.name
        self.state = State(self.run)
        self.gathered = self.state.gathered(handoff.stamp)
        self.fresh: list[Path] = []
        self._parents = {kind: (self.cache / name).absolute() for kind, name in _FOLDER_OF.items()}
        self._parents["measure"] = self.run.absolute() / "targets"
        self._parents["measure_group"] = self.state.queue.absolute() / "groups"
        self._parents["measure_nodes"] = self.state.queue.absolute() / "nodes"

    def folder(self, rule: str, wildcards: Any) -> Path:
        names = ("target", "key") if rule == "measure" else wildcards.keys()
        return self._parents[rule].joinpath(*map(wildcards.get, names))

    def built(self, rule: str, *names: str) -> list[Any]:
        """Return a build's outputs."""
        if self.handoff.marks_builds:
            return [touch(str(self.state.queue / _FOLDER_OF[rule] / "{artifact}"))]
        return [self.cache / _FOLDER_OF[rule] / "{artifact}" / name for name in names]

    def command(self, rule: str) -> Callable[..., list[str]]:
        """Snakemake imports pandas to record a param, unless its function takes `output`."""
        script = script_command(self.handoff.python)
        script += [KEEP_GOING] if self.handoff.marks_builds and rule in _FOLDER_OF else []
        return lambda wildcards, output: [*script, f"{self.folder(rule, wildcards)}/{JOB_FILE}"]

    def input(self, rule: str, made_by: Collection[str]) -> Callable[[Any], list[Any]]:
        """Return a function that lists the files that a job of `rule` needs from other rules."""
        return lambda wildcards: self._inputs(self.folder(rule, wildcards), made_by)

    def priority(self, rule: str) -> Callable[[Any], float]:
        """Return a function for a job's priority. The highest runs first."""
        return lambda wildcards: self._priority(self.folder(rule, wildcards))

    def resources(self, rule: str) -> dict[str, Any]:
        names = self.handoff.requested if rule in _QUEUED else ()
        return self._each(rule, names, self._request)

    def gather(self, log: str) -> None:
        _run_here(aggregate.gather, self.state.manifest, log)

    def write_report(self, log: str) -> None:
        _run_here(write_reports, self.run, log)

    def write_tables(self, log: str) -> None:
        _run_here(aggregate.rewrite_tables, self.run, log)

    def _each(self, rule: str, names: Collection[str], of: Callable[[Path], Any]) -> dict[str, Any]:
        """Return a function for each of these resources. `of` gives them all for a job's folder."""
        of = cache(of)

        def resource(name: str) -> Callable[[Any], object]:
            return lambda wildcards: of(self.folder(rule, wildcards)).get(name)

        return {name: resource(name) for name in names}

    # A node has been given its one job, and needs no more than these answers.

    def results(self, wildcards: Any) -> list[str]:
        return []

    def group_message(self, wildcards: Any, output: Any) -> str:
        return f"Measuring the group of {wildcards.target}"

    def _inputs(self, folder: Path, made_by: Collection[str]) -> list[Any]:
        return []

    def _priority(self, folder: Path) -> float:
        return 0

    def _request(self, folder: Path) -> dict[str, Any]:
        return json.loads((folder / REQUEST_FILE).read_bytes())


class PlannedRules(Rules):
    """The rules in the process that the user started, which has the whole plan."""

    def __init__(self, run: Run) -> None:
        self._run, self._plan, self._snakemake = run, run.plan, run.snakemake
        plan, suite, flags = run.plan, run.plan.suite, run.snakemake.flags
        # Without conda this is None, since Snakemake would still look it up for each job.
        default = (run.deployment == "conda" or flags.get("lint")) and conda.default_file()
        made = run.environment
        environment = made.prefix if isinstance(made, conda.Environment) else default
        handoff = Handoff(
            results=suite.results,
            name=suite.name,
            stamp=plan.stamp,
            python=run.python,
            conda=str(environment) if environment else None,
            requested=slurm.RESOURCE_NAMES if plan.survey else REQUESTED if plan.queued else (),
            slurm=plan.survey is not None,
            # A dry run deletes nothing, so only markers can show the builds that `fresh` discards.
            marks_builds=plan.shares_jobs or bool(suite.fresh and flags.get("dryrun")),
        )
        super().__init__(handoff)
        self.fresh = [self.state.fresh] if plan.remeasures and not plan.shares_jobs else []
        self.finish, self._dag_begun = run.finish, False
        self._root = str(self.cache.absolute()).removesuffix("cache")
        self._shown_root = str(self.cache).removesuffix("cache")
        self._limits = {} if plan.queued else {"machine": WHOLE_MACHINE, "mem_mb": plan.usable_mib}
        if plan.pooled:  # Snakemake counts the free GPUs, and a job picks one by its lock.
            self._limits |= {"gpu": len(plan.pooled)} | {f"gpu_{x.index}": 1 for x in plan.pooled}
        for name, limit in self._limits.items():
            run.snakemake.limit_resource(name, limit)

    def results(self, wildcards: Any) -> list[str]:
        """List the file that marks each selected target as done."""
        self._begin_dag()
        if (flags := self._snakemake.flags).get("delete_all_output") and not flags["dryrun"]:
            with exit_on_refusal():
                self._run.keep_results()
        if self._plan.shares_jobs:
            return [self._shown(folder / "done") for folder in self._run.allocations]
        jobs = (job for job in self._plan.selected if not (job.queued and job.skip))
        return [f"{self._shown(job.folder)}/{RESULT_FILE}" for job in jobs]

    def resources(self, rule: str) -> dict[str, Any]:
        if self._plan.queued:
            return super().resources(rule)
        if rule in ("export", "quantize"):
            return {"machine": 1} | self._each(rule, ["mem_mb"], self._claims)
        if rule in ("engine", "measure_group") and self._plan.pooled:
            return self._each(rule, self._limits, self._claims)
        return {"machine": WHOLE_MACHINE if rule in _QUEUED else 1}

    def group_message(self, wildcards: Any, output: Any) -> str:
        """Name each target of a group on a line of its own."""
        jobs = self._run.allocations[self.folder("measure_group", wildcards)]
        return "\n".join(f"Measuring {job.target.name}" for job in jobs)

    def gather(self, log: str) -> None:
        self._run.run_second_round()
        super().gather(log)

    def start(self) -> None:
        """Start the run with those of Snakemake's jobs that are ours. This is its `onstart`."""
        if not self._snakemake.is_executing():  # `--touch` calls the handlers, but runs nothing.
            return
        due = self._snakemake.due_jobs()
        rules = {self._snakemake.rule_name(rule): rule for rule in self._parents}
        ours = {x: self.folder(rules[x.rule], x.wildcards) for x in due if x.rule in rules}
        final = {str(self.gathered), *map(str, self.state.reports)}
        outputs = {path for job in due if job not in ours for path in job.outputs} & final
        if ours or outputs:  # As a module, it may have nothing to do.
            with exit_on_refusal():
                self._run.start(ours, gathering=str(self.gathered) in outputs)

    def _begin_dag(self) -> None:
        """Do what has to wait until Snakemake has read all Snakefiles and knows its executor."""
        if self._dag_begun:
            return
        self._dag_begun = True
        if self._snakemake.is_module:  # Snakemake ignores a module's own handlers.
            self._snakemake.add_handlers(start=self.start, success=self.finish, error=self.finish)
        if self._snakemake.runs_jobs is None and self._snakemake.is_executing():
            with exit_on_refusal():
                self._run.admit()

    def _inputs(self, folder: Path, made_by: Collection[str]) -> list[Any]:
        self._begin_dag()
        plan = self._plan
        jobs: Sequence[Job] = with_baselines(self._run.allocations.get(folder, ()))
        jobs = jobs or [plan.jobs[folder]]
        paths = dict.fromkeys(path for job in jobs for path in needs(job))
        needed = [path for path in paths if plan.jobs[path.parent].kind in made_by]
        if self.handoff.marks_builds:
            due = [path.parent for path in needed if plan.is_due(plan.jobs[path.parent])]
            if jobs[0].pool and "export" in made_by:
                # Counted resources cannot keep two kinds of job apart, so these come first.
                due = [each for each in self._due if plan.jobs[each].kind in made_by]
            return [str(self.state.queue.joinpath(*each.parts[-2:])) for each in due]
        if needed and not (plan.is_due(jobs[0]) or self._snakemake.forces_jobs()):
            return []  # Omit the inputs, so that a rebuilt graph does not trigger a rerun.
        # Paths change with content, so a file that was only rebuilt changes nothing.
        return [ancient(self._shown(path)) for path in needed]

    def _priority(self, folder: Path) -> float:
        first, *_ = jobs = self._run.jobs_in(folder)
        if first.pool:  # Engines go first, then workloads that wait for one GPU; the longest first.
            rank = 2 if first.kind == "engine" else int(bool(first.pool.home))
            seconds = sum(job_seconds(self._plan, job) for job in jobs)
            return (rank + seconds / (seconds + 1)) / 3
        if isinstance(first, MeasureJob) and first.nodes:
            return -self._plan.rounds.get(first.nodes, 0)
        return -first.target.settings.order if isinstance(first, MeasureJob) else 0

    def _request(self, folder: Path) -> dict[str, Any]:
        if scheduler := self._run.scheduler:
            return scheduler.request(self._plan, self._run.jobs_in(folder))
        return slurm.request_for(self._plan, self._run.jobs_in(folder)).resources

    def _claims(self, folder: Path) -> dict[str, int]:
        """Return what a job takes of this machine, where others may run beside it."""
        first, *_ = jobs = self._run.jobs_in(folder)
        claims = dict.fromkeys(self._limits, 0)
        if not first.pool and first.kind in ("engine", "measure"):
            return claims | {"machine": WHOLE_MACHINE}
        if pool := first.pool:
            claims |= {"gpu": 1} | {f"gpu_{x.index}": 1 for x in pool.gpus if x.uuid == pool.home}
        mib = min(self._plan.host_mib(jobs), self._plan.usable_mib)
        return claims | {"machine": 1, "mem_mb": mib}

    @cached_property
    def _due(self) -> list[Path]:
        return sorted(due_jobs(self._plan))

    def _shown(self, path: Path) -> str:
        return self._shown_root + str(path).removeprefix(self._root)


def _run_here(work: Callable[[Path], object], path: Path, log: str) -> None:
    """Do the work of a rule that runs in Snakemake's process, and log its failure."""
    with aggregate.WRITING_RESULTS, Path(log).open("w") as file:
        try:
            work(path)
        except Exception:
            traceback.print_exc(file=file)
            raise
