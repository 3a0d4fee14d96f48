"""Measure the matching targets of two configs in turns, each side in its own interpreter."""

import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

from benchmill.config import ConfigError
from benchmill.machine.fingerprint import Machine, code_digest
from benchmill.planning.aggregate import aggregate, manifest_of, rows_of
from benchmill.planning.commits import with_commits
from benchmill.planning.devices import require_devices, require_one_node
from benchmill.planning.plan import Plan
from benchmill.planning.preflight import require_runtimes
from benchmill.regress import verdicts as ab
from benchmill.regress.causes import output_change, slower_layers
from benchmill.regress.checkouts import Checkout
from benchmill.regress.compare import Change, Comparison, Verdict, software_changes
from benchmill.results.profile import Profile, read_profile
from benchmill.results.rows import status_row
from benchmill.results.samples import SAMPLES_FILE, read_samples
from benchmill.results.status import Status
from benchmill.runner import execute, forkserver
from benchmill.runner.turns import Member, take_turns
from benchmill.spec.hashing import digest
from benchmill.spec.jobs import FetchJob, MeasureJob
from benchmill.spec.target import Suite, Target
from benchmill.spec.values import portable
from benchmill.table.measurements import Measurement, group, list_text

_PROFILE = "benchmill.runner.profile:profile"
_SHARED_CODE = ("results", "runner", "spec", "timing")
_PRINT_CODE = f"from benchmill.machine.fingerprint import code_digest as d; print(d{_SHARED_CODE})"


class AbSide:
    """One config under one interpreter. It has a cache of its own, so that nothing is reused."""

    def __init__(
        self, name: str, suite: Suite, python: str, folder: Path, checkout: Checkout | None
    ) -> None:
        if suite.fleet:
            raise ConfigError("`ab` measures on this machine alone; add --set fleet=null")
        self.name, self.python, self.checkout = name, python, checkout
        targets = tuple(suite.selected)
        look = any(target.placement.device != "cpu" for target in targets)
        machine = _machine(f"--{name}-python", python, look)
        update = {"results": folder / name, "name": "run", "targets": targets, "interleave": False}
        suite = with_commits(suite.model_copy(update=update))
        self.plan = Plan(suite, machine)
        require_one_node(targets)
        require_devices([job.target for job in self.plan.selected], machine.gpus)
        require_runtimes(self.plan, [python])  # It passes over a target that has a PYTHONPATH.
        if checkout:
            targets = tuple(map(checkout.importing_own, suite.targets))
            self.plan = Plan(suite.model_copy(update={"targets": targets}), machine)
        self.jobs = {_identity(job.target): job for job in self.plan.selected}
        self.manifest = manifest_of(self.plan)
        self._tried: set[Path] = set()

    def member(self, key: str, say: Callable[[str], None]) -> Member:
        """Build what a target needs. A build that fails is reported by the target."""
        job = self.jobs[key]
        builds, model = [self.plan.jobs[build.folder] for build in job.builds], job.stored
        if self.checkout and model and model.instance.spec.family == "factory" and not builds:
            # Only a build shows what the model reads, and that is checked before it is measured.
            builds = [FetchJob(folder=model.folder, model=model, timeout=job.timeout)]
        for build in builds:
            if not job.skip and build.folder not in self._tried:
                self._tried.add(build.folder)
                say(f"{self.name}: building {build.folder.name}")
                execute.build(build, [self.python])
        if self.checkout:
            self.checkout.require_own_files(job)
        return Member(job, self.python)

    def build_mib(self, key: str) -> float:
        """Estimate the host memory of a target's largest build. An engine needs the whole GPU."""
        builds = [self.plan.jobs[build.folder] for build in self.jobs[key].builds]
        sizes = (math.inf if x.kind == "engine" else self.plan.host_mib([x]) for x in builds)
        return max(sizes, default=0)

    def measurements(self, job: MeasureJob) -> list[Measurement]:
        if self.checkout:  # Training or a GPU's path may have imported more than the build did.
            self.checkout.require_own_files(job)
        (entry,) = (entry for entry in self.manifest.entries if entry.folder == job.folder)
        rows, _ = rows_of(entry) or ([entry.fallback], None)
        return group(rows)

    def profile(self, job: MeasureJob) -> Profile | None:
        own = job.model_copy(update={"folder": job.folder / "profile"})
        purpose = f"profiles {job.target.name}"
        outcome = execute.call(_PROFILE, own, purpose=purpose, python=[self.python])
        return read_profile(own.folder) if outcome.status == Status.OK else None

    def close(self) -> None:
        """Keep the rows and the samples, and free the cache."""
        if self.plan.folder.exists():
            self.manifest.entries = [
                entry for entry in self.manifest.entries if entry.folder and entry.folder.exists()
            ]
            aggregate(self.manifest)
        cache = self.plan.suite.results / "cache"
        for path in cache.glob("*/*/*"):
            if path.name not in ("log", "status.json"):
                with suppress(FileNotFoundError):  # After Ctrl-C, its build is cleaning up too.
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


