"""The verdicts of paired rounds, on simulated timings whose truth is known."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmill.regress.ab import _rule
from benchmill.regress.verdicts import MIN_ROUNDS, judge
from benchmill.results.samples import CaseSamples, Paired, Series
from benchmill.runner.turns import Member
from benchmill.spec.settings import Effort
from benchmill.summary.paired import sequential_half_width, sequential_p_value


def rounds(count, slowdown=0.0, spread=0.005, stall_every=0, seed=0):
    """Both sides meet the same drift, which is far larger than any difference between them."""
    random, made = np.random.default_rng(seed), []
    for number in range(count):
        drift = np.repeat(random.uniform(1e7, 1.6e7, 10), 3)
        sides = [drift * random.normal(1, 0.01, 30) * random.normal(1, spread) for _ in range(2)]
        sides[1] *= 1 + slowdown
        if stall_every and number % stall_every == 0:
            sides[1][7] *= 12
        base, new = (
            CaseSamples(series={"calls": Series.of(list(map(int, x)))}, block_calls=[3] * 10)
            for x in sides
        )
        made.append(Paired(against="base", own=new.blocks(), baseline=base.blocks()))
    return made


@pytest.mark.parametrize(
    ("slowdown", "verdict"),
    [(0, "same"), (0.08, "slower"), (-0.08, "faster"), (0.02, "inconclusive")],
)
def test_drift_does_not_reach_the_verdict(slowdown, verdict):
    found = judge(rounds(10, slowdown), 0.02, 1)
    assert found.verdict == verdict and found.settled == (verdict != "inconclusive")
    assert abs(found.slowdown - math.log1p(slowdown)) < found.half_width < 0.02


def test_more_targets_ask_for_more_evidence():
    measured = rounds(6, 0.05)
    assert [judge(measured, 0.02, n).verdict for n in (1, 1000)] == ["slower", "inconclusive"]


def test_a_rare_stall_is_reported_although_the_median_is_the_same():
    early, late = (judge(rounds(count, stall_every=2), 0.02, 1) for count in (6, 20))
    assert "may stall" in early.notes[0] and not early.settled
    assert late.verdict == "slower" and "in 10 of the new side's turns, and in 0" in late.notes[0]


def test_the_interval_holds_however_often_it_is_looked_at():
    trials = np.random.default_rng(0).normal(size=(1000, 40))
    missed = sum(
        any(abs(x[:n].mean()) > sequential_half_width(x[:n], 0.05) for n in range(MIN_ROUNDS, 41))
        for x in trials
    )
    assert 5 < missed < 50
    edge = trials[0].mean() + sequential_half_width(trials[0], 0.05)
    assert sequential_p_value(trials[0], edge) == pytest.approx(0.05)


def test_the_budget_never_ends_it_before_there_is_an_interval():
    def reason(count):
        job = SimpleNamespace(target=SimpleNamespace(effort=Effort(budget=1)), folder=Path())
        both = [Member(job), Member(job)]
        for member in both:
            member.rounds, member.seconds, member.pairs = count, 100, {"cpu|": rounds(count)}
        return set(_rule(both, 0.05, 1, both).values())

    assert (reason(MIN_ROUNDS - 1), reason(MIN_ROUNDS)) == (set(), {"budget"})
