"""Decide which jobs run side by side, each on a GPU of its own."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from benchmill.machine.fingerprint import Machine
from benchmill.planning.groups import workload_key
from benchmill.results.csvfile import ResultsError, read_rows
from benchmill.results.outcome import RESULT_FILE
from benchmill.spec.jobs import MeasureJob, units
from benchmill.spec.values import Gpu
from benchmill.table.measurements import group_by

# One core, with its hyperthread.
_MIN_CPUS_PER_GPU = 2


def pooled_gpus(jobs: Iterable[MeasureJob], machine: Machine) -> tuple[Gpu, ...]:
    """Return the GPUs like the first among those that the jobs may use, if there are several."""
    targets, usable = [job.target for job in jobs if job.device == "cuda"], machine.gpus.usable
    counts = [t.placement.gpus if t.placement.gpus == "any" else t.gpus for t in targets]
    gpus = usable[: max((n if isinstance(n, int) else len(usable) for n in counts), default=0)]
    like = [gpu for gpu in gpus if gpu.capability and _kind(gpu) == _kind(gpus[0])]
    if not all(target.smoke for target in targets):  # A smoke run's timings mean nothing.
        like = like[: machine.cpus // _MIN_CPUS_PER_GPU]
    return tuple(like) if len(like) > 1 else ()


def workloads(jobs: Iterable[MeasureJob]) -> dict[str, list[MeasureJob]]:
    """Return the targets of `gpus: any` by workload, with the others that share its one GPU."""
    single = (job for job in jobs if job.device == "cuda" and job.target.gpus == 1 and not job.skip)
    single = (job for job in single if not job.target.settings.launch.launched)
    return {
        key: alike
        for key, alike in group_by(single, workload_key).items()
        if any(job.target.placement.gpus == "any" for job in alike)
    }


def fits_pool(job: MeasureJob, cpus: int) -> bool:
    """Tell whether a target can do with any one GPU, and this many of the CPUs near it."""
    settings, placement = job.target.settings, job.target.placement
    placed = placement.numa not in (None, "local") or "CUDA_VISIBLE_DEVICES" in placement.env
    too_wide = (settings.threads or 0) > cpus and not job.target.smoke
    return placement.gpus == "any" and not (placed or too_wide or settings.loads_other_gpus)


def home_of(alike: Sequence[MeasureJob], is_due: Callable[[MeasureJob], bool]) -> str:
    """Return the UUID of the GPU that a partly measured workload last ran on."""
    done = [job.folder / RESULT_FILE for job in alike if not is_due(job)]
    if 0 < len(done) < len(alike):
        with suppress(ResultsError):  # A damaged file is measured again.
            return read_rows(max(done, key=_written))[0].device_id
    return ""


def shared_jobs(jobs: Iterable[MeasureJob]) -> list[list[MeasureJob]]:
    """Put together the targets that run in one of Snakemake's jobs: a workload's, or a group's."""
    by_workload = group_by(jobs, lambda job: job.workload)
    return [*units(by_workload.pop("", [])), *by_workload.values()]


def _kind(gpu: Gpu) -> tuple[str, int]:
    return gpu.name, gpu.memory_mib


def _written(path: Path) -> float:
    return path.stat().st_mtime
