"""Statistics over nodes, by SuperBench's summary rules."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmill.accept.rules.criteria import Floats
from benchmill.accept.rules.files import Metrics, SummaryRule
from benchmill.table.measurements import group_by

_RANK = re.compile(r":[^:/]*$")


class Statistic(NamedTuple):
    category: str
    metric: str
    statistic: str
    value: float | None
    """None where there are too few values."""


def rules_for_all(table: pd.DataFrame, statistics: list[str]) -> list[SummaryRule]:
    """Return rules that name every metric, with its ranks pooled."""
    entries = dict.fromkeys(name.partition("/")[0] for name in table.columns if "/" in name)
    return [SummaryRule(entry, "", entry, [], statistics, True) for entry in entries]


def summarize(
    table: pd.DataFrame, rules: Sequence[SummaryRule], warnings: list[str]
) -> Iterator[Statistic]:
    for rule, name, members in pools(table, rules, warnings):
        values = values_of(table, members)
        for statistic in rule.statistics:
            yield Statistic(rule.category, name, statistic, _statistic(statistic, values))


def pools(
    table: pd.DataFrame, rules: Sequence[SummaryRule], warnings: list[str]
) -> Iterator[tuple[SummaryRule, str, list[str]]]:
    """Yield each rule with the name of a pool of its metrics, and the metrics in that pool."""
    metrics = Metrics(table.columns, warnings)
    # A site's file has rules for benchmarks that a run leaves out, but one rule at least must fit.
    patterns = [pattern for rule in rules for pattern in rule.patterns]
    if patterns and not any(map(metrics.matching, patterns)):
        metrics.select(rules[0])
    for rule in rules:
        if rule.patterns:
            names = metrics.select(rule, required=False)
        else:
            names = [name for name in table.columns if name.startswith(f"{rule.name}/")]
        pooled = group_by(names, lambda name: _pooled_name(name, rule.aggregate))  # noqa: B023
        for name in sorted(pooled):
            yield rule, name, pooled[name]


def values_of(table: pd.DataFrame, metrics: Sequence[str]) -> Floats:
    values = np.concatenate([table[name].to_numpy() for name in metrics])
    return values[np.isfinite(values)]


def without_rank(metric: str) -> str:
    return _RANK.sub("", metric)


def _pooled_name(metric: str, aggregate: bool | re.Pattern[str]) -> str:
    if not aggregate:
        return metric
    if aggregate is True or not (match := aggregate.search(metric)):
        return without_rank(metric)
    starred, position = "", 0
    for start, end in map(match.span, range(1, aggregate.groups + 1)):
        if start >= position:  # Otherwise the group is inside another, or matched nothing.
            starred, position = f"{starred}{metric[position:start]}*", end
    return starred + metric[position:]


def _statistic(name: str, values: Floats) -> float | None:
    if name == "count":
        return len(values)
    if len(values) < (2 if name == "std" else 1):
        return None
    if name.startswith("p"):
        return float(np.percentile(values, int(name[1:])))
    return float(values.std(ddof=1) if name == "std" else getattr(values, name)())
