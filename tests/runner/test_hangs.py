"""A GPU that hangs costs its own deadline, and nothing of the others'."""

from types import SimpleNamespace

from benchmill.results.outcome import Outcome, read_outcome
from benchmill.results.samples import read_samples
from benchmill.runner import entry
from benchmill.runner.barrier import Barrier
from benchmill.runner.hangs import HangWatch
from tests.doubles import cuda
from tests.doubles.nvml import Card
from tests.support import job_for, measure


def test_a_hung_gpu_is_named_and_the_others_keep_their_samples(tmp_path):
    cards = [Card("GPU-a", bus=1), Card("GPU-b", bus=2, hung=True), Card("GPU-c", bus=3)]
    keys = {"task": "matmul", "size": 32, "gpus": "all", "threads": 1, "hang_timeout": 2}
    job, rows = measure(tmp_path, device="cuda", env=cuda.environment(tmp_path, cards), **keys)
    (hung,) = [row for row in rows if row.status != "ok"]
    assert (hung.device_id, hung.status) == ("GPU-b", "timeout")
    assert [len(device.repeats) for device in read_samples(job.folder).devices] == [2, 0, 2]
    assert {row.device_id for row in rows if row.metric == "flops"} == {"GPU-a", "GPU-c"}
    assert read_outcome(job.folder).cause == "hang"


def watched(folder, count, turns=1):
    _, job = job_for(folder, task="matmul", timeout=3600)
    barrier, clock = Barrier([0] * count, [0] * count, None), SimpleNamespace(now=0)
    watch = HangWatch(job, barrier, turns, lambda: clock.now)

    def hung_at(seconds, running=range(count)):
        clock.now = seconds
        return list(watch.hung(running))

    return barrier, hung_at


def test_a_slow_gpu_that_still_makes_calls_has_not_hung(tmp_path):
    barrier, hung_at = watched(tmp_path, 3)
    barrier.arrivals[0] = 1
    assert hung_at(10) == []
    barrier.beats[1] += 1
    assert hung_at(609) == []
    assert hung_at(610) == [2]
    assert hung_at(1209, [0, 1]) == [1]


def test_a_long_silent_stage_gets_as_long_again_as_the_others_took(tmp_path):
    barrier, hung_at = watched(tmp_path, 2)
    assert hung_at(999) == []
    barrier.at(0).leave()
    assert [hung_at(seconds, [1]) for seconds in (1000, 1999, 2000)] == [[], [], [1]]


def test_a_gpu_that_runs_in_turn_has_its_share_of_the_timeout(tmp_path):
    _, hung_at = watched(tmp_path, 1, turns=4)
    assert [hung_at(899), hung_at(900)] == [[], [0]]
    assert watched(tmp_path, 1)[1](10**6) == []


def test_two_hangs_in_a_row_end_a_nodes_job(tmp_path, monkeypatch):
    hung = Outcome(status="timeout", reason="rank 1 hung; nothing moved for 600 s", cause="hang")
    slow = Outcome(status="timeout", reason="still running after 60 s")
    outcomes = [hung, slow, slow, hung, hung]
    monkeypatch.setattr(entry, "_attempt", lambda job: outcomes.pop(0))
    assert entry._run([SimpleNamespace(folder=tmp_path / str(n))] for n in range(7)) == 1
    left_out = [n for n in range(7) if read_outcome(tmp_path / str(n))]
    assert (left_out, read_outcome(tmp_path / "6").status) == ([5, 6], "not_run")
