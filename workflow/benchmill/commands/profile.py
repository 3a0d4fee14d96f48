"""The command that shows a target's time and error by layer."""

import signal
import sys
from typing import Annotated

import typer

from benchmill.commands import Csv
from benchmill.commands.results import Results
from benchmill.results.csvfile import ResultsError
from benchmill.results.profile import TRACE_FILE
from benchmill.results.status import TargetError
from benchmill.spec.text import printable
from benchmill.table.sources import load_source

commands = typer.Typer()


@commands.command()
def profile(
    results: Results,
    target: Annotated[str, typer.Argument(help="Any part of a name that only one target has.")],
    csv: Csv = False,
) -> None:
    """Run a target again, and show its time by layer.

    For inference it adds each layer's error against fp32, and for training a trace for Perfetto.
    """
    from benchmill.deploy.profile import job_of, profile_job
    from benchmill.report.layers import show_profile

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        job = job_of(load_source(results), target)
        found = profile_job(job)
    except (ResultsError, TargetError, OSError) as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        raise typer.Exit(1 if isinstance(error, TargetError) else 2) from None
    show_profile(job.target.name, found, csv, job.folder / TRACE_FILE)
