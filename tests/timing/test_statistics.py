import numpy as np
import pytest
from scipy import stats

from benchmarks.coverage import Setting, coverage
from benchmill.results.samples import Headline
from benchmill.spec.settings import Effort
from benchmill.summary.cases import percentile
from benchmill.timing import rate_search
from benchmill.timing.intervals import pooled, student
from benchmill.timing.stopping import Cost, StoppingRule


def test_student_agrees_with_scipy():
    values = [10.2, 9.7, 10.9, 10.1, 9.5]
    estimate = student(values)
    low, high = stats.t.interval(0.95, 4, np.mean(values), stats.sem(values))
    assert estimate.value - estimate.half_width == pytest.approx(low)
    assert estimate.value + estimate.half_width == pytest.approx(high)
    assert student([3.0]).half_width is None


def test_the_pooled_mean_has_the_jackknifes_interval():
    means, calls = np.array([10.2, 9.7, 30.9, 10.1, 9.5]), np.array([13, 14, 4, 13, 15])
    without = [np.average(np.delete(means, n), weights=np.delete(calls, n)) for n in range(5)]
    error = np.sqrt(4 * np.var(without))
    estimate = pooled(means, calls)
    assert estimate.value == pytest.approx(np.repeat(means, calls).mean())
    assert estimate.half_width == pytest.approx(stats.t.ppf(0.975, 4) * error)
    assert pooled(means, [7] * 5).half_width == pytest.approx(student(means).half_width)


def test_the_pooled_interval_covers_the_truth_when_slow_processes_make_fewer_calls():
    means = np.random.default_rng(0).lognormal(0, 0.2, (2000, 7))
    truth = np.exp(-(0.2**2) / 2)  # With a fixed span each, the harmonic mean.
    estimates = [pooled(each, np.round(100 / each)) for each in means]
    assert np.mean([abs(e.value - truth) <= e.half_width for e in estimates]) >= 0.93


@pytest.mark.parametrize(("percent", "least"), [(90, 64), (95, 130), (99, 662)])
def test_a_percentile_needs_enough_calls(percent, least):
    # With that many, the chance of fewer than two calls above the true percentile is under 1%.
    assert stats.binom.cdf(1, least, 1 - percent / 100) <= 0.01
    calls = list(range(1, least + 1))
    assert percentile([calls[:10], calls[10:-1]], percent) is None
    assert percentile([calls[:10], calls[10:]], percent).value == np.ceil(least * percent / 100)


def test_a_percentiles_interval_covers_the_truth():
    random = np.random.default_rng(0)
    truth = stats.norm.ppf(0.9, 100, np.hypot(2, 2))
    trials = [random.normal(random.normal(100, 2, (7, 1)), 2, (7, 100)) for _ in range(400)]
    estimates = [percentile(calls, 90) for calls in trials]
    assert np.mean([abs(e.value - truth) <= e.half_width for e in estimates]) >= 0.9


def stop(values, seconds=1.0, **effort):
    rule = StoppingRule(Effort(**effort))
    for count, value in enumerate(values, 1):
        rule.add(Headline(value), Cost(seconds))
        if reason := rule.reason():
            return count, reason


def test_the_stopping_rule():
    steady, noisy = [100, 100.1] * 10, [80, 120] * 20
    assert stop(steady) == (7, "tolerance")
    assert stop(noisy) == (30, "budget")
    assert stop(noisy, seconds=7) == (4, "budget")
    assert stop(noisy, seconds=60) == (3, "budget")
    assert stop(steady, seconds=60, repeats=12) == (12, "repeats")
    assert stop(noisy, seconds=100, duration=700) == (7, "budget")


@pytest.mark.parametrize(
    "setting", [Setting(0, 0.9, False), Setting(0.02, 0, False), Setting(0.05, 0.9, True)]
)
def test_the_interval_covers_the_truth_under_the_real_rule(setting):
    assert coverage(setting, trials=1500) >= 0.93


def test_the_first_guess_matches_queueing_theory():
    # In an M/D/1 queue at load r, P(wait <= one service) = (1 - r) e^r, which is 0.99 at 0.135.
    assert rate_search.first_guess([5_000_000] * 9, 10e6) == pytest.approx(0.135 * 200, rel=0.1)


@pytest.mark.parametrize("guess", [1, 90, 500])
def test_the_search_finds_the_highest_rate_from_any_guess(guess):
    rate = rate_search.highest_rate(lambda r: r <= 77, guess, 200, lambda: False)
    assert 77 / rate_search.RESOLUTION <= rate <= 77


@pytest.mark.parametrize("out_of_time", [False, True])
def test_the_rate_found_is_that_of_a_long_run_which_short_trials_overstate(out_of_time):
    random, call, bound = np.random.default_rng(0), 0.004, 0.1

    def holds(rate, queries):
        service = random.gamma(2.5, call / 2.5, queries)
        drift = np.cumsum([0, *(service[:-1] - random.exponential(1 / rate, queries - 1))])
        return np.percentile(drift - np.minimum.accumulate(drift) + service, 99) <= bound

    def short(rate):
        return holds(rate, rate_search.trial_queries(rate, bound))

    true = 219
    assert holds(0.98 * true, 10**6) and not holds(1.02 * true, 10**6)
    rest = 1 / call, lambda: out_of_time
    assert np.mean([rate_search.highest_rate(short, 235, *rest) for _ in range(200)]) > 1.03 * true
    found = [rate_search.lasting_rate(holds, 235, rest[0], bound, rest[1]) for _ in range(200)]
    assert np.mean(found) == pytest.approx(true, rel=0.03)


def test_the_search_never_reports_a_rate_that_did_not_hold_or_cannot_last():
    assert rate_search.highest_rate(lambda r: False, 50, 200, lambda: True) is None
    assert rate_search.highest_rate(lambda r: r < 10, 50, 200, lambda: True) < 10
    assert rate_search.lasting_rate(lambda r, n: n < 1000, 150, 200, 0.1, lambda: True) < 100
    held_once = iter([True])
    assert not rate_search.lasting_rate(lambda r, n: next(held_once, False), 190, 200, 0.1, bool)
    assert 170 < rate_search.highest_rate(lambda r: True, 50, 200, lambda: False) < 200
