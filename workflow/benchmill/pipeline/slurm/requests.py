"""What each job asks of Slurm, and which targets of a fleet share an allocation."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from benchmill.pipeline.queued import BUILD_CPUS, USABLE_MEMORY, Resources, TimeLimits
from benchmill.planning.cluster import Survey
from benchmill.planning.plan import Plan
from benchmill.runner.members import with_baselines
from benchmill.spec.hashing import digest, slug
from benchmill.spec.jobs import EngineJob, Job, MeasureJob, needs, units

# Every queued rule sets all of these. None unsets one, so that `gpu_model` among the default
# resources gives no GPU to an export.
RESOURCE_NAMES = (
    "mem_mb", "runtime", "cpus_per_task", "gres", "gpu", "gpu_model", "nodes", "tasks",
    "tasks_per_gpu", "mpi", "slurm_partition", "slurm_extra",
)  # fmt: skip


@dataclass(frozen=True)
class SlurmRequest:
    resources: Resources
    nodes: Sequence[str] = ()
    """The job cannot start unless all of these nodes are up."""
    among: Sequence[str] = ()
    """The job cannot start unless one of these nodes is up."""


def request_for(plan: Plan, jobs: Sequence[Job]) -> SlurmRequest:
    """Return what one build, or the targets that share a Slurm job, ask of Slurm."""
    survey, job = plan.survey, jobs[0]
    assert survey
    if isinstance(job, MeasureJob):
        return allocation_request(survey, cast(Sequence[MeasureJob], jobs))
    minutes = TimeLimits(survey.partition.minutes).minutes_for(jobs)
    if isinstance(job, EngineJob):
        among = sorted(plan.builders[job.folder]) if survey.fleet else survey.nodes
        names = [[gpu.name for gpu in m.gpus.usable] for m in survey.machines.values()]
        gpus = max((node.index(job.gpu) + 1 for node in names if job.gpu in node), default=1)
        resources = _whole_nodes(survey, among, False, gpus) | {"runtime": minutes}
        return SlurmRequest(resources, among=among)
    largest = max(survey.partition.nodes.values(), key=lambda node: node.memory_mib)
    return SlurmRequest(
        {
            "mem_mb": min(plan.host_mib(jobs), int(largest.memory_mib * USABLE_MEMORY)),
            "runtime": minutes,
            "cpus_per_task": min(BUILD_CPUS, largest.cpus),
            "slurm_partition": survey.partition.name,
            "slurm_extra": survey.site.slurm_extra or None,
        }
    )


def allocation_request(survey: Survey, jobs: Sequence[MeasureJob]) -> SlurmRequest:
    """Return the request for targets that run one after another on the same nodes."""
    named, count = jobs[0].nodes, jobs[0].node_count
    nodes = named or survey.nodes
    most = min(survey.partition.nodes[name].gpu_count(survey.site.gpu_model) for name in nodes)
    wanted = [job.target.gpus for job in jobs if job.device == "cuda"]
    wanted += ["all" for job in jobs if job.target.sees_gpus]
    gpus = max((most if each == "all" else each for each in wanted), default=0)
    resources = _whole_nodes(survey, nodes, bool(named), gpus)
    resources["runtime"] = _limits(survey, jobs[0]).minutes_for(jobs)
    if count > 1:
        # With `mpi` the plugin starts the rule once, and leaves srun to it. Without the zero it
        # would ask for that many tasks on each GPU.
        resources |= {"nodes": count, "tasks": count, "tasks_per_gpu": 0, "mpi": "srun"}
    return SlurmRequest(resources, nodes=named, among=() if named else nodes)


def allocations(survey: Survey, jobs: Iterable[MeasureJob]) -> dict[str, list[MeasureJob]]:
    """Group targets into named allocations. Those that wait for a build do not delay the rest."""
    alike: dict[tuple[tuple[str, ...], bool], list[MeasureJob]] = {}
    for unit in units(jobs):
        waits = not all(path.exists() for job in with_baselines(unit) for path in needs(job))
        alike.setdefault((unit[0].nodes, waits), []).extend(unit)
    return {
        f"{slug('-'.join(nodes))}-{digest([job.folder.name for job in part], 8)}": part
        for (nodes, _), group in alike.items()
        for part in split_by_time_limit(survey, group)
    }


def split_by_time_limit(survey: Survey, jobs: list[MeasureJob]) -> Iterator[list[MeasureJob]]:
    return _limits(survey, jobs[0]).split(jobs)


def _whole_nodes(survey: Survey, nodes: Sequence[str], named: bool, gpus: int) -> Resources:
    others = [name for name in survey.partition.nodes if name not in nodes]
    placing = f"--nodelist={','.join(nodes)}" if named else f"--exclude={','.join(others)}"
    gres, per_node = survey.site.gres(gpus), ""
    if gres and "-" in gres:  # The plugin refuses such a type in `gres`, and --gres in slurm_extra.
        per_node = f"--gpus-per-node={gres.removeprefix('gpu:')}"
        gres = None
    extra = [
        "--exclusive",
        shlex.quote(placing) if named or others else "",
        per_node,
        survey.site.slurm_extra,
    ]
    memory = min(survey.partition.nodes[name].memory_mib for name in nodes)
    return {
        "mem_mb": int(memory * USABLE_MEMORY),
        "cpus_per_task": -1,  # The plugin then names no count, and the step gets all of them.
        "gres": gres,
        "nodes": 1,
        "slurm_partition": survey.partition.name,
        "slurm_extra": " ".join(filter(None, extra)),
    }


def _limits(survey: Survey, job: MeasureJob) -> TimeLimits:
    nodes = (survey.partition.nodes[name] for name in job.nodes or survey.nodes)
    gpus = max(node.gpu_count(survey.site.gpu_model) for node in nodes)
    return TimeLimits(survey.partition.minutes, gpus)
