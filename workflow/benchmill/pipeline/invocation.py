"""What the user asked of Snakemake: which config, whether jobs will run, and where."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmill.config import ConfigError, load_mapping, load_suite, parse_overrides
from benchmill.pipeline.compat import Snakemake, runs_jobs
from benchmill.pipeline.resources import CONFIG_KEY, default_profile, find_config
from benchmill.plan.site import Site
from benchmill.spec.target import Suite

_PLACED_RULES = ("measure", "measure_nodes", "engine")
_UNSUPPORTED_FLAGS = {
    "slurm_array_jobs": "an array's jobs share one request and one comment, and ours each need "
    "their own",
    "no_hooks": "benchmill's `onstart` writes the files that its jobs read",
}
_PROFILE_FLAGS = ("keep_going", "nolock", "ignore_incomplete")


@dataclass(frozen=True)
class Invocation:
    runs: bool | None
    """Whether jobs will really run. Snakemake's Python API says so only later, and gives None."""
    site: Site | None
    """Where to submit jobs. It is None unless the executor is Slurm."""
    conda: Path | None
    """With `--sdm conda`, the folder for environments."""
    creates_environment: bool
    lints: bool
    deletes_outputs: bool
    is_dry_run: bool

    @classmethod
    def of(cls, snakemake: Snakemake) -> "Invocation":
        snakemake.keep_secrets_from_log()
        flags = snakemake.flags
        executor = flags.get("executor") or "local"
        if executor not in ("local", "slurm", "dryrun", "touch"):
            raise ConfigError(f"benchmill runs on this machine or under Slurm, not with {executor}")
        # A larger workflow may want them for its own rules.
        if not snakemake.is_module and (others := snakemake.deployment_methods() - {"conda"}):
            raise ConfigError(
                f"--sdm {min(others)} cannot be used: benchmill's jobs would run outside it. Start "
                "benchmill in that environment, or use --sdm conda"
            )
        runs = runs_jobs(flags) if flags else None
        if runs:
            _check_flags(snakemake)
        return cls(
            runs=runs,
            site=_site(snakemake) if executor == "slurm" else None,
            conda=snakemake.conda_folder(),
            creates_environment=runs is not False or bool(flags["conda_create_envs_only"]),
            lints=bool(flags.get("lint")),
            deletes_outputs=bool(flags.get("delete_all_output")) and not flags["dryrun"],
            is_dry_run=bool(flags.get("dryrun")),
        )


def _check_flags(snakemake: Snakemake) -> None:
    for name, reason in _UNSUPPORTED_FLAGS.items():
        # An unset flag of a plugin is a sentinel object.
        if (value := snakemake.flags[name]) and isinstance(value, str | bool):
            raise ConfigError(f"--{name.replace('_', '-')} cannot be used: {reason}")
    if not (snakemake.is_module or all(snakemake.flags[name] for name in _PROFILE_FLAGS)):
        print(
            "note: benchmill's profile is not in effect, so a failed target may stop the others, "
            f"and a killed run may need --unlock; add --profile {default_profile()}",
            file=sys.stderr,
        )


def _site(snakemake: Snakemake) -> Site:
    """Read the site from the resources of the rule `measure`, and the plugin's flags."""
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


def require_plain_paths(*paths: Path) -> None:
    for path in paths:
        if match := re.search(r"""['"\\\n]""", str(path)):
            raise ConfigError(f"Snakemake cannot pass {path} to Slurm, as it holds {match[0]!r}")
