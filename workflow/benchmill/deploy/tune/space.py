"""The deployments that may be tried: where a search starts, and each one's neighbours."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from benchmill.config import ConfigError
from benchmill.config.matrix import BENCHMARK_KEYS
from benchmill.config.spelling import spelled
from benchmill.machine.fingerprint import Machine
from benchmill.planning.devices import device_of
from benchmill.spec.target import Suite, Target
from benchmill.spec.task import Contradiction, Task
from benchmill.table.bounds import NO_BOUNDS, Bounds
from benchmill.table.measurements import list_text
from benchmill.table.words import setting_text
from benchmill.tasks.search import CAPACITY, SearchRules, Values, rules_of_task

Goal = str

BENCHMARK = "tune"


def searchable_targets(suite: Suite) -> list[Target]:
    """Return the targets to start from, and refuse a config that is not about one workload."""
    targets = [target for target in suite.selected if _covering(target)]
    if not targets:
        raise ConfigError("the config has no benchmark of a model, so there is nothing to tune")
    if targets[0].smoke or suite.fleet:
        raise ConfigError("`tune` cannot search with `smoke` or `fleet`; unset it")
    workloads = {_workload(target): target.name for target in reversed(targets)}
    if len(workloads) > 1:
        raise ConfigError(
            f"`tune` searches one model at one size, and the config has {len(workloads)}; choose "
            f"one with --set only=PATTERN. They include {list_text(workloads.values())}"
        )
    if problem := rules_of(targets[0]).config_problem(targets):
        raise ConfigError(problem)
    return targets


def _workload(target: Target) -> tuple[object, ...]:
    settings = target.settings
    samples = dict(settings).get("data_dir"), settings.seed
    return settings.workload_key, samples, target.placement.device


def _covering(target: Target) -> list[type[SearchRules]]:
    return [rules for rules in rules_of_task(type(target.settings)) if rules.covers(target)]


def rules_of(target: Target) -> type[SearchRules]:
    return _covering(target)[0]


def goal_of(suite: Suite) -> Goal:
    """Return the goal whose keys a target has, or else the task's first."""
    targets = searchable_targets(suite)
    usual, *others = goals = rules_of(targets[0]).goals
    asked = (x for x in others for t in targets if goals[x].items() <= dict(t.settings).items())
    return next(asked, usual)


def goal_keys(rules: type[SearchRules], goal: Goal, bounds: Bounds) -> dict[str, Any]:
    """A search for capacity needs the bounds on time as it measures."""
    held = rules.bound_keys.items() if goal == CAPACITY else ()
    timed = {key: bounds.given[name] for name, key in held if name in bounds.given}
    return {**rules.goals.get(goal, {}), **timed}


def value_of(target: Target, key: str) -> Any:
    outer, dot, inner = key.partition(".")
    value = dict(target.settings).get(outer)
    return (value or {}).get(inner) if dot else value


