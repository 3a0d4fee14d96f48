"""The cluster-generic executor, with shell scripts for a scheduler, and the shipped profiles."""

import json
import os
import subprocess

import pytest

from benchmill.config import ConfigError, load_suite
from benchmill.machine.fingerprint import this_machine
from benchmill.machine.lock import machine_lock
from benchmill.pipeline.generic.commands import JobIds, SchedulerCommands
from benchmill.pipeline.generic.scheduler import Scheduler
from benchmill.planning.plan import Plan
from benchmill.planning.state import State
from benchmill.results.csvfile import read_rows
from benchmill.runner import guard
from tests.support import ROOT, benchmill, write_config

ONCE = {"repeats": 1, "warmup_steps": 1, "steps": 2, "threads": 1}
MATMUL = {"task": "matmul", "size": 64}
# Like qsub without -V, it passes on no variable. It loses each job of the benchmark `lost`.
SUBMIT = """
cp "$2" "submitted-$1-$$"
grep -q lost- "$2" || env -i sh "$2" >log 2>&1 &
echo $!
"""
STATUS = 'grep -qs "^State:.[^Z]" /proc/$1/status && echo running || echo success'


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def asked_by(file):
    return json.loads(file.read_text().splitlines()[1].partition("=")[2])["resources"]


def test_a_run_goes_through_the_commands_and_a_lost_job_fails_only_its_target(tmp_path):
    env = {"env": {"API_TOKEN": "hunter2-hunter2"}}
    config = write_config(tmp_path, {"kept": MATMUL, "lost": MATMUL | env}, defaults=ONCE)
    flags = [
        "--executor=cluster-generic",
        f"--cluster-generic-submit-cmd={script(tmp_path / 'submit', SUBMIT)} {{rule}}",
        f"--cluster-generic-status-cmd={script(tmp_path / 'status', STATUS)}",
        *("--jobs=2", "--latency-wait=1", "--seconds-between-status-checks=1"),
        *("--set", "interleave=false", "--default-resources", "queue=fast", "cpus_per_task=2"),
    ]
    done = benchmill("run", config, *flags, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    rows = {row.benchmark: row for row in read_rows(tmp_path / "results/test")}
    assert rows["kept"].status == "ok", done.stderr
    assert rows["lost"].status == "not_run" and "was deleted" in rows["lost"].reason
    submitted = sorted(tmp_path.glob("submitted-*"))
    assert [file.name.split("-")[1] for file in submitted] == ["measure", "measure", "probe"]
    assert {(x["queue"], x["cpus_per_task"]) for x in map(asked_by, submitted)} == {("fast", 2)}
    assert not any("hunter2" in file.read_text() for file in submitted)


@pytest.mark.parametrize(
    ("top", "keys", "words"),
    [
        ({}, {}, "the submit command failed: qsub: Unknown queue"),
        ({"fleet": "all"}, {}, "need Slurm"),
        ({}, {"task": "collective", "ranks": 1, "nodes": 2}, "needs 2 nodes, which takes Slurm"),
    ],
)
def test_what_cannot_be_submitted_is_refused_before_measuring(tmp_path, top, keys, words):
    config = write_config(tmp_path, {"m": keys or MATMUL}, **top)
    submit = script(tmp_path / "submit", "echo 'qsub: Unknown queue' >&2; exit 170")
    flags = ["--executor=cluster-generic", f"--cluster-generic-submit-cmd={submit}", "--jobs=1"]
    done = benchmill("run", config, *flags, cwd=tmp_path)
    assert done.returncode == 2 and words in done.stderr.splitlines()[0]
    assert not (tmp_path / "results/test/targets").exists()


def test_a_count_of_gpus_that_cannot_be_known_is_asked_for(tmp_path):
    suite = load_suite(write_config(tmp_path, {"m": MATMUL | {"gpus": "all"}}, "cuda"), {})
    with pytest.raises(ConfigError, match="gpu=N"):
        Scheduler(SchedulerCommands("false", "", "", 0), suite, {}).survey(["python"])


def test_a_job_waits_for_the_machines_lock_and_refuses_another_kind_of_node(tmp_path, monkeypatch):
    suite = load_suite(write_config(tmp_path, {"m": MATMUL}), {})
    (job,) = Plan(suite, this_machine(), queued=True).selected

    def stop(holder):
        raise TimeoutError(holder)

    monkeypatch.setattr(guard, "note_wait", stop)
    with machine_lock("is busy", True, print), pytest.raises(TimeoutError, match="is busy"):
        guard.run_job(job)
    other = this_machine().model_copy(update={"cpu": "Z80"})
    outcome = guard.run_job(Plan(suite, other, queued=True).selected[0])
    assert outcome.status == "failed" and "planned for Z80" in outcome.reason


def test_only_the_leftovers_that_are_still_queued_are_cancelled(tmp_path):
    (tmp_path / "7").touch()
    status = script(tmp_path / "status", f"test -e {tmp_path}/$1 && echo running || echo failed")
    cancel = script(tmp_path / "cancel", f'cd {tmp_path}; echo "$@" >cancelled; rm "$@"')
    ids = JobIds(State(tmp_path))
    for job in ("6", "7"):
        ids.add(job)
    with pytest.raises(ConfigError, match="has left the jobs 7 in the queue"):
        ids.cancel(SchedulerCommands("", status, "", 0))
    ids.cancel(SchedulerCommands("", status, cancel, 0))
    assert (tmp_path / "cancelled").read_text() == "7\n"


def call_profile(profile, name, argument, folder):
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    command = [ROOT / "profiles" / profile / name, argument]
    return subprocess.check_output(command, env={"PATH": path}, text=True).strip()


@pytest.mark.parametrize(
    ("profile", "program", "answer", "options"),
    [
        ("pbs", "qsub", "12", "select=1:ncpus=64:mem=9000mb:ngpus=8 place=exclhost walltime=5400"),
        ("lsf", "bsub", "Job <12> is submitted to queue <gpu>.", "-x 64 90 num=8"),
        ("grid-engine", "qsub", "12", "h_rt=5400 excl=true smp 64 gpu=8"),
    ],
)
def test_a_profile_asks_for_a_whole_node(tmp_path, profile, program, answer, options):
    script(tmp_path / program, f"printf '%s\\n' \"$@\" >{tmp_path}/options; echo '{answer}'")
    script(tmp_path / "qconf", "echo '#name EXCL'; echo 'excl ex BOOL EXCL YES YES 0 1000'")
    resources = {"runtime": 90, "mem_mb": 9000, "cpus_per_task": 64, "gpu": 8, "queue": "big"}
    resources |= {"scheduler_extra": "-A 'my lab'", "log_folder": "/logs"}
    job = script(tmp_path / "job", f"# properties = {json.dumps({'resources': resources})}")
    assert call_profile(profile, "submit", job, tmp_path) == "12"
    given = (tmp_path / "options").read_text().splitlines()
    assert {*options.split(), "big", "my lab"} <= set(given)


@pytest.mark.parametrize(
    ("profile", "program", "says", "code", "status"),
    [
        ("pbs", "qstat", "    job_state = Q", 0, "running"),
        ("pbs", "qstat", "qstat: 12.a Job has finished, use -x or -H", 35, "success"),
        ("pbs", "qstat", "qstat: cannot connect to server a (errno=111)", 1, "running"),
        ("lsf", "bjobs", "PEND", 0, "running"),
        ("lsf", "bjobs", "EXIT", 0, "failed"),
        ("lsf", "bjobs", "Job <12> is not found", 255, "success"),
        ("grid-engine", "qstat", "12 0.5 snakejob me Eqw", 0, "failed"),
        ("grid-engine", "qstat", "112 0.5 snakejob me r", 0, "success"),
        ("grid-engine", "qstat", "error: unable to contact qmaster", 1, "running"),
    ],
)
def test_a_silent_scheduler_ends_no_job(tmp_path, profile, program, says, code, status):
    script(tmp_path / program, f"echo '{says}'; exit {code}")
    assert call_profile(profile, "status", "12", tmp_path) == status
