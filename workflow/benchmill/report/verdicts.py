"""The nodes' verdicts, as `fleet` and `diagnose` print them."""

from collections.abc import Sequence

from benchmill.accept.verdicts import Verdict, host_list
from benchmill.report.terminal import console
from benchmill.results.csvfile import print_csv
from benchmill.spec.text import printable
from benchmill.table.measurements import pluralize

_MAX_DETAILS = 5


def write_verdicts(verdicts: Sequence[Verdict], separator: str) -> None:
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


def show_verdicts(verdicts: Sequence[Verdict], with_details: bool) -> None:
    """Print a line for each node, and end with the host list of those that fail."""
    lines = []
    for verdict in verdicts:
        why = f" ({', '.join(verdict.categories)})" if verdict.fails else ""
        lines.append(f"{verdict.word}: {verdict.node}{why}")
        if with_details:
            lines += (f"  {detail}" for detail in verdict.details[:_MAX_DETAILS])
            if (rest := len(verdict.details) - _MAX_DETAILS) > 0:
                lines.append(f"  ... and {rest:,} more; --csv lists all")
    print(*map(printable, lines), sep="\n")
    failed = host_list(verdicts)
    tally = f"{tally_text(verdicts)}: {failed}" if failed else f"{tally_text(verdicts)}."
    console().print(tally, style="red" if failed else "green", soft_wrap=True)


def tally_text(verdicts: Sequence[Verdict]) -> str:
    """Return text such as "2 of 64 nodes fail"."""
    failed = sum(verdict.fails for verdict in verdicts)
    count, verb = (failed, "fails") if failed else (len(verdicts), "passes")
    plural = "fail" if failed else "pass"
    return f"{count:,} of {pluralize(len(verdicts), 'node')} {verb if count == 1 else plural}"
