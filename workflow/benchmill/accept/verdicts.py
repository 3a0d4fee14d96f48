"""Pass or fail for each node."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class NodeVerdict:
    node: str
    categories: Sequence[str] = ()
    """The kinds of fault that fail it. A node with none passes."""
    details: Sequence[str] = ()

    @property
    def fails(self) -> bool:
        return bool(self.categories)

    @property
    def word(self) -> str:
        return "fail" if self.fails else "pass"


def host_list(verdicts: Iterable[NodeVerdict]) -> str:
    """Return the nodes that fail, as Slurm's commands take them."""
    return ",".join(verdict.node for verdict in verdicts if verdict.fails)
