"""What the user asked of Snakemake: which config, whether jobs will run, and where."""

import os
import re
from pathlib import Path
from typing import Any

from benchmill.config import ConfigError, load_mapping, load_suite, parse_overrides
from benchmill.pipeline.compat import Snakemake
from benchmill.pipeline.generic.commands import SchedulerCommands
from benchmill.pipeline.generic.scheduler import Scheduler
from benchmill.pipeline.resources import default_profile, find_config, workflow_folder
from benchmill.planning.site import Site
from benchmill.results.files import is_full
from benchmill.spec.target import Suite
from benchmill.spec.text import print_note

# The key that names the config file, or a shipped config, for a module or Snakemake's API.
CONFIG_KEY = "config_file"
_PLACED_RULES = ("measure", "measure_nodes", "engine")
_UNSUPPORTED_FLAGS = {
    "slurm_array_jobs": "an array's jobs share one request and one comment, and ours each need "
    "their own",
    "no_hooks": "benchmill's `onstart` writes the files that its jobs read",
}
_EXECUTORS = (None, "local", "slurm", "cluster-generic", "dryrun", "touch")
_PROFILE_FLAGS = ("keep_going", "nolock", "ignore_incomplete")


def check(snakemake: Snakemake) -> None:
    """Refuse the flags, and the working folder, with which a run would go wrong."""
    snakemake.keep_secrets_from_log()
    if (executor := snakemake.flags.get("executor")) not in _EXECUTORS:
        raise ConfigError(f"--executor must be local, slurm or cluster-generic, not {executor}")
    # Snakemake keeps its records in the working folder, and ends in a traceback if it cannot.
    records = Path(".snakemake")
    writable = os.access(records if records.exists() else ".", os.W_OK)
    if (not writable or is_full(records)) and not snakemake.flags.get("lint"):
        problem = "is on a full disk" if writable else "cannot be written to"
        raise ConfigError(
            f"the working folder {Path.cwd()} {problem}, and Snakemake keeps its records there; "
            "run from another folder, or give one with --directory"
        )
    if not snakemake.runs_jobs:
        return
    for name, reason in _UNSUPPORTED_FLAGS.items():
        # An unset flag of a plugin is a sentinel object.
        if (value := snakemake.flags[name]) and isinstance(value, str | bool):
            raise ConfigError(f"--{name.replace('_', '-')} cannot be used: {reason}")
    if not (snakemake.is_module or all(snakemake.flags[name] for name in _PROFILE_FLAGS)):
        print_note(
            "benchmill's profile is not in effect, so a failed target may stop the others, "
            f"and a killed run may need --unlock; add --profile {default_profile()}"
        )


def deployment_of(snakemake: Snakemake, suite: Suite) -> str | None:
    """Return the one value of `--sdm` that benchmill's jobs follow, and refuse any other."""
    methods, named = snakemake.deployment_methods(), suite.config.get("container")
    if named and "apptainer" not in methods and snakemake.runs_jobs is not False:
        raise ConfigError(
            f"jobs would run outside the container {named}; add --sdm apptainer, or set "
            "container=null"
        )
    if snakemake.is_module:  # A larger workflow may want the others for its own rules.
        ours = methods & {"apptainer" if named else "conda"}
        for other in sorted(methods - ours):
            print_note(f"--sdm {other} does not apply to benchmill's jobs")
        return min(ours, default=None)
    if others := methods - {"conda", "apptainer"}:
        raise ConfigError(
            f"--sdm {min(others)} cannot be used: benchmill's jobs would run outside it. Start "
            "benchmill in that environment, or use --sdm conda or --sdm apptainer"
        )
    if len(methods) > 1:
        raise ConfigError("--sdm conda cannot be used with apptainer: jobs run in one or the other")
    return min(methods, default=None)


def site_of(snakemake: Snakemake, suite: Suite) -> Site | None:
    """Under Slurm, read where to submit from the rule `measure` and the plugin's flags."""
    if snakemake.flags.get("executor") != "slurm":
        return None
    _prepare_for_queue(snakemake, suite)
    for rule in _PLACED_RULES:
        if "slurm_extra" in snakemake.overridden_resources(rule):
            raise ConfigError(
                f"{rule}:slurm_extra would drop the options that keep other jobs off the node; "
                "give slurm_extra in --default-resources, and it is added to them"
            )
    values = snakemake.resource_values("measure", Site.model_fields)
    for name in ("qos", "reservation"):
        if isinstance(flag := snakemake.flags[f"slurm_{name}"], str):
            values[name] = flag
    return Site.of(values)


def scheduler_of(snakemake: Snakemake, suite: Suite) -> Scheduler | None:
    """With the cluster-generic executor, read its commands and the resources of `measure`."""
    if (flags := snakemake.flags).get("executor") != "cluster-generic":
        return None
    _prepare_for_queue(snakemake, suite)
    given = (flags[f"cluster_generic_{name}_cmd"] for name in ("submit", "status", "cancel"))
    submit, status, cancel = (each if isinstance(each, str) else "" for each in given)
    if not submit:
        raise ConfigError(
            "--executor cluster-generic needs --cluster-generic-submit-cmd; the profiles pbs, lsf "
            "and grid-engine have one"
        )
    commands = SchedulerCommands(submit, status, cancel, flags["latency_wait"])
    return Scheduler(commands, suite, snakemake.resource_values("measure"))


def _prepare_for_queue(snakemake: Snakemake, suite: Suite) -> None:
    for path in (Path.cwd(), suite.folder, workflow_folder()):
        if match := re.search(r"""['"\\\n]""", str(path)):
            raise ConfigError(f"Snakemake cannot pass {path} to a job, as it holds {match[0]!r}")
    if served := [target.name for target in suite.selected if target.settings.remote]:
        raise ConfigError(
            f"{served[0]} measures a server, which a cluster's jobs would all load at once; "
            "run it without a scheduler, or leave it out with `only`"
        )
    snakemake.keep_config_from_nodes()


def suite_of(snakemake: Snakemake) -> Suite:
    """Load the config that was given to the `snakemake` command, to its API, or to a module."""
    if snakemake.is_module:
        config = dict(snakemake.module_config)
        if CONFIG_KEY in config:
            suite = load_suite(find_config(config.pop(CONFIG_KEY)), config)
        else:
            suite = load_mapping(config, Path.cwd(), {})
        # Snakemake leaves an absolute path alone, so the module's `prefix` is applied once, here.
        results = snakemake.with_module_prefix(suite.results).absolute()
        return suite.model_copy(update={"results": results})

    # The file is read again, since Snakemake's merged config has no line numbers or duplicate keys.
    files = snakemake.config_files()
    overrides: dict[str, Any]
    if snakemake.flags:
        overrides = parse_overrides(snakemake.config_pairs())
        files += [Path(overrides.pop(CONFIG_KEY).value)] if CONFIG_KEY in overrides else []
    else:
        overrides = snakemake.config_values()
        files += [find_config(overrides.pop(CONFIG_KEY))] if CONFIG_KEY in overrides else []
        if not files and overrides.keys() & {"benchmarks", "superbench"}:
            return load_mapping(overrides, Path.cwd(), {})
    require_one_config(len(files))
    path = files[0] if files else find_config("demo")
    inside = path.absolute().is_relative_to(Path.cwd())
    return load_suite(path.absolute().relative_to(Path.cwd()) if inside else path, overrides)


def require_one_config(count: int) -> None:
    if count > 1:
        raise ConfigError(f"give one config file, not {count}; `x-` keys and anchors share parts")
