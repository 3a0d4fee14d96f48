"""Ask Slurm about its nodes and jobs, with commands that need no accounting database."""

import os
import re
import subprocess
import time
from collections.abc import Iterable

from benchmill.spec.values import Frozen

_ANSWER_SECONDS = 120
# A job on a dead node can stay COMPLETING until someone repairs the node.
_MAX_ENDING_SECONDS = 90
_UNAVAILABLE = re.compile(r"down|drain|fail|maint|reserved|unknown|inval|future|.*\*")
# The states of an idle node in a reservation, whose own jobs can still run there.
_RESERVED = ("maint", "reserved")
_GPUS = re.compile(r"(?:^|,)gpu:(?:([^:,]+):)?(\d+)")
_ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT",
}  # fmt: skip
_SQUEUE = ("squeue", "--all", "--noheader")
# These change what the commands print, or which jobs they see.
FILTER_PREFIXES = ("SINFO_", "SQUEUE_", "SCANCEL_")


class SlurmError(Exception):
    """A Slurm command is missing, or refused."""


class SlurmNode(Frozen):
    name: str
    cpus: int
    memory_mib: int
    gpus: dict[str, int]
    """The number of GPUs by Slurm's name for their type, which may be empty."""
    problem: str = ""
    """Why the node takes no jobs now."""
    reserved: bool = False
    """Its only problem is that a reservation holds it."""

    def gpu_count(self, kind: str | None) -> int:
        return self.gpus.get(kind, 0) if kind else sum(self.gpus.values())

    def like(self, other: "SlurmNode") -> bool:
        return (self.cpus, self.gpus) == (other.cpus, other.gpus)


class Partition(Frozen):
    name: str
    minutes: int | None
    """The longest time limit that a job may ask for."""
    nodes: dict[str, SlurmNode]


class QueuedJob(Frozen):
    id: str
    state: str
    nodes: str
    comment: str
    reason: str = ""
    """Why it is pending, in Slurm's words."""

    @property
    def pending(self) -> bool:
        return self.state in ("PENDING", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")

    @property
    def ended(self) -> bool:
        return self.state in _ENDED


def ask(*command: str, script: str = "") -> list[str]:
    """Run a Slurm command with `script` as its input, and return its lines of output."""
    environment = {k: value for k, value in os.environ.items() if not k.startswith(FILTER_PREFIXES)}
    try:
        done = subprocess.run(
            command,
            input=script,
            capture_output=True,
            text=True,
            env=environment,
            timeout=_ANSWER_SECONDS,
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} was not found; run this on a login node of Slurm") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} did not answer in {_ANSWER_SECONDS} s") from None
    if done.returncode != 0:
        raise SlurmError(f"{command[0]} failed: {' '.join((done.stderr or done.stdout).split())}")
    return done.stdout.splitlines()


def show(*what: str) -> str:
    return "\n".join(ask("scontrol", "--all", "show", *what))


def partitions() -> tuple[dict[str, Partition], str | None]:
    """Return all partitions, and the name of the default one."""
    lines = ask("sinfo", "--all", "--Node", "--noheader", "--format=%P|%l|%N|%c|%m|%G|%T|%E")
    return parse_partitions(lines)


def parse_partitions(lines: Iterable[str]) -> tuple[dict[str, Partition], str | None]:
    by_name: dict[str, Partition] = {}
    default = None
    for line in lines:
        title, limit, name, cpus, memory, gres, state, reason = line.split("|", 7)
        plain = title.removesuffix("*")
        default = plain if title != plain else default
        gpus: dict[str, int] = {}
        for kind, count in _GPUS.findall(re.sub(r"\([^)]*\)", "", gres)):
            gpus[kind] = gpus.get(kind, 0) + int(count)
        why = "" if reason.lower() in ("none", "") else f" ({reason})"
        partition = by_name.setdefault(
            plain, Partition(name=plain, minutes=_minutes(limit), nodes={})
        )
        partition.nodes[name] = SlurmNode(
            name=name,
            cpus=int(cpus),
            memory_mib=int(memory),
            gpus=gpus,
            problem=f"Slurm lists {name} as {state}{why}" if _UNAVAILABLE.match(state) else "",
            reserved=state in _RESERVED,
        )
    return by_name, default


