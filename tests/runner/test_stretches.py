"""The coordinator and its members' loops, in threads of one process and on a clock of their own."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from types import SimpleNamespace

import pytest

from benchmill.machine import host
from benchmill.runner import turns
from benchmill.runner.deadline import Deadline
from benchmill.runner.peer import Peer
from benchmill.spec.settings import Effort
from benchmill.timing.loop import Loop
from benchmill.timing.sampling import Sampler, WarmUp
from tests.support import job_for

MS = 10**6


class Host:
    """A neighbour triples the calls that start in its bursts."""

    def __init__(self, busy):
        self.busy, self.now, self.lost = busy, 0, 0

    def loop(self, costs):
        def call():
            own = next(costs)
            wait = 2 * own * self.busy(self.now / 1e9)
            self.now, self.lost = self.now + own + wait, self.lost + wait

        return Loop(call, clock=lambda: self.now)

    def start(self):
        self.lost = 0

    def disturbance(self):
        return self.lost / MS


class Unstopped(turns.Member):
    def _signal(self, send):
        pass


@pytest.fixture
def alternate(tmp_path, monkeypatch):
    _, job = job_for(tmp_path, task="matmul", defaults={})

    def run(busy, *costs, device="cpu", span=0.5):
        machine, members, results = Host(busy), [Unstopped(job) for _ in costs], []
        clocks = SimpleNamespace(monotonic_ns=lambda: machine.now)
        monkeypatch.setattr(turns, "time", clocks)

        def work(link, loop):
            with link:
                sampler, warm = Sampler(loop, Effort(), span), WarmUp(30, True, 10 * MS, 10 * MS)
                return Peer(link, 0, 2, device).alternate(loop, "", 0, sampler, warm, Effort())[0]

        with ThreadPoolExecutor(len(costs)) as pool:
            for member, each in zip(members, costs, strict=True):
                member._link, theirs = Pipe()
                member.deadline = Deadline(job, dict)
                results.append(pool.submit(work, theirs, machine.loop(each)))
                member.receive()
            turns._Group(members)._alternate(members, "", machine)
        return [result.result() for result in results], machine.now / 1e9

    return run


def steady():
    return itertools.repeat(10 * MS)


def test_only_the_disturbed_stretch_is_measured_again(alternate):
    _, quiet = alternate(lambda now: False, steady(), steady())
    cases, seconds = alternate(lambda now: 1.0 < now < 1.2, steady(), steady())
    for case in cases:
        assert (case.series["calls"].values, sum(case.block_calls)) == ([10 * MS] * 50, 50)
        assert (case.remeasured, case.disturbance) == (1, 0)
    assert seconds < 1.7 * quiet


def test_a_neighbour_that_stays_is_recorded_within_the_groups_budget(alternate):
    cases, seconds = alternate(lambda now: True, steady(), steady())
    assert all(case.disturbance > 1 and case.calls == 50 for case in cases)
    assert seconds < 2 * 30 / 7 + 3  # The calls that are kept took 3 s longer than planned.


def test_a_plateau_that_outlasts_a_members_warm_up_is_not_reported(alternate):
    slow_start = itertools.chain([20 * MS] * 40, steady())
    cases, _ = alternate(lambda now: False, steady(), slow_start)
    assert [case.call_ns for case in cases] == [10 * MS] * 2


@pytest.mark.parametrize(("free", "room"), [(20, None), (10, 3), (7, 2), (2, 1)])
def test_members_are_loaded_together_only_as_far_as_memory_is_free(monkeypatch, free, room):
    monkeypatch.setattr(host, "free_bytes", lambda: free)
    members = [SimpleNamespace(message={"bytes": size}) for size in (2, 2, 3, 3)]
    assert turns._fitting(members) == room


def test_a_block_on_a_gpu_lasts_half_a_second(alternate):
    cases, _ = alternate(lambda now: False, steady(), steady(), device="cuda", span=2.0)
    for case in cases:
        assert len(case.block_calls) > 1 and min(case.block_calls) * 10 >= 500
