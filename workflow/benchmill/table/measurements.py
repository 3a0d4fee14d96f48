"""Rows grouped the way people read them: one measurement for each target, device and case."""

import json
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

from benchmill.results.rows import Row
from benchmill.results.status import Status
from benchmill.spec.cases import CaseKind
from benchmill.spec.metrics import METRICS
from benchmill.spec.registry import task_named
from benchmill.spec.task import Display, Task
from benchmill.spec.values import asks_for_nothing
from benchmill.spec.variants import DEFINITION_KEYS

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
RowKey = tuple[str, str, str, str]
"""The measurement that a row is of: its target, node, device and case."""

RATES = ("throughput", "busbw", "bandwidth", "flops", "algbw")
_TIMES = ("latency", "latency_mean", "step_time", "latency_p50")
_HEADLINES = (*RATES, *_TIMES)
_ONLINE_HEADLINES = ("latency_mean", *_HEADLINES)
_SETTING_COLUMNS = ("task", "model", "runtime", "precision", "scenario", "batch_size", "ranks")
_SHARED_KEYS = {*DEFINITION_KEYS, "env", "numa"}


@dataclass(eq=False, slots=True)
class Measurement:
    row: Row
    """One of its rows, for the columns that they share: one that is not `ok`, if any."""
    metrics: dict[str, Row] = field(default_factory=dict)
    source: str = ""
    """The run that it is from, where several are read together."""
    peers: int = 1
    """How many devices it stands for."""
    stored_as: str = ""
    """Its target's name in its own run, where it has been given that of another run."""
    labelled: bool = False
    """Its run's label was added to its name, since another run has another target of that name."""

    @property
    def ok(self) -> bool:
        return self.row.status == Status.OK

    @property
    def task(self) -> type[Task]:
        return task_named(self.row.task)

    @property
    def display(self) -> Display:
        return self.task.display

    @property
    def flags(self) -> list[str]:
        paired = self.metrics.get("speedup", self.row)
        return list(dict.fromkeys((*self.row.flag_names, *paired.flag_names)))

    @property
    def smoke(self) -> bool:
        return "smoke" in self.flags

    @property
    def settings(self) -> Mapping[str, Any]:
        return _parsed(self.row.params)

    @property
    def chosen(self) -> Mapping[str, Any]:
        """The settings that a label must give, since a reader would not assume them."""
        return chosen_settings(self.row.task, self.row.params)

    @property
    def place(self) -> tuple[str, str, str]:
        """Its run, its nodes and its model of device."""
        return self.source, self.row.node, self.row.device_name

    @property
    def workload_key(self) -> Hashable:
        """A key that is equal for measurements of the same work, however it was run."""
        return json.dumps(self.task.workload(self._values), sort_keys=True)

    def key_without(self, *ignored: str) -> Hashable:
        """Return a key that is equal for measurements whose settings differ only in these."""
        kept = {key: value for key, value in self._values.items() if key not in ignored}
        return json.dumps(kept, sort_keys=True)

    @property
    def _values(self) -> dict[str, Any]:
        return {name: getattr(self.row, name) for name in _SETTING_COLUMNS} | dict(self.chosen)

    @property
    def params(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.chosen.items())

    @property
    def time(self) -> Row | None:
        return self.metrics.get("latency_mean") or self.metrics.get("step_time")

    @property
    def headlines(self) -> list[Row]:
        """The metrics that say how fast it is, the most telling first."""
        return [self.metrics[name] for name in self._speed_metrics() if self.positive(name)]

    @property
    def headline(self) -> Row | None:
        for name in self._speed_metrics():
            if name in self.metrics and self.positive(name):
                return self.metrics[name]
        return None

    @property
    def rate(self) -> Row | None:
        """The metric that ranks the ways to run a workload. A call's time would ignore its size."""
        row = self.headline
        timed = row and row.metric == "latency_mean" and self.positive("throughput")
        return self.metrics["throughput"] if timed else row

    @property
    def judged(self) -> list[Row]:
        """The metrics that get a verdict: the headline, and any more that the task asks for."""
        return self.headlines[: None if self.task.judged_metrics(self.row.scenario) else 1]

    @property
    def speed(self) -> float:
        """Larger is faster, and 0 is unknown. Only a ratio of two means something."""
        return speed_of(row) if (row := self.headline) else 0.0

    def value(self, metric: str) -> float | None:
        row = self.metrics.get(metric)
        return row.value if row and row.value is not None and math.isfinite(row.value) else None

    def positive(self, metric: str) -> float:
        """The value, or 0 where there is none that a ratio or a log axis could take."""
        return max(self.value(metric) or 0.0, 0.0)

    def shown(self, metric: str) -> str:
        return value_text(self.metrics.get(metric))

    def _speed_metrics(self) -> tuple[str, ...]:
        # An epoch is a part of its target's own metric, and no measurement apart.
        if not self.ok or self.row.kind == CaseKind.EPOCH:
            return ()
        judged = self.task.judged_metrics(self.row.scenario)
        return judged or _headlines(self.row.task, self.row.scenario == "online")


