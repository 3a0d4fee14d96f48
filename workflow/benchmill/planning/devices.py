"""Match what a suite asks for with the devices that a machine has."""

from collections.abc import Iterable, Sequence

from benchmill.config import ConfigError
from benchmill.machine.fingerprint import Machine
from benchmill.machine.gpus import Gpus
from benchmill.spec.jobs import node_count
from benchmill.spec.target import Target
from benchmill.spec.values import DeviceKind

_SMOKE_ADVICE = (
    "For a smoke run here, add: --config device=cpu smoke=true (--set for `benchmill run`)"
)


def device_of(target: Target, gpus: Gpus) -> DeviceKind:
    if target.settings.on_host or target.settings.remote:
        return "cpu"
    if target.placement.device != "auto":
        return target.placement.device
    # A GPU that is present but broken must end in an error, and never in a quiet CPU run.
    return "cuda" if gpus.usable or gpus.problem else "cpu"


def resolved_on(target: Target, gpus: Gpus) -> Target:
    """Return the target with what depends on the machine resolved, such as `ranks: all`."""
    settings = target.settings
    changes = settings.resolved(device_of(target, gpus), gpus.usable, target.smoke)
    return target.applying(changes) if changes else target


def memory_shortage(target: Target, machine: Machine) -> str | None:
    """Return why a target cannot fit on its device, if that is known before it runs."""
    needed = target.settings.memory_needed(target.instance) if target.model else None
    if device_of(target, machine.gpus) == "cpu":
        rooms = [(machine.memory_mib, "this host")]
    else:
        gpus = machine.gpus.usable[: None if target.gpus == "all" else target.gpus]
        rooms = [(gpu.memory_mib, f"the {gpu.name}") for gpu in gpus]
    if not (needed and rooms) or needed[0] <= min(rooms)[0] * 2**20:
        return None
    (size, what), (mib, device) = needed, min(rooms)
    return f"{what} take {size / 2**30:,.1f} GiB, and {device} has {mib / 2**10:,.1f} GiB"


def gpus_needed(targets: Iterable[Target], gpus: Gpus) -> int:
    """On one node, at the least."""
    counts = [t.gpus for t in targets if device_of(t, gpus) == "cuda"]
    return max((1 if count == "all" else count for count in counts), default=0)


def gpu_shortage(targets: Iterable[Target], gpus: Gpus, machine: str) -> str | None:
    needed, found = gpus_needed(targets, gpus), len(gpus.usable)
    if needed and gpus.problem:
        return f"{machine} has a GPU, but {gpus.problem}"
    if found < needed:
        wanted = "a GPU (device: cuda)" if needed == 1 else f"{needed} GPUs (`gpus`, `ranks`)"
        return f"this config needs {wanted}, but {machine} has {found or 'no GPU'}."
    return None


def require_devices(targets: Sequence[Target], gpus: Gpus, machine: str = "this machine") -> None:
    for target in targets:
        if problem := target.settings.problem():
            raise ConfigError(f"{target.name}: {problem}")
    if shortage := gpu_shortage(targets, gpus, machine):
        raise ConfigError(f"{shortage}\n{_SMOKE_ADVICE}")


def require_one_node(targets: Iterable[Target]) -> None:
    for target in targets:
        if (count := node_count(target)) > 1:
            raise ConfigError(
                f"{target.name} needs {count} nodes, which takes Slurm (--profile profiles/slurm), "
                f"or `launcher: ray` and a `ray_address`; `only` can leave it out.\n{_SMOKE_ADVICE}"
            )
