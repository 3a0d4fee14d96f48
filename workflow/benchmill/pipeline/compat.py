"""Every use of Snakemake's internals, behind one class that first checks that they still exist.

They have changed in patch releases. Without the check, some changes would go unnoticed, and
switch off the run's lock or lose the reasons for Slurm's failures.
"""

import inspect
import re
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import partial
from io import StringIO
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

from benchmill.config import ConfigError

_PLUGIN = "snakemake_executor_plugin_slurm"
_EFFICIENCY = f"{_PLUGIN}.efficiency_report"


def _report_efficiency(*arguments: Any, **keys: Any) -> None:
    del sys.modules[_EFFICIENCY]
    resolve_name(f"{_EFFICIENCY}:create_efficiency_report")(*arguments, **keys)


# Snakemake loads every plugin, and this optional report would import pandas: a third of the time.
_deferred: Any = SimpleNamespace(create_efficiency_report=_report_efficiency)
sys.modules.setdefault(_EFFICIENCY, _deferred)

import snakemake.cli  # noqa: E402
from snakemake.io import ancient, touch  # noqa: E402
from snakemake.utils import format as fill  # noqa: E402

__all__ = ["CommandLine", "DagJob", "SlurmExecutor", "Snakemake", "ancient", "fill", "touch"]

# What this module needs of each owner: a class's attributes, or a function's variables and strings.
INTERNALS = {
    "snakemake.cli": "args_to_api parse_args",
    "snakemake.cli:args_to_api": "args",
    "snakemake.dag:DAG": "finished_jobs incomplete_external_jobid needrun_jobs",
    "snakemake.jobs:Job": "is_local name output priority wildcards",
    "snakemake.modules:WorkflowModifier": "is_main_snakefile modify_rulename path_modifier",
    "snakemake.path_modifier:PathModifier": "replace_prefix",
    "snakemake.resources:Resource": "evaluate value",
    "snakemake.scheduling.job_scheduler:JobScheduler": (
        "_executor failed finished_jobs job_rate_limiter open_jobs running"
    ),
    "snakemake.settings.types:ConfigSettings": "config config_args",
    "snakemake.settings.types:DAGSettings": "forceall forcerun",
    "snakemake.settings.types:DeploymentSettings": (
        "apptainer_args apptainer_prefix conda_prefix deployment_method"
    ),
    "snakemake.settings.types:ResourceSettings": (
        "_parsed_default_resources _parsed_overwrite_resources"
    ),
    "snakemake.workflow:Workflow": (
        "_onerror _onstart _onsuccess config config_settings dag dag_settings deployment_settings "
        "dryrun executor_plugin executor_settings global_resources is_main_process modifier "
        "non_local_exec overwrite_configfiles register_resource resource_settings scheduler touch"
    ),
    "snakemake_interface_executor_plugins.executors.base:SubmittedJobInfo": "external_jobid job",
    "snakemake_executor_plugin_cluster_generic:Executor": (
        "get_envvar_declarations report_job_error report_job_submission report_job_success"
    ),
    f"{_PLUGIN}:Executor": (
        "check_active_jobs next_seconds_between_status_checks report_job_error report_job_success "
        "run_jobs run_uuid slurm_logdir"
    ),
    f"{_PLUGIN}:Executor.run_job": "_wildcards_ comment_str rule_",
    f"{_PLUGIN}:ExecutorSettings": "array_jobs init_seconds_before_status_checks qos reservation",
}
# With any of these flags, Snakemake runs no job.
LOOK_ONLY_FLAGS = (
    "archive", "cleanup_metadata", "cleanup_shadow", "conda_cleanup_envs", "conda_create_envs_only",
    "container_cleanup_images", "containerize", "d3dag", "dag", "delete_all_output",
    "delete_temp_output", "deploy_sources", "detailed_summary", "dryrun", "filegraph",
    "generate_unit_tests", "lint", "list_changes", "list_conda_envs", "list_input_changes",
    "list_params_changes", "list_rules", "list_target_rules", "list_untracked",
    "print_compilation", "rulegraph", "summary", "touch", "unlock",
)  # fmt: skip


