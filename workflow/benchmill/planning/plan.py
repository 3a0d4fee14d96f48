"""A suite on a machine or a cluster: every job, and where its files go."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmill.config import ConfigError
from benchmill.machine.fingerprint import Machine, code_digest
from benchmill.planning.cluster import Survey
from benchmill.planning.devices import gpu_shortage, resolved_on
from benchmill.planning.groups import form_groups
from benchmill.planning.jobs import JobMaker, Placing
from benchmill.planning.node_groups import Group, read_partners, rounds_of
from benchmill.planning.pool import fits_pool, home_of, pooled_gpus, workloads
from benchmill.planning.sizes import BUILD_COPIES, build_mib, least_weights_mib, process_mib
from benchmill.planning.state import State
from benchmill.results.csvfile import RESULTS_FILE
from benchmill.runner.members import with_baselines
from benchmill.spec.hashing import digest
from benchmill.spec.jobs import (
    EngineJob,
    ExportJob,
    GpuPool,
    Job,
    MeasureJob,
    QuantizeJob,
    model_of,
    units,
)
from benchmill.spec.model import ModelInstance
from benchmill.spec.target import Suite, Target
from benchmill.summary.saved import SUMMARY_CODE

_USABLE_MEMORY = 0.8

_GATHERING_CODE = ("accept", "config", "pipeline", "planning", "regress", "report", "table")


@dataclass(frozen=True)
class Blocked:
    """A target that some nodes of a fleet cannot run."""

    target: Target
    nodes: tuple[str, ...]
    reason: str


class Plan:
    """Every job of a suite, for `machine`. With a `survey` they are planned for Slurm, and with
    only `queued` for another scheduler, whose nodes are taken to be like `machine`."""

    def __init__(
        self, suite: Suite, machine: Machine, survey: Survey | None = None, queued: bool = False
    ) -> None:
        self.suite, self.machine, self.survey = suite, machine, survey
        self.queued = queued or survey is not None
        self.folder = suite.folder.absolute()
        self.state = State(self.folder)
        self.usable_mib = int(machine.memory_mib * _USABLE_MEMORY)
        """The memory that jobs which run side by side may take together."""
        self.fleet = bool(survey and survey.fleet)
        self.remeasures = suite.fresh or suite.only_nodes is not None
        """Whether targets that have results are measured again."""
        self.wanted = {target.name for target in suite.selected}
        self.measures: list[MeasureJob] = []
        """One for each target; in a fleet, for each target and each node or group of nodes."""
        self.blocked: list[Blocked] = []
        self.rounds: dict[Group, int] = {}
        """The first round of a pattern that each group of nodes is in."""
        self.second_round: set[Path] = set()
        """The jobs that pair a suspect node with sound ones."""
        self._partners = read_partners(self.state) if self.fleet else {}
        placing: Placing = "named nodes" if self.fleet else "any node" if self.queued else "here"
        maker = JobMaker(suite, machine, placing)
        for target in sorted(suite.targets, key=lambda target: target.settings.order):
            if survey and survey.fleet:
                self._place_on_fleet(maker, survey, target)
            else:
                self.measures.append(maker.measure(target))
        if self.queued and not survey:
            for_cpu = {"planned_cpu": machine.cpu}
            self.measures = [j if j.skip else j.model_copy(update=for_cpu) for j in self.measures]
        self.measures = form_groups(self.measures, suite, machine.memory_mib)
        self.pooled = () if self.queued else pooled_gpus(self.measures, machine)
        """The GPUs on which engines, and targets of `gpus: any`, run side by side."""
        self._pool = GpuPool(gpus=self.pooled, failures=self.state.queue / "failed-gpus")
        if not self.fleet:  # There, each node runs every target on its first GPU.
            self._keep_workloads_together()
        wanted = (job for job in self.measures if job.target.name in self.wanted)
        self.selected = [job for job in wanted if self._measures_on(job.nodes)]
        self.jobs: dict[Path, Job] = {job.folder: job for job in self.measures}
        self.jobs |= maker.builds
        self.builders = maker.builders
        for folder, build in maker.builds.items() if self.pooled else ():
            if isinstance(build, EngineJob) and build.gpu == self.pooled[0].name:
                self.jobs[folder] = build.model_copy(update={"pool": self._pool})
        grouped = any(job.group or job.workload for job in self.selected)
        self.shares_jobs = self.fleet or grouped or any(job.pool for job in self.jobs.values())
        """Whether several targets may run in one of Snakemake's jobs."""

    def _keep_workloads_together(self) -> None:
        """Mark each workload of `gpus: any`, and give the pool to those that can share the host."""
        if not (self.queued or self.pooled):
            return
        found = workloads(self.measures)
        homes = {
            key: home_of(alike, self.is_due)
            for key, alike in found.items()
            if self.pooled
            and all(fits_pool(job, self.machine.cpus // len(self.pooled)) for job in alike)
        }
        reserved = tuple(sorted(filter(None, set(homes.values()))))
        self._pool = pool = self._pool.model_copy(update={"reserved": reserved})
        updates: dict[Path, dict[str, object]] = {}
        for key, alike in found.items():
            own = pool.model_copy(update={"home": homes[key]}) if key in homes else None
            if own or self.queued:
                marks = {"workload": key, "pool": own}
                for job in alike:
                    baseline = job.baseline and job.baseline.model_copy(update=marks)
                    updates[job.folder] = {**marks, "baseline": baseline}
        self.measures = [job.model_copy(update=updates.get(job.folder)) for job in self.measures]

    def _measures_on(self, nodes: tuple[str, ...]) -> bool:
        """Check whether this run measures any of these nodes."""
        return not (self.survey and nodes) or any(name in self.survey.chosen for name in nodes)

    def _place_on_fleet(self, maker: JobMaker, survey: Survey, target: Target) -> None:
        nodes = survey.nodes
        if target.settings.launch.pattern == "all-nodes":  # One node must not hold up all others.
            sound = [name for name in nodes if not self._problem(survey, target, (name,))]
            if len(sound) > 1:
                for name in (name for name in nodes if name not in sound):
                    self._place(maker, survey, target, (name,))
                nodes = sound
        for number, groups in enumerate(rounds_of(target, nodes), 1):
            for group in groups:
                self.rounds.setdefault(group, number if len(group) > 1 else 0)
                self._place(maker, survey, target, group)
        first_round = len(self.measures)
        for group in dict.fromkeys(self._partners.get(target.name, {}).values()):
            if set(group) <= set(nodes) and not self._problem(survey, target, group):
                self._place(maker, survey, target, group)
        self.second_round |= {job.folder for job in self.measures[first_round:]}

    def _place(self, maker: JobMaker, survey: Survey, target: Target, nodes: Group) -> None:
        if len(nodes) > 1 and target.settings.launch.pattern != "neighbors":
            target = target.applying(target.settings.on_nodes(len(nodes), target.smoke))
        if reason := self._problem(survey, target, nodes):
            if target.name in self.wanted:
                self.blocked.append(Blocked(resolved_on(target, self.machine.gpus), nodes, reason))
        elif survey.machines.keys() >= set(nodes):  # One outside `only_nodes` may be unprobed.
            self.measures.append(maker.measure(target, [survey.machines[name] for name in nodes]))

    def _problem(self, survey: Survey, target: Target, nodes: Group) -> str | None:
        problems = [survey.lost.get(name) for name in nodes]
        if self._measures_on(nodes):
            problems += [survey.partition.nodes[name].problem for name in nodes]
        for machine in (survey.machines[name] for name in nodes if name in survey.machines):
            resolved = resolved_on(target, machine.gpus)
            problems.append(gpu_shortage([resolved], machine.gpus, machine.node))
            problems.append(resolved.settings.problem())
        return next(filter(None, problems), None)

    @property
    def results_file(self) -> Path:
        return self.folder / RESULTS_FILE

    @cached_property
    def stamp(self) -> str:
        """A hash of this set of targets, which names the file that marks results.csv as current.

        Going back to an earlier config measures nothing, but its results must be gathered again.
        """
        folders = sorted(j.folder.name for j in self.measures if j.folder not in self.second_round)
        blocked = [(each.target.name, each.nodes, each.reason) for each in self.blocked]
        # On a cluster no rule makes a skipped target's row, so nothing else would miss it.
        skipped = [job.folder.name for job in self.selected if job.queued and job.skip]
        code = code_digest(*_GATHERING_CODE, *SUMMARY_CODE)
        marks = self.suite.config.get("pass_marks")  # The verdicts follow them, through run.json.
        return digest([folders, blocked, skipped, self.suite.summary, marks, code])

    @property
    def gathered(self) -> Path:
        return self.state.gathered(self.stamp)

    def is_due(self, job: Job) -> bool:
        """Check whether a job's output is missing or is to be made again."""
        product, mark = job.folder / job.products[0], self.state.fresh
        if not product.exists():
            return True
        if not isinstance(job, MeasureJob):
            return self.distrusts(product)
        if not self.remeasures:
            return False
        return not mark.exists() or product.stat().st_mtime < mark.stat().st_mtime

    def distrusts(self, cached: Path) -> bool:
        """Check whether `fresh` discards a file of the cache. A run that resumes discards none."""
        if not self.suite.fresh or self.state.fresh.exists():
            return False
        return self.suite.fresh_since is None or cached.stat().st_mtime < self.suite.fresh_since

    def outdated_states(self) -> list[MeasureJob]:
        """Return the targets that report a node's state, where the run measures anything else.

        In a run of nothing but such targets, all are outdated.
        """
        states = [job for job in self.selected if job.target.settings.order]
        if len(states) in (0, len(self.selected)):
            return states
        busy = {node for job in self.selected if self.is_due(job) for node in job.nodes or [""]}
        return [job for job in states if not busy.isdisjoint(job.nodes or [""])]

    def require_memory(self) -> None:
        """Refuse a quantization that is sure to run out of the host's memory."""
        has = self.machine.memory_mib
        for job in self.selected:
            for build in (build for build in job.builds if isinstance(build, QuantizeJob)):
                needs = BUILD_COPIES["quantize"] * least_weights_mib(build.model.instance)
                if needs > has and self.is_due(job) and self.is_due(build):
                    raise ConfigError(
                        f"quantizing for {job.target.name} takes about {needs / 1024:,.1f} GiB of "
                        f"memory, and the host has {has / 1024:,.1f}; `only` can leave it out"
                    )

    def model_behind(self, job: Job) -> ModelInstance | None:
        stored = model_of(self.jobs[job.graph.parent] if isinstance(job, EngineJob) else job)
        return stored.instance if stored else None

    def host_mib(self, jobs: Sequence[Job]) -> int:
        """Estimate the peak host memory of a build, or of a workload's targets on a GPU."""
        if isinstance(first := jobs[0], ExportJob | QuantizeJob):
            return build_mib(first.model.instance, first.kind)
        groups = units(job for job in jobs if isinstance(job, MeasureJob))
        loaded = max((len(with_baselines(group)) for group in groups), default=1)
        return int(loaded * process_mib(self.model_behind(first), "cuda"))
