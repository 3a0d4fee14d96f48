"""Give each rank, or each job of a pool, CPUs that are near its GPU."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pynvml

from benchmill.machine import host
from benchmill.results.status import TargetError

Core = frozenset[int]
"""A physical core: a CPU and its hyperthread siblings."""

_MASK_BITS = 64


def share_out(mode: str, masks: Sequence[set[int]], cores: Sequence[Core]) -> list[set[int]]:
    """The CPUs for each GPU. `masks` holds the CPUs near each; `cores`, those that may be used."""
    near = [tuple(core for core in sorted(cores, key=min) if core & mask) for mask in masks]
    # All get the same number, or the GPUs of a crowded socket would set the pace alone.
    each = min((len(own) // near.count(own) for own in near if own), default=0)
    if each == 0 and "unique" in mode:
        raise TargetError(f"gpu_affinity: {mode} needs a core for each rank, and there are fewer")
    shares = []
    for index, own in enumerate(near):
        turn, sharing = near[:index].count(own), near.count(own)
        chosen = {
            "none": tuple(cores),
            "socket": own,
            "socket_single": own[:1],
            "socket_single_unique": own[turn : turn + 1],
            "socket_unique_interleaved": own[turn::sharing][:each],
            "socket_unique_contiguous": own[turn * each : (turn + 1) * each],
        }[mode]
        shares.append({cpu for core in chosen for cpu in core})
    return shares


def own_cpus(pci_addresses: Sequence[str], root: Path = Path("/sys")) -> list[set[int]]:
    """Divide this process's cores evenly among GPUs, as near to each as they can be."""
    allowed, count = os.sched_getaffinity(0), len(pci_addresses)
    cores = list({_core_of(cpu) & allowed for cpu in allowed})
    near = [_cpus_near(address, root) or allowed for address in pci_addresses]
    for masks in (near, [allowed] * count):
        with suppress(TargetError):
            shares = share_out("socket_unique_contiguous", masks, cores)
            if all(shares) and sum(map(len, shares)) == len(set().union(*shares)):
                # Under a container's quota, more threads would have all jobs throttled.
                most = max(host.usable_cpus() // count, 1)
                return [set(sorted(share)[:most]) for share in shares]
    return [allowed] * count  # Only a smoke run has more GPUs at work than cores.


def _cpus_near(pci_address: str, root: Path) -> set[int] | None:
    with suppress(TargetError):
        if (node := host.numa_node_of(pci_address, root)) is not None:
            return host.parse_cpu_list(
                (root / f"devices/system/node/node{node}/cpulist").read_text()
            )
    return None


def bind(mode: str, uuid: str | None, local_rank: int, local_ranks: int) -> None:
    """Bind this process. Ranks without a GPU have every CPU near them."""
    allowed = os.sched_getaffinity(0)
    masks, own = _gpu_masks(uuid) if uuid else ([allowed] * local_ranks, local_rank)
    cpus = share_out(mode, masks, list({_core_of(cpu) & allowed for cpu in allowed}))[own]
    if not cpus:
        raise TargetError("gpu_affinity: this process may use none of the CPUs near its GPU")
    for thread in Path("/proc/self/task").iterdir():  # The process group has started some.
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)


def _core_of(cpu: int) -> Core:
    path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return frozenset(host.parse_cpu_list(path.read_text()) if path.exists() else {cpu})


def _gpu_masks(uuid: str) -> tuple[list[set[int]], int]:
    """The masks of all the machine's GPUs, in use or not, and the position of this one."""
    words = -(-(os.cpu_count() or 1) // _MASK_BITS)
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        uuids = [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
        masks = [pynvml.nvmlDeviceGetCpuAffinity(handle, words) for handle in handles]
    except pynvml.NVMLError as error:
        raise TargetError(f"gpu_affinity needs NVML's CPU masks: {error}") from error
    if uuid not in uuids:
        raise TargetError(f"gpu_affinity needs a whole GPU, and {uuid} is not one")
    cpus = range(words * _MASK_BITS)
    near = [{c for c in cpus if mask[c // _MASK_BITS] >> c % _MASK_BITS & 1} for mask in masks]
    return near, uuids.index(uuid)
