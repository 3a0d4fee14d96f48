"""Run a list of candidates as an ordinary run, and estimate how long that takes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmill.config import ConfigError
from benchmill.deploy.tune.space import BENCHMARK, value_of
from benchmill.machine.fingerprint import Machine
from benchmill.pipeline.launch import launch_apart
from benchmill.planning.estimate import due_jobs, estimate_jobs
from benchmill.planning.plan import Plan
from benchmill.results.outcome import read_outcome
from benchmill.results.status import Status
from benchmill.runner.pauses import active_time
from benchmill.spec.jobs import Job, MeasureJob, needs
from benchmill.spec.target import Suite, Target
from benchmill.spec.values import portable
from benchmill.table.sources import Source, load_source

_START_SECONDS = 4.0
_COMPILE_SECONDS, _RECOMPILE_SECONDS = 45.0, 5.0
# The pace that was seen replaces the estimate's as the rounds that have run outweigh this.
_PRIOR_SECONDS = 15.0
# How a target ends when its run is stopped.
_CUT_SHORT = (Status.NOT_RUN, Status.FAILED)


class RoundRunner:
    def __init__(self, suite: Suite, machine: Machine, flags: Sequence[str]) -> None:
        self._suite, self._machine, self._flags = suite, machine, flags
        self._taken = self._estimated = _PRIOR_SECONDS

    @property
    def pace(self) -> float:
        """How many times as long as their estimates the rounds have taken."""
        return self._taken / self._estimated

    def seconds(self, label: str, targets: Sequence[Target]) -> float:
        """Return how long a round should take, given what is already built and measured."""
        return self.pace * (_START_SECONDS + sum(_estimates(self._plan(label, targets)).values()))

    def built(self, targets: Sequence[Target]) -> set[str]:
        """Return the names of the targets that have all their graphs and engines."""
        return {job.target.name for job in self._plan("", targets).selected if _is_built(job)}

    def interleaves(self, first: Target, others: Sequence[Target]) -> bool:
        """Tell whether a round would measure the first target in turns with any of the others."""
        jobs = self._plan("", [first, *others]).selected
        return any(job.group for job in jobs if job.target.name == first.name)

    def run(
        self, label: str, targets: Sequence[Target], deadline: float, planned_end: float = math.inf
    ) -> Source | None:
        """Return the results of the targets that ended by the deadline, or None if none did.

        Builds are given up once they leave too little time before `planned_end` to measure.
        """
        plan, start = self._plan(label, targets), active_time()
        estimates = _estimates(plan)
        builds = [plan.jobs[x] for x in estimates if not isinstance(plan.jobs[x], MeasureJob)]
        estimate = _START_SECONDS + sum(estimates.values())
        measuring = estimate - sum(estimates[build.folder] for build in builds)
        builds_end, stopped = planned_end - self.pace * measuring, False

        def should_stop() -> bool:
            nonlocal stopped
            now = active_time()
            overrun = now >= builds_end and not all(map(_has_ended, builds))
            stopped = now >= deadline or (overrun and any(map(_is_built, plan.selected)))
            return stopped

        ending = launch_apart(plan.suite, self._flags, summary=False, should_stop=should_stop)
        if estimates:
            taken = active_time() - start
            self._estimated += min(estimate, taken / self.pace) if stopped else estimate
            self._taken += taken
        if ending.refusal:  # The run has printed it.
            raise SystemExit(ending.exit_code)
        if ending.results is None:
            if stopped:
                return None
            raise ConfigError(f"the search cannot go on, since {plan.suite.name} did not run")
        source = load_source(ending.results)
        if stopped:
            cut = {m.row.target for m in source.measurements if m.row.status in _CUT_SHORT}
            source.measurements = [m for m in source.measurements if m.row.target not in cut]
        return source if source.measurements else None

    def _plan(self, label: str, targets: Sequence[Target]) -> Plan:
        return Plan(self._suite_of(label, targets), self._machine)

    def _suite_of(self, label: str, targets: Sequence[Target]) -> Suite:
        config: dict[str, Any] = {"interleave": True, "models": self._suite.config.get("models")}
        matrices = [t.settings.applied(t.model) | portable(t.effort) for t in targets]
        update = {
            "name": f"{self._suite.name}-tune-{label}",
            "targets": tuple(targets),
            "config": config | {"benchmarks": {BENCHMARK: matrices}},
            "interleave": True,
        }
        return self._suite.model_copy(update=update | {"only": None, "notes": (), "summary": None})


def _estimates(plan: Plan) -> dict[Path, float]:
    """Return the seconds of each job that is due."""
    seconds = estimate_jobs(plan, due_jobs(plan))
    for job in plan.selected:
        if job.folder in seconds and value_of(job.target, "compile"):
            repeats = int(job.target.effort.repeats)
            seconds[job.folder] += _COMPILE_SECONDS + _RECOMPILE_SECONDS * repeats
    return seconds


def _is_built(job: MeasureJob) -> bool:
    return all(path.exists() for path in needs(job))


def _has_ended(build: Job) -> bool:
    if (build.folder / build.products[0]).exists():
        return True
    outcome = read_outcome(build.folder)
    return bool(outcome and outcome.ended and outcome.status.fails)
