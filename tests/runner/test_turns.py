"""Real workers that take turns."""

import math
import os
import signal
import statistics
import subprocess
import sys
from itertools import groupby

import psutil
import pytest

from benchmill.planning.aggregate import manifest_of, rows_of
from benchmill.results.samples import read_samples
from benchmill.runner.turns import Member, own_rules, take_turns
from tests.doubles import cuda
from tests.doubles.nvml import Card
from tests.support import plan_of, wait_until, write_config

EFFORT = {"repeats": 2, "warmup_steps": 1, "steps": 8}


def config_of(folder, roles, **effort):
    (folder / "calls").touch()
    parts = {
        f"b{n}": {
            "task": "inference",
            "model": "nets:member",
            "env": {"ROLE": role, "CALL_LOG": str(folder / "calls")},
            **({"timeout": 45} if role == "hang" else {}),
        }
        for n, role in enumerate(roles)
    }
    return write_config(folder, parts, defaults=EFFORT | effort, interleave=True)


def measured(folder, roles):
    plan = plan_of(config_of(folder, roles))
    members = [Member(job) for job in plan.selected]
    take_turns(members)
    return plan.selected, [rows_of(entry)[0] for entry in manifest_of(plan).entries]


def speedup(rows):
    (row,) = (row for row in rows if row.metric == "speedup")
    return row


def test_members_alternate_while_the_others_are_stopped_and_a_crash_costs_one(tmp_path):
    jobs, (base, other, crashed) = measured(tmp_path, ["base", "other", "crash"])
    assert [row.status for row in crashed] == ["failed"] and "SIGSEGV" in crashed[0].reason
    assert (speedup(base).value, speedup(base).ci_low) == (1, None)
    assert speedup(other).reason == f"against {jobs[0].target.name}"

    repeats = read_samples(jobs[1].folder).devices[0].repeats
    assert [repeat.whole.series["calls"].count for repeat in repeats] == [8, 8]
    logs = [
        statistics.median(math.log(a / b) for a, b in zip(p.baseline.ns, p.own.ns, strict=True))
        for p in (repeat.whole.paired for repeat in repeats)
    ]
    assert speedup(other).value == pytest.approx(math.exp(statistics.fmean(logs)))
    half_width = 12.706 * abs(logs[0] - logs[1]) / 2
    assert math.log(speedup(other).ci_high / speedup(other).value) == pytest.approx(
        half_width, 1e-3
    )

    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    assert {state for _, _, *states in calls for state in states} == {"stopped"}
    turns = [pid for pid, _ in groupby(pid for pid, *_ in calls)]
    assert all(turns.count(str(repeat.pid)) >= 3 for repeat in repeats)


def test_members_that_do_not_fit_together_share_the_baseline(tmp_path):
    jobs, rows = measured(tmp_path, ["large"] * 3)
    assert {row.status for each in rows for row in each} == {"ok"}
    for job, each in zip(jobs, rows, strict=True):
        assert "split-group" in speedup(each).flags and speedup(each).repeats == 2
        assert len(read_samples(job.folder).devices[0].repeats) == 2


def test_a_member_times_out_alone_and_only_its_own_time_counts(tmp_path):
    plan = plan_of(config_of(tmp_path, ["base", "hang"], repeats=4))
    members = [Member(job) for job in plan.selected]

    def nearly_out_of_time(waiting):
        deadline = members[1].deadline
        deadline.timeout = min(deadline.timeout, deadline.spent + 4)
        return {m: m.message["reason"] for m in waiting if m.message["reason"]}

    take_turns(members, nearly_out_of_time)
    base, hung = (rows_of(entry)[0] for entry in manifest_of(plan).entries)
    assert ({row.status for row in base}, hung[0].status) == ({"ok"}, "timeout")


def test_a_baseline_that_hangs_part_way_is_ended_and_replaced(tmp_path):
    plan = plan_of(config_of(tmp_path, ["base"] * 3, repeats=3, hang_timeout=4))
    members = [Member(job) for job in plan.selected]

    def freeze_the_baseline(waiting):
        if members[0] in waiting and members[0].rounds:
            guards = psutil.Process().children()
            (guard,) = (
                x for x in guards if x.cmdline()[-1:] == [f"{members[0].job.folder}/job.json"]
            )
            guard.children()[0].suspend()
        return own_rules(waiting)

    take_turns(members, freeze_the_baseline)
    hung, second, third = (rows_of(entry)[0] for entry in manifest_of(plan).entries)
    assert (hung[0].status, hung[0].reason[:7]) == ("timeout", "it hung")
    assert speedup(third).reason == speedup(second).reason == f"against {second[0].target}"
    assert third[0].repeats == 3 and speedup(third).repeats in (1, 2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_no_process_is_left_stopped_or_alive(tmp_path, number):
    config = config_of(tmp_path, ["base"], steps=5000)
    command = [sys.executable, "-m", "benchmill", "ab", config, config]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as ab:
        wait_until(lambda: "stopped" in (tmp_path / "calls").read_text(), ab)
        tree = psutil.Process(ab.pid).children(recursive=True)
        os.killpg(ab.pid, number)
    assert len(tree) >= 6

    def gone(process):
        return (
            not psutil.pid_exists(process.pid) or process.as_dict(["status"])["status"] == "zombie"
        )

    assert wait_until(lambda: all(map(gone, tree)), seconds=60)


def test_whole_processes_take_turns_on_an_exclusive_gpu(tmp_path):
    cards = cuda.environment(tmp_path, [Card("GPU-a", exclusive=True)])
    keys = {"model": "nets:mlp", "scenario": ["online", "offline"]}
    benchmarks = {"b": {"task": "inference", "env": cards, **keys}}
    plan = plan_of(write_config(tmp_path, benchmarks, "cuda", defaults=EFFORT, interleave=True))
    take_turns([Member(job) for job in plan.selected])
    rows = [rows_of(entry)[0] for entry in manifest_of(plan).entries]
    assert [{row.status for row in own} for own in rows] == [{"ok"}, {"ok"}]
    assert speedup(rows[1]).value > 0
