"""Following jobs, on Slurm's answers as text, with a clock that the test moves."""

import asyncio
import errno
import fcntl
import os
from types import SimpleNamespace

import pytest

from benchmill.config import ConfigError
from benchmill.machine import host, probe, slurm
from benchmill.pipeline.compat import SlurmExecutor
from benchmill.pipeline.slurm import environment, probes, watch
from benchmill.pipeline.slurm.requests import SlurmRequest
from benchmill.pipeline.slurm.suspects import choose_partners
from benchmill.pipeline.slurm.waiting import Waiting
from benchmill.planning.site import Site
from benchmill.planning.state import State
from benchmill.results.outcome import read_outcome
from benchmill.results.rows import Row


def job(node, state, reason="None"):
    ran = "" if state == "PENDING" else node
    return slurm.QueuedJob(id=node[1:], state=state, nodes=ran, comment=node, reason=reason)


def given_up_at(jobs, max_wait=None):
    """The first of some times at which any job is given up."""
    now = 0
    waiting = Waiting(max_wait, lambda: now)
    for now in (0, 59, 60, 599, 600, 10**6):
        if waiting.review(jobs, lambda each: [each.comment]):
            return now
    return None


@pytest.mark.parametrize(
    ("reason", "seconds"),
    [
        ("QOSMaxWallDurationPerJobLimit", 0),
        ("AssocMaxGRESPerNode", 0),
        ("PartitionDown", 0),
        ("QOSMinGRES", 0),
        ("Job's QOS not permitted to use this partition (debug allows debug not low)", 0),
        ("JobHeldAdmin", 600),
        ("launch failed requeued held", 600),
        ("ReqNodeNotAvail, Reserved for maintenance", 600),
        ("QOSMaxNodePerUserLimit", 600),
        ("Resources", None),
        ("Priority", None),
        ("QOSGrpGRES", None),
    ],
)
def test_slurms_reason_decides_how_long_a_job_is_waited_for(monkeypatch, capsys, reason, seconds):
    monkeypatch.setattr(slurm, "user_has_running_jobs", lambda: False)
    assert given_up_at([job("n1", "PENDING", reason)]) == seconds
    first, *reminders = capsys.readouterr().err.splitlines()
    assert first == f"note: waiting for job 1 on n1: {reason}"
    assert [line.endswith("set `max_wait`") for line in reminders] == [True] * (seconds is None)


def test_a_job_that_waits_its_turn_is_given_up_only_at_max_wait():
    late = job("n2", "PENDING", "Resources")
    assert given_up_at([job("n1", "COMPLETED"), late]) is None
    assert given_up_at([job("n1", "PENDING", "Priority"), late]) is None
    assert given_up_at([late], max_wait=60) == 60
    assert given_up_at([job("n1", "RUNNING"), late], max_wait=60) is None


def test_the_probes_survive_a_failed_squeue(tmp_path, monkeypatch):
    answers = iter([None, ["7|PENDING||QOSMaxGRESPerJob|"], []])

    def ask(program, *options, script=""):
        if program == "squeue" and (lines := next(answers)) is None:
            raise slurm.SlurmError("squeue failed: Socket timed out on send/recv operation")
        fixed = {"sbatch": ["7"], "sinfo": ["gpu*|infinite|n1|8|16000|gpu:2|idle|none"]}
        fixed["scontrol"] = ["JobId=7 Account=(null) QOS=(null)"]
        return fixed.get(program) or lines

    monkeypatch.setattr(slurm, "ask", ask)
    monkeypatch.setattr(probes.time, "sleep", lambda seconds: None)
    prober = probes.Prober(Site(), State(tmp_path), ["python"])
    assert prober.run(Site().partition(), {"n1": ["n1"]}, {"n1": 2}) == {
        "n1": "the probe job 7 on n1 can never start: Slurm's reason is QOSMaxGRESPerJob"
    }


