import pytest

from benchmill.results.samples import Headline
from benchmill.spec.settings import Effort
from benchmill.timing.stopping import Cost, StoppingRule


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
