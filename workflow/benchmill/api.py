"""The public functions, which `benchmill` exports."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path

import pandas as pd

from benchmill.config import ConfigError, load_mapping, load_suite
from benchmill.pipeline.resources import find_config
from benchmill.results.csvfile import ResultsError
from benchmill.results.rows import COLUMNS, PLAN_COLUMNS, plan_columns
from benchmill.spec.target import Suite
from benchmill.table.sources import load_rows
from benchmill.table.varied import varied_settings

__all__ = ["ConfigError", "ResultsError", "load_results", "plan", "run"]

Config = str | Path | Mapping[str, object]
"""A config file, the name of a shipped config, or a whole config as a dict."""


def plan(config: Config, overrides: Mapping[str, object] | None = None) -> pd.DataFrame:
    """List a config's targets, one per row, and run nothing.

    `config` is a file, the name of a shipped config, or a dict whose paths are relative to the
    working folder. `overrides` sets top-level keys, as `--set` does. Raises `ConfigError` for a
    bad config.
    """
    targets = _load(config, overrides).selected
    return pd.DataFrame([plan_columns(target) for target in targets], columns=PLAN_COLUMNS)


def run(
    config: Config,
    overrides: Mapping[str, object] | None = None,
    *,
    flags: Sequence[str] = (),
    verbose: bool = False,
) -> pd.DataFrame:
    """Run a config as `benchmill run` does, and return its results as `load_results` does.

    `config` and `overrides` are as for `plan`, and `flags` go to Snakemake. A target that fails
    raises nothing: its row has the status and the reason. Raises `ConfigError` for a config that
    cannot run here, and `ResultsError` if the run ends without results.
    """
    from benchmill.pipeline.launch import launch_apart

    ending = launch_apart(_load(config, overrides), flags, verbose)
    if ending.refusal:
        raise ConfigError(ending.refusal)
    if ending.results is None:
        raise ResultsError(f"the run gathered no results, and exited with {ending.exit_code}")
    return load_results(ending.results)


def load_results(results: str | Path | Iterable[str | Path]) -> pd.DataFrame:
    """Read a run's folder or a results.csv, or a list of them. Raises `ResultsError` for others.

    The columns are those of results.csv, and then one for each key of `params` that varies among
    a task's rows. For a list, the column `run` holds the path that each row came from.
    """
    is_one = isinstance(results, str | PathLike)
    paths = [results] if isinstance(results, str | PathLike) else list(results)
    if not paths:
        raise ResultsError("the list of results is empty")
    rows = [(str(path), row) for path in paths for row in load_rows(Path(path))]
    types = dict.fromkeys(("value", "ci_low", "ci_high"), "float64")
    types |= dict.fromkeys(("batch_size", "ranks", "repeats"), "Int64")
    table = pd.DataFrame([row.model_dump(mode="json") for _, row in rows], columns=COLUMNS)
    varied = varied_settings((row for _, row in rows), "task", fill=True)
    settings = pd.DataFrame([varied(row) for _, row in rows], dtype=object).convert_dtypes()
    table = table.astype(types).join(settings)
    return table if is_one else table.assign(run=[path for path, _ in rows])


def _load(config: Config, overrides: Mapping[str, object] | None) -> Suite:
    if isinstance(config, Mapping):
        return load_mapping(config, Path.cwd(), overrides or {})
    return load_suite(find_config(config), overrides or {})
