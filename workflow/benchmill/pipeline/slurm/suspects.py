"""Choose the groups of a second round, in which each suspect node works with sound ones."""

from collections.abc import Collection, Sequence
from itertools import cycle, islice

from benchmill.planning.aggregate import manifest_of, rows_of
from benchmill.planning.node_groups import Group, group_size, read_partners, save_partners
from benchmill.planning.plan import Plan
from benchmill.results.cells import items_of
from benchmill.results.rows import Row
from benchmill.results.status import Status
from benchmill.spec.text import print_note
from benchmill.table.measurements import group, list_text

# In the other patterns, every node has met several partners already, or all of them.
PATTERNS_OF_ONE_ROUND = ("groups", "spread")


def with_second_round(plan: Plan) -> Plan:
    """Return a plan that gives each new suspect a group, or the same plan if there is none."""
    patterned = [
        target
        for target in plan.suite.selected
        if target.settings.launch.pattern in PATTERNS_OF_ONE_ROUND
    ]
    if not (plan.survey and plan.fleet and patterned):
        return plan
    entries, partners = manifest_of(plan).entries, read_partners(plan.state)
    suspects: list[str] = []
    for target in patterned:
        own = (rows_of(entry) for entry in entries if entry.fallback.target == target.name)
        rows = [row for rows_and_log in own if rows_and_log for row in rows_and_log[0]]
        earlier = partners.setdefault(target.name, {})
        chosen = choose_partners(rows, plan.survey.nodes, group_size(target), earlier)
        earlier |= chosen
        suspects += chosen
    if not suspects:
        return plan
    names = list_text(suspects, most=8)
    print_note(f"a second round measures {names} with sound nodes")
    save_partners(plan.state, partners)
    return Plan(plan.suite, plan.machine, plan.survey)


def choose_partners(
    rows: Sequence[Row], nodes: Sequence[str], size: int, retried: Collection[str]
) -> dict[str, Group]:
    """Give a group to each node of one target's `rows` that `fleet` would have a finding for.

    The sound nodes take turns, so that the groups can run at once. `retried` have had theirs.
    """
    from benchmill.accept.fleet import inspect  # A dry run need not import SciPy.

    rows = [row for row in rows if row.status not in (Status.NOT_RUN, Status.SKIPPED)]
    tried = {frozenset(row.nodes) for row in rows}
    named = {node for finding in inspect(group(rows)).findings for node in items_of(finding.node)}
    failed = {frozenset(row.nodes) for row in rows if row.fails}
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
