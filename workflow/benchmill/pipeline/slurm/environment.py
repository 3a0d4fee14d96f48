"""Keep Slurm's commands working through what Snakemake's plugins do to the environment."""

import os
import shutil
from pathlib import Path

from benchmill.machine import slurm
from benchmill.results.files import write_text
from benchmill.runner.client import SERVER

_CONF, _COMMANDS = "BENCHMILL_SLURM_CONF", "BENCHMILL_SLURM_COMMANDS"
_WRAPPER = f'#!/bin/sh\nSLURM_CONF="${_CONF}" exec "${_COMMANDS}/${{0##*/}}" "$@"\n'


def prepare_login_process() -> None:
    """Let the plugin's squeue see all the run's jobs, since it takes an absent one as running."""
    # Inside an allocation the plugin would drop these itself, and SLURM_CONF with them.
    dropped = (*slurm.FILTER_PREFIXES, *(["SLURM_"] if slurm.own_job() else []), _CONF, SERVER)
    for name in [name for name in os.environ if name.startswith(dropped) and name != "SLURM_CONF"]:
        del os.environ[name]
    os.environ["SQUEUE_ALL"] = "1"  # Or jobs in a hidden partition are left out.


def write_wrappers(folder: Path) -> None:
    """Write the commands that the plugins call on a node, each of which restores SLURM_CONF."""
    for name in ("srun", "scontrol"):
        write_text(folder / name, _WRAPPER)
        (folder / name).chmod(0o755)


def keep_config_on_node(wrappers: Path) -> None:
    """A job's first Snakemake drops SLURM_CONF before it starts srun, or the second Snakemake."""
    if saved := os.environ.get(_CONF):
        os.environ.setdefault("SLURM_CONF", saved)
    elif (conf := os.environ.get("SLURM_CONF")) and (srun := shutil.which("srun")):
        os.environ[_CONF], os.environ[_COMMANDS] = conf, str(Path(srun).parent)
        os.environ["PATH"] = f"{wrappers.absolute()}{os.pathsep}{os.environ['PATH']}"
