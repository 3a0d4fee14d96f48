"""The nodes' verdicts, as `fleet` and `diagnose` print them."""

from collections.abc import Sequence

from benchmill.accept.verdicts import NodeVerdict, host_list
from benchmill.report.terminal import console, say, width_of
from benchmill.results.csvfile import print_csv
from benchmill.table.measurements import pluralize

_MAX_DETAILS = 5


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
    """Print a line for each node, and end with the host list of those that fail."""
    out = console()
    for verdict in verdicts:
        why = f" ({', '.join(verdict.categories)})" if verdict.fails else ""
        say(out, f"{verdict.word}: {verdict.node}{why}")
        for detail in verdict.details[:_MAX_DETAILS] if with_details else ():
            say(out, detail, indent=2)
        if with_details and (rest := len(verdict.details) - _MAX_DETAILS) > 0:
            say(out, f"... and {rest:,} more; --csv lists all", indent=2)
    tally, failed = tally_text(verdicts), host_list(verdicts)
    if len(f"{tally}: {failed}") > width_of(out):
        failed = "--hostlist names them"
    say(out, f"{tally}: {failed}" if failed else f"{tally}.", "red" if failed else "green")


def tally_text(verdicts: Sequence[NodeVerdict]) -> str:
    """Return text such as "2 of 64 nodes fail"."""
    failed = sum(verdict.fails for verdict in verdicts)
    count, verb = (failed, "fails") if failed else (len(verdicts), "passes")
    plural = "fail" if failed else "pass"
    return f"{count:,} of {pluralize(len(verdicts), 'node')} {verb if count == 1 else plural}"
