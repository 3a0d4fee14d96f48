"""Commands that work on config files."""

import sys

import typer

from benchmill.commands import Config, Pairs
from benchmill.config import exit_on_bad_input, parse_overrides
from benchmill.spec.text import printable

commands = typer.Typer()


@commands.command()
def convert(config: Config, pairs: Pairs = None) -> None:
    """Print a SuperBench or ConvNets config in benchmill's own format."""
    from benchmill.config.dialects import to_native
    from benchmill.config.native import to_suite
    from benchmill.config.printing import to_yaml
    from benchmill.config.reading import read_document
    from benchmill.pipeline.resources import find_config

    with exit_on_bad_input():
        path = find_config(config)
        native = to_native(read_document(path), parse_overrides(pairs or []))
        suite = to_suite(native, path)
    for note in suite.notes:
        print(f"note: {printable(note)}", file=sys.stderr)
    sys.stdout.write(to_yaml(native))


@commands.command()
def schema() -> None:
    """Print the JSON Schema of a config, which gives an editor completion and checks."""
    from benchmill.config.schema import schema_text

    sys.stdout.write(schema_text())
