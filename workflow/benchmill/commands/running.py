"""Commands that plan and run a config."""

import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from benchmill.commands import ConfigOrModel, Csv, Data, Pairs
from benchmill.config import ConfigError, exit_on_bad_input, parse_overrides
from benchmill.results.csvfile import ResultsError, print_csv
from benchmill.results.rows import PLAN_COLUMNS, plan_columns
from benchmill.spec.text import printable

commands = typer.Typer()

_DRY_RUN = {"-n", "--dry-run", "--dryrun"}


@commands.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run(
    context: typer.Context,
    config: ConfigOrModel,
    pairs: Pairs = None,
    data: Data = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Show Snakemake's log in place of the progress bar.")
    ] = False,
) -> None:
    """Measure a config's targets, or the runtimes on one model, and write the report.

    Further flags go to Snakemake. A second run measures only the targets that failed, are missing
    or have changed. For a model, --set also takes the keys of a benchmark and of a model.

    \b
    Examples:
      benchmill run demo                           # a first run, on any machine
      benchmill run model.onnx                     # a quick matrix, with no YAML
      benchmill run bert-base --set seq_len=64     # or hf:ID, timm:NAME, file.py:build
      benchmill run my.yaml -n                     # list the jobs, and run none
      benchmill run a100 --set only=resnet50       # only targets with this name
      benchmill run my.yaml --set fresh=true       # measure everything again
      benchmill run a100 --set device=cpu --set smoke=true  # try it, tiny
      benchmill run a100 --profile profiles/slurm  # on a Slurm cluster
    """
    from benchmill.config.quick import require_data_used, with_data
    from benchmill.deploy.quick import load_argument, require_loadable, save_config
    from benchmill.pipeline.launch import launch
    from benchmill.planning.ownership import require_own_folder
    from benchmill.runner import forkserver

    flags, more_pairs = _take_config_pairs(context.args)
    with ExitStack() as stack:
        with exit_on_bad_input():
            overrides = with_data(parse_overrides([*(pairs or []), *more_pairs]), data)
            suite, model, native = load_argument(config, overrides)
            require_data_used(suite, data)
            if model and native and _DRY_RUN.isdisjoint(flags):
                require_own_folder(suite)
                # Loading the model and the run then share one import of torch.
                stack.enter_context(forkserver.serving(suite.selected[0].settings.threads))
                require_loadable(suite, model)
                print(f"The config of this run is {save_config(native)}; edit it to measure more.")
        ending = launch(suite, flags, verbose)
    if model and ending.results:
        from benchmill.deploy.recommend import show_fastest

        show_fastest(ending.results)
    raise typer.Exit(ending.exit_code)


@commands.command()
def plan(
    config: ConfigOrModel,
    pairs: Pairs = None,
    csv: Csv = False,
    fit: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Predict each training target's peak memory, and the largest batch that fits on "
            "a device of this size, such as 24GiB. It needs no GPU and no weights.",
        ),
    ] = None,
) -> None:
    """List a config's targets and estimate how long a run takes. It measures nothing."""
    from benchmill.deploy.fit import parse_size, predict_fits
    from benchmill.deploy.quick import load_argument
    from benchmill.planning.bounds import describe_bound
    from benchmill.planning.estimate import describe_estimate, describe_shortages
    from benchmill.report.fit import show_fits
    from benchmill.report.terminal import console, say
    from benchmill.table.measurements import chosen_settings, pluralize
    from benchmill.table.words import setting_text

    with exit_on_bad_input():
        size = None if fit is None else parse_size(fit)
        suite = load_argument(config, parse_overrides(pairs or [])).suite
    for note in suite.notes:
        print(f"note: {printable(note)}", file=sys.stderr)
    selected = suite.selected
    records = [plan_columns(target) for target in selected]
    for note in describe_shortages(selected):
        print(f"note: {note}", file=sys.stderr)
    out = console()
    for record in () if csv else records:
        chosen = chosen_settings(record["task"], record["params"])
        words = (setting_text(key, value) for key, value in chosen.items())
        say(out, "  ".join([record["target"], *words]))
    if size:
        with exit_on_bad_input():
            fits = list(predict_fits(suite, size))
        show_fits(fits, csv)
        raise typer.Exit(int(any(each.failed for each in fits)))
    if csv:
        print_csv(PLAN_COLUMNS, records)
        return
    bound = describe_bound(selected, fleet=suite.fleet is not None)
    say(out, f"{pluralize(len(records), 'target')}: {bound}")
    with exit_on_bad_input():
        say(out, describe_estimate(suite))


