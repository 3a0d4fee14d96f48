"""Build each distinct graph of the GPU configs at full size, with TensorRT-RTX's builder.

It needs no GPU. A graph that was built is remembered in `results/engines`, so a rerun goes on.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import rtx
from benchmill.config import load_suite
from benchmill.machine.fingerprint import this_machine
from benchmill.pipeline.resources import find_config
from benchmill.planning.plan import Plan
from benchmill.runner import execute
from benchmill.spec.jobs import JOB_FILE, EngineJob, Job, QuantizeJob, needs, read_job

_FOLDER = Path("results/engines")
# TensorRT-RTX cannot build for an H100, and SM89 is the first with fp8.
_CONFIGS = (("a100", "SM80", ""), ("h100", "SM89", "-fp8-"))


def report() -> None:
    record = _FOLDER / "built.json"
    outcomes = json.loads(record.read_bytes()) if record.exists() else {}
    for config, capability, part in _CONFIGS:
        suite = load_suite(find_config(config), {}).model_copy(update={"results": _FOLDER})
        plan = Plan(suite, this_machine(look_for_gpus=False))
        engines = [x for x in plan.jobs.values() if isinstance(x, EngineJob)]
        # Of the engines of one graph, the last has the largest batch.
        by_graph = {job.graph: job for job in engines if part in job.folder.name}
        names = {f"{config} {x.folder.name.rpartition('-')[0]}": x for x in by_graph.values()}
        for name, job in names.items():
            if outcomes.get(name) != "built":
                start = time.monotonic()
                outcomes[name] = _build(plan, job, capability)
                print(f"{name}: {outcomes[name]} ({time.monotonic() - start:.0f} s)", flush=True)
                record.write_text(json.dumps(outcomes, indent=1))
                shutil.rmtree(_FOLDER / "cache", ignore_errors=True)
        left = [name for name in names if outcomes[name] != "built"]
        print(f"{config}: {len(names) - len(left)} of {len(names)} graphs built; left out: {left}")


def _build(plan: Plan, job: EngineJob, capability: str) -> str:
    if problem := _build_needs(plan, job):
        return problem
    job.folder.mkdir(parents=True, exist_ok=True)
    (file := job.folder / JOB_FILE).write_text(job.model_dump_json())
    command = [sys.executable, "-m", "benchmarks.engines", str(file), capability]
    done = subprocess.run(command, capture_output=True, text=True)
    cause = done.stderr.strip().rpartition("\n")[2]
    return f"the builder ended with {done.returncode}: {cause}" if done.returncode else "built"


def _build_needs(plan: Plan, job: Job) -> str | None:
    """Return the cause, if one of them fails."""
    for build in (plan.jobs[path.parent] for path in needs(job)):
        if problem := _build_needs(plan, build):
            return problem
        if isinstance(build, QuantizeJob) and plan.host_mib([build]) > plan.machine.memory_mib:
            return f"quantizing takes about {plan.host_mib([build]) / 1024:.0f} GiB"
        if (outcome := execute.build(build)).status.fails:
            return f"{build.kind} failed: {outcome.reason}"
    return None


if __name__ == "__main__":
    from benchmill.runtimes.tensorrt.build import build_engine

    sys.modules["tensorrt"] = rtx.as_tensorrt(sys.argv[2])
    engine = read_job(Path(sys.argv[1]))
    assert isinstance(engine, EngineJob)
    build_engine(engine)