@cache
def _headlines(task: str, online: bool) -> tuple[str, ...]:
    """A task's own measures of speed come before the standard ones."""
    own = (name for name, metric in task_named(task).metrics.items() if metric.better)
    standard = _ONLINE_HEADLINES if online else _HEADLINES
    return *(name for name in own if name not in METRICS), *standard


@cache
def is_rate(task: str, metric: str) -> bool:
    """Tell whether more of a measure of speed is better."""
    return (METRICS | task_named(task).metrics)[metric].better != "lower"


@cache
def _parsed(params: str) -> Mapping[str, Any]:
    return json.loads(params)


@cache
def defaults_of(task: str) -> Mapping[str, Any]:
    return {key: each.default for key, each in task_named(task).model_fields.items()}


@cache
def chosen_settings(task: str, params: str) -> Mapping[str, Any]:
    """Leave out of `params` its defaults, and what is not the task's own."""
    plain = json.loads(json.dumps(defaults_of(task), default=repr))
    return {
        key: value
        for key, value in _parsed(params).items()
        if is_setting(task, key) and not (key in plain and asks_for_nothing(value, plain[key]))
    }


def is_setting(task: str, key: str) -> bool:
    """Tell a key of a task or a variant from one that all of a model's or a benchmark's share."""
    return key in defaults_of(task) or key not in _SHARED_KEYS


def key_of(row: Row) -> RowKey:
    return row.target, row.node, row.device, row.case


def group(rows: Iterable[Row], source: str = "") -> list[Measurement]:
    found: dict[RowKey, Measurement] = {}
    for row in rows:
        if (measurement := found.get(key := key_of(row))) is None:
            measurement = found[key] = Measurement(row, source=source)
        elif row.status != Status.OK and not measurement.row.fails:
            measurement.row = row
        if row.metric:
            measurement.metrics[row.metric] = row
    return list(found.values())


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Groups in the order of their first items."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def median_devices(measurements: Iterable[Measurement]) -> list[Measurement]:
    """Of the devices of one model that measured the same thing, the one of median speed."""
    alike = group_by(
        (m for m in measurements if m.ok),
        lambda m: (m.source, m.row.target, m.row.case, m.row.device_name, m.row.ranks),
    )
    found = []
    for peers in alike.values():
        middle = peers[0]
        if len(peers) > 1:
            middle = sorted(peers, key=lambda m: m.speed)[(len(peers) - 1) // 2]
            middle = replace(middle, peers=len(peers))
        found.append(middle)
    return found


def speed_of(row: Row) -> float:
    assert row.value
    return row.value if is_rate(row.task, row.metric) else 1 / row.value


def relative_width(row: Row) -> float | None:
    """Half of the interval, as a share of the value. `ci_low` is cut off at 0, and no guide."""
    if row.ci_high is None or not row.value or row.repeats == 1:
        return None
    width = abs(row.ci_high / row.value - 1)
    return width if math.isfinite(width) else None


def number_text(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def value_text(row: Row | None) -> str:
    """A value to three digits, and the half-width of its interval as a share of it."""
    if row is None or row.value is None:
        return ""
    width = relative_width(row)
    return number_text(row.value) + ("" if width is None else f" ±{width:.1%}")


def unit_of(row: Row) -> str:
    integers = row.metric == "flops" and row.precision == "int8"
    return "TOP/s" if integers else row.unit


def amount_text(row: Row) -> str:
    """Such as "4.2 ms"."""
    return f"{number_text(row.value or 0.0)} {unit_of(row)}".strip()


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def list_text(names: Iterable[str], most: int = 3) -> str:
    """Such as "a, b, c and 9 more"."""
    unique = list(dict.fromkeys(names))
    rest = len(unique) - most
    return ", ".join(unique[:most]) + (f" and {rest:,} more" if rest > 0 else "")
