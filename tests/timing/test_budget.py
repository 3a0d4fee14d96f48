import json

import pytest

from benchmill.report import terminal
from benchmill.results.samples import Headline
from benchmill.spec.settings import Effort
from benchmill.timing.stopping import Cost, StoppingRule
from tests.analysis.made import figure
from tests.report.examples import save


def spend(loading=0, **effort):
    rule, count = StoppingRule(Effort(**effort)), 0
    while not rule.reason():
        rule.add(Headline((120, 80)[count % 2]), Cost(1, 1 + loading, count * (1 + loading)))
        count += 1
    return count, rule.reason()


@pytest.mark.parametrize(
    ("keys", "end"),
    [
        ({}, (30, "budget")),
        ({"budget": 600, "tolerance": 0.05}, (65, "tolerance")),
        ({"budget": 6000, "tolerance": 0.001}, (500, "most-repeats")),
        ({"budget": 60, "loading": 2}, (20, "budget")),
        ({"budget": 60, "loading": 100}, (10, "budget")),
        ({"budget": 60, "timeout": 5}, (10, "timeout")),
    ],
)
def test_the_budget_is_spent_until_the_interval_is_narrow(keys, end):
    assert spend(**keys) == end


def test_every_budget_buys_its_seconds():
    assert [spend(budget=budget)[0] for budget in range(3, 40)] == list(range(3, 40))


@pytest.mark.parametrize(
    ("effort", "words"),
    [
        ({}, "raise `budget` above 30 s"),
        ({"budget": 3}, "raise `budget` above 3 s"),
        ({"repeats": 10}, "raise `repeats`;"),
    ],
)
def test_the_advice_names_the_limit_and_the_width(tmp_path, capsys, effort, words):
    rows = [figure("t", 100, 0.1, repeats=10, flags="noisy")]
    folder = tmp_path / save(tmp_path, rows).targets["t"].folder
    folder.mkdir(parents=True)
    (folder / "job.json").write_text(json.dumps({"target": {"effort": effort}}))
    terminal.show(tmp_path, rows)
    printed = capsys.readouterr().out
    assert words in printed and "1 target at ±7.2%" in printed
