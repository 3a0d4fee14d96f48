"""Small Slurm jobs that tell the login node what the compute nodes are."""

import bisect
import shlex
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmill.machine import slurm, slurm_limits
from benchmill.machine.fingerprint import Machine
from benchmill.pipeline.environments import last_line
from benchmill.pipeline.queued import PROBE_MIB, PROBE_MINUTES, note_unshared_locks
from benchmill.pipeline.slurm.waiting import Waiting
from benchmill.planning.site import Site
from benchmill.planning.state import State
from benchmill.results.files import write_text
from benchmill.runner.lifetime import PARENT
from benchmill.spec.hashing import digest, slug
from benchmill.spec.text import print_note

_RESOURCES = ("--nodes=1", "--ntasks=1", "--cpus-per-task=1", "--no-requeue")
_MAX_POLL_SECONDS = 15.0
# How long a shared file system may take to show a file that another node wrote.
_LATENCY_SECONDS = 60
# A controller that restarts, or hands over to its backup, is silent for a few minutes.
_MAX_SILENT_SECONDS = 600
_LONGEST_TRIED_MINUTES = 30 * 24 * 60


class Prober:
    """Submits the probe jobs, and waits for their answers."""

    def __init__(
        self, site: Site, state: State, python: Sequence[str], max_wait: float | None = None
    ) -> None:
        self._site, self._state, self._python, self._max_wait = site, state, python, max_wait
        self._folder = state.folder / "probes"
        self._name = f"benchmill-probe-{digest(str(state.run))}"
        self.policy_minutes: int | None = None
        """The longest job that the probes' QOS or account allows, once they are submitted."""

    def longest_minutes(self, partition: slurm.Partition, gpus: int) -> int | None:
        """Find the longest job that Slurm accepts, which may be shorter than the partition's."""
        options = self._options(partition, list(partition.nodes), gpus)

        def refused(minutes: int) -> bool:
            return not slurm.would_accept(*options, f"--time={minutes}")

        most = partition.minutes or _LONGEST_TRIED_MINUTES
        # If a minute is refused too, the time is not the cause, as the probe will say.
        if not refused(most) or refused(1):
            return partition.minutes
        return bisect.bisect_left(range(1, most), True, key=refused)

    def run(
        self,
        partition: slurm.Partition,
        choices: Mapping[str, Sequence[str]],
        gpus: Mapping[str, int],
    ) -> dict[str, Machine | str]:
        """Probe one of each label's `choices`. Return its machine, or the reason for a failure."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True, exist_ok=True)  # NFS keeps a file that is still open.
        write_text(self._state.job_names, self._name)
        answers: dict[str, Machine | str] = {}
        waiting = {}
        try:
            for label, nodes in choices.items():
                try:
                    waiting[label] = self._submit(partition, label, nodes, gpus[label])
                except slurm.SlurmError as error:
                    answers[label] = f"Slurm refused a job for {label}: {error}"
            if waiting:
                ids = ", ".join(waiting.values())
                print(f"Probing the nodes; waiting for job {ids}", file=sys.stderr)
                self._read_policy(next(iter(waiting.values())))
            answers |= self._wait(waiting, choices)
        finally:
            slurm.cancel([self._name])
            self._state.job_names.unlink()
        note_unshared_locks(self._folder, self._state.run)
        return answers

    def _read_policy(self, job_id: str) -> None:
        try:
            self.policy_minutes = slurm_limits.longest_like(job_id)
        except slurm.SlurmError as error:
            print_note(
                f"could not read the time limit of your QOS; if it has one, set "
                f"`max_job_time`. {error}"
            )

    def _options(self, partition: slurm.Partition, nodes: Sequence[str], gpus: int) -> list[str]:
        others = [name for name in partition.nodes if name not in nodes]
        memory = min(PROBE_MIB, *(partition.nodes[name].memory_mib // 2 for name in nodes))
        options = [*self._site.sbatch_options(), *_RESOURCES, f"--mem={memory}"]
        if gpus:
            options.append(f"--gres={self._site.gres(gpus)}")
        if len(nodes) == 1:
            options.append(f"--nodelist={nodes[0]}")
        elif others:
            options.append(f"--exclude={','.join(others)}")
        return options

    def _submit(
        self, partition: slurm.Partition, label: str, nodes: Sequence[str], gpus: int
    ) -> str:
        program = ["-m", "benchmill.machine.probe", str(self._file(label, "json"))]
        program += ["expect" if gpus else "none", str(self._state.lock_file)]
        return slurm.submit(
            f"unset {PARENT}\n{shlex.join([*self._python, '-P', *program])}",
            *self._options(partition, nodes, gpus),
            f"--job-name={self._name}",
            f"--output={str(self._file(label, 'log')).replace('%', '%%')}",
            f"--time={min(PROBE_MINUTES, partition.minutes or PROBE_MINUTES)}",
        )

    def _wait(
        self, ids: dict[str, str], choices: Mapping[str, Sequence[str]]
    ) -> dict[str, Machine | str]:
        answers: dict[str, Machine | str] = {}
        named = {ids[label]: choices[label] for label in ids if len(choices[label]) == 1}
        waiting = Waiting(self._max_wait)
        pause, heard = 0.5, time.monotonic()
        while left := [label for label in ids if label not in answers]:
            time.sleep(pause)
            pause = min(pause * 1.2, _MAX_POLL_SECONDS)
            try:
                jobs = {job.id: job for job in slurm.jobs([self._name]) if job.id in ids.values()}
                nodes = self._site.partition().nodes
                given_up = waiting.review(list(jobs.values()), lambda job: named.get(job.id, ()))
            except slurm.SlurmError as error:
                if time.monotonic() - heard > _MAX_SILENT_SECONDS:
                    raise
                print_note(f"could not follow the probes: {error}")
                continue
            heard = time.monotonic()
            for label in left:
                job = jobs.get(ids[label])
                problems = [nodes[name].problem for name in choices[label] if name in nodes]
                # A slow epilog keeps a job that has answered in the queue.
                if job is None or job.ended or self._file(label, "json") in self._folder.iterdir():
                    answers[label] = self._answer(label, job.state if job else "COMPLETED")
                elif problems and all(problems):
                    answers[label] = problems[0]
                elif job.id in given_up:
                    answers[label] = f"the probe job {job.id} on {label} {given_up[job.id]}"
        return answers

    def _answer(self, label: str, state: str) -> Machine | str:
        file, log = self._file(label, "json"), self._file(label, "log")
        deadline = time.monotonic() + (_LATENCY_SECONDS if state == "COMPLETED" else 0)
        while file not in self._folder.iterdir() and time.monotonic() < deadline:
            time.sleep(1)
        if file.exists():
            return Machine.model_validate_json(file.read_bytes())
        said = last_line(log.read_text(errors="replace")) if log.exists() else ""
        cause = said or f"it left no log; can the node write to {self._state.run}?"
        return f"the probe job on {label} ended as {state}: {cause}"

    def _file(self, label: str, kind: str) -> Path:
        return self._folder / f"{slug(label)}.{kind}"
