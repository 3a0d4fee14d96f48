"""What `fleet` and `diagnose` print: the findings, and each node's verdict."""

import dataclasses
import math
from collections.abc import Sequence

from benchmill.accept.findings import Finding
from benchmill.accept.fleet import Inspection
from benchmill.accept.verdicts import NodeVerdict, host_list, untested_list
from benchmill.report.terminal import console, say, width_of
from benchmill.results.csvfile import print_csv, six_digits
from benchmill.table.measurements import Measurement, pluralize
from benchmill.table.words import devices_text

_MAX_DETAILS = 5


def show_inspection(inspection: Inspection, measurements: Sequence[Measurement], csv: bool) -> None:
    findings = inspection.findings
    if csv:
        columns = [field.name for field in dataclasses.fields(Finding)]
        rounded = ("expected", "shortfall", "shortfall_low", "shortfall_high")
        records = (vars(f) | {key: six_digits(vars(f)[key]) for key in rounded} for f in findings)
        print_csv(columns, records)
        return
    out = console()
    for finding in findings:
        say(out, f"{finding.kind}: {finding.sentence}", "red")
    count = pluralize(len(findings), "finding") if findings else "No finding"
    say(out, f"{count} in {devices_text(measurements)}.")
    if inspection.sensitivity is not None:
        say(out, sensitivity_text(inspection.sensitivity))
    show_verdicts(inspection.verdicts, with_details=False)


def sensitivity_text(share: float) -> str:
    percent = math.ceil(round(share * 100, 6))
    return f"In a typical metric, a device would be named at {percent}% below its peers."


def write_verdicts(verdicts: Sequence[NodeVerdict], separator: str) -> None:
    """Print CSV with a row for each node. `separator` joins a node's details."""
    records = (
        {
            "node": verdict.node,
            "verdict": verdict.word,
            "categories": ",".join(verdict.categories),
            "details": separator.join(verdict.details),
        }
        for verdict in verdicts
    )
    print_csv(("node", "verdict", "categories", "details"), records)


def show_verdicts(verdicts: Sequence[NodeVerdict], with_details: bool) -> None:
    """Print a line for each node, and end with the host lists of those that do not pass."""
    out = console()
    for verdict in verdicts:
        why = f" ({', '.join(verdict.categories)})" if verdict.categories else ""
        say(out, f"{verdict.word}: {verdict.node}{why}")
        for detail in verdict.details[:_MAX_DETAILS] if with_details else ():
            say(out, detail, indent=2)
        if with_details and (rest := len(verdict.details) - _MAX_DETAILS) > 0:
            say(out, f"... and {rest:,} more; --csv lists all", indent=2)
    failed, untested = host_list(verdicts), untested_list(verdicts)
    for nodes, tally, flag, style in (
        (untested, untested_text(verdicts), "--verdicts", "yellow"),
        (failed, tally_text(verdicts), "--hostlist", "red"),
    ):
        if nodes:
            fits = len(f"{tally}: {nodes}") <= width_of(out)
            say(out, f"{tally}: {nodes if fits else f'{flag} names them'}", style)
    if not (failed or untested):
        say(out, f"{tally_text(verdicts)}.", "green")


def untested_text(verdicts: Sequence[NodeVerdict]) -> str:
    count = sum(verdict.untested for verdict in verdicts)
    return (
        f"{count:,} of {pluralize(len(verdicts), 'node')} {'is' if count == 1 else 'are'} untested"
    )


def tally_text(verdicts: Sequence[NodeVerdict]) -> str:
    """Return text such as "2 of 64 nodes fail", or if none does, how many pass."""
    failed = sum(verdict.fails for verdict in verdicts)
    passed = sum(not verdict.categories for verdict in verdicts)
    count, verb = (failed, "fails") if failed else (passed, "passes")
    plural = "fail" if failed else "pass"
    return f"{count:,} of {pluralize(len(verdicts), 'node')} {verb if count == 1 else plural}"
