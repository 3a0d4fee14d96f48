"""Commands that apply SuperBench's rule files. Each imports pandas late."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from benchmill.commands import Csv, HostList
from benchmill.commands.results import exit_on_bad_results, warn
from benchmill.results.csvfile import print_csv

commands = typer.Typer()

Results = Annotated[
    Path,
    typer.Argument(help="A run's folder, its results.csv, or a results-summary.jsonl."),
]
SummaryRules = typer.Option(
    metavar="FILE", help="SuperBench's summary rules. By default all metrics, with ranks pooled."
)


@commands.command()
def diagnose(
    results: Results,
    rules: Annotated[Path, typer.Option(metavar="FILE", help="SuperBench's diagnosis rules.")],
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The baseline.json that `variance` rules compare with."),
    ] = None,
    allow_missing: Annotated[
        bool,
        typer.Option(
            "--allow-missing", help="Pass a node that only lacks a value, as SuperBench does."
        ),
    ] = False,
    hostlist: HostList = False,
    csv: Csv = False,
) -> None:
    """Pass or fail each node by SuperBench's rules. Exits 1 if a node fails."""
    from benchmill.accept.rules import diagnosis
    from benchmill.accept.rules.baseline import read_baseline
    from benchmill.accept.rules.files import read_diagnosis_rules
    from benchmill.accept.rules.table import load_table
    from benchmill.accept.verdicts import host_list
    from benchmill.report.verdicts import show_verdicts, write_verdicts

    with _checked() as warnings:
        parsed = read_diagnosis_rules(rules, warnings)
        bases = read_baseline(baseline) if baseline else None
        verdicts = diagnosis.diagnose(load_table(results), parsed, bases, allow_missing, warnings)
    if hostlist:
        print(host_list(verdicts))
    elif csv:
        write_verdicts(verdicts, separator=",")
    else:
        show_verdicts(verdicts, with_details=True)
    raise typer.Exit(int(any(verdict.fails for verdict in verdicts)))


@commands.command()
def summarize(
    results: Results,
    rules: Annotated[Path | None, SummaryRules] = None,
    decimals: Annotated[
        int, typer.Option(min=1, max=15, help="Decimal places, or significant digits below 1.")
    ] = 2,
    csv: Csv = False,
) -> None:
    """Print statistics over all nodes as Markdown, by SuperBench's summary rules."""
    from benchmill.accept.rules import summary
    from benchmill.accept.rules.files import read_summary_rules
    from benchmill.accept.rules.table import load_table
    from benchmill.report.pages import markdown_text
    from benchmill.table.measurements import group_by

    with _checked() as warnings:
        parsed = read_summary_rules(rules, warnings) if rules else None
        table = load_table(results)
        parsed = parsed or summary.rules_for_all(table, ["mean", "min", "max"])
        statistics = list(summary.summarize(table, parsed, warnings))
    if csv:
        print_csv(summary.Statistic._fields, (s._asdict() for s in statistics))
        return
    for category, own in group_by(statistics, lambda statistic: statistic.category).items():
        print(f"## {markdown_text(category)}")
        print("| metric | statistics | values |\n| --- | --- | --- |")
        for _, metric, name, value in own:
            # The star of a pooled name stays as SuperBench writes it.
            shown = markdown_text(metric).replace("\\_\\*", "_*")
            print(f"| {shown} | {name} | {_rounded(value, decimals)} |")
        print()


@commands.command()
def baseline(
    results: Results,
    summary_rules: Annotated[Path | None, SummaryRules] = None,
    rules: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Leave out the values that break these diagnosis rules."),
    ] = None,
) -> None:
    """Print a baseline.json for `diagnose`: each metric's mean over a fleet."""
    from benchmill.accept.rules.baseline import make_baseline
    from benchmill.accept.rules.files import read_diagnosis_rules, read_summary_rules
    from benchmill.accept.rules.summary import rules_for_all
    from benchmill.accept.rules.table import load_table

    with _checked() as warnings:
        pooling = read_summary_rules(summary_rules, warnings) if summary_rules else None
        tests = read_diagnosis_rules(rules, warnings) if rules else []
        table = load_table(results)
        means = make_baseline(table, pooling or rules_for_all(table, []), tests, warnings)
    print(json.dumps(means, indent=2))


@contextmanager
def _checked() -> Iterator[list[str]]:
    """Yield a list for warnings, and print them at the end. Bad input exits 2."""
    from benchmill.config import exit_on_bad_input

    warnings: list[str] = []
    with exit_on_bad_input(), exit_on_bad_results():
        try:
            yield warnings
        finally:
            warn(warnings)


def _rounded(value: float | None, decimals: int) -> str:
    if value is None:
        return ""
    return str(float(f"{value:.{decimals}g}") if 0 < abs(value) < 1 else round(value, decimals))
