"""Which nodes of a fleet run a target together."""

from collections.abc import Sequence

from pydantic import TypeAdapter, ValidationError

from benchmill.planning.state import State
from benchmill.results.files import write_text
from benchmill.spec.jobs import node_count
from benchmill.spec.pairs import all_pairs
from benchmill.spec.target import Target

Group = tuple[str, ...]


def rounds_of(target: Target, nodes: Sequence[str]) -> list[list[Group]]:
    """Return the groups that run a target, in rounds whose groups have no node in common."""
    pattern, size = target.settings.launch.pattern, group_size(target)
    if pattern == "neighbors":
        found, first = groups(nodes, size), len(nodes) // size
        return [found[:first], found[first:]]
    if target.smoke:  # Each node shows once that it can meet another.
        return _consecutive(nodes, min(size, len(nodes)))
    if pattern == "all-nodes":
        return [[tuple(nodes)]] if len(nodes) >= size else []
    if pattern == "all-pairs":
        return all_pairs(nodes)
    return _consecutive(nodes, size) if pattern == "groups" else _spread(nodes, size)


def group_size(target: Target) -> int:
    """Return the fewest nodes that run a target together. A smoke run cuts a pattern to pairs."""
    patterned = target.settings.launch.pattern != "neighbors"
    return 2 if patterned and target.smoke else node_count(target)


def _consecutive(nodes: Sequence[str], size: int) -> list[list[Group]]:
    if len(nodes) < size:
        return []
    whole = [tuple(nodes[start : start + size]) for start in range(0, len(nodes) - size + 1, size)]
    return [whole, [tuple(nodes[-size:])]] if len(nodes) % size else [whole]


def _spread(nodes: Sequence[str], size: int) -> list[list[Group]]:
    """Nodes that are far apart in the list are most often under different switches."""
    if not (stride := len(nodes) // size):
        return []
    whole = [tuple(nodes[start : stride * size : stride]) for start in range(stride)]
    rest = nodes[stride * size :]
    return [whole, [(*nodes[: size - len(rest)], *rest)]] if rest else [whole]


def groups(nodes: Sequence[str], size: int) -> list[tuple[str, ...]]:
    """Return two rounds of disjoint groups, which give each node different partners.

    So a slow node shows in two pairs, and a slow link in one. The groups do not depend on which
    nodes are up, or a repaired node would have the whole fleet measured again.
    """
    count = len(nodes)
    # The second round straddles the first one's groups, and takes in the nodes that it left over.
    shifts = (0, count % size or max(size // 2, 1))
    candidates = [
        tuple(nodes[place] for place in sorted((start + shift + n) % count for n in range(size)))
        for shift in shifts
        for start in range(0, count - size + 1, size)
    ]
    return list(dict.fromkeys(candidates))


Partners = dict[str, dict[str, Group]]
"""The group of each suspect, by target and node."""


def read_partners(state: State) -> Partners:
    try:
        return TypeAdapter(Partners).validate_json(state.second_round.read_bytes())
    except (FileNotFoundError, ValidationError):
        return {}


def save_partners(state: State, partners: Partners) -> None:
    write_text(state.second_round, TypeAdapter(Partners).dump_json(partners).decode())
