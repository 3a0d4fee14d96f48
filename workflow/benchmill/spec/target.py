"""A target is one thing to measure; a suite is all the targets of a config."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, SerializeAsAny, field_validator

from benchmill.spec.hashing import digest, slug
from benchmill.spec.model import ModelInstance, ModelSpec
from benchmill.spec.registry import TASKS
from benchmill.spec.settings import Effort, Placement
from benchmill.spec.task import Task
from benchmill.spec.values import DeviceKind, Frozen
from benchmill.spec.variants import definition_of, named_by, shown_env


class Target(Frozen):
    benchmark: str
    name: str
    settings: SerializeAsAny[Task]
    model: ModelSpec | None = None
    """None for a task that runs no model."""
    effort: Effort = Effort()
    placement: Placement = Placement()
    smoke: bool = False
    variant: dict[str, Any] = Field(default_factory=dict)
    """What tells it from the config's other targets, where its settings do not: effort,
    placement, or more of a path than its last part."""

    @field_validator("settings", mode="before")
    @classmethod
    def _of_its_task(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        if settings["task"] not in TASKS:
            raise ValueError(f"no installed package provides the task {settings['task']!r}")
        return TASKS[settings["task"]].model_validate(settings)

    @property
    def params(self) -> dict[str, Any]:
        """All the values that apply to it. None of them is a secret or an absolute path."""
        params = definition_of(self.model) if self.model else {}
        if self.placement.env:
            params["env"] = shown_env(self.placement.env)
        if self.placement.numa is not None:
            params["numa"] = self.placement.numa
        return params | self.settings.applied(self.model) | self.variant

    def named(self) -> "Target":
        """Return it under its name: readable parts, and a hash that is the same on each machine."""
        settings, hashed = self.settings, named_by(self.params)
        what = self.model.name if self.model else settings.task * (settings.task != self.benchmark)
        parts = map(slug, filter(None, [what, *settings.name_parts()]))
        name = "-".join([slug(self.benchmark), *parts, digest([self.benchmark, hashed], 10)])
        return self.model_copy(update={"name": name})

    @property
    def gpus(self) -> int | Literal["all"]:
        """How many GPUs of this machine it uses."""
        if not self.settings.launch.launched:
            return 1 if self.placement.gpus == "any" else self.placement.gpus
        return 0 if self.placement.ray_address else self.settings.launch.ranks

    @property
    def gpus_take_turns(self) -> bool:
        """Whether its GPUs are measured one after another."""
        in_turn = not self.placement.parallel or self.settings.loads_other_gpus
        return in_turn and not self.settings.launch.launched

    @property
    def sees_gpus(self) -> bool:
        """Whether it runs on the host, and looks at whatever GPUs are there."""
        return self.settings.sees_gpus and self.placement.device != "cpu"

    @property
    def server_columns(self) -> dict[str, str]:
        """Where a server does the work, the columns that name it in place of this machine."""
        return self.model.endpoint.columns if self.model and self.model.endpoint else {}

    def applying(self, values: dict[str, Any]) -> "Target":
        """Return the target with these values in place of its settings' own."""
        return self.model_copy(update={"settings": self.settings.model_copy(update=values)})

    @property
    def instance(self) -> ModelInstance:
        assert self.model
        return self.settings.instance(self.model, self.smoke)


class Suite(Frozen):
    name: str
    results: Path
    targets: tuple[Target, ...]
    only: str | None = None
    fresh: bool = False
    fresh_since: float | None = None
    """For a command of several runs: `fresh` keeps what was built after this time."""
    interleave: bool | None = None
    fleet: tuple[str, ...] | Literal["all"] | None = None
    only_nodes: tuple[str, ...] | None = None
    max_wait: float | None = None
    max_job_time: float | None = None
    monitor_interval: float | None = 1.0
    config: dict[str, Any]
    """The config as it was read, with the overrides in place."""
    notes: tuple[str, ...] = ()
    """Things in the config that have no effect."""
    summary: dict[str, Any] | None = None
    """For another tool's config: what `write_summary` needs to write that tool's results."""

    @property
    def selected(self) -> list[Target]:
        return [target for target in self.targets if re.search(self.only or "", target.name)]

    def interleaves(self, device: DeviceKind) -> bool:
        """Whether targets on this kind of device take turns. By default, those on a CPU do."""
        return device == "cpu" if self.interleave is None else self.interleave

    @property
    def folder(self) -> Path:
        return self.results / self.name
