"""What a task tells `benchmill tune`: its keys, its goals and its bounds. Needs no torch."""

import math
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from benchmill.machine.fingerprint import Machine
from benchmill.spec.target import Target
from benchmill.spec.task import Task
from benchmill.spec.values import DeviceKind

Values = Mapping[str, Any]
"""Settings by their keys. A key such as `serve_args.slots` is one entry of a mapping."""

CAPACITY = "capacity"
"""The goal of `--rate`: the highest rate of arrivals that holds the bounds on time."""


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
    goal: str | tuple[str, ...] = ()
    """The goals that it has an effect on, if not all."""
    free: bool = False
    """A single value in the config is only where it starts. Several still limit it to those."""

    def affects(self, goal: str) -> bool:
        return goal in ((self.goal,) if isinstance(self.goal, str) else self.goal or (goal,))


class SearchRules(ABC):
    goals: ClassVar[dict[str, Values]]
    """The keys that each goal sets. The first goal is the default."""
    bound_keys: ClassVar[Mapping[str, str]] = {}
    """For `CAPACITY`, the key that holds each bound on time, such as {"latency": "max_latency"}.
    At least one is needed, from the command line or else from the config."""
    family_keys: ClassVar[tuple[str, ...]] = ()
    """A hill climb starts from each combination of these in `families`."""
    size_key: ClassVar[str] = ""
    """The count to lower when a candidate is over a bound on latency or memory."""
    halves: ClassVar[tuple[Values, Values]] = ({}, {})
    """The keys that give the screening, and then the final round, samples of their own."""
    recipes: ClassVar[Sequence[Values]] = ()
    """Changes that may bring a candidate within a bound on accuracy."""
    memory_savers: ClassVar[Sequence[Values]] = ()
    """Changes that may fit a candidate in memory at the same size."""
    uncalibrated: ClassVar[Values] = {}
    """A change with which a candidate needs no real samples."""
    layers_key: ClassVar[str] = ""
    """The list of the layers that are kept exact."""
    error_metric: ClassVar[str] = "output_error"
    """The metric of accuracy that is shown beside each candidate."""
    tunes_own: ClassVar[bool] = False
    """It tunes the user's own set-up, which is the config's first target. That is the baseline in
    place of plain fp32, a candidate that fails is stepped past, and the answer is a config."""
    default_budget: ClassVar[float] = 600
    """The seconds for the whole command, unless the user gives some."""

    keys: dict[str, SearchKey]
    fixed: Values = MappingProxyType({})
    """Keys that every candidate has, and the answer too, such as the global batch."""
    capacity_jumps: Sequence[Values] = ()
    """For `CAPACITY`, changes that may win though the steps towards them do not."""
    notes: Sequence[str] = ()
    """What the user should know of the search, such as why a key is left alone."""

    @abstractmethod
    def __init__(self, like: Target, device: DeviceKind, machine: Machine, facts: Values) -> None:
        """`like` is the config's first target. `facts` are those of its built model, if any."""

    @staticmethod
    def covers(like: Target) -> bool:
        """For a task with several classes of rules, tell whether these are the target's."""
        return True

    @staticmethod
    def same_work(values: Values, ranks: int) -> Values:
        """Return what rivals must share beyond their workload's keys, such as a global batch."""
        return {}

    @staticmethod
    def config_problem(given: Sequence[Target]) -> str | None:
        """Return why the config's targets are no start for one search."""
        return None

    @staticmethod
    def bounds_problem(like: Target, bounds: Values) -> str | None:
        """Return why a workload cannot be searched within the fields of `table.bounds.Bounds`."""
        return None

    def families(self, named: Values) -> list[Values]:
        """Return where to start, given the values of the `family_keys` that the config names."""
        return [named]

    def first_values(self, values: Mapping[str, Sequence[Any]], small: bool) -> list[Values]:
        """Return the other keys of a start, by preference. `small` asks for the least size."""
        return []

    def baselines(self, like: Target, given: Sequence[Target]) -> list[tuple[Target, Values]]:
        """Return the targets, with their changes, that a speed-up may be against, by preference."""
        return [(given[0], {})]

    def values_for(self, target: Target, key: str) -> Sequence[Any]:
        return self.keys[key].values

    def max_gain(self, key: str, metrics: Mapping[str, float]) -> float:
        """Return the most that a key can gain a candidate with these metrics."""
        return self.keys[key].max_gain

    def largest_size(self, target: Target, metrics: Mapping[str, float]) -> float:
        """Return the value of `size_key` above which, by a candidate's metrics, all are alike."""
        return math.inf

    def repeat_seconds(self, target: Target, metrics: Mapping[str, float]) -> float | None:
        """Return how long a final repeat takes, if a screening tells that better than a plan."""
        return None

    def build_cost(self, target: Target) -> int:
        """Rank what must be built first: 0 nothing, 1 a graph, 2 an engine, 3 an unlikely one."""
        return 0

    def error_limit(self, target: Target) -> float | None:
        """For a candidate whose accuracy can be repaired, return the error that is `invalid`."""
        return None

    def screening_effort(self, target: Target) -> Values:
        """Return the keys of `Effort` for a brief measurement."""
        return {"repeats": 2, "budget": 2.0, "steps": None, "warmup_steps": None}

    def final_efforts(self) -> Sequence[Values]:
        """Return those for the final round. The first that fits in the time is used."""
        return [{"repeats": repeats} for repeats in (7, 5, 3)]

    def answer_files(self, winner: Target) -> dict[str, str]:
        """With `tunes_own`, return the texts to put beside config.yaml, by their files' names."""
        return {}

    def answer_model(self, winner: Target) -> Values:
        """Return the keys of the model that must change for config.yaml to work in any folder."""
        return {}


def rules_of_task(task: type[Task]) -> list[type[SearchRules]]:
    names = task.search_rules
    return list(map(pkgutil.resolve_name, names.split() if isinstance(names, str) else names))