def require_internals() -> None:
    """Refuse to work with a Snakemake that lacks anything in `INTERNALS`."""
    missing = []
    for owner, names in INTERNALS.items():
        try:
            defined = _names_in(resolve_name(owner))
        except (ImportError, AttributeError):
            defined = set()
        missing += [f"{owner}.{name}" for name in names.split() if name not in defined]
    if missing:
        raise ConfigError(
            f"the installed Snakemake, or one of its plugins, lacks {', '.join(missing)}. Install "
            "the versions that benchmill requires; `pip check` names them"
        )


def _names_in(owner: Any) -> set[object]:
    if inspect.isfunction(owner):
        return {*owner.__code__.co_varnames, *owner.__code__.co_consts}
    names: set[object] = {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}
    for base in getattr(owner, "__mro__", ()):
        for constructor in map(vars(base).get, ("__init__", "__post_init__")):
            names.update(constructor.__code__.co_names if inspect.isfunction(constructor) else ())
    return names


def runs_jobs(flags: dict[str, Any]) -> bool:
    """Check whether Snakemake will run jobs with these parsed flags."""
    only_reports = (flags["report"] or flags["reporter"]) and not flags["report_after_run"]
    pretends = flags["executor"] in ("dryrun", "touch")
    return not (only_reports or pretends or any(flags[name] for name in LOOK_ONLY_FLAGS))


class CommandLine:
    """The `snakemake` command, run in this process."""

    def __init__(self, arguments: Sequence[str]) -> None:
        require_internals()
        try:
            with redirect_stderr(said := StringIO()):
                self._parser, self._arguments = snakemake.cli.parse_args(list(arguments))
        except SystemExit as exit:
            if not exit.code:  # It has printed its help or its version.
                raise
            # The last line has the cause, after pages of usage.
            cause = said.getvalue().strip().rpartition("\n")[2].partition("error: ")[2]
            raise ConfigError(f"Snakemake: {cause or said.getvalue().strip()}") from None
        except Exception as error:
            raise ConfigError(f"Snakemake: {error}") from None
        self.runs_jobs = runs_jobs(vars(self._arguments))

    def run(self) -> bool:
        """Return whether Snakemake succeeded."""
        return snakemake.cli.args_to_api(self._arguments, self._parser)


@dataclass(frozen=True, eq=False)
class DagJob:
    """A job that Snakemake is going to run."""

    rule: str
    wildcards: Any
    outputs: tuple[str, ...]
    is_local: bool

    @property
    def slurm_comment(self) -> str:
        """The comment that the plugin gives its Slurm job, which is all that identifies it."""
        return f"rule_{self.rule}_wildcards_{'_'.join(self.wildcards)}"


class SlurmExecutor:
    """The Slurm plugin's executor, during a run."""

    def __init__(self, workflow: Any) -> None:
        self._plugin = workflow.scheduler._executor
        self.job_name: str = self._plugin.run_uuid
        self.logs: Path = self._plugin.slurm_logdir
        self.poll_seconds: float = workflow.executor_settings.init_seconds_before_status_checks

    def reset_backoff(self) -> None:
        """The plugin backs off to three minutes, in which nodes stand idle between stages."""
        self._plugin.next_seconds_between_status_checks = self.poll_seconds

    def submit_by_priority(self) -> None:
        """The scheduler chooses jobs by priority, but passes them on in no order."""
        submit = self._plugin.run_jobs
        self._plugin.run_jobs = lambda jobs: submit(sorted(jobs, key=lambda job: -job.priority))

    def end_missed_jobs(self, succeeded: Callable[[str], bool | None]) -> None:
        """End the jobs that the plugin would wait on for ever. `succeeded` is None for a live one.

        It takes a preempted or an unlisted job as running, and forgets all jobs if squeue fails.
        """
        plugin, check = self._plugin, self._plugin.check_active_jobs
        reported: dict[str, bool] = {}

        def report(original: Callable[..., None], job: Any, *more: Any, **keys: Any) -> None:
            reported[job.external_jobid] = True
            original(job, *more, **keys)

        async def still_active(jobs: list[Any]) -> AsyncIterator[Any]:
            async for _ in check(jobs):
                pass
            for job in (job for job in jobs if job.external_jobid not in reported):
                if (verdict := succeeded(job.external_jobid)) is None:
                    yield job
                elif verdict:
                    plugin.report_job_success(job)
                else:
                    plugin.report_job_error(job, msg=f"Slurm has ended job {job.external_jobid}. ")

        plugin.report_job_success = partial(report, plugin.report_job_success)
        plugin.report_job_error = partial(report, plugin.report_job_error)
        plugin.check_active_jobs = still_active


