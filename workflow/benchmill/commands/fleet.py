"""`benchmill fleet`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from benchmill.commands import Csv, HostList
from benchmill.commands.results import Margin, Several, exit_on_bad_results, warn
from benchmill.results.csvfile import ResultsError
from benchmill.spec.text import printable

commands = typer.Typer()


@commands.command()
def fleet(
    results: Several,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="RESULTS", help="Also compare each device with this earlier run."),
    ] = None,
    pass_marks: Annotated[
        str | None,
        typer.Option(
            metavar="CONFIG",
            help="Take `pass_marks` from this file or shipped config, in place of the run's own.",
        ),
    ] = None,
    margin: Margin = 0.05,
    hostlist: HostList = False,
    verdicts: Annotated[
        bool, typer.Option("--verdicts", help="Print CSV with a row for each node.")
    ] = False,
    csv: Csv = False,
) -> None:
    """Find slow, failing or missing nodes and GPUs. Exits 1 if a node fails or is untested."""
    from benchmill.accept.expected import Expected, retest_command
    from benchmill.accept.fleet import MIN_PEERS, inspect
    from benchmill.accept.runs import aligned
    from benchmill.accept.verdicts import host_list, untested_list
    from benchmill.config import exit_on_bad_input
    from benchmill.config.pass_marks import read_pass_marks
    from benchmill.pipeline.resources import find_config
    from benchmill.report.verdicts import show_inspection, write_verdicts
    from benchmill.table.sources import load_source, load_sources

    with exit_on_bad_input(), exit_on_bad_results():
        marks = read_pass_marks(find_config(pass_marks)) if pass_marks else None
        sources = load_sources(results)
        warn(warning for source in sources for warning in source.warnings)
        measurements, earlier = aligned(sources, load_source(baseline) if baseline else None, warn)
        expected = Expected.of(sources, marks)
        inspection = inspect(measurements, margin, earlier, expected)
        warn(inspection.warnings)
        if not inspection.judged:
            unjudged = (
                f"no speed was judged: that takes real results from {MIN_PEERS} devices"
                " of one model, or --baseline, or a floor"
            )
            if not (inspection.findings or inspection.checked):
                raise ResultsError(unjudged)
            warn([unjudged])
    if hostlist:
        print(host_list(inspection.verdicts))
    elif verdicts:
        write_verdicts(inspection.verdicts, separator="; ")
    else:
        show_inspection(inspection, measurements, csv)
    if untested := untested_list(inspection.verdicts):
        # Unwrapped, so that it can be pasted.
        advice = f"To test the untested nodes:\n  {printable(retest_command(sources, untested))}"
        print(advice, file=sys.stderr if hostlist or verdicts or csv else sys.stdout)
    raise typer.Exit(int(bool(inspection.findings)))