class Space:
    """A key that the config names keeps to the config's values. All others are searched."""

    def __init__(
        self, suite: Suite, goal: Goal, machine: Machine, facts: Values, bounds: Bounds = NO_BOUNDS
    ) -> None:
        """`facts` are those of the built model."""
        self.goal, self._given = goal, (given := searchable_targets(suite))
        self._device = device_of(given[0], machine.gpus)
        self._gpu = next(iter(machine.gpus.usable), None)
        self.rules = rules = rules_of(given[0])(given[0], self._device, machine, facts)
        self._goal = {**goal_keys(type(rules), goal, bounds), **rules.fixed}
        self._repair_keys = {rules.layers_key, *(key for each in rules.recipes for key in each)}
        open_keys = {
            key
            for key, how in rules.keys.items()
            if not (how.affects(goal) and how.affects(goal_of(suite)))
            or (how.free and all(value_of(t, key) == value_of(given[0], key) for t in given))
        }
        self._searched = {*rules.keys, *rules.family_keys, *self._repair_keys} - {""}
        named = _named_keys(suite.config)
        self._named = {key for key in self._searched if key.partition(".")[0] in named} - open_keys
        self._values = {key: how.values for key, how in rules.keys.items()}
        for key in self._named:
            values = list(dict.fromkeys(value_of(target, key) for target in given))
            order = key in rules.keys and rules.keys[key].order
            self._values[key] = sorted(values, key=order) if order else values

    def starts(self, small: bool) -> list[Target]:
        """Return one candidate of each family, at the least size if `small`."""
        entries = [key for key in self._named if "." in key]
        listed = {tuple(value_of(given, key) for key in entries) for given in self._given}
        if len(listed) < math.prod(len(self._values[key]) for key in entries):
            # Such flags go only together, so no step in one of them would reach the others.
            return [start for given in self._given if (start := self.changed(given))]
        starts: dict[object, Target] = {}
        keys = self._named.intersection(self.rules.family_keys)
        # A config may leave out those first values for some family, which then starts as it is.
        for changes in (*self.rules.first_values(self._values, small), {}):
            for given in self._given:
                for family in self.rules.families({key: value_of(given, key) for key in keys}):
                    if start := self.changed(given, **family, **changes):
                        starts.setdefault(tuple(family.values()), start)
        return list(starts.values())

    def baseline(self, like: Target) -> Target:
        """Return what a candidate's speed-up is against."""
        for given, changes in self.rules.baselines(like, self._given):
            if found := self._make(given, changes):
                return found
        what = "the config's first target" if self.rules.tunes_own else "fp32"
        raise ConfigError(f"{what} cannot run on this device, so there is no baseline")

    @property
    def own(self) -> Target | None:
        """The user's own set-up, where that is what is tuned."""
        return self.baseline(self._given[0]) if self.rules.tunes_own else None

    def changes(self, target: Target) -> dict[str, Any]:
        """Return the searched keys in which a candidate differs from the user's own set-up."""
        own, applied = self.baseline(target), target.settings.applied(target.model)
        keys = (key for key in sorted(self._searched) if key.partition(".")[0] in applied)
        found = {key: x for key in keys if (x := value_of(target, key)) != value_of(own, key)}
        fixed = {k: x for k, x in self.rules.fixed.items() if x != value_of(self._given[0], k)}
        return found | fixed if self.rules.size_key in found else found

    def label(self, target: Target) -> str:
        """Where the user's own set-up is tuned, name a candidate by what it changes."""
        if not self.rules.tunes_own:
            return ""
        changes = ((k, x) for k, x in self.changes(target).items() if k not in self.rules.fixed)
        words = (_short_setting(key.rpartition(".")[2], value) for key, value in changes)
        return ", ".join(words) or "your set-up"

    def answer(self, winner: Target) -> Target:
        """Return the user's own target with the winner's keys, and none of the search's."""
        own = self._given[0]
        changes = {key: value_of(winner, key) for key in self._searched} | dict(self.rules.fixed)
        return own.model_copy(update={"settings": _with_values(own, changes)})

    def neighbours(self, target: Target) -> Iterator[tuple[str, Target]]:
        """Yield the candidates that differ in one key, with that key. A count moves by steps."""
        for key, how in self.rules.keys.items():
            values = self._values[key] if key in self._named else self.rules.values_for(target, key)
            if how.order and (own := value_of(target, key)) in values:
                place = values.index(own)
                last = values[-1:] if how.jumps and place == 0 else []
                steps = [*values[place + 1 : place + 1 + how.reach], *values[:place][-1:], *last]
                values = list(dict.fromkeys(steps))
            for value in values:
                if (other := self.changed(target, **{key: value})) and other.name != target.name:
                    yield key, other

    def recipes(self, target: Target) -> list[Target]:
        """Return the other ways to make a candidate, which may be more accurate."""
        keys = sorted(self._named & self._repair_keys)
        named = [{key: value} for key in keys for value in self._values[key]]
        others = (self.changed(target, **recipe) for recipe in (*self.rules.recipes, *named))
        return [other for other in others if other and other.name != target.name]

    def leaner(self, target: Target) -> list[Target]:
        """Return the ways to make a candidate in less memory, at the same size."""
        others = (self.changed(target, **saver) for saver in self.rules.memory_savers)
        return [other for other in others if other and other.name != target.name]

    def smaller(self, target: Target) -> Target | None:
        """Return a candidate at the next size down."""
        if not (key := self.rules.size_key):
            return None
        below = [size for size in self._values[key] if size < value_of(target, key)]
        return self.changed(target, **{key: below[-1]}) if below else None

    def changed(self, target: Target, **changes: Any) -> Target | None:
        """Return the candidate with these values, or None if the space has no such one."""
        other = self._make(target, changes)
        return other if other and self.holds(other) else None

    def holds(self, target: Target) -> bool:
        """Tell whether it has the named values of some given target, as far as they apply to it."""
        named = ({key: value_of(given, key) for key in self._named} for given in self._given)
        own = self._settings(target, {})
        return any(self._settings(target, values) == own for values in named)

    def _settings(self, target: Target, changes: Mapping[str, Any]) -> Task:
        return _with_values(target, self._goal | dict(changes))

    def _make(self, target: Target, changes: Mapping[str, Any]) -> Target | None:
        settings, model = self._settings(target, changes), target.model
        try:
            settings.check(model)
        except Contradiction:  # Such as a batch size that a graph does not allow.
            return None
        if settings.skip_reason(model, self._device, self._gpu):
            return None
        update = {"benchmark": BENCHMARK, "settings": settings, "variant": {}}
        return target.model_copy(update=update).named()


def _short_setting(key: str, value: object) -> str:
    """A precision and a switch that is on need one word, which lets a row fit in its table."""
    return key if value is True else str(value) if key == "precision" else setting_text(key, value)


def _with_values(target: Target, changes: Values) -> Task:
    kind, values = type(target.settings), dict(target.settings)
    for key, value in changes.items():
        outer, dot, inner = key.partition(".")
        values[outer] = {**(values[outer] or {}), inner: value} if dot else value
    return kind(**kind.applicable(values, target.model))


def _named_keys(config: Mapping[str, Any]) -> set[str]:
    tables = [config.get("defaults") or {}]
    for benchmark in config["benchmarks"].values():
        tables += benchmark if isinstance(benchmark, list) else [benchmark]
    return {spelled(key, BENCHMARK_KEYS) or key for table in tables for key in table}
