"""Pass, fail or untested for each node."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class NodeVerdict:
    node: str
    categories: Sequence[str] = ()
    """The kinds of finding that keep it from passing."""
    details: Sequence[str] = ()
    conclusive: bool = True
    """Whether they are evidence about this node. If not, it is untested."""

    @property
    def fails(self) -> bool:
        return bool(self.categories) and self.conclusive

    @property
    def untested(self) -> bool:
        return bool(self.categories) and not self.conclusive

    @property
    def word(self) -> str:
        return "fail" if self.fails else "untested" if self.untested else "pass"


def host_list(verdicts: Iterable[NodeVerdict]) -> str:
    """Return the nodes that fail, as Slurm's commands take them."""
    return ",".join(verdict.node for verdict in verdicts if verdict.fails)


def untested_list(verdicts: Iterable[NodeVerdict]) -> str:
    return ",".join(verdict.node for verdict in verdicts if verdict.untested)
