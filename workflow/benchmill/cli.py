"""The `benchmill` command. It exits 0 when all is well, 1 for a failure, and 2 for bad input."""

import io
import os
import signal
import sys
from importlib import metadata
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from benchmill.runner.startup import importing

with importing():
    from benchmill.commands import (
        ab,
        configs,
        fleet,
        profile,
        results,
        rules,
        running,
        selftest,
        shipping,
        tune,
    )  # fmt: skip


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Exit as other tools do when a reader such as `head` has left, since 1 means a finding."""
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            os._exit(128 + signal.SIGPIPE)  # A normal exit would try to flush again.


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # The boxed help writes a flag as `--csv <bool>`.
    context_settings={"terminal_width": 100},
)
for group in (running, selftest, ab, results, profile, tune, shipping, fleet, rules, configs):
    app.add_typer(group.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"benchmill {metadata.version('benchmill')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find out how fast your machines really run deep learning."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII locale cannot print users' names.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
