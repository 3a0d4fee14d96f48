"""What `fleet` prints, for people or as CSV."""

import dataclasses
import math
from collections.abc import Sequence

from benchmill.accept.findings import Finding
from benchmill.accept.fleet import Inspection
from benchmill.report.terminal import console, say
from benchmill.report.verdicts import show_verdicts
from benchmill.results.csvfile import print_csv, six_digits
from benchmill.table.measurements import Measurement, pluralize
from benchmill.table.words import devices_text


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
