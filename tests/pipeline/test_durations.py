"""The estimate of a job's time follows what its driver does."""

import numpy as np
import pytest

from benchmill.machine.fingerprint import this_machine
from benchmill.planning import durations
from benchmill.timing import rate_search
from benchmill.timing.loop import Calls
from benchmill.timing.sampling import Sampler
from tests.support import job_for

SMOLLM = {"task": "generation", "model": "smollm2-135m", "prompt_len": 32, "repeats": 3}


def planned(folder, **keys):
    machine = this_machine(False).model_copy(update={"cpus": 2})
    return job_for(folder, defaults={}, machine=machine, **{"model": "resnet50", **keys})


class SteadyLoop:
    def __init__(self, seconds):
        self.call_ns, self.now = int(seconds * 1e9), 0

    def clock(self):
        return self.now

    def run(self, count):
        self.now += count * self.call_ns
        return Calls(np.full(count, self.call_ns), np.empty(0, int), np.empty(0, int))


@pytest.mark.parametrize("keys", [{}, {"budget": 9, "repeats": 3}, {"steps": 40}], ids=str)
@pytest.mark.parametrize("call", [0.001, 0.07, 0.4, 5])
def test_a_process_is_estimated_as_the_sampler_spends_it(tmp_path, keys, call):
    job, loop = planned(tmp_path, **keys)[1], SteadyLoop(call)
    sampler = Sampler(loop, job.target.effort, 0.5)
    sampler.measure(sampler.warm_up())
    assert durations._closed_loop_seconds(job, call) == pytest.approx(loop.now / 1e9, rel=0.4)


@pytest.mark.parametrize(
    ("call", "bound"), [(0.002, 0.1), (0.007, 0.1), (0.005, 0.05), (0.005, 0.015), (0.06, 0.3)]
)
@pytest.mark.parametrize("boundary", ["device", "raw"])
def test_a_rate_search_is_estimated_as_it_runs_on_a_simulated_queue(
    tmp_path, call, bound, boundary
):
    """A pipeline's first guess is off, so that it takes about five trials, as real ones do."""
    job = planned(tmp_path, scenario="server", max_latency=bound * 1000, boundary=boundary)[1]
    random, trials, spent = np.random.default_rng(0), [], []

    def holds(rate, queries):
        gaps = random.exponential(1 / rate, queries)
        trials.append(gaps.sum())
        drift = np.cumsum(call - gaps)
        return np.percentile(drift - np.minimum.accumulate(drift) + call, 99) <= bound

    for alone in call / np.linspace(*((0.8, 2) if boundary == "raw" else (1, 1)), 20):
        guess = rate_search.first_guess([alone * 1e9], bound * 1e9)
        rate_search.lasting_rate(holds, guess, 1 / alone, bound, lambda: sum(trials) > 10)
        spent.append(sum(trials))
        trials.clear()
    pipeline = job.target.settings.call_size().pipeline
    estimate = durations._rate_search_seconds(job, call, bound, pipeline)
    assert estimate == pytest.approx(np.mean(spent), 0.3)


def test_the_server_scenario_and_long_generations_outlast_their_budgets(tmp_path):
    def seconds(**keys):
        return durations.job_seconds(*planned(tmp_path, budget=9, **keys))

    # Three processes send 662 queries each, at 40 ms or more apart.
    assert seconds(scenario="server", max_latency=300) > 3 * 662 * 0.04 > 3 * seconds()
    # Each of three processes generates for warm-up, timing and its check, at 20 ms a token or more.
    assert seconds(**SMOLLM, output_len=500) > 3 * 3 * 500 * 0.02 > seconds(**SMOLLM, output_len=4)
