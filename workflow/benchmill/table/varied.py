"""Find the settings that differ between targets, which `params` holds as JSON."""

import json
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Literal

from benchmill.results.rows import COLUMNS, Row
from benchmill.table.measurements import defaults_of, is_setting


def varied_settings(
    rows: Iterable[Row], within: Literal["benchmark", "task"], fill: bool = False
) -> Callable[[Row], dict[str, Any]]:
    """Return a function that gives a row's values of the keys that vary in its benchmark or task.

    A key does not vary merely because it cannot apply to some rows. With `fill`, those get its
    default.
    """
    groups: dict[tuple[str, str], dict[str, dict[str, Any]]] = {}
    for row in rows:
        group = groups.setdefault((getattr(row, within), row.task), {})
        if row.params not in group:
            group[row.params] = _defaults(row.task) | json.loads(row.params)
    varied = {}
    for (name, task), group in groups.items():
        keys = {key for settings in group.values() for key in settings} - set(COLUMNS)
        keys = {key for key in keys if is_setting(task, key) and _varies(task, key, group.values())}
        for params, settings in group.items():
            own = keys if fill else keys & json.loads(params).keys()
            varied[name, task, params] = {key: settings.get(key) for key in sorted(own)}
    return lambda row: varied[getattr(row, within), row.task, row.params]


def _varies(task: str, key: str, group: Iterable[dict[str, Any]]) -> bool:
    values = [None if (value := settings.get(key)) == [] else value for settings in group]
    if defaults_of(task).get(key) == "auto":
        values = [value for value in values if value not in (None, "auto")]
    return any(value != values[0] for value in values)


@cache
def _defaults(task: str) -> dict[str, Any]:
    defaults = {key: value for key, value in defaults_of(task).items() if value != "auto"}
    return {key: value for key, value in defaults.items() if isinstance(value, str | int | float)}
