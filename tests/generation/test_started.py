"""benchmill starts the server, and ends it."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from benchmill.config import ConfigError, load_suite
from benchmill.deploy.tune.space import Space
from benchmill.machine.fingerprint import this_machine
from benchmill.results.status import TargetError
from benchmill.runner import servers
from benchmill.spec.endpoint import Endpoint
from benchmill.table.bounds import Bounds
from benchmill.tasks.generation.served_search import ServerRules
from benchmill.tasks.search import CAPACITY
from tests.doubles import llm_server
from tests.generation.support import SIZES, measure_served, served_job
from tests.support import write_config


def command(*more, **habits):
    given = json.dumps({"ttft": 0.005, "tpot": 0.001} | habits)
    return [sys.executable, llm_server.__file__, given, "--port", "{port}", *more]


def targets_of(folder, serve, **keys):
    models = {"m": {"serve": serve, "served_model": "tiny"}}
    config = write_config(folder, {"b": SIZES | {"model": "m"} | keys}, models=models)
    return load_suite(config, {}).targets


def ends(pid):
    """A process whose parent was killed may stay a zombie."""
    for _ in range(300):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_a_server_is_waited_for_measured_and_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(servers.StartedServer, "joules", lambda _: 100 * time.perf_counter())
    (tmp_path / "p.csv").write_text("text\nZoë Quillfeather has glaucoma\n")
    before = psutil.Process().children(recursive=True)
    found = measure_served(tmp_path, command(loads_for=0.3, logs=True), data_file="p.csv")
    assert (found.row.status, found.row.runtime, found.row.device) == ("ok", "serve", "cpu")
    assert found.values["load_time"] >= 0.3 and 5 < found.values["peak_memory"] < 200
    energy = found.case.energy  # At 100 W, a warm-up and three timed requests.
    assert (energy.joules, energy.calls) == (pytest.approx(100 * energy.seconds, rel=0.1), 4 * 12)
    assert psutil.Process().children(recursive=True) == before
    log = (found.job.folder / servers.SERVER_LOG).read_text()
    assert log.startswith("http://127.0.0.1:") and "received" in log
    assert not any(word in log for word in ("Zo", "Quill", "glaucoma"))


@pytest.mark.parametrize(
    ("serve", "words"),
    [
        (command("--unknown", "1"), "did not start: it ended with code 1.* ends: .*'unknown'$"),
        (["no-such-program", "{port}"], "no-such-program cannot be run: No such file"),
        (["sleep", "{port}"], r"not ready on port \d+, and has logged nothing for 2 s"),
        (command(fault="die", fault_from=9), "died with code 1.* ends: .*out of memory$"),
    ],
)
def test_a_server_that_fails_is_named_by_the_end_of_its_log(tmp_path, serve, words):
    with pytest.raises(TargetError, match=words):
        measure_served(tmp_path, serve, hang_timeout=2 if serve[0] == "sleep" else 60)


def test_a_server_that_other_machines_could_use_is_refused(tmp_path, monkeypatch):
    listed = psutil.net_connections

    def as_if_public(kind):
        return [x._replace(laddr=x.laddr._replace(ip="0.0.0.0")) for x in listed(kind) if x.laddr]

    monkeypatch.setattr(psutil, "net_connections", as_if_public)
    with pytest.raises(TargetError, match=r"add --host 127\.0\.0\.1"):
        measure_served(tmp_path, command())


def test_all_that_a_server_started_ends_after_kill_9():
    """Its child has left its session, and ignores SIGTERM."""
    server = "setsid sh -c 'trap \"\" TERM; echo $$; exec sleep 99' & exec sleep 99"
    code = (
        "import os, sys; from benchmill.runner.processes import Process; "
        "Process(None, 'benchmill.runner.keeper', ['.', *sys.argv[1:]], {**os.environ}).has_ended()"
    )
    with subprocess.Popen([sys.executable, "-c", code, "sh", "-c", server], stdout=-1) as parent:
        parent.stdout.readline()
        below = psutil.Process(parent.pid).children(recursive=True)
        os.kill(parent.pid, signal.SIGKILL)
        assert len(below) == 3 and all(ends(process.pid) for process in below)


@pytest.mark.parametrize(
    ("value", "words"),
    [(4, "--slots 4 --a=4"), ("a; b", "--slots a; b --a=a; b"), (None, ""), (False, "")],
)
def test_placeholders_are_filled_in(value, words):
    endpoint = Endpoint(
        url="", command=("x", "--slots", "{n}", "--a={n}", "--on", "{on}", '{"a":1}')
    )
    filled = endpoint.command_with({"n": value, "on": True})
    assert " ".join(filled) == " ".join(filter(None, ["x", words, '--on {"a":1}']))


def test_serve_args_are_a_matrix(tmp_path):
    serve = command("--slots", "{slots}", "--role", "{role}")
    targets = targets_of(tmp_path, serve, serve_args={"slots": [None, 4], "role": ["on", 1.5]})
    points = [tuple(target.settings.serve_args[x] for x in ("slots", "role")) for target in targets]
    assert set(points) == {(None, "on"), (None, 1.5), (4, "on"), (4, 1.5)}
    assert len({target.name for target in targets}) == 4
    assert len({target.settings.workload_key for target in targets}) == 1
    assert not targets[0].settings.remote  # Slurm refuses those that are.
    assert served_job(tmp_path, command()).folder != served_job(tmp_path, command()).folder


@pytest.mark.parametrize(
    ("serve", "arguments", "words"),
    [
        ("llama-server --port {port}", None, "no shell, so it is a list"),
        (["llama-server"], None, 'needs "{port}"'),
        (["llama-server", {"port": None}], None, "needs quotes"),
        (["x", "{port}", "--api-key=hunter2"], None, "may not hold --api-key;"),
        (["x", "{port}", "{slots}"], {"slot": 1}, "has {slots} in `serve`"),
        (["x", "{port}"], {"port": 1}, "benchmill chooses it"),
        (["x", "{port}", "{slots}"], {"slots": []}, "empty list"),
    ],
)
def test_a_bad_command_is_named(tmp_path, serve, arguments, words):
    with pytest.raises(ConfigError, match=words):
        targets_of(tmp_path, serve, serve_args=arguments)


def test_the_launch_script_runs_the_same_words(tmp_path):
    word = "it's $HOME; `id`"
    serve = ["printf", "%s|", "--at=:{port}", "{word}", ""]
    (target,) = targets_of(tmp_path, serve, serve_args={"word": word})
    script = ServerRules(target, "cpu", None, {}).answer_files(target)["serve.sh"]
    printed = subprocess.check_output(["sh", "-c", script], env=os.environ | {"PORT": "7"})
    assert printed.decode() == f"--at=:7|{word}||"


def test_tune_steps_through_the_flags_on_one_half_and_confirms_on_the_other(tmp_path):
    (tmp_path / "p.csv").write_text("text\nOne\nTwo\n")
    models = {"m": {"serve": command("--slots", "{slots}"), "served_model": "tiny"}}
    keys = {"task": "generation", "model": "m", "data_file": "p.csv"}
    config = write_config(
        tmp_path, {"b": keys | {"serve_args": {"slots": [None, 4]}}}, models=models
    )
    machine = this_machine(look_for_gpus=False)
    space = Space(load_suite(config, {}), CAPACITY, machine, {}, Bounds(ttft=500))
    (start,) = space.starts(small=False)
    ((_, other),) = space.neighbours(start)
    assert (start.settings.serve_args, other.settings.serve_args) == ({"slots": None}, {"slots": 4})
    assert (other.settings.request_rate, other.settings.max_ttft) == ("search", 500)
    halves = [other.applying(dict(half)).settings.chats() for half in space.rules.halves]
    assert [[chat.line for chat in half] for half in halves] == [[2], [3]]
