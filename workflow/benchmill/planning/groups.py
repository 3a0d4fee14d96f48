"""Form the groups of `interleave`: targets that differ only in how one workload is run."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmill.planning.sizes import process_mib
from benchmill.runner.members import plainest_first
from benchmill.spec.hashing import digest
from benchmill.spec.jobs import MeasureJob
from benchmill.spec.target import Suite
from benchmill.table.measurements import group_by

_USABLE_MEMORY = 0.6


def form_groups(jobs: Sequence[MeasureJob], suite: Suite, memory_mib: int) -> list[MeasureJob]:
    """Give each member its group and its baseline, and a folder that depends on that baseline.

    A member's result depends on no other member, so one can be added, or measured again, alone.
    """
    members: dict[Path, MeasureJob] = {}
    able = (j for j in jobs if _takes_turns(j, suite) and not j.skip)
    for alike in group_by(able, lambda j: (workload_key(j), j.target.effort.repeats)).values():
        first, *others = plainest_first(alike)
        for number, part in enumerate(_parts(first, others, memory_mib)):
            group = digest([first.folder.name, number])
            baseline = members.setdefault(first.folder, _member(first, first, group, None))
            members |= {job.folder: _member(job, first, group, baseline) for job in part}
    return [members.get(job.folder, job) for job in jobs]


def _takes_turns(job: MeasureJob, suite: Suite) -> bool:
    """With `interleave: true`, a target whose loader cannot pause alternates whole processes."""
    settings = job.target.settings
    alone = not settings.launch.launched and (job.device == "cpu" or job.target.gpus == 1)
    whole = suite.interleave and alone and settings.driver == "workload" and not settings.can_pause
    return bool(whole) or (suite.interleaves(job.device) and job.alternates)


def _member(
    job: MeasureJob, first: MeasureJob, group: str, baseline: MeasureJob | None
) -> MeasureJob:
    folder = job.folder.with_name(digest([job.folder.name, first.folder.name]))
    return job.model_copy(update={"folder": folder, "group": group, "baseline": baseline})


def _parts(
    baseline: MeasureJob, others: list[MeasureJob], memory_mib: int
) -> Iterator[list[MeasureJob]]:
    """Split the other members so that each part fits in memory beside the baseline."""
    each = process_mib(baseline.stored.instance if baseline.stored else None, baseline.device)
    size = max(int(_USABLE_MEMORY * memory_mib / each) - 1, 1)
    return (others[start : start + size] for start in range(0, len(others), size))


def workload_key(job: MeasureJob) -> str:
    """Return a key that is equal for targets that do the same work in the same place."""
    return digest([job.target.settings.workload_key, job.device, job.nodes])
