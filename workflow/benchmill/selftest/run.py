"""Build what the relations need, measure each in a process of its own, and keep the evidence."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from benchmill.config import load_mapping
from benchmill.machine.fingerprint import Machine
from benchmill.planning.plan import Plan
from benchmill.results.files import write_text
from benchmill.results.outcome import LOG_FILE, Outcome
from benchmill.results.run import RunInfo
from benchmill.results.status import Skipped, Status, TargetError
from benchmill.runner import execute, forkserver
from benchmill.runtimes.registry import BASELINE, RUNTIMES
from benchmill.selftest.relations import Relation, relations
from benchmill.selftest.verdict import RelationResult, in_turns, judged
from benchmill.spec.hashing import slug
from benchmill.spec.jobs import JOB_FILE, MeasureJob, read_job
from benchmill.spec.values import DeviceKind

_TIMEOUT_SECONDS = 900
_MEASURE = f"{__name__}:measure"
_RESULT_FILE = "result.json"


def run_selftest(
    chosen: Sequence[Relation],
    machine: Machine,
    device: DeviceKind,
    folder: Path,
    say: Callable[[str], None],
) -> Iterator[RelationResult]:
    """The cache is that of the runs beside `folder`."""
    parts = {
        f"r{n}s{k}": side.keys for n, one in enumerate(chosen) for k, side in enumerate(one.sides)
    }
    config: dict[str, Any] = {"name": folder.name, "results": str(folder.parent), "device": device}
    config |= {"defaults": {"timeout": _TIMEOUT_SECONDS}, "benchmarks": parts}
    plan = Plan(load_mapping(config, Path.cwd(), {}), machine)
    machines = [machine.model_dump(mode="json")]
    run = RunInfo(name=folder.name, config=config, software=machine.versions(), machines=machines)
    run.save(folder)
    with forkserver.serving(plan.selected[0].target.settings.threads):
        yield from _lines(chosen, plan, folder, say)


def _lines(
    chosen: Sequence[Relation], plan: Plan, folder: Path, say: Callable[[str], None]
) -> Iterator[RelationResult]:
    jobs = iter(plan.selected)
    for relation in chosen:
        own, sides = folder / slug(relation.name), [next(jobs) for _ in relation.sides]
        own.mkdir()
        try:
            for job in sides:
                _require_runnable(job, plan.machine)
                _build_for(plan, job, own, say)
                write_text(job.folder / JOB_FILE, job.model_dump_json())
            files = [job.folder.absolute() / JOB_FILE for job in sides]
            first = sides[0].model_copy(update={"folder": own})
            ended = execute.call(_MEASURE, first, relation.name, *files, purpose="runs selftest")
        except TargetError as error:
            ended = Outcome(status=error.status, reason=str(error))
        if ended.status != Status.OK:
            verdict = "skipped" if ended.status == Status.SKIPPED else "fail"
            line = RelationResult.of(relation, verdict=verdict, reason=ended.reason)
            write_text(own / _RESULT_FILE, line.model_dump_json(indent=1))
        for engine in (path for job in sides for path in job.engines.values()):
            for report in engine.parent.glob("layers.json"):
                shutil.copy(report, own / f"{engine.parent.name}.json")
        shutil.rmtree(folder / "targets", ignore_errors=True)
        yield RelationResult.model_validate_json((own / _RESULT_FILE).read_bytes())


def _require_runnable(job: MeasureJob, machine: Machine) -> None:
    name = job.target.settings.columns().get("runtime", BASELINE)
    if job.skip or not RUNTIMES[name].is_installed(machine):
        raise Skipped(job.skip or f"{name} is not installed")


def _build_for(plan: Plan, job: MeasureJob, evidence: Path, say: Callable[[str], None]) -> None:
    for build in (plan.jobs[each.folder] for each in job.builds):
        if not (build.folder / build.products[0]).exists():
            say(f"{build.kind}: {build.folder.name}")
        if (outcome := execute.build(build)).status.fails:
            shutil.copy(build.folder / LOG_FILE, evidence / f"{build.kind}.log")
            raise TargetError(f"its {build.kind} job ended as {outcome.status}: {outcome.reason}")


def measure(first: MeasureJob, name: str, *files: str) -> None:
    """Measure one relation, in a worker. `files` are the jobs of its sides."""
    from benchmill.machine.device import open_device
    from benchmill.runner.measure import first_gpu
    from benchmill.selftest.timers import open_timer
    from benchmill.tasks.running import preload

    (relation,) = (each for each in relations(first.device) if each.name == name)
    jobs = [cast(MeasureJob, read_job(Path(file))) for file in files]
    for job in jobs:
        preload(job)
    device, timers = open_device(gpu := first_gpu(first)), []
    for job, side in zip(jobs, relation.sides, strict=True):
        job.scratch.mkdir(parents=True, exist_ok=True)
        timers.append(open_timer(job, side.clock, device, gpu))
    if relation.baseline:
        line = in_turns(relation, timers[0].flops, timers[1].flops)
    elif (fused := (evidence := timers[0].findings.evidence).get("fused_attention")) is None:
        raise TargetError("the runtime's report does not show whether attention was fused")
    else:
        line = judged(relation, fused / evidence["attention_layers"])
    line.findings = [timer.findings for timer in timers]
    write_text(first.folder / _RESULT_FILE, line.model_dump_json(indent=1))
