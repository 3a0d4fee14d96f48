"""Estimate the wall time of a run, from that of its jobs and how many run side by side."""

import heapq
import random
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean

from benchmill.machine.fingerprint import this_machine
from benchmill.models.hub import only_cached
from benchmill.planning.bounds import format_duration
from benchmill.planning.commits import with_commits
from benchmill.planning.devices import gpu_shortage, memory_shortage
from benchmill.planning.durations import IMPORT_SECONDS, imports_of, job_seconds
from benchmill.planning.plan import Plan
from benchmill.planning.pool import shared_jobs
from benchmill.runner.members import STAND_IN, with_baselines
from benchmill.spec.jobs import Job, MeasureJob, needs
from benchmill.spec.target import Suite, Target
from benchmill.table.measurements import pluralize

# Planning takes longer than listing, so a larger config is estimated from a sample.
_MAX_PLANNED = 1000
# Reading the config, and writing the report. Snakemake starts while torch is imported.
_RUN_SECONDS = 2.0
_CPUS_PER_BUILD = 4
# The run's own pace replaces the estimate's as the jobs that have ended outweigh this.
_PRIOR_SECONDS = 30.0


def due_jobs(plan: Plan) -> set[Path]:
    """Return the folders of the targets that a run would measure, and the builds it would need."""
    measured = [job for job in plan.selected if plan.is_due(job)]
    waiting = [plan.jobs[path.parent] for job in with_baselines(measured) for path in needs(job)]
    due = {job.folder for job in measured}
    while waiting:
        if (job := waiting.pop()).folder not in due and plan.is_due(job):
            due.add(job.folder)
            waiting += (plan.jobs[path.parent] for path in needs(job))
    return due


def describe_estimate(suite: Suite) -> str:
    """Say how long a run of the suite would take on this machine, given what is already done."""
    if suite.folder.exists():  # What is done was keyed on the commits that the hub's cache has.
        with only_cached():
            suite = with_commits(suite, required=False)
    selected = suite.selected
    many = len(selected) > _MAX_PLANNED
    sample = random.Random(0).sample(selected, _MAX_PLANNED) if many else selected
    needs_gpus = any(target.placement.device != "cpu" for target in suite.targets)
    plan = Plan(suite.model_copy(update={"targets": tuple(sample)}), this_machine(needs_gpus))
    if not gpu_shortage(sample, plan.machine.gpus, "this machine"):  # Or it is for another host.
        plan.require_memory()
    due = [plan.jobs[folder] for folder in due_jobs(plan)]
    targets = [job for job in due if isinstance(job, MeasureJob)]
    stand_ins = [job for job in with_baselines(targets) if job.folder.name == STAND_IN]
    scale, jobs = len(selected) / len(sample), [*due, *stand_ins]
    shares = _wall_seconds(plan, jobs)
    # Exports and quantizations are shared by many targets, so a sample has nearly all of them.
    seconds = sum(
        shares[job.folder] * (scale if job.kind in ("measure", "engine") else 1) for job in jobs
    )
    imports = {name for job in jobs for name in imports_of(plan.model_behind(job))}
    seconds += sum(IMPORT_SECONDS[name] for name in imports)
    each = " on each node" if suite.fleet else ""
    total = f"Estimated wall time: about {format_duration(_RUN_SECONDS + seconds)}{each}"
    if any(job.target.settings.call_size().searches_load for job in targets):
        total += " if the server is fast"
    if scale > 1:
        return f"{total}, with start-up and builds, from a sample of the targets"
    left, builds = len(targets), pluralize(len(due) - len(targets), "build")
    done = f"; {pluralize(len(sample) - left, 'target')} done" if left < len(sample) else ""
    return "\n".join([f"{total}, with start-up and {builds}{done}", *_describe_splits(plan)])


def _describe_splits(plan: Plan) -> Iterator[str]:
    """Name the groups that would not fit in memory whole."""
    baselines = {job.group: job.baseline.target.name for job in plan.selected if job.baseline}
    for name, parts in Counter(baselines.values()).items():
        if parts > 1:
            yield f"The group of {name} is measured in {parts} parts, to fit in memory"


def describe_shortages(targets: Iterable[Target]) -> list[str]:
    """Name the targets that will be skipped because they cannot fit on this machine."""
    sized = [t for t in targets if t.model and t.settings.memory_needed(t.instance)]
    if not sized:
        return []
    machine = this_machine(any(target.placement.device != "cpu" for target in sized))
    reasons = {target.name: memory_shortage(target, machine) for target in sized}
    return [f"{name} cannot fit: {reason}" for name, reason in reasons.items() if reason]


def estimate_jobs(plan: Plan, folders: Iterable[Path]) -> dict[Path, float]:
    """Estimate the seconds that each of these jobs adds to the run's wall time."""
    return _wall_seconds(plan, [plan.jobs[folder] for folder in folders])


def _wall_seconds(plan: Plan, jobs: Sequence[Job]) -> dict[Path, float]:
    """Share out the time of each stage, in which jobs run side by side, among its jobs."""
    seconds = {job.folder: job_seconds(plan, job) for job in jobs}
    pooled = [job for job in jobs if job.pool]
    gpus, cpus = len(plan.pooled), max(plan.machine.cpus // _CPUS_PER_BUILD, 1)
    stages: list[tuple[int, Sequence[Sequence[Job]]]] = [
        (cpus, [[job] for job in jobs if job.kind == "export"]),
        (cpus, [[job] for job in jobs if job.kind == "quantize"]),
        (gpus, [[job] for job in pooled if job.kind == "engine"]),
        (gpus, shared_jobs(job for job in pooled if isinstance(job, MeasureJob))),
    ]
    for width, parts in (stage for stage in stages if stage[1]):
        lengths = [sum(seconds[job.folder] for job in part) for part in parts]
        mean_mib = fmean([plan.host_mib(part) for part in parts], lengths)
        lanes = [0.0] * max(min(width, int(plan.usable_mib / mean_mib)), 1)
        for length in sorted(lengths, reverse=True):
            heapq.heapreplace(lanes, lanes[0] + length)
        for job in chain.from_iterable(parts):
            seconds[job.folder] *= max(lanes) / sum(lengths)
    return seconds


class TimeLeft:
    """Scales the estimates of the jobs that are left by how long the finished ones really took."""

    def __init__(self, estimates: Mapping[Path, float], now: float) -> None:
        self._left = dict(estimates)
        self.total = sum(estimates.values())
        self.done = 0.0
        self._started = self._last_end = now
        self._finished_seconds = 0.0

    def finish(self, folder: Path, now: float) -> None:
        seconds = self._left.pop(folder, 0.0)
        self.done += seconds
        self._finished_seconds += seconds
        self._last_end = now

    def drop(self, folders: Collection[Path]) -> bool:
        """Forget jobs that will not run. Return False if the last one was already gone."""
        was_left = list(folders)[-1] in self._left
        self.done += sum(self._left.pop(folder, 0.0) for folder in folders)
        return was_left

    def left(self, now: float) -> float:
        taken = self._last_end - self._started
        pace = (taken + _PRIOR_SECONDS) / (self._finished_seconds + _PRIOR_SECONDS)
        remaining = max(self.total - self.done, 0.0) * pace
        # Count down within the running job, but not into those that have yet to start.
        running = remaining / max(len(self._left), 1)
        return max(remaining - min(now - self._last_end, running), 1.0)
