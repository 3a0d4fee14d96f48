"""Read SuperBench's baseline.json, and make one from a fleet."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from benchmill.accept.rules.criteria import Floats
from benchmill.accept.rules.files import DiagnosisRule, Metrics, Rule, SummaryRule
from benchmill.accept.rules.summary import pools, values_of, without_rank
from benchmill.accept.rules.table import read_text
from benchmill.results.csvfile import ResultsError
from benchmill.table.measurements import list_text, pluralize

_FORM = "a baseline is one JSON object of metrics and numbers; `benchmill baseline` makes one"


@dataclass(frozen=True)
class Baseline:
    path: Path
    values: dict[str, float | None]

    def of(self, metric: str, rule: Rule) -> float:
        """Look a metric up by its name, and then without its rank, or else by its benchmark."""
        entry = metric.partition("/")[0]
        general = without_rank(metric)
        keys = [metric, general] if general != metric else [metric, entry, entry.partition(":")[0]]
        value = next((self.values[key] for key in keys if key in self.values), None)
        if value is None:
            raise rule.error(f"{self.path} has no baseline for {metric}")
        if value == 0:
            raise rule.error(f"{self.path} has 0 for {metric}, and a variance divides by that")
        return value


def read_baseline(path: Path) -> Baseline:
    if path.is_dir():
        raise ResultsError(f"{path}: is a folder, but {_FORM}")
    try:
        values = TypeAdapter(dict[str, FiniteFloat | None]).validate_json(read_text(path))
    except ValidationError as error:
        problem = error.errors()[0]
        what = f"{problem['loc'][0]} is not a number" if problem["loc"] else problem["msg"]
        raise ResultsError(f"{path}: {what}; {_FORM}") from None
    return Baseline(path, values)


def make_baseline(
    table: pd.DataFrame,
    summary_rules: Sequence[SummaryRule],
    rules: Sequence[DiagnosisRule],
    warnings: list[str],
) -> dict[str, float]:
    """Return the mean of each pool of metrics, without the values that break one of `rules`."""
    metrics = Metrics(table.columns, warnings)
    tests: dict[str, list[DiagnosisRule]] = {}
    for rule in rules:
        if rule.function in ("variance", "value", "failure_check"):
            for name in metrics.select(rule, required=False):
                tests.setdefault(name, []).append(rule)
    baseline: dict[str, float] = {}
    dropped, empty = 0, []
    for summary_rule, name, members in pools(table, summary_rules, warnings):
        values = values_of(table, members)
        own = {rule.name: rule for member in members for rule in tests.get(member, [])}
        sound = _sound(values, list(own.values()))
        dropped += len(values) - len(sound)
        if not len(sound):
            empty.append(name)
            continue
        # A name with a star in it could never be looked up.
        keys = [name] if isinstance(summary_rule.aggregate, bool) else members
        baseline |= dict.fromkeys(keys, float(f"{sound.mean():.6g}"))
    if dropped:
        warnings.append(f"the means leave out {pluralize(dropped, 'value')} that broke a rule")
    if empty:
        warnings.append(f"no value is left for {list_text(empty)}")
    return dict(sorted(baseline.items()))


def _sound(values: Floats, rules: Sequence[DiagnosisRule]) -> Floats:
    """Drop the values that break a rule, against the mean of the rest, until none does.

    The first round is against the median, since one wild value can move a mean past all others.
    """
    for rule in (rule for rule in rules if rule.function != "variance"):
        values = values[np.broadcast_to(rule.test(values) != 1, values.shape)]
    variances = [rule for rule in rules if rule.function == "variance"]
    first = True
    while variances and len(values) and (base := np.median(values) if first else values.mean()):
        broken = np.zeros(len(values), dtype=bool)
        for rule in variances:
            broken |= rule.test((values - base) / base) == 1
        if not (first or broken.any()):
            break
        values, first = values[~broken], False
    return values