def require_common_targets(base: Suite, new: Suite) -> None:
    if set(map(_identity, base.selected)).isdisjoint(map(_identity, new.selected)):
        raise ConfigError(
            f"the configs have no target in common: one has {base.selected[0].name}, and the other "
            f"{new.selected[0].name}. The benchmarks' names, models' names and settings must match"
        )
    if base.selected[0].smoke != new.selected[0].smoke:
        raise ConfigError("only one of the configs is a smoke run, so they cannot be compared")


def run_ab(base: AbSide, new: AbSide, margin: float, say: Callable[[str], None]) -> Comparison:
    shared = [key for key in new.jobs if key in base.jobs]
    tests = sum(not new.jobs[key].skip for key in shared)
    changes = [_unmatched(job, Verdict.VANISHED) for k, job in base.jobs.items() if k not in shared]
    changes += [_unmatched(job, Verdict.APPEARED) for k, job in new.jobs.items() if k not in shared]
    found: dict[str, list[Change]] = {}
    with closing(base), closing(new), forkserver.serving():
        for number, key in enumerate(shared, 1):
            members = _members((base, new), key, say)
            say(f"[{number}/{len(shared)}] {new.jobs[key].target.name}")
            take_turns(members, partial(_rule, members, margin, tests), quiet=True)
            old, fresh = (side.measurements(side.jobs[key]) for side in (base, new))
            for m in old:  # Its name can differ, with its model's definition.
                m.row.target = new.jobs[key].target.name
            found[key] = list(ab.changes_of(old, fresh, _judgements(members, margin, tests)))
        differing = [key for key, own in found.items() if _explain(base, new, key, own, say)]
    changes += (change for own in found.values() for change in own)
    warnings = ["both are smoke runs, whose timings mean nothing"] * new.plan.suite.targets[0].smoke
    if names := list_text(new.jobs[key].target.name for key in differing):
        warnings.append(f"the outputs differ from the base's in {names}")
    software = software_changes(base.manifest.run, new.manifest.run)
    return Comparison(changes, warnings, software, _commits(base, new))


def run_alone(new: AbSide, why: str, say: Callable[[str], None]) -> Comparison:
    """With no base to compare with, run each target for one round to see that it works."""
    changes: list[Change] = []
    with closing(new), forkserver.serving():
        for number, (key, job) in enumerate(new.jobs.items(), 1):
            member = new.member(key, say)
            say(f"[{number}/{len(new.jobs)}] {job.target.name}")
            take_turns([member], lambda own: {m: "repeats" for m in own if m.rounds}, quiet=True)
            changes += ab.changes_of([], new.measurements(job), {})
    return Comparison(changes, [f"no speed was compared, since {why}"], [], _commits(new))


def _members(sides: Sequence[AbSide], key: str, say: Callable[[str], None]) -> list[Member]:
    """Build for both sides at once where memory allows. Much of a build is one thread's imports."""
    needed = sum(side.build_mib(key) for side in sides)
    at_once = len(sides) if needed <= sides[0].plan.usable_mib else 1
    with ThreadPool(at_once) as pool:  # Its threads are daemons, so Ctrl-C waits for no build.
        # `map` raises only once both have ended, so no cache is freed under a running build.
        return pool.map(lambda side: side.member(key, say), sides)


