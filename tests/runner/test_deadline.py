"""A hang ends by default, and honest long work does not."""

import math
import os
from types import SimpleNamespace

import pytest

from benchmill.runner import deadline
from benchmill.runner.deadline import Activity, Deadline, pulsing
from benchmill.timing.loop import Loop, nothing
from tests.support import job_for, measure

HOUR = 3600


def ending(job, rates, ends=math.inf, on_poll=lambda clock: None):
    """Follow a job whose counters rise at these rates. Return when and why it was ended."""
    clock = SimpleNamespace(now=0.0)

    def has_ended(seconds):
        clock.now += seconds
        on_poll(clock)
        return clock.now >= ends

    def activity():
        return {1: Activity(*(rate * clock.now for rate in rates))}

    overdue = Deadline(job, activity, lambda: clock.now).wait(has_ended)
    return clock.now, overdue and overdue.reason


@pytest.fixture(params=["measure", "export"])
def job(tmp_path, request):
    plan, _ = job_for(tmp_path, model="nets:mlp", runtime="onnxruntime")
    return next(job for job in plan.jobs.values() if job.kind == request.param)


def test_a_job_that_is_blocked_ends_after_ten_minutes(job):
    seconds, reason = ending(job, Activity(cpu_seconds=0.0005, wakes=1, bytes=20))
    assert 600 <= seconds < 800 and "hung" in reason


@pytest.mark.parametrize(
    ("rates", "seconds"),
    [
        pytest.param(Activity(cpu_seconds=1), 1.9 * HOUR, id="compiling"),
        pytest.param(Activity(wakes=20), 1.9 * HOUR, id="waiting for a lock"),
        pytest.param(Activity(bytes=20_000), 9 * HOUR, id="a slow download"),
    ],
)
def test_long_work_is_not_cut_off(job, rates, seconds):
    assert ending(job, rates, seconds)[1] is None


def test_an_endless_loop_ends_after_two_hours(job):
    seconds, reason = ending(job, Activity(cpu_seconds=1))
    assert 2 * HOUR <= seconds < 2.1 * HOUR and "hung" in reason


@pytest.mark.parametrize(("call_seconds", "limit"), [(1, 600), (500, 1500)])
def test_a_call_that_spins_ends_once_others_have_ended(tmp_path, monkeypatch, call_seconds, limit):
    _, job = job_for(tmp_path, task="matmul")
    ticks = iter([0, call_seconds])
    monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    with pulsing(job, Loop(nothing)) as loop:
        loop.run(2)
        seconds, reason = ending(job, Activity(cpu_seconds=1))
    assert limit <= seconds < limit + 130 and "a call did not end" in reason


def test_calls_that_keep_ending_are_no_hang(tmp_path):
    _, job = job_for(tmp_path, task="matmul")

    def pulse(clock):
        os.utime(job.scratch, (clock.now // 60,) * 2)

    assert ending(job, Activity(), 3 * HOUR, pulse)[1] is None


def test_time_spent_stopped_does_not_count_towards_the_timeout(tmp_path):
    _, job = job_for(tmp_path, task="matmul", timeout=25)

    def control_z(clock):
        clock.now += 1000 * (9 < clock.now < 11)

    seconds, reason = ending(job, Activity(cpu_seconds=1), on_poll=control_z)
    assert 1023 <= seconds <= 1025 and "raise `timeout`" in reason


def test_a_single_process_that_hangs_is_ended_with_no_timeout(tmp_path):
    env = {"CALL_LOG": str(tmp_path / "calls")}
    _, (row,) = measure(tmp_path, model="nets:hangs", hang_timeout=5, env=env)
    assert (row.status, row.reason[:23]) == ("timeout", "it hung: it did nothing")
    assert (tmp_path / "calls").exists()
