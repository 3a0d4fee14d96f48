"""Find tasks and runtimes through entry points, the built-in ones too."""

import sys
import tomllib
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from benchmill.spec.task import Task

T = TypeVar("T")

_HOME = Path(__file__).resolve().parents[2]


class PluginError(ValueError):
    """An entry point cannot be used."""


class Registry(Mapping[str, T]):
    """Loads each entry when it is first asked for, so that a job imports only its own task."""

    def __init__(self, group: str, kind: type) -> None:
        self._group, self._kind = group, kind
        self._loaded: dict[str, T] = {}

    @cached_property
    def _entries(self) -> dict[str, list[metadata.EntryPoint]]:
        plugins = [x for x in _installed().select(group=self._group) if x.dist.name != "benchmill"]  # type: ignore[union-attr]
        entries: dict[str, list[metadata.EntryPoint]] = {}
        for entry in sorted([*_built_in(self._group), *plugins], key=lambda entry: entry.name):
            entries.setdefault(entry.name, []).append(entry)
        return entries

    def __getitem__(self, name: str) -> T:
        if name not in self._loaded:
            entry, *others = self._entries[name]
            what = f"the entry point {name!r} of {self._group} ({entry.value})"
            if others:
                raise PluginError(f"{what} is also defined as {others[0].value}; uninstall one")
            try:
                loaded = entry.load()
            except (Exception, SystemExit) as error:
                raise PluginError(f"{what} cannot be loaded: {error!r}") from error
            if not (issubclass if isinstance(loaded, type) else isinstance)(loaded, self._kind):
                raise PluginError(f"{what} is not a {self._kind.__name__}")
            if self._kind is Task and loaded.model_fields["task"].default != name:
                raise PluginError(f"{what} must have {name!r} as the default of its `task`")
            self._loaded[name] = loaded
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    @cached_property
    def usable(self) -> dict[str, T]:
        """All that can be loaded. A broken plugin is an error only for a config that names it."""
        for name in self:
            try:
                self[name]
            except PluginError as error:
                print(f"warning: {error}", file=sys.stderr)
        return {name: self._loaded[name] for name in self if name in self._loaded}


@cache
def _installed() -> metadata.EntryPoints:
    return metadata.entry_points()  # type: ignore[return-value]


def _built_in(group: str) -> list[metadata.EntryPoint]:
    """Read this copy's own entry points, since a job may run it where it is not installed."""
    if _HOME.name == "workflow":
        project = tomllib.loads((_HOME.parent / "pyproject.toml").read_text("utf-8"))["project"]
        declared = project["entry-points"][group]
        return [metadata.EntryPoint(name, declared[name], group) for name in declared]
    own = metadata.distributions(name="benchmill", path=[str(_HOME)])
    return [
        entry for distribution in own for entry in distribution.entry_points.select(group=group)
    ]


TASKS: Registry[type[Task]] = Registry("benchmill.tasks", Task)


def task_named(name: str) -> type[Task]:
    """Return a row's task. Results are readable where their plugin is not installed."""
    return TASKS.usable.get(name, Task)


def plugin_source(item: object) -> Path | None:
    """Return the package or file that defines a class or holds a module, unless it is ours."""
    module = item if isinstance(item, str) else item.__module__
    top = module.partition(".")[0]
    if top == "benchmill" or (spec := find_spec(top)) is None:
        return None
    return Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
