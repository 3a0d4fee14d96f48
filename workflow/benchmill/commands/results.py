"""Commands that work on saved results. Each imports its analysis late, to keep the others quick."""

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from benchmill.commands import Csv, bounds
from benchmill.results.csvfile import RESULTS_FILE, ResultsError, collector_paused
from benchmill.spec.text import printable

commands = typer.Typer()


class FailOn(StrEnum):
    SLOWER = "slower"
    INCONCLUSIVE = "inconclusive"


def _share(given: str | float) -> float:
    text = str(given)
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1:
        raise typer.BadParameter(f"{text} is not a share below 1; write it like 5% or 0.05")
    return value


Results = Annotated[Path, typer.Argument(help="A run's folder, or its results.csv.")]
Several = Annotated[
    list[Path], typer.Argument(help="One or more run folders or results.csv files.")
]
FailOnOption = Annotated[
    FailOn, typer.Option(help="The verdict that exits 1. `inconclusive` includes `slower`.")
]
_MARGIN_HELP = "Ignore differences in speed up to this share, as 5% or 0.05."
Margin = Annotated[float, typer.Option(parser=_share, metavar="SHARE", help=_MARGIN_HELP)]


@commands.command()
def report(
    results: Several,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="Folder for the report. Defaults to the run's folder, or to the current one "
            "for several runs.",
        ),
    ] = None,
) -> None:
    """Write report.html and report.md for one run, or for several side by side."""
    from benchmill.planning.ownership import foreign_reports
    from benchmill.report.pages import write_pages
    from benchmill.table.sources import load_sources

    with exit_on_bad_results():
        sources = load_sources(results)
        folder = output or (sources[0].file.parent if len(sources) == 1 else Path())
        owner = (folder / RESULTS_FILE).resolve()
        if not output and owner.exists() and [s.file.resolve() for s in sources] != [owner]:
            raise ResultsError(
                f"this would replace the report of {owner}; name a folder with --output"
            )
        try:
            if foreign := foreign_reports(folder):
                raise ResultsError(
                    f"benchmill did not write {foreign[0]}, and the report would replace it; move "
                    "it, or name another folder with --output"
                )
            warn(warning for source in sources for warning in source.warnings)
            write_pages(sources, folder)
        except OSError as error:
            raise ResultsError(f"cannot write the report to {folder}: {error.strerror}") from None
        del sources  # Free the rows before the garbage collector resumes and scans them.
    print(f"Report: {folder / 'report.html'}")


@commands.command()
def recommend(
    context: typer.Context,
    results: Results,
    rate: bounds.Rate = None,
    price: bounds.Price = None,
    max_latency: bounds.MaxLatency = None,
    max_ttft: bounds.MaxTtft = None,
    max_tpot: bounds.MaxTpot = None,
    max_memory: bounds.MaxMemory = None,
    max_error: bounds.MaxError = None,
    max_top1_loss: bounds.MaxTop1Loss = None,
    min_cosine: bounds.MinCosine = None,
    min_neighbor_recall: bounds.MinNeighborRecall = None,
    max_kl: bounds.MaxKl = None,
    max_gradient_error: bounds.MaxGradientError = None,
    csv: Csv = False,
) -> None:
    """Name each model's fastest settings within your bounds, with replicas and cost."""
    from benchmill.deploy.recommend import advice_for, is_answered, show_advice, write_advice
    from benchmill.table.bounds import Bounds
    from benchmill.table.sizing import Demand
    from benchmill.table.sources import load_source

    limits, demand = Bounds.of_options(context.params), Demand(rate, price)
    with exit_on_bad_results():
        source = load_source(results)
        advice = advice_for(source, limits, demand)
    if csv:
        write_advice(advice, demand)
    else:
        show_advice(advice, source, demand)
    raise typer.Exit(int(not all(is_answered(one, demand) for one in advice)))


@commands.command()
def compare(
    base: Annotated[Path, typer.Argument(help="The earlier run's folder, or its results.csv.")],
    new: Annotated[Path, typer.Argument(help="The later run's folder, or its results.csv.")],
    margin: Margin = 0.05,
    fail_on: FailOnOption = FailOn.SLOWER,
    csv: Csv = False,
) -> None:
    """Compare two runs. Exits 1 if a target got slower, now fails or is missing."""
    from benchmill.regress import compare as analysis
    from benchmill.report.comparison import show_comparison
    from benchmill.table.sources import load_source

    with exit_on_bad_results():
        comparison = analysis.compare(load_source(base), load_source(new), margin)
    warn(comparison.warnings)
    show_comparison(comparison, margin, csv)
    raise typer.Exit(int(comparison.fails(strict=fail_on == FailOn.INCONCLUSIVE)))


@commands.command()
def trend(
    results: Annotated[
        list[Path],
        typer.Argument(help="Run folders, each with its history/, or CSVs, or a history/ folder."),
    ],
    margin: Margin = 0.05,
    csv: Csv = False,
) -> None:
    """Show each headline metric over time, and name the runs at which its level changed."""
    from benchmill.regress import trend as analysis
    from benchmill.report.history import show_trend

    with exit_on_bad_results():
        found = analysis.trend(analysis.load_runs(results), margin)
        warn(found.warnings)
        if not found.series:
            raise ResultsError("no run has a valid speed to follow; smoke rows are left out")
    show_trend(found, csv)


@contextmanager
def exit_on_bad_results() -> Iterator[None]:
    try:
        with collector_paused():
            yield
    except ResultsError as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        raise typer.Exit(2) from None


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
