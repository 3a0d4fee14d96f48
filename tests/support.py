"""Ways to run a config in a test. Only `benchmill` and `snakemake` here need Snakemake."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import yaml

from benchmill.config import load_suite
from benchmill.machine.fingerprint import this_machine
from benchmill.planning.plan import Plan
from benchmill.results.csvfile import read_rows
from benchmill.results.outcome import RESULT_FILE
from benchmill.runner import execute, forkserver, guard, worker
from benchmill.runner.client import SERVER
from benchmill.spec.jobs import EngineJob, needs

ROOT = Path(__file__).parents[1]
NETS = Path(__file__).with_name("nets.py")
QUICK = {"repeats": 2, "warmup_steps": 1, "steps": 3}
_servers = {}


def write_config(folder, benchmarks, device="cpu", models=None, defaults=QUICK, **top):
    """A config in which a model named `nets:mlp` is that factory of tests/nets.py."""
    models = dict(models or {})
    for benchmark in benchmarks.values():
        names = benchmark.get("model", [])
        for name in [names] if isinstance(names, str) else names:
            if name.startswith("nets:"):
                models[name] = {"factory": f"{NETS}:{name.removeprefix('nets:')}"}
    config = {"device": device, "results": str(folder / "results"), "defaults": defaults, **top}
    path = folder / "test.yaml"
    path.write_text(yaml.safe_dump(config | {"models": models, "benchmarks": benchmarks}))
    return path


def plan_of(config, machine=None, **overrides):
    return Plan(load_suite(config, overrides), machine or this_machine())


def job_for(
    folder, /, device="cpu", models=None, defaults=QUICK, machine=None, smoke=False, **keys
):
    """The plan and the measuring job of a benchmark of one target."""
    config = write_config(folder, {"b": {"task": "inference", **keys}}, device, models, defaults)
    plan = plan_of(config, machine, smoke=smoke)
    (job,) = plan.selected
    job.scratch.mkdir(parents=True, exist_ok=True)
    return plan, job


def build_for(plan, job):
    """Make what a job needs: graphs in this process, which saves their imports."""
    for path in needs(job):
        if not path.exists():
            build = plan.jobs[path.parent]
            build_for(plan, build)
            if isinstance(build, EngineJob):
                outcome = guard.run_job(build)
                assert outcome.status == "ok", outcome.reason
                continue
            build.scratch.mkdir(parents=True, exist_ok=True)
            try:
                worker.work(build)
            finally:
                tempfile.tempdir = None


def measure(folder, **options):
    """Measure one target through the guard and real workers. Returns its job and rows."""
    plan, job = job_for(folder, **options)
    build_for(plan, job)
    outcome = run_job(job)
    return job, outcome.rows or read_rows(job.folder / RESULT_FILE)


def run_job(job):
    with shared_imports():
        return execute.build(job)


@contextmanager
def shared_imports():
    """Fork the block's jobs from a server that earlier tests with this environment have used."""
    key = tuple(sorted(forkserver.deciding(os.environ).items()))
    if key not in _servers:
        if len(_servers) == 2:
            _servers.pop(next(iter(_servers)))[1].close()
        (held := ExitStack()).enter_context(forkserver.serving())
        _servers[key] = os.environ.pop(SERVER), held
    _servers[key] = _servers.pop(key)
    with mock.patch.dict(os.environ, {SERVER: _servers[key][0]}):
        yield


def stop_shared_imports():
    while _servers:
        _servers.popitem()[1][1].close()


def workload(folder, **options):
    """One target's workload on the CPU, in this process."""
    from benchmill.machine.device import Cpu
    from benchmill.tasks.running import run_module

    plan, job = job_for(folder, **options)
    build_for(plan, job)
    run_module(job).prepare(job)
    return run_module(job).load(job, Cpu(), 1)


def figures(rows):
    return {row.metric: row.value for row in rows if row.metric and not row.case}


def wait_until(condition, process=None, seconds=600):
    """Returns the condition's value. `process` must stay alive meanwhile."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        ended = process is not None and process.poll() is not None
        assert not ended, getattr(process, "output", lambda: "it has ended")()
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)
    return value


def benchmill(*arguments, cwd):
    return _run("benchmill", arguments, cwd)


def snakemake(*arguments, cwd):
    return _run("snakemake", ["--snakefile", ROOT / "Snakefile", *arguments], cwd)


def _run(module, arguments, cwd):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with shared_imports():
        return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=1200)