def _minutes(limit: str) -> int | None:
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)):
        return None
    days, hours, minutes = (int(part or 0) for part in match.groups())
    return (days * 24 + hours) * 60 + minutes


def reserved_nodes(reservation: str) -> list[str]:
    """Return the nodes of a reservation. There are none in one that holds only licenses."""
    text = " ".join(ask("scontrol", "--oneliner", "show", "reservation", reservation))
    if not (match := re.search(r"\bNodes=(\S*)", text)):
        raise SlurmError(f"Slurm has no reservation {reservation!r}")
    return [] if match[1] == "(null)" else host_names([match[1]])


def submit(command: str, *options: str) -> str:
    """Submit a shell command as a job, and return the job's id."""
    answer = ask("sbatch", "--parsable", "--export=ALL", *options, script=f"#!/bin/sh\n{command}\n")
    return answer[-1].partition(";")[0]


def would_accept(*options: str) -> bool:
    """Check a request against Slurm's limits, without submitting it."""
    try:
        ask("sbatch", "--test-only", *options, script="#!/bin/sh\ntrue\n")
    except SlurmError:
        return False
    return True


def host_names(lists: Iterable[str]) -> list[str]:
    """Expand Slurm's short form, as in `gpu[01-04]`."""
    joined = ",".join(lists)
    names = ask("scontrol", "show", "hostnames", joined) if "[" in joined else joined.split(",")
    return list(dict.fromkeys(name.strip() for name in names if name.strip()))


def jobs(names: Iterable[str]) -> list[QueuedJob]:
    """List this user's jobs with these names. Slurm forgets each some minutes after its end."""
    options = [f"--user={os.getuid()}", f"--name={','.join(names)}", "--format=%i|%T|%N|%r|%k"]
    lines = ask(*_SQUEUE, "--states=all", *options)
    fields = ("id", "state", "nodes", "reason", "comment")
    return [QueuedJob(**dict(zip(fields, line.split("|", 4), strict=True))) for line in lines]


def user_has_running_jobs() -> bool:
    return bool(ask(*_SQUEUE, f"--user={os.getuid()}", "--states=RUNNING", "--format=%i"))


def cancel(names: list[str]) -> int:
    """Cancel the jobs with these names, and wait until they are gone. Returns how many."""
    if not (live := [job.id for job in jobs(names) if not job.ended]):
        return 0
    ask("scancel", "--quiet", *live)
    deadline = time.monotonic() + _MAX_ENDING_SECONDS
    while time.monotonic() < deadline and not all(job.ended for job in jobs(names)):
        time.sleep(1)
    return len(live)


def own_job() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def own_nodes() -> list[str]:
    """Ask for this job's nodes, since Snakemake removes their list from the environment."""
    return host_names(ask(*_SQUEUE, f"--jobs={own_job()}", "--format=%N"))


def address_of(node: str) -> str:
    """Return a node's network address, since its name in Slurm may not resolve."""
    match = re.search(r"\bNodeAddr=(\S+)", show("node", node))
    return match[1] if match else node


def end_own_steps(name: str) -> None:
    """Kill this job's steps of that name, which outlive a killed srun."""
    deadline = time.monotonic() + _MAX_ENDING_SECONDS
    while time.monotonic() < deadline:
        lines = ask(*_SQUEUE, "--steps", f"--jobs={own_job()}", "--format=%i|%j")
        if not (steps := [line.partition("|")[0] for line in lines if line.endswith(f"|{name}")]):
            return
        ask("scancel", "--quiet", "--signal=KILL", *steps)
        time.sleep(0.5)
