"""Which copies make up each case of `copy`, and how their bytes are counted."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from benchmill.results.status import Skipped
from benchmill.spec.cases import case_name
from benchmill.tasks.copy.spec import CopySettings
from benchmill.tasks.sweep import ladder


@dataclass(frozen=True)
class Transfer:
    source: int | None
    """A GPU's index, or None for the host."""
    target: int | None
    by: int
    """The GPU whose engine or kernel does it."""

    @property
    def peer(self) -> int | None:
        """The other GPU that `by` has to reach."""
        return next((end for end in (self.source, self.target) if end not in (None, self.by)), None)


@dataclass(frozen=True)
class Route:
    """Transfers of one size that run at once."""

    name: str
    transfers: list[Transfer]
    size: int
    numa: int | None = None

    @property
    def bytes_moved(self) -> int:
        """A copy within a GPU both reads and writes its memory, and so counts twice."""
        return sum(self.size * (2 if t.source == t.target else 1) for t in self.transfers)

    @property
    def host_bytes(self) -> int:
        return self.size * sum(None in (t.source, t.target) for t in self.transfers)


def routes(settings: CopySettings, own: int, gpus: int, numa_nodes: Iterable[int]) -> list[Route]:
    """The cases of the GPU `own`, on a machine of `gpus` GPUs."""
    sizes = sorted({*ladder(settings.min_bytes or settings.size, settings.size, 2), settings.size})
    found = []
    for place, transfers in _ways(settings.direction, own, gpus, numa_nodes):
        if settings.bidirectional:
            # Between GPUs each does the same to the other; the host leaves it all to the GPU.
            transfers += [
                Transfer(t.target, t.source, t.by if t.peer is None else t.peer) for t in transfers
            ]
        for size in sizes:
            found.append(Route(case_name(**place, bytes=size), transfers, size, place.get("numa")))
    return found


def _ways(
    direction: str, own: int, gpus: int, numa_nodes: Iterable[int]
) -> list[tuple[dict[str, Any], list[Transfer]]]:
    if direction in ("htod", "dtoh"):
        transfer = Transfer(None, own, own) if direction == "htod" else Transfer(own, None, own)
        return [({"numa": node}, [transfer]) for node in numa_nodes]
    if direction == "dtod":
        return [({}, [Transfer(own, own, own)])]
    if not (others := [gpu for gpu in range(gpus) if gpu != own]):
        raise Skipped(f"a {direction} copy needs two GPUs, and there is one")
    if direction == "peer":
        return [
            ({"peer": peer, "op": op}, [Transfer(*ends, own)])
            for peer in others
            for op, ends in (("read", (peer, own)), ("write", (own, peer)))
        ]
    if direction == "all-to-all" and own != 0:
        raise Skipped("all-to-all is one metric for the machine, which is under cuda:0")
    pairs = {
        "one-to-all": [(own, peer) for peer in others],
        "all-to-one": [(peer, own) for peer in others],
        # In rounds in which each GPU has another target, lest queued copies all wait for one.
        "all-to-all": [(s, (s + shift) % gpus) for shift in range(1, gpus) for s in range(gpus)],
    }[direction]
    return [({}, [Transfer(source, target, source) for source, target in pairs])]