def test_a_job_that_vanishes_or_never_completes_is_ended(tmp_path, monkeypatch):
    work = {n: watch.Submission(SlurmRequest({}), [tmp_path / n]) for n in ("n1", "n2")}
    watcher = watch.Watcher("run", work, tmp_path, Site(), Waiting(None))
    monkeypatch.setattr(slurm, "jobs", lambda _: [job("n1", "RUNNING"), job("n2", "COMPLETING")])
    watcher.poll()
    assert watcher.ended == {}
    monkeypatch.setattr(slurm, "jobs", lambda _: [job("n2", "COMPLETING")])
    monkeypatch.setattr(watch, "_MAX_COMPLETING", 0)
    watcher.poll()
    assert watcher.ended.keys() == {"1", "2"}
    assert "left Slurm's queue" in read_outcome(tmp_path / "n1").reason
    assert "cannot end" in read_outcome(tmp_path / "n2").reason


def test_jobs_that_the_plugin_drops_when_squeue_fails_are_still_followed():
    class Plugin:
        run_uuid = slurm_logdir = ""

        async def check_active_jobs(self, jobs):
            self.report_job_success(jobs[0])
            yield jobs[1]

        def report_job_success(self, job):
            ended[job.external_jobid] = True

        def report_job_error(self, job, msg):
            ended[job.external_jobid] = False

    async def check():
        jobs = [SimpleNamespace(external_jobid=name) for name in ("done", "preempted", "dropped")]
        return [each.external_jobid async for each in plugin.check_active_jobs(jobs)]

    ended, plugin = {}, Plugin()
    settings = SimpleNamespace(init_seconds_before_status_checks=1)
    flow = SimpleNamespace(scheduler=SimpleNamespace(_executor=plugin), executor_settings=settings)
    SlurmExecutor(flow).end_missed_jobs({"preempted": False}.get)
    assert asyncio.run(check()) == ["dropped"]
    assert ended == {"done": True, "preempted": False}


def test_a_run_inside_an_allocation_keeps_slurms_config(monkeypatch):
    inherited = {"SLURM_JOB_ID": "1", "SLURM_CONF": "/cm/slurm.conf", "SQUEUE_PARTITION": "cpu"}
    monkeypatch.setattr(os, "environ", inherited)
    environment.prepare_login_process()
    assert inherited == {"SLURM_CONF": "/cm/slurm.conf", "SQUEUE_ALL": "1"}


def test_a_lock_that_is_local_or_missing_shows(tmp_path, monkeypatch):
    state = State(tmp_path)
    lock = state.lock()
    assert probe.sees_lock(state.lock_file)
    lock.release()
    state.lock_file.touch()
    assert not probe.sees_lock(state.lock_file)

    def missing(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", missing)
    with pytest.raises(ConfigError, match="has no flock"):
        state.lock()
    with pytest.raises(SystemExit, match="need a file system with flock"):
        probe.sees_lock(state.lock_file)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "stat"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7", "memory.max", "anon 5\nfile 900\nshmem 2"),
        (
            "4:memory:/slurm/job_7/step_0",
            "memory/slurm/job_7",
            "memory.limit_in_bytes",
            "rss 1\ntotal_rss 5\ntotal_shmem 2",
        ),
    ],
)
def test_a_jobs_memory_limit_is_found_above_its_step(tmp_path, line, folder, limit, stat):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / limit).write_text("1000\n")
    (tmp_path / folder / "memory.stat").write_text(stat)
    (tmp_path / "cgroup").write_text(f"2:cpuacct:/\n{line}\n")
    assert host.memory_limits(tmp_path, tmp_path / "cgroup") == [(1000, 7)]


def test_both_nodes_of_a_slow_pair_get_different_sound_partners():
    def row(pair, value):
        same = {"benchmark": "c", "target": "c", "task": "collective", "device": "cpu", "ranks": 2}
        return Row(**same, node=pair, status="ok", case="bytes=64", metric="busbw", value=value)

    nodes = list("abcdefghij")
    rows = [row(pair, 40) for pair in ("a;b", "e;f", "g;h", "i;j")]
    assert choose_partners(rows, nodes, 2, ()) == {}
    rows.append(row("c;d", 20))
    assert choose_partners(rows, nodes, 2, ()) == {"c": ("a", "c"), "d": ("b", "d")}
    assert choose_partners(rows, nodes, 2, ["c", "d"]) == {}
