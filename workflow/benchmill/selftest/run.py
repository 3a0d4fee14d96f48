"""Build what the relations need, measure each in a process of its own, and keep the evidence."""

import os
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmill.config import load_mapping
from benchmill.machine.fingerprint import Machine
from benchmill.machine.gpus import Gpu
from benchmill.machine.lock import machine_lock
from benchmill.plan.plan import Plan
from benchmill.results.files import write_text
from benchmill.results.outcome import LOG_FILE, Outcome
from benchmill.results.run import Run
from benchmill.results.status import Skipped, Status, TargetError
from benchmill.runner.children import Children
from benchmill.runner.environment import worker_environment
from benchmill.runner.guard import run_job
from benchmill.selftest.relations import Relation
from benchmill.selftest.verdict import Line, in_turns, judged
from benchmill.spec.hashing import slug
from benchmill.spec.jobs import Job, MeasureJob, needs
from benchmill.spec.values import DeviceKind

_TIMEOUT_SECONDS = 900


def run_selftest(
    chosen: Sequence[Relation],
    machine: Machine,
    device: DeviceKind,
    folder: Path,
    say: Callable[[str], None],
) -> Iterator[Line]:
    """Call this before torch is imported. The cache is that of the runs beside `folder`."""
    parts = {
        f"r{n}s{k}": side.keys for n, one in enumerate(chosen) for k, side in enumerate(one.sides)
    }
    config = {"name": folder.name, "results": str(folder.parent), "device": device}
    config |= {"defaults": {"timeout": _TIMEOUT_SECONDS}, "benchmarks": parts}  # type: ignore[dict-item]
    plan = Plan(load_mapping(config, Path.cwd(), {}), machine)
    machines = [machine.model_dump(mode="json")]
    Run(name=folder.name, config=config, software=machine.versions(), machines=machines).save(
        folder
    )
    environment = worker_environment(plan.selected[0])
    os.environ.clear()
    os.environ.update(environment)
    jobs, gpu = iter(plan.selected), machine.gpus.usable[0] if device == "cuda" else None
    for relation in chosen:
        own, sides = folder / slug(relation.name), [next(jobs) for _ in relation.sides]
        own.mkdir()
        try:
            for job in sides:
                _require_runnable(job)
                _build_for(plan, job, own, say)
                _preload(job)
            with machine_lock("runs selftest", True, lambda holder: say(f"waiting for {holder}")):
                (result,) = Children().run([partial(_measure, relation, sides, gpu, own)])
        except TargetError as error:
            result = Outcome(status=error.status, reason=str(error))
        if isinstance(result, Outcome):
            verdict = "skipped" if result.status == Status.SKIPPED else "fail"
            result = Line.of(relation, verdict=verdict, reason=result.reason)
        for engine in (path for job in sides for path in job.engines.values()):
            for report in engine.parent.glob("layers.json"):
                shutil.copy(report, own / f"{engine.parent.name}.json")
        write_text(own / "result.json", result.model_dump_json(indent=1))
        shutil.rmtree(folder / "targets", ignore_errors=True)
        yield result


def _require_runnable(job: MeasureJob) -> None:
    runtime = job.target.settings.columns().get("runtime", "pytorch")
    if job.skip or (runtime != "pytorch" and not find_spec(runtime)):
        raise Skipped(job.skip or f"{runtime} is not installed")


def _build_for(plan: Plan, job: Job, evidence: Path, say: Callable[[str], None]) -> None:
    for build in (plan.jobs[path.parent] for path in needs(job)):
        _build_for(plan, build, evidence, say)
        if not (build.folder / build.products[0]).exists():
            say(f"{build.kind}: {build.folder.name}")
        if (outcome := run_job(build)).status.fails:
            shutil.copy(build.folder / LOG_FILE, evidence / f"{build.kind}.log")
            raise TargetError(f"its {build.kind} job ended as {outcome.status}: {outcome.reason}")


def _preload(job: MeasureJob) -> None:
    """Import in the parent, so that every later relation's fork has the libraries too."""
    from benchmill.tasks.running import preload

    try:
        preload(job)
    except ImportError as error:
        raise TargetError(f"its runtime cannot be imported: {error}") from error


def _measure(relation: Relation, jobs: list[MeasureJob], gpu: Gpu | None, folder: Path) -> Line:
    from benchmill.machine.device import open_device
    from benchmill.selftest.timers import open_timer

    signal.alarm(_TIMEOUT_SECONDS)
    with (folder / LOG_FILE).open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    device, timers = open_device(gpu), []
    for job, side in zip(jobs, relation.sides, strict=True):
        job.scratch.mkdir(parents=True, exist_ok=True)
        timers.append(open_timer(job, side.clock, device, gpu))
    if relation.baseline:
        line = in_turns(relation, timers[0].flops, timers[1].flops)
    elif (fused := (evidence := timers[0].findings.evidence).get("fused_attention")) is None:
        raise TargetError("the runtime's report does not show whether attention was fused")
    else:
        line = judged(relation, fused / evidence["attention_layers"])
    return line.model_copy(update={"findings": [timer.findings for timer in timers]})
