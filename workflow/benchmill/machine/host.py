"""Facts about this host's CPUs and memory, from Linux."""

import ctypes
import math
import os
import platform
import re
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from benchmill.results.status import TargetError

_NATIVE = {
    "fp16": {"avx512_fp16", "amx_fp16", "asimdhp"},
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
}
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For versions 2 and 1 of cgroups: the limit's file, and what of memory.stat cannot be reclaimed.
_MEMORY_FILES = {
    "memory.max": ("anon", "shmem"),
    "memory.limit_in_bytes": ("total_rss", "total_shmem"),
}


def read_or_empty(path: Path) -> str:
    """Read a file of /proc or /sys. One that the kernel or the driver lacks or refuses is empty."""
    with suppress(OSError):
        return path.read_text().strip()
    return ""


def counter(path: Path, name: str) -> int | None:
    """Read the number after `name` in a file with a line for each, such as /proc/vmstat."""
    found = re.search(rf"^{name}:?\s+(\d+)", read_or_empty(path), re.MULTILINE)
    return int(found[1]) if found else None


def node_name() -> str:
    """Slurm's name for a node need not be its host name."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


@cache
def _cpuinfo() -> dict[str, str]:
    first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def cpu_name() -> str:
    return _cpuinfo().get("model name") or platform.machine()


def cpu_features() -> set[str]:
    return set((_cpuinfo().get("flags") or _cpuinfo().get("Features", "")).split())


def cpu_computes_in(precision: str) -> bool:
    """False where the CPU has no arithmetic for a 16-bit type, and converts to fp32 for it."""
    needed = _NATIVE.get(precision.removeprefix("amp-"))
    return needed is None or bool(needed & cpu_features())


def cpu_int8_saturates() -> bool:
    """Without VNNI, x86 adds pairs of int8 products in 16 bits, which can overflow."""
    features = cpu_features()
    return "avx2" in features and not features & {"avx512_vnni", "avx_vnni"}


def _cgroups(root: Path, membership: Path) -> list[Path]:
    """Return this process's cgroup and those above it, one of which has a Slurm job's limit."""
    folders = [root]
    for line in read_or_empty(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):  # Version 1 has a tree for each controller.
            own = Path(controllers, path.lstrip("/"))
            folders += (root / part for part in (own, *own.parents))
    return folders


def memory_limits(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> list[tuple[int, int]]:
    """Return each limit that a cgroup sets for this process, with the bytes held against it."""
    limits = []
    for folder in _cgroups(root, membership):
        for name, kinds in _MEMORY_FILES.items():
            if (limit := read_or_empty(folder / name)).isdecimal():
                held = sum(counter(folder / "memory.stat", kind) or 0 for kind in kinds)
                limits.append((int(limit), held))
    return limits


def usable_cpus() -> int:
    """The CPUs that this process may run on, within a container's quota."""
    count = len(os.sched_getaffinity(0))
    quota, _, period = read_or_empty(_CGROUPS / "cpu.max").partition(" ")
    return min(count, math.ceil(int(quota) / int(period))) if quota.isdecimal() else count


def use_all_cpus() -> None:
    """For a job that has its node to itself: some clusters bind a step's one task to one core."""
    with suppress(OSError):  # The kernel keeps those that the job's cgroup allows.
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))


def memory_mib() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([total, *(limit for limit, _ in memory_limits())]) // 2**20


def free_bytes() -> int:
    """What can still be taken without the kernel killing for it, in a container or a Slurm job."""
    free = psutil.virtual_memory().available
    return min([free, *(limit - held for limit, held in memory_limits())])


def release_freed_memory() -> None:
    """Return to the kernel what malloc holds for reuse, so that resident memory is what is used."""
    ctypes.CDLL(None).malloc_trim(0)


def resident_code_bytes() -> int:
    """What this process has mapped in of its program and libraries.

    The kernel maps as much around a fault as the page cache holds in one piece, so this varies by
    tens of MiB with how the files were last read or written.
    """
    program = (own := psutil.Process()).exe()
    code = (x for x in own.memory_maps() if x.path == program or ".so" in Path(x.path).suffixes)
    return sum(x.rss - x.anonymous for x in code)


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since it started."""
    return counter(Path("/proc/vmstat"), "oom_kill") or 0


def parse_cpu_list(text: str) -> set[int]:
    """Linux's form: `0-3,8`."""
    cpus: set[int] = set()
    for part in filter(None, text.strip().split(",")):
        first, _, last = part.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def bind_to_numa(node: int) -> None:
    """Keep this process on a node's CPUs. Memory that it touches from now on is then local."""
    path = Path(f"/sys/devices/system/node/node{node}/cpulist")
    if not path.exists():
        raise TargetError(f"numa: {node} was asked for, but this machine has no such NUMA node")
    if not (allowed := parse_cpu_list(path.read_text()) & os.sched_getaffinity(0)):
        raise TargetError(f"this process may use no CPU of NUMA node {node}; unset `numa`")
    os.sched_setaffinity(0, allowed)


def numa_node_of(pci_address: str, root: Path = Path("/sys")) -> int | None:
    """Return the node that a GPU is attached to, or None if all CPUs are equally near to it."""
    if len(list(root.glob("devices/system/node/node[0-9]*"))) < 2:
        return None
    path = root / "bus/pci/devices" / pci_address / "numa_node"
    if not path.exists():
        raise TargetError(f"numa: local needs the GPU's NUMA node, but {path} does not exist")
    node = int(path.read_text())
    return node if node >= 0 else None  # A virtual machine often gives its devices no node.
