"""Expand one benchmark into its targets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from benchmill.config.document import Node
from benchmill.config.fields import validate, value_of
from benchmill.config.models import resolve_path
from benchmill.config.spelling import choice, known_entries, respelled, spelled
from benchmill.runner.environment import TF32_OVERRIDES
from benchmill.spec.model import ModelSpec
from benchmill.spec.registry import TASKS, PluginError
from benchmill.spec.settings import Effort, Placement
from benchmill.spec.target import Target
from benchmill.spec.task import Contradiction, Task
from benchmill.spec.values import DeviceChoice, FunctionPath, asks_for_nothing

Exclusion = dict[str, list[Any]]


@dataclass
class Context:
    """What the rest of the config gives each benchmark."""

    base: Path
    models: Mapping[str, ModelSpec]
    defaults: Mapping[str, Node]
    device: DeviceChoice
    device_is_forced: bool
    notes: list[str] = field(default_factory=list)


@cache
def keys_of(settings: type[Task]) -> dict[str, None]:
    """In order, and quick to search."""
    tables = (settings.model_fields, Effort.model_fields, Placement.model_fields, ["exclude"])
    return dict.fromkeys(key for table in tables for key in table)


@cache
def _defaults_of(settings: type[Task]) -> dict[str, Any]:
    return {key: definition.default for key, definition in settings.model_fields.items()}


BENCHMARK_KEYS = dict.fromkeys(sorted(k for kind in TASKS.usable.values() for k in keys_of(kind)))


class Matrix:
    def __init__(self, name: str, node: Node, context: Context) -> None:
        self._name, self._node, self._context = name, node, context
        self._own = own = respelled(node.entries(f"the benchmark {name!r}"), BENCHMARK_KEYS)
        self._settings = self._task()
        self._defaults = _defaults_of(self._settings)
        known = keys_of(self._settings)
        self._require_known(known)
        inherited = {key: value for key, value in context.defaults.items() if key in known}
        self._entries = inherited | own
        if "env" in inherited and "env" in own:
            self._entries["env"] = inherited["env"].merged(own["env"])

    def size(self) -> int:
        """Its combinations, before equal and excluded ones are dropped."""
        axes = self._entries.keys() & self._defaults.keys() - set(self._settings.list_keys)
        sizes = [len(self._entries[key].each()) for key in axes - {*self._settings.table_keys}]
        for key in axes & {*self._settings.table_keys}:
            tables = (node.entries(key).values() for node in self._entries[key].each())
            sizes.append(sum(math.prod(len(x.each()) for x in table) for table in tables))
        return math.prod(sizes)

    def targets(self) -> list[Target]:
        """Return a target for each point. They have no names yet, and some may be equal."""
        effort, placement = self._effort(), self._placement()
        without_ray = placement.model_copy(update={"ray_address": None})
        axes = {key: self._axis(key) for key in self._entries if key in self._defaults}
        for key, definition in self._settings.model_fields.items():
            if definition.is_required() and key not in axes:
                raise self._node.error(f"the benchmark {self._name!r} needs a `{key}`")
        own_rules, rules = self._rules(self._own), self._rules(self._context.defaults)
        unused_rules, unused_keys = list(own_rules), set(self._own) & set(axes)
        targets = []
        for combination in product(*axes.values()):
            point = dict(zip(axes, combination, strict=True))
            model = self._context.models[point["model"]] if "model" in point else None
            values = self._settings.applicable(point, model)
            seen = self._defaults | point | {k: v for k, v in values.items() if v is not None}
            matched = [rule for rule in own_rules + rules if _matches(rule, seen)]
            if matched:
                unused_rules = [rule for rule in unused_rules if rule not in matched]
                continue
            settings = self._settings(**values)
            try:
                settings.check(model)
            except Contradiction as error:
                raise self._entries.get(error.key, self._node).error(str(error)) from None
            self._context.notes += (f"{self._node.where}: {note}" for note in settings.notes())
            unused_keys -= values.keys()
            placed = placement if settings.launch.on_ray else without_ray
            if settings.launch.ranks == "all" and placed.ray_address:
                raise self._entries["ranks"].error("ranks: all cannot count a Ray cluster's GPUs")
            targets.append(
                Target(
                    benchmark=self._name,
                    name="",
                    settings=settings,
                    model=model,
                    effort=self._effort_for(settings, effort),
                    placement=placed,
                )
            )
        if not targets:
            raise self._entries["exclude"].error(f"exclude leaves {self._name!r} an empty matrix")
        self._report_unused(unused_keys, unused_rules, axes)
        return targets

    def _task(self) -> type[Task]:
        node = self._own.get("task") or self._context.defaults.get("task")
        if node is None or node.value is None:
            known_entries(self._own, BENCHMARK_KEYS, f"the benchmark {self._name!r}")
            tasks = ", ".join(TASKS)
            raise self._node.error(f"the benchmark {self._name!r} needs a `task`: one of {tasks}")
        try:
            return TASKS[choice(node, TASKS, "task")]
        except PluginError as error:
            raise node.error(str(error)) from None

    def _require_known(self, known: Mapping[str, None]) -> None:
        task = self._defaults["task"]
        for key, node in self._own.items():
            if key in BENCHMARK_KEYS and key not in known:
                owners = [name for name, kind in TASKS.usable.items() if key in keys_of(kind)]
                raise node.error(f"{key!r} is a key of {', '.join(owners)}, not of {task}")
        known_entries(self._own, known, f"the {task} benchmark {self._name!r}")

    def _effort(self) -> Effort:
        entries = {key: node for key, node in self._entries.items() if key in Effort.model_fields}
        effort = validate(Effort, entries, self._name)
        if effort.timeout is not None and effort.timeout <= effort.duration:
            raise entries["timeout"].error(
                f"timeout: {effort.timeout:g} would stop a duration of {effort.duration:g} s"
            )
        return effort

    def _effort_for(self, settings: Task, effort: Effort) -> Effort:
        effort, ignored = settings.effort_for(effort)
        for key in ignored.keys() & self._own.keys():
            note = f"{self._own[key].where}: {key} has no effect on {ignored[key]}"
            self._context.notes.append(note)
        return effort

    def _placement(self) -> Placement:
        entries = {k: node for k, node in self._entries.items() if k in Placement.model_fields}
        placement = validate(Placement, entries, self._name)
        for name in placement.env:
            if name in TF32_OVERRIDES:
                raise entries["env"].error(f"{name} would override `precision`; use fp32 or tf32")
            if "=" in name or "\0" in name + placement.env[name]:
                raise entries["env"].error(f"{name!r} cannot be an environment variable")
        if self._context.device_is_forced or "device" not in entries:
            return placement.model_copy(update={"device": self._context.device})
        return placement

    def _axis(self, key: str) -> list[Any]:
        node = self._entries[key]
        if key in self._settings.list_keys:
            return [value_of(self._settings, key, node)]
        if not node.each():
            raise node.error(f"{key} is an empty list, which leaves {self._name!r} an empty matrix")
        if key in self._settings.table_keys:
            return [self._value(key, x) for item in node.each() for x in self._points(key, item)]
        return [self._value(key, item) for item in node.each()]

    def _points(self, key: str, table: Node) -> list[Node]:
        """Expand a mapping's lists. A word such as `on` or `1.10` stays as it was typed."""
        axes = {name: node.each() for name, node in table.entries(key).items()}
        for name in (name for name, items in axes.items() if not items):
            raise table.error(f"{name} is an empty list, which leaves an empty matrix")
        typed = [
            [x if str(x.text).lower() == str(x.value).lower() else x.as_typed() for x in items]
            for items in axes.values()
        ]
        return [Node(dict(zip(axes, x, strict=True)), table.where) for x in product(*typed)]

    def _value(self, key: str, node: Node) -> Any:
        value = value_of(self._settings, key, node)
        if key == "model":
            return choice(node, self._context.models, key)
        if isinstance(value, FunctionPath):
            if not (file := resolve_path(value.file, self._context.base, node)).is_file():
                raise node.error(f"{key}: there is no file {file}")
            return FunctionPath(f"{file}:{value.function}")
        return resolve_path(value, self._context.base, node) if isinstance(value, Path) else value

    def _rules(self, entries: Mapping[str, Node]) -> list[Exclusion]:
        if "exclude" not in entries or entries["exclude"].value is None:
            return []
        rules = []
        for node in entries["exclude"].each():
            rule = respelled(node.entries("each item of exclude"), BENCHMARK_KEYS)
            if entries is not self._own and not self._can_apply(rule):
                continue
            known_entries(rule, self._defaults, "exclude")
            if not rule:
                raise node.error("an empty item of exclude would match every target")
            rules.append({k: [self._value(k, item) for item in v.each()] for k, v in rule.items()})
        return rules

    def _can_apply(self, rule: Mapping[str, Node]) -> bool:
        """False for a rule of `defaults` that is about another task."""
        others = {key for kind in TASKS.usable.values() for key in kind.model_fields}
        task = rule["task"].plain() if "task" in rule else self._defaults["task"]
        foreign = spelled(str(task), TASKS) not in (None, self._defaults["task"])
        return not foreign and not rule.keys() & (others - self._defaults.keys())

    def _report_unused(
        self, keys: set[str], rules: list[Exclusion], axes: dict[str, list[Any]]
    ) -> None:
        for key in sorted(keys):
            message = f"{key} has no effect on any target of {self._name!r}"
            plain = all(asks_for_nothing(value, self._defaults[key]) for value in axes[key])
            if key in self._settings.unused_errors and not plain:
                raise self._own[key].error(f"{message}: {self._settings.unused_errors[key]}")
            self._context.notes.append(f"{self._own[key].where}: {message}")
        for rule in rules:
            where = self._own["exclude"].where
            self._context.notes.append(f"{where}: no target matches the exclusion {rule}")


def _matches(rule: Exclusion, values: Mapping[str, Any]) -> bool:
    return all(values[key] in allowed for key, allowed in rule.items())
