"""Pass or fail each node by SuperBench's diagnosis rules."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from benchmill.accept.rules.baseline import Baseline
from benchmill.accept.rules.criteria import Floats
from benchmill.accept.rules.files import DiagnosisRule, Metrics
from benchmill.accept.verdicts import NodeVerdict
from benchmill.table.measurements import list_text
from benchmill.table.pairing import natural

_NOT_MEASURED = "FailedTest"


def diagnose(
    table: pd.DataFrame,
    rules: Sequence[DiagnosisRule],
    baseline: Baseline | None,
    allow_missing: bool,
    warnings: list[str],
) -> list[NodeVerdict]:
    """Return each node's verdict, with SuperBench's categories and details for those that fail."""
    judge = _Judge(table, baseline, Metrics(table.columns, warnings))
    for rule in rules:
        judge.apply(rule)
    if (only_unknown := judge.unknown & ~judge.broken).any():
        nodes = list_text(table.index[only_unknown])
        example = next(iter(judge.unknown_details[int(np.argmax(only_unknown))]))
        action = (
            "--allow-missing passes that, as SuperBench does"
            if allow_missing
            else "SuperBench would pass that silently, and --allow-missing does so with a warning"
        )
        warnings.append(
            f"no rule is broken on {nodes}, but a value is absent ({example}). {action}"
        )
    fails = judge.broken if allow_missing else judge.broken | judge.unknown
    verdicts = [
        judge.failure(index) if fails[index] else NodeVerdict(node)
        for index, node in enumerate(table.index)
    ]
    return sorted(verdicts, key=lambda verdict: natural(verdict.node))


class _Judge:
    """Applies one rule at a time to all nodes. Its arrays and lists have an item for each node."""

    def __init__(self, table: pd.DataFrame, baseline: Baseline | None, metrics: Metrics) -> None:
        self._table, self._baseline, self._metrics = table, baseline, metrics
        self._stored: dict[str, Floats | Mapping[str, Floats]] = {}
        self._categories: list[set[str]] = [set() for _ in table.index]
        self._details: list[list[str]] = [[] for _ in table.index]
        self.unknown_details: list[list[str]] = [[] for _ in table.index]
        self.broken = np.zeros(len(table), dtype=bool)

    @property
    def unknown(self) -> Any:
        """Whether a node lacks a value that a rule needs."""
        return np.array(list(map(bool, self.unknown_details)))

    def failure(self, index: int) -> NodeVerdict:
        unknown = self.unknown_details[index]
        categories = self._categories[index] | ({_NOT_MEASURED} if unknown else set())
        details = sorted(self._details[index] + unknown)
        return NodeVerdict(self._table.index[index], sorted(categories), details)

    def apply(self, rule: DiagnosisRule) -> None:
        if rule.function == "multi_rules":
            counts = self._combine(rule)
        else:
            names = self._metrics.select(rule, required=rule.function != "failure_check")
            values = self._table[names].to_numpy()
            if rule.criterion is None:
                self._stored[rule.name] = dict(zip(names, values.T, strict=True))
                return
            counts = self._test(rule, names, values)
            if rule.function == "failure_check":
                counts += np.isnan(values).sum(axis=1) + self._unmatched(rule)
        if rule.store:
            self._stored[rule.name] = counts
        else:
            self.broken |= counts > 0

    def _test(self, rule: DiagnosisRule, names: Sequence[str], values: Floats) -> Floats:
        """Return the number of metrics for which the criterion holds."""
        assert rule.criterion
        bases, tested = None, values
        if rule.function == "variance":
            if self._baseline is None:
                raise rule.error("a variance needs --baseline; `benchmill baseline` makes one")
            bases = np.array([self._baseline.of(name, rule) for name in names])
            tested = (values - bases) / bases
        absent = np.isnan(values)
        results = np.where(absent, np.nan, rule.test(tested))
        for node, column in np.argwhere(np.isnan(results)).tolist():
            why = "miss" if absent[node, column] else "undefined"
            self.unknown_details[node].append(f"{names[column]}_{why}")
        for node, column in np.argwhere(results == 1).tolist():
            facts = f"VAL: {values.item(node, column):.4f}"
            if bases is not None:
                percent = tested.item(node, column) * 100
                facts = f"B/L: {bases.item(column):.4f} {facts} VAR: {percent:.2f}%"
            self._details[node].append(f"{names[column]}({facts} Rule:{rule.criterion.text})")
            if not rule.store:
                self._categories[node].add(rule.category)
        return (results == 1).sum(axis=1, dtype=float)

    def _unmatched(self, rule: DiagnosisRule) -> int:
        """Count the patterns of a `failure_check` that match nothing, against every node."""
        unmatched = [p.pattern for p in rule.patterns if not self._metrics.matching(p)]
        for details, categories in zip(self._details, self._categories, strict=True):
            details += (f"{pattern}_miss" for pattern in unmatched)
            categories.update([rule.category] if unmatched else [])
        return len(unmatched)

    def _combine(self, rule: DiagnosisRule) -> Floats:
        assert rule.criterion
        results = np.broadcast_to(rule.test(self._stored), len(self._table))
        for node in np.flatnonzero(np.isnan(results)):
            self.unknown_details[node].append(f"{rule.name}_undefined")
        for node in np.flatnonzero(results == 1):
            self._details[node].append(f"{rule.name}:{rule.criterion.text}")
            self._categories[node].add(rule.category)
        return (results == 1).astype(float)
