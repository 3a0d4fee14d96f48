"""Read a config of any dialect into a Suite. Nothing here imports torch."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from benchmill.config.document import ConfigError, Node
from benchmill.config.overrides import parse_overrides
from benchmill.config.reading import read_document
from benchmill.spec.target import Suite
from benchmill.spec.text import printable

__all__ = [
    "SUMMARY_FILE",
    "ConfigError",
    "exit_on_bad_input",
    "load_mapping",
    "load_suite",
    "parse_overrides",
]

SUMMARY_FILE = "results-summary.jsonl"


def load_suite(path: Path, overrides: Mapping[str, object]) -> Suite:
    """`overrides` are top-level keys from the command line."""
    return _suite(read_document(path), overrides, path)


def load_mapping(
    config: Mapping[str, object], base: Path, overrides: Mapping[str, object]
) -> Suite:
    """A config that has no file, as in a Snakemake module. Its paths are relative to `base`."""
    return _suite(Node.of(config, "config"), overrides, base / "benchmill")


def _suite(document: Node, overrides: Mapping[str, object], path: Path) -> Suite:
    # Every command imports this package, and these two load every task.
    from benchmill.config.dialects import to_native
    from benchmill.config.native import to_suite

    return to_suite(to_native(document, overrides), path)


@contextmanager
def exit_on_bad_input() -> Iterator[None]:
    """End a command with the message alone, and exit code 2."""
    try:
        yield
    except ConfigError as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        raise SystemExit(2) from None
