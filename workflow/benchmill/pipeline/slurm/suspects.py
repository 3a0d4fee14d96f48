"""Choose the groups of a second round, in which each suspect node works with sound ones."""

from collections.abc import Collection, Sequence
from itertools import cycle, islice

from benchmill.plan.node_groups import Group
from benchmill.results.rows import Row
from benchmill.results.status import Status

# In the other patterns, every node has met several partners already, or all of them.
PATTERNS_OF_ONE_ROUND = ("groups", "spread")


def choose_partners(
    rows: Sequence[Row], nodes: Sequence[str], size: int, retried: Collection[str]
) -> dict[str, Group]:
    """Give a group to each node of one target's `rows` that `fleet` would have a finding for.

    The sound nodes take turns, so that the groups can run at once. `retried` have had theirs.
    """
    from benchmill.accept.fleet import inspect  # A dry run need not import SciPy.
    from benchmill.table.measurements import group

    rows = [row for row in rows if row.status not in (Status.NOT_RUN, Status.SKIPPED)]
    tried = {frozenset(row.node.split(";")) for row in rows}
    named = {node for finding in inspect(group(rows)).findings for node in finding.node.split(";")}
    failed = {frozenset(row.node.split(";")) for row in rows if row.fails}
    good = frozenset().union(*(tried - failed)) - named
    sound = [node for node in nodes if node in good]
    if len(sound) < size - 1:
        return {}
    turns, chosen = cycle(sound), {}
    for node in (node for node in nodes if node in named and node not in retried):
        for _ in sound:
            if (members := frozenset([node, *islice(turns, size - 1)])) not in tried:
                chosen[node] = tuple(name for name in nodes if name in members)
                break
    return chosen
