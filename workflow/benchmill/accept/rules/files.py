"""Read a file of diagnosis rules or of summary rules, and find the metrics that a rule names."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from benchmill.accept.rules.criteria import Criterion, CriterionError, Floats, parse_criterion
from benchmill.config.document import ConfigError, Node, suggestion
from benchmill.config.fields import value_of
from benchmill.config.reading import read_document
from benchmill.config.spelling import respelled
from benchmill.config.superbench.entry import structure
from benchmill.spec.values import Frozen
from benchmill.table.measurements import group_by

_DIAGNOSIS_KEYS = ("function", "criteria", "store", "categories", "metrics")
_SUMMARY_KEYS = ("statistics", "aggregate", "categories", "metrics")
_STATISTIC = re.compile(r"mean|min|max|std|count|p[0-9]{1,2}")


class _RuleKeys(Frozen):
    function: Literal["variance", "value", "failure_check", "multi_rules"]
    store: bool


@dataclass(frozen=True)
class Rule:
    name: str
    where: str
    category: str
    patterns: list[re.Pattern[str]]

    def about(self, text: str) -> str:
        return f"{self.where}: rule {self.name!r}: {text}"

    def error(self, text: str) -> ConfigError:
        return ConfigError(self.about(text))


@dataclass(frozen=True)
class DiagnosisRule(Rule):
    function: str
    criterion: Criterion | None
    """None for a rule that only stores its values."""
    store: bool

    def test(self, argument: Floats | Mapping[str, Any]) -> Floats:
        assert self.criterion
        try:
            return self.criterion(argument)
        except CriterionError as error:
            raise self.error(f"criteria: {error}") from None


@dataclass(frozen=True)
class SummaryRule(Rule):
    statistics: list[str]
    aggregate: bool | re.Pattern[str]


class Metrics:
    """The names of the metrics in some results."""

    def __init__(self, names: Iterable[str], warnings: list[str]) -> None:
        self._by_benchmark = group_by((name for name in names if "/" in name), _benchmark)
        self._warnings = warnings

    def matching(self, pattern: re.Pattern[str]) -> list[str]:
        text = pattern.pattern
        names = self._by_benchmark.get(_benchmark(text), []) if "/" in text else []
        return [name for name in names if name == text or pattern.search(name)]

    def select(self, rule: Rule, required: bool = True) -> list[str]:
        """Return a rule's metrics, and warn of each pattern that matches none."""
        matches = {pattern.pattern: self.matching(pattern) for pattern in rule.patterns}
        unmatched = [
            f"{pattern} matches no metric. {self._hint(pattern)}"
            for pattern, names in matches.items()
            if not names
        ]
        if required and len(unmatched) == len(matches):
            raise rule.error(unmatched[0])
        self._warnings += map(rule.about, unmatched)
        return sorted({name for names in matches.values() for name in names})

    def _hint(self, pattern: str) -> str:
        if "/" not in pattern:
            return "A pattern has the form BENCHMARK/REGEX."
        if names := self._by_benchmark.get(benchmark := _benchmark(pattern)):
            return f"One of that benchmark's is {names[-1]}; `benchmill summarize` lists all."
        hint = suggestion(benchmark, self._by_benchmark)
        return f"The results have no benchmark {benchmark!r}. {hint}".strip()


def _benchmark(name: str) -> str:
    return name.partition("/")[0].partition(":")[0]


def read_diagnosis_rules(path: Path, warnings: list[str]) -> list[DiagnosisRule]:
    rules = []
    for rule, keys in _rules(path, _DIAGNOSIS_KEYS, warnings):
        store = "store" in keys and _value(rule, "store", keys)
        function, criterion = "", None
        if "criteria" in keys or not store:
            _require(rule, keys, "function", "criteria")
            function = _value(rule, "function", keys)
            try:
                criterion = parse_criterion(keys["criteria"].name("criteria"))
            except CriterionError as error:
                raise rule.error(f"criteria: {error}") from None
        if function != "multi_rules":
            _require(rule, keys, "metrics")
        rules.append(
            DiagnosisRule(**vars(rule), function=function, criterion=criterion, store=store)
        )
    if all(rule.store for rule in rules):
        raise ConfigError(f"{path}: every rule has `store: true`, so none could fail a node")
    return rules


def read_summary_rules(path: Path, warnings: list[str]) -> list[SummaryRule]:
    rules = []
    for rule, keys in _rules(path, _SUMMARY_KEYS, warnings):
        _require(rule, keys, "statistics", "metrics")
        statistics = [node.name("a statistic").lower() for node in keys["statistics"].each()]
        for name in statistics:
            if not _STATISTIC.fullmatch(name):
                raise rule.error(
                    f"unknown statistic {name!r}; use mean, min, max, std, count, or p1 to p99"
                )
        given = keys.get("aggregate", Node(False, rule.where))
        aggregate = given.value if isinstance(given.value, bool) else _pattern(given, rule.name)
        if isinstance(aggregate, re.Pattern) and not aggregate.groups:
            raise rule.error("aggregate is true, false, or a regular expression with a (group)")
        rules.append(SummaryRule(**vars(rule), statistics=statistics, aggregate=aggregate))
    return rules


def _rules(
    path: Path, known: tuple[str, ...], warnings: list[str]
) -> Iterator[tuple[Rule, dict[str, Node]]]:
    section = read_document(path)
    for key in ("superbench", "rules"):
        entries = respelled(section.entries("a file of rules"), [key])
        section = entries.get(key, Node(None, section.where))
    if not section.entries("rules"):
        raise ConfigError(f"{path}: has no rules under `superbench.rules`")
    for name, node in section.value.items():
        what = f"the rule {name!r}"
        if "statistics" in node.entries(what) and "statistics" not in known:
            raise node.error(f"{what} is a summary rule; give this file to `benchmill summarize`")
        if "criteria" in node.entries(what) and "criteria" not in known:
            raise node.error(f"{what} is a diagnosis rule, and summary rules are needed here")
        keys = structure(node, known, what, warnings)
        keys = {key: item for key, item in keys.items() if item.value not in (None, [])}
        _require(Rule(name, node.where, "", []), keys, "categories")
        category = ",".join(item.name("categories") for item in keys["categories"].each())
        patterns = keys["metrics"].each() if "metrics" in keys else []
        yield Rule(name, node.where, category, [_pattern(item, name) for item in patterns]), keys


def _require(rule: Rule, keys: dict[str, Node], *names: str) -> None:
    if absent := [name for name in names if name not in keys]:
        raise rule.error(f"it needs `{absent[0]}`")


def _value(rule: Rule, key: str, keys: dict[str, Node]) -> Any:
    return value_of(
        _RuleKeys, key, replace(keys[key], where=f"{keys[key].where}: rule {rule.name!r}")
    )


def _pattern(node: Node, rule: str) -> re.Pattern[str]:
    text = node.name(f"a pattern of the rule {rule!r}")
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise node.error(f"rule {rule!r}: {text} is not a regular expression: {error}") from None
