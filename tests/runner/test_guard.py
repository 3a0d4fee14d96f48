"""The machine's lock, retries, and what the guard makes of a model's odd behaviour."""

import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import psutil
import pytest

from benchmill.machine.lock import machine_lock
from benchmill.planning.aggregate import aggregate, manifest_of
from benchmill.planning.folder import prepare_jobs
from benchmill.results.outcome import Outcome, read_outcome
from benchmill.runner import entry, failures, guard
from benchmill.runner.processes import Process
from tests.support import job_for, measure, wait_until

MATMUL = {"task": "matmul", "size": 64}
FAILED = Outcome(status="failed", reason="it crashed")


def test_a_job_waits_for_another_run_outside_its_timeout(tmp_path, monkeypatch, capsys):
    _, job = job_for(tmp_path, **MATMUL)
    calls = []
    monkeypatch.setattr(guard, "_supervise", lambda job: calls.append(time.time()) or FAILED)
    # The timeout starts in `_supervise`. Even a build of the other run keeps a measurement out.
    with machine_lock("exports a model", exclusive=False, on_wait=pytest.fail):
        waiter = threading.Thread(target=guard.run_job, args=[job])
        waiter.start()
        waiting = wait_until(lambda: read_outcome(job.folder))
        with machine_lock("exports a model", exclusive=False, on_wait=pytest.fail):
            released = time.time()
    waiter.join()
    user = psutil.Process().username()
    assert waiting.reason == f"waiting for process {os.getpid()} of {user}, which exports a model"
    assert capsys.readouterr().err == f"note: {waiting.reason}\n"
    assert released < read_outcome(job.folder).started <= calls[0]


def test_the_lock_is_for_all_users_and_a_bad_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHMILL_LOCK_DIR", str(tmp_path / "locks"))
    with machine_lock("measures", exclusive=True, on_wait=pytest.fail):
        assert (tmp_path / "locks/benchmill.lock").stat().st_mode & 0o777 == 0o666
    monkeypatch.setenv("BENCHMILL_LOCK_DIR", str(tmp_path / "locks/benchmill.lock"))
    outcome = guard.run_job(job_for(tmp_path, **MATMUL)[1])
    assert outcome.status == "failed" and "set BENCHMILL_LOCK_DIR" in outcome.reason


def test_a_retry_keeps_a_wrong_output_and_flags_any_other_failure(tmp_path, monkeypatch):
    plan, job = job_for(tmp_path, **MATMUL)
    supervise = guard._supervise

    def run_with_a_retry(first):
        def fail(job):
            (job.folder / "log").write_text("the first attempt")
            return first

        prepare_jobs(plan, [job.folder])
        for attempt in (fail, supervise):
            monkeypatch.setattr(guard, "_supervise", attempt)
            for name in ("log", "status.json"):  # As Snakemake does.
                (job.folder / name).unlink(missing_ok=True)
            entry._measure(job)
        return aggregate(manifest_of(plan))

    (row,) = run_with_a_retry(Outcome(status="invalid", reason="NaN"))
    assert (row.status, row.reason) == ("invalid", "NaN")
    assert (job.folder / "log").read_text() == "the first attempt"
    rows = run_with_a_retry(FAILED)
    assert {(row.status, "retried" in row.flags.split(";")) for row in rows} == {("ok", True)}
    assert (job.folder / "failed-attempt.log").read_text() == "the first attempt"


def test_a_log_keeps_only_its_start_and_its_end(tmp_path):
    _, job = job_for(tmp_path, **MATMUL)
    code = "print('start'); print('x' * 20_000_000); print('end')"
    with (job.folder / "log").open("ab") as log:
        (tmp_path / "loud.py").write_text(code)
        loud = [sys.executable], "loud", [], os.environ | {"PYTHONPATH": str(tmp_path)}
        assert guard._wait(Process(*loud, (None, log.fileno(), None)), job) is None
    text = (job.folder / "log").read_text()
    assert text.startswith("start\n") and text.endswith("x\nend\n") and "cut the middle" in text
    assert len(text) < guard.MAX_LOG_BYTES


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import argparse\nargparse.ArgumentParser().parse_args(['x'])", "parses the command line"),
        ("import sys\nsys.exit(3)", "called sys.exit(3)"),
    ],
)
def test_a_model_file_that_exits_is_told_where_and_why(code, words):
    with pytest.raises(SystemExit) as raised:
        exec(compile(code, "mine.py", "exec"))
    assert f"mine.py:2 {words}" in failures.from_exception(raised.value).reason


def test_a_busy_process_beside_a_cpu_target_is_flagged(tmp_path):
    spin = [sys.executable, "-c", "while True: pass"]
    with ExitStack() as stack:
        for _ in range(1 + os.cpu_count() // 25):
            stack.callback(stack.enter_context(subprocess.Popen(spin)).kill)
        _, rows = measure(tmp_path, **MATMUL, threads=1, repeats=1, duration=1)
    assert all("shared-device" in row.flags for row in rows)
