"""A round that a neighbour disturbed is timed again. The model's own stalls stay."""

import itertools
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from benchmill.machine.neighbours import Account, Neighbours, disturbance_between
from benchmill.machine.nvml import Sensor
from benchmill.runner.barrier import Barrier
from benchmill.runner.drivers.closed_loop import Round, time_case
from benchmill.spec.settings import Effort
from benchmill.timing.loop import Loop
from benchmill.timing.remeasuring import MAX_ATTEMPTS
from tests.support import job_for

MS = 10**6


class Host:
    """Calls take 10 ms, each tenth one 50, and three times as long while a neighbour is busy."""

    def __init__(self, busy):
        self.busy, self.now, self.lost = busy, 0, 0
        self.costs = itertools.cycle([10 * MS] * 9 + [50 * MS])

    def call(self):
        own = next(self.costs)
        wait = 2 * own * self.busy(self.now / 1e9)
        self.now, self.lost = self.now + own + wait, self.lost + wait

    def start(self):
        self.lost = 0

    def disturbance(self):
        return self.lost / (20 * MS)


@pytest.fixture
def timed(tmp_path):
    _, job = job_for(tmp_path, task="matmul")

    def run(busy, **effort):
        host = Host(busy)
        turn = Round(job, None, 0, 1, Barrier.alone(), Sensor(""), host)
        case = time_case(turn, Loop(host.call, clock=lambda: host.now), Effort(**effort), 0.5)
        return case, host.now / 1e9

    return run


@pytest.mark.parametrize("effort", [{}, {"steps": 50}])
def test_a_burst_is_measured_again_and_the_models_stalls_stay(timed, effort):
    case, _ = timed(lambda now: 0.7 < now < 1.0, **effort)
    assert (case.remeasured, case.disturbance, case.call_ns) == (1, 0, 14 * MS)
    assert timed(lambda now: False, **effort)[0].remeasured == 0


@pytest.mark.parametrize(("effort", "seconds"), [({}, 30 / 7), ({"repeats": 3}, 10)])
def test_a_neighbour_that_stays_costs_no_more_than_the_budget(timed, effort, seconds):
    case, spent = timed(lambda now: True, **effort)
    assert case.remeasured and case.disturbance > 1 and spent <= 1.15 * seconds


def test_a_large_budget_is_not_spent_on_waiting(timed):
    assert timed(lambda now: True, budget=6000)[0].remeasured == MAX_ATTEMPTS - 1


@pytest.mark.parametrize("effort", [{"steps": 9, "warmup_steps": 2}, {"duration": 7}])
def test_calls_that_the_user_has_counted_are_not_repeated(timed, effort):
    case, _ = timed(lambda now: True, **effort)
    assert case.remeasured == 0 and case.disturbance > 1


@pytest.mark.parametrize(
    ("counters", "disturbed"),
    [
        pytest.param({"used": {1: 2.0}}, False, id="idle"),
        pytest.param({"used": {1: 1.0, 2: 1.0}, "waited": {1: 1.0, 3: 1.0}}, False, id="loaders"),
        pytest.param({"used": {1: 0.2}, "unused": 1.8}, False, id="sleeping"),
        pytest.param({"used": {1: 1.0}}, False, id="a neighbour on the other CPU"),
        pytest.param({"used": {1: 1.98}, "waited": {1: 0.5}}, False, id="a daemon"),
        pytest.param({"used": {1: 1.8}, "waited": {1: 0.1, 2: 0.1}}, True, id="a neighbour"),
        pytest.param({"used": {1: 1.8}, "stolen": 0.2}, True, id="a hypervisor"),
    ],
)
def test_a_second_on_two_cpus(counters, disturbed):
    assert (disturbance_between(Account(0), Account(1, **counters), 2) > 1) == disturbed


@contextmanager
def spinner(cpu):
    code = f"import os; os.sched_setaffinity(0, [{cpu}]); print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_the_kernels_accounting_shows_a_real_neighbour():
    cpu = min(os.sched_getaffinity(0))
    with spinner(cpu) as ours, spinner(cpu):
        watch = Neighbours(ours.pid, [cpu])
        watch.start()
        with pytest.raises(subprocess.TimeoutExpired):
            ours.wait(0.5)
        assert watch.disturbance() > 1