@commands.command()
def status(
    results: Annotated[Path, typer.Argument(help="A run's folder, or its results.csv.")],
) -> None:
    """Count the targets that are done, running, failed and left, during a run or after it."""
    from benchmill.planning.bounds import format_duration
    from benchmill.planning.progress import STAGES, progress_of
    from benchmill.report.terminal import console, say

    with exit_on_bad_input():
        try:
            progress = progress_of(results)
        except (ResultsError, OSError) as error:
            raise ConfigError(str(error)) from None
    for item in (*progress.building, *progress.targets):
        where = f"{item.name} on {item.node}" if item.node else item.name
        if item.stage == "running":
            since = item.started and f"for {format_duration(time.time() - item.started)}"
            say(console(), f"running: {where}, {since or item.reason}")
        elif item.stage == "failed":
            print(printable(f"failed: {where}: {item.reason}"))
    counts = Counter(item.stage for item in progress.targets)
    print(", ".join(f"{counts[stage]} {stage}" for stage in STAGES))
    if progress.live:
        print("The run is going on." if progress.targets else "The run is starting.")
    elif progress.orphans:
        print(
            f"The run was killed, but {progress.orphans} of its Slurm jobs are still in the queue."
        )
    elif jobs := ", ".join(progress.left_jobs):
        print(printable(f"The run was killed, and its jobs {jobs} may still be in the queue."))
    elif not progress.targets:
        print("Nothing has run: the run was stopped before its first job.")
    elif counts["left"] or counts["failed"]:
        print("Nothing is running. The same command as before measures what is failed or left.")
    elif not progress.gathered:
        print("The results were not gathered. Run the same command again; it measures nothing.")
    raise typer.Exit(int(counts["failed"] > 0))


@commands.command()
def clean(
    results: Annotated[
        Path, typer.Argument(help="The folder of all results, or that of one run.")
    ] = Path("results"),
    dry_run: Annotated[
        bool, typer.Option("--dry-run", "-n", help="Only say how much would be freed.")
    ] = False,
) -> None:
    """Free the cache of weights, graphs and engines. Results stay, and are not measured again."""
    from benchmill.planning import cache

    with exit_on_bad_input():
        folder = cache.find_cache(results)
        freed = cache.clean(folder, dry_run)
    print(f"{'Would free' if dry_run else 'Freed'} {freed / 1e6:,.1f} MB in {folder}")


@commands.command()
def doctor() -> None:
    """Say what this machine can run, and why not."""
    from benchmill.doctor import examine
    from benchmill.report.terminal import console, say

    out, findings = console(), list(examine())
    width = max(len(finding.subject) for finding in findings)
    for finding in findings:
        start = f"{finding.subject:{width}}  {finding.verdict:7}  "
        say(out, start + finding.detail, "red" * (finding.verdict == "problem"), hang=len(start))
    raise typer.Exit(int(any(finding.verdict == "problem" for finding in findings)))


def _take_config_pairs(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Separate the pairs of Snakemake's --config, which mean the same as those of --set."""
    flags: list[str] = []
    pairs: list[str] = []
    taking = False
    for argument in arguments:
        if argument.startswith("--config="):
            argument, taking = argument.removeprefix("--config="), True
        elif argument.startswith("-"):
            taking = argument in ("--config", "-C")
            if taking:
                continue
        (pairs if taking else flags).append(argument)
    return flags, pairs
