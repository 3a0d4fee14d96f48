"""The command that checks whether each runtime is at its real speed."""

import re
import sys
from collections import Counter
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from benchmill.commands import Csv
from benchmill.config import ConfigError, exit_on_bad_input
from benchmill.machine.fingerprint import this_machine
from benchmill.results.csvfile import csv_text, print_csv
from benchmill.results.files import write_text
from benchmill.selftest.relations import Relation, relations
from benchmill.spec.values import DeviceKind

commands = typer.Typer()

_COLUMNS = ("relation", "verdict", "ratio", "ci_low", "ci_high", "expected", "source", "reason")


class DeviceOption(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


@commands.command()
def selftest(
    device: Annotated[
        DeviceOption, typer.Option(help="The device to test. `auto` is the first GPU, if any.")
    ] = DeviceOption.AUTO,
    only: Annotated[
        str, typer.Option(metavar="REGEX", help="Test only the relations whose name matches.")
    ] = "",
    results: Annotated[
        Path, typer.Option(help="The folder that holds the cache, and gets the evidence.")
    ] = Path("results"),
    csv: Csv = False,
) -> None:
    """Check that each installed runtime runs at its real speed here. Exits 1 if one does not."""
    from benchmill.selftest.run import run_selftest

    machine = this_machine(look_for_gpus=device != "cpu")
    kind: DeviceKind = "cuda" if machine.gpus.usable else "cpu"
    folder = results / f"selftest-{datetime.now():%Y%m%d-%H%M%S}"
    lines = []
    with exit_on_bad_input():
        if machine.gpus.problem or device not in ("auto", kind):
            raise ConfigError(machine.gpus.problem or "this machine has no GPU; use --device cpu")
        chosen = _matching(relations(kind), only)
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            raise ConfigError(f"cannot write to {folder}: {error.strerror}") from None
        for line in run_selftest(chosen, machine, kind, folder, _progress):
            lines.append(line)
            measured = line.reason if line.ratio is None else f"{line.ratio:.3f}"
            if line.ci_low is not None:
                measured += f" ({line.ci_low:.3f} to {line.ci_high:.3f})"
            text = f"{line.verdict:8}{line.relation}: {measured}"
            text += f"\n{'':8}expected {line.expected}: {line.source}"
            print(text, file=sys.stderr if csv else sys.stdout, flush=True)
            write_text(folder / "selftest.csv", csv_text(_COLUMNS, map(vars, lines)))
    counts = Counter(line.verdict for line in lines)
    if csv:
        print_csv(_COLUMNS, map(vars, lines))
    tally = f"{counts['pass']} passed, {counts['fail']} failed, {counts['skipped']} skipped"
    print(f"{tally}. Evidence: {folder}", file=sys.stderr if csv else sys.stdout)
    raise typer.Exit(int(counts["fail"] > 0))


def _matching(known: list[Relation], pattern: str) -> list[Relation]:
    try:
        chosen = [relation for relation in known if re.search(pattern, relation.name)]
    except re.error as error:
        raise ConfigError(f"--only is not a regular expression: {error}") from None
    if not chosen:
        names = "; ".join(relation.name for relation in known)
        raise ConfigError(f"--only {pattern!r} matches no relation. They are: {names}")
    return chosen


def _progress(text: str) -> None:
    print(f"{'':8}{text}", file=sys.stderr)