def _explain(
    base: AbSide, new: AbSide, key: str, changes: Sequence[Change], say: Callable[[str], None]
) -> bool:
    """Add to a target's notes what else has changed, and tell whether its outputs have."""
    jobs, timed = (base.jobs[key], new.jobs[key]), [change for change in changes if change.speedup]
    if not (timed and jobs[1].target.settings.deployable):
        return False
    worst = max(timed, key=lambda change: (change.fails, change.slowdown))
    differ, note = output_change(*jobs)
    worst.notes[:0] = filter(None, [note])
    if worst.verdict == Verdict.SLOWER and worst.speedup:
        say(f"profiling {jobs[1].target.name}")
        old, fresh = base.profile(jobs[0]), new.profile(jobs[1])
        layers = slower_layers(old, fresh, worst.speedup) if old and fresh else "profiling failed"
        worst.notes += filter(None, [layers])
    return differ


def _commits(*sides: AbSide) -> dict[str, str]:
    return {x.name: commit for x in sides if x.checkout and (commit := x.checkout.commit())}


def _rule(
    both: Sequence[Member], margin: float, tests: int, waiting: Sequence[Member]
) -> dict[Member, str]:
    """The new side's `repeats` and `budget` hold for the two together."""
    new = both[1]
    effort, rounds = new.job.target.effort, new.rounds
    spent = sum(member.seconds for member in both)
    reason = ""
    if len(waiting) < len(both) and new in waiting and not rounds:
        reason = ""  # The base has failed, and one round shows whether the new side works.
    elif len(waiting) < len(both) or (rounds and not new.pairs):
        reason = "no-case"
    elif effort.repeats != "auto":
        reason = "repeats" if rounds >= effort.repeats else ""
    elif rounds < ab.MIN_ROUNDS:
        reason = ""  # Fewer could catch nothing, so the budget does not end them.
    elif spent * (rounds + 1) / rounds > effort.budget:
        reason = "budget"
    elif all(each.settled for each in _judgements(both, margin, tests).values()):
        reason = "settled"
    return dict.fromkeys(waiting, reason) if reason else {}


def _judgements(both: Sequence[Member], margin: float, targets: int) -> dict[str, ab.Judgement]:
    """Judge with a Bonferroni correction over the targets, cases, devices and metrics."""
    new, settings = both[1], both[1].job.target.settings
    paired = {key: rounds for key, rounds in new.pairs.items() if rounds[0].baseline}
    further = settings.judged_metrics(settings.columns().get("scenario", ""))[1:]
    tests = targets * len(paired) * (1 + len(further))
    judgements = {key: ab.judge(rounds, margin, tests) for key, rounds in paired.items()}
    if further and paired and all((member.job.folder / SAMPLES_FILE).exists() for member in both):
        old, fresh = (read_samples(member.job.folder) for member in both)
        judgements |= ab.judge_series(old, fresh, further, margin, tests)
    return judgements


def _identity(target: Target) -> str:
    """Unlike a target's name, this leaves out how its model is defined, which may be the change."""
    settings = target.settings
    return digest([target.benchmark, settings.task, portable(settings), target.variant])


def _unmatched(job: MeasureJob, verdict: Verdict) -> Change:
    row = status_row(job.target, Status.NOT_RUN, "")
    fails = verdict == Verdict.VANISHED and not job.skip
    return Change(row, verdict, fails, ["it is in only one config, and was not measured"])


def _machine(option: str, python: str, look_for_gpus: bool) -> Machine:
    """Describe this machine as an interpreter sees it, once it is known to have our benchmill."""

    def run(*arguments: str) -> str:
        try:
            done = subprocess.run([python, "-P", *arguments], capture_output=True, text=True)
        except OSError as error:
            raise ConfigError(f"{option}: {python} cannot be run: {error.strerror}") from None
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise ConfigError(f"{option}: {python} has no working benchmill: {cause}")
        return done.stdout

    if python != sys.executable and run("-c", _PRINT_CODE).split()[-1:] != [
        code_digest(*_SHARED_CODE)
    ]:
        raise ConfigError(
            f"{option}: the benchmill of {python} does not match this one; install the same "
            "version in both environments"
        )
    with tempfile.NamedTemporaryFile() as file:
        run("-m", "benchmill.machine.probe", file.name, "look" if look_for_gpus else "none")
        return Machine.model_validate_json(Path(file.name).read_bytes())
