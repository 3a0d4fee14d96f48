"""The one way in which jobs start: forked from a server, or in a new interpreter."""

import json
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from unittest import mock

import psutil
import pytest

from benchmill.machine.lock import machine_lock
from benchmill.runner import execute, forkserver
from benchmill.runner.client import SERVER
from tests.support import job_for, wait_until

CALLS = """
import json, os, sys, time
from pathlib import Path

def look(job, *arguments):
    import torch
    files = [os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")]
    seen = {
        "forked": "benchmill.runner.forkserver" in sys.orig_argv,
        "left_by_others": hasattr(torch, "left"),
        "threads": torch.get_num_threads(),
        "locks": [file for file in files if file.endswith(".lock")],
        "variable": os.environ.get("OWN"),
        "arguments": arguments,
        "modules": list(sys.modules),
    }
    torch.left = True
    (job.folder / "seen").write_text(json.dumps(seen))

def hang(job):
    (job.folder / "pid").write_text(str(os.getpid()))
    time.sleep(600)

def crash(job):
    os.abort()
"""


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    (folder / "calls.py").write_text(CALLS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join([str(folder), *sys.path]))
        with forkserver.serving():
            yield
    assert SERVER not in os.environ


def matmul(folder, **keys):
    return job_for(folder, task="matmul", size=8, **keys)[1]


def seen_by(job):
    assert execute.call("calls:look", job, "a b", purpose="looks").status == "ok"
    return json.loads((job.folder / "seen").read_bytes())


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_job_is_a_fresh_fork_that_holds_no_lock(tmp_path):
    for _ in range(2):
        seen = seen_by(matmul(tmp_path))
        assert (seen["forked"], seen["left_by_others"], seen["locks"]) == (True, False, [])
        assert seen["arguments"] == ["a b"]


def test_the_server_imports_what_a_target_needs(tmp_path):
    job = job_for(tmp_path, task="training", model="resnet18")[1]
    assert "torchvision" in seen_by(job)["modules"]


def test_a_job_with_its_own_environment_gets_a_new_interpreter(tmp_path):
    seen = seen_by(matmul(tmp_path, threads=1, env={"OWN": "yes"}))
    assert (seen["forked"], seen["threads"], seen["variable"]) == (False, 1, "yes")


def test_so_does_one_whose_starter_has_another_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("OWN", "inherited")
    seen = seen_by(matmul(tmp_path))
    assert (seen["forked"], seen["variable"]) == (False, "inherited")


def test_a_crash_and_a_timeout_are_outcomes_and_the_server_goes_on(tmp_path):
    job = matmul(tmp_path)
    assert "SIGABRT" in execute.call("calls:crash", job, purpose="crashes").reason
    late = execute.call("calls:hang", job.model_copy(update={"timeout": 1}), purpose="hangs")
    assert late.status == "timeout" and has_ended(int((job.folder / "pid").read_text()))
    assert seen_by(job)["forked"]


@pytest.mark.parametrize("own_server", [False, True])
def test_nothing_outlives_a_starter_that_is_killed(tmp_path, own_server):
    job = matmul(tmp_path)
    (file := tmp_path / "job.json").write_text(job.model_dump_json())
    code = f"""
from pathlib import Path
from benchmill.runner import execute, forkserver
from benchmill.spec.jobs import read_job
with forkserver.serving():
    execute.call("calls:hang", read_job(Path({str(file)!r})), purpose="hangs")
"""
    variables = {k: v for k, v in os.environ.items() if not (own_server and k == SERVER)}
    starter = subprocess.Popen([sys.executable, "-c", code], env=variables)
    pid = job.folder / "pid"
    worker = int(wait_until(lambda: pid.exists() and pid.read_text(), starter))
    below = [each.pid for each in psutil.Process(starter.pid).children(recursive=True)]
    assert (worker in below) == own_server
    starter.kill()
    starter.wait()
    wait_until(lambda: all(map(has_ended, [worker, *below])), seconds=30)
    with machine_lock("takes over", True, pytest.fail):
        pass


def test_the_server_imports_nothing_beside_a_measurement(monkeypatch):
    monkeypatch.setattr(forkserver, "_added", {})
    loaded = []
    with machine_lock("measures", True, pytest.fail):
        forkserver._import(lambda: loaded.append("torch"))
    assert loaded == []


def test_a_socket_of_another_user_is_told_nothing(monkeypatch):
    from benchmill.runner import client

    monkeypatch.setattr(os, "getuid", lambda: 54321)
    with client.socket.socket(client.socket.AF_UNIX) as link:
        assert not client._is_accepted(link, "calls", ())


def test_a_server_that_is_ended_at_once_ends(monkeypatch):
    monkeypatch.delenv(SERVER)
    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        for _ in range(20):
            with forkserver.serving():
                started = psutil.Process().children()
            assert len(psutil.Process().children()) == len(started) - 1
    finally:
        signal.signal(signal.SIGTERM, previous)


@pytest.mark.parametrize(
    ("code", "goes_on"),
    [
        ("os.environ['SET_AT_IMPORT'] = '1'", True),
        ("import absent", False),
        ("import calls", False),
    ],
)
def test_a_server_stops_forking_once_an_import_has_spoilt_it(tmp_path, monkeypatch, code, goes_on):
    (tmp_path / "calls.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(forkserver, "_added", {})
    monkeypatch.setattr(forkserver, "_started_with", dict(os.environ))
    monkeypatch.setattr(forkserver, "cuda_started", lambda: False)
    monkeypatch.setattr(forkserver, "importing", nullcontext)
    with mock.patch.dict(os.environ), mock.patch.dict(sys.modules):
        forkserver._import(lambda: exec(code))
        assert (forkserver.python_for() is None) == goes_on
