"""Commands that end in a package to deploy."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from benchmill.commands.results import Results
from benchmill.config import ConfigError, exit_on_bad_input
from benchmill.results.csvfile import ResultsError
from benchmill.results.status import TargetError
from benchmill.table.sources import load_source

commands = typer.Typer()

Output = Annotated[
    Path,
    typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder for the package."),
]


@commands.command()
def export(
    results: Results,
    target: Annotated[
        str, typer.Argument(help="A target's name, or any part of it that no other target has.")
    ],
    output: Output,
) -> None:
    """Write a measured target as a package that runs without benchmill, and check it.

    \b
    Example:
      benchmill export results/mine onnxruntime-int8 --output shipped
    """
    from benchmill.deploy.export import package
    from benchmill.deploy.export.terminal import show_package

    with exit_on_failure():
        source = load_source(results)
        manifest = package.export(source, package.find_exportable(source, target), output)
    show_package(manifest, output)


@contextmanager
def exit_on_failure() -> Iterator[None]:
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that nothing is left half made.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    with exit_on_bad_input():
        try:
            yield
        except ResultsError as error:
            raise ConfigError(str(error)) from None
        except BrokenPipeError:
            raise
        except (TargetError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            raise typer.Exit(1) from None