class Snakemake:
    """The Snakemake that is reading our Snakefile. Make this while it does so."""

    def __init__(self, workflow: Any) -> None:
        require_internals()
        self._workflow, self._modifier = workflow, workflow.modifier
        self._jobs: dict[Any, DagJob] = {}
        self._ended: set[DagJob] = set()
        self.is_main_process: bool = workflow.is_main_process
        self.is_module: bool = not workflow.modifier.is_main_snakefile()
        self.flags = _parsed_flags()
        """Its command line, with its profiles applied. It is empty under its Python API."""
        self.runs_jobs = runs_jobs(self.flags) if self.flags else None
        """Its Python API says so only later, and gives None."""
        self.module_config: dict[str, Any] = dict(workflow.config)

    def rule_name(self, name: str) -> str:
        """Return the name that one of our rules has in a workflow that uses it as a module."""
        return self._modifier.modify_rulename(name)

    def with_module_prefix(self, folder: Path) -> Path:
        return Path(self._modifier.path_modifier.replace_prefix(f"{folder}/"))

    def config_files(self) -> list[Path]:
        flags = [word for word in sys.argv if word.startswith("--configf")] if self.flags else []
        if len(flags) > 1:
            raise ConfigError("give one config file; Snakemake drops all but the last --configfile")
        return list(self._workflow.overwrite_configfiles or [])

    def config_pairs(self) -> list[str]:
        """Return the KEY=VALUE pairs of `--config`, as they were typed."""
        return self._workflow.config_settings.config_args or []

    def config_values(self) -> dict[str, Any]:
        """Return the `config` that was given to Snakemake's Python API."""
        return dict(self._workflow.config_settings.config or {})

    def keep_config_from_nodes(self) -> None:
        """Queued jobs have no use for the pairs of `--config`, and would get them badly quoted."""
        if not self.is_module:
            self._workflow.config_settings.config_args = None

    def keep_secrets_from_log(self) -> None:
        """Snakemake logs its command line, and that of a job which fails."""
        for place, word in enumerate(sys.argv):
            if "=" in word and re.search(r"\b(env|extra.body)\b", word, re.IGNORECASE):
                sys.argv[place] = f"{word.partition('=')[0]}=..."
                self.keep_config_from_nodes()

    def deployment_methods(self) -> set[str]:
        """Return the values of `--sdm`, also where an older flag such as `--use-conda` set them."""
        methods = self._workflow.deployment_settings.deployment_method
        return {method.name.lower().replace("_", "-") for method in methods}

    def conda_folder(self) -> Path:
        return Path(self._workflow.deployment_settings.conda_prefix or ".snakemake/conda")

    def apptainer_settings(self) -> tuple[Path, str]:
        """Return the folder for Apptainer's files, and `--apptainer-args`."""
        settings = self._workflow.deployment_settings
        return Path(settings.apptainer_prefix or ".snakemake/singularity"), settings.apptainer_args

    def overridden_resources(self, rule: str) -> dict[str, Any]:
        """Return what `--set-resources` gives a rule."""
        by_rule = self._workflow.resource_settings._parsed_overwrite_resources
        return dict(by_rule.get(self.rule_name(rule), {}))

    def resource_values(self, rule: str, names: Iterable[str] = ()) -> dict[str, Any]:
        """Evaluate these, or all, of a rule's overridden and default resources, with no input."""
        defaults = self._workflow.resource_settings._parsed_default_resources or {}
        given = {**defaults, **self.overridden_resources(rule)}
        context = {"attempt": 1, "threads": 1, "rulename": rule, "async_run": None}
        context["input"] = SimpleNamespace(size_mb=0)
        return {n: given[n].evaluate(None, **context).value for n in names or given if n in given}

    def limit_resource(self, name: str, amount: int) -> None:
        """Set a global limit, unless the user has. `--resources` would replace a profile's."""
        if name not in self._workflow.global_resources:
            self._workflow.register_resource(name, amount)

    def add_handlers(self, **handlers: Callable[[], None]) -> None:
        """Run these before the workflow's own `onstart`, `onsuccess` and `onerror`."""

        def both(ours: Callable[[], None], theirs: Callable[[Any], None], log: Any) -> None:
            ours()
            theirs(log)

        for name, ours in handlers.items():
            theirs = getattr(self._workflow, f"_on{name}")
            setattr(self._workflow, f"_on{name}", partial(both, ours, theirs))

    # Snakemake knows the following only once it builds the DAG.

    def is_executing(self) -> bool:
        """Check that jobs will run: this is no dry run, no `--touch` and no listing."""
        workflow = self._workflow
        return workflow.executor_plugin is not None and not (workflow.dryrun or workflow.touch)

    def is_remote(self) -> bool:
        return self._workflow.non_local_exec

    def forces_jobs(self) -> bool:
        return bool(self._workflow.dag_settings.forceall or self._workflow.dag_settings.forcerun)

    def forces_measuring(self) -> bool:
        settings = self._workflow.dag_settings
        return settings.forceall or any("measure" in str(each) for each in settings.forcerun)

    # And these only from `onstart` on.

    def due_jobs(self) -> list[DagJob]:
        self._jobs = {
            job: DagJob(job.name, job.wildcards, tuple(map(str, job.output)), job.is_local)
            for job in self._workflow.dag.needrun_jobs()
        }
        return list(self._jobs.values())

    def running_jobs(self) -> set[DagJob]:
        """Return those of `due_jobs` that run, or wait in Slurm's queue. Any thread may ask."""
        return self._known(set(self._workflow.scheduler.running))

    def ended_jobs(self) -> set[DagJob]:
        """Return those of `due_jobs` that have succeeded, or failed with no retry left."""
        scheduler = self._workflow.scheduler
        if len(self._ended) != scheduler.finished_jobs + len(scheduler.failed):
            self._ended = self._known([*set(scheduler.failed), *self._workflow.dag.finished_jobs])
        return self._ended

    def has_jobs_left(self) -> bool:
        return bool(self._workflow.scheduler.running or self._workflow.scheduler.open_jobs)

    def stop_polling(self) -> None:
        """The rate limiter has all waiting jobs weighed again each second, beside a measurement."""
        self._workflow.scheduler.job_rate_limiter = None

    def slurm_executor(self) -> SlurmExecutor:
        return SlurmExecutor(self._workflow)

    def follow_generic_jobs(
        self,
        exports: str,
        on_submission: Callable[[str | None], None],
        on_end: Callable[[DagJob | None, str | None, bool], bool],
    ) -> None:
        """Start each script of the cluster-generic plugin with `exports`, and follow its jobs.

        `on_end` gets the job, its id and whether it was submitted, and says if it may have passed.
        """
        plugin = self._workflow.scheduler._executor
        declare, submitted = plugin.get_envvar_declarations, plugin.report_job_submission
        succeeded, failed = plugin.report_job_success, plugin.report_job_error

        def submit(info: Any) -> None:
            on_submission(info.external_jobid)
            submitted(info)

        def end(report: Callable[..., None], info: Any, msg: str | None = None) -> None:
            passed = on_end(self._jobs.get(info.job), info.external_jobid, msg is None)
            report(info) if passed and msg is None else failed(info, msg)

        plugin.get_envvar_declarations = lambda: f"{exports} && {declare()}"
        plugin.report_job_submission = submit
        plugin.report_job_success = partial(end, succeeded)
        plugin.report_job_error = partial(end, failed)
        # A killed run's jobs have been cancelled, and the plugin would wait for them again.
        self._workflow.dag.incomplete_external_jobid = lambda job: None

    def _known(self, jobs: Iterable[Any]) -> set[DagJob]:
        return {self._jobs[job] for job in jobs if job in self._jobs}


def _parsed_flags() -> dict[str, Any]:
    """Find the flags on the stack, since Snakemake reads a Snakefile before it passes them on."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not snakemake.cli.args_to_api.__code__:
        frame = frame.f_back
    return vars(frame.f_locals["args"]) if frame else {}
