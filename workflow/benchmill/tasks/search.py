"""What a task tells `benchmill tune`: its keys, its goals and its bounds. Needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from benchmill.machine.fingerprint import Machine
from benchmill.spec.target import Target
from benchmill.spec.values import DeviceKind

Values = Mapping[str, Any]


class SearchKey(NamedTuple):
    max_gain: float
    """The most that changing it is expected to gain. That decides what is a clear loser."""
    values: Sequence[Any] = ()
    """What to try, unless the config names the key."""
    order: Callable[[Any], float] | None = None
    """For a count, which moves by steps, the sort key of its values."""
    reach: int = 1
    """How many steps up a count may take at once."""
    jumps: bool = False
    """From its first value, a count also tries its last."""
    goal: str = ""
    """The one goal that it has an effect on, if not all."""


class SearchRules(ABC):
    goals: ClassVar[dict[str, Values]]
    """The keys that each goal sets. The first goal is the default."""
    family_keys: ClassVar[tuple[str, ...]]
    """A hill climb starts from each combination of these in `families`."""
    size_key: ClassVar[str]
    """The count to lower when a candidate is over a bound on latency or memory."""
    halves: ClassVar[tuple[Values, Values]] = ({}, {})
    """The keys that give the screening, and then the final round, samples of their own."""
    recipes: ClassVar[Sequence[Values]] = ()
    """Changes that may bring a candidate within a bound on accuracy."""
    uncalibrated: ClassVar[Values] = {}
    """A change with which a candidate needs no real samples."""
    layers_key: ClassVar[str] = ""
    """The list of the layers that are kept exact."""

    keys: dict[str, SearchKey]

    @abstractmethod
    def __init__(self, like: Target, device: DeviceKind, machine: Machine, facts: Values) -> None:
        """`like` is a target of the workload, and `facts` are those of its built model."""

    @staticmethod
    @abstractmethod
    def bounds_problem(like: Target, bounds: Values) -> str | None:
        """Return why a workload cannot be held to the bounds, which are by their options' names."""

    @abstractmethod
    def families(self, named: Values) -> list[Values]:
        """Return where to start, given the values of the `family_keys` that the config names."""

    @abstractmethod
    def first_values(self, values: Mapping[str, Sequence[Any]], small: bool) -> list[Values]:
        """Return the other keys of a start, by preference. `small` asks for the least size."""

    @abstractmethod
    def baselines(self, like: Target, given: Sequence[Target]) -> list[tuple[Target, Values]]:
        """Return the targets, with their changes, that a speed-up may be against, by preference."""

    def values_for(self, target: Target, key: str) -> Sequence[Any]:
        return self.keys[key].values

    def build_cost(self, target: Target) -> int:
        """Rank what must be built first: 0 nothing, 1 a graph, 2 an engine, 3 an unlikely one."""
        return 0

    def error_limit(self, target: Target) -> float | None:
        """For a candidate whose accuracy can be repaired, return the error that is `invalid`."""
        return None
