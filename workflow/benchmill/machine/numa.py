"""NUMA nodes, and memory on a chosen one. Needs no root: a page goes where it is first touched."""

import ctypes
import mmap
import os
import platform
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmill.machine.host import parse_cpu_list, read_or_empty
from benchmill.results.status import TargetError

_NODES = Path("/sys/devices/system/node")
_BALANCING = Path("/proc/sys/kernel/numa_balancing")
_MBIND = {"x86_64": 237, "aarch64": 235}
# Unlike a preference, this frees the node's page cache before it takes pages elsewhere.
_BIND = 2
_MIN_LOCAL = 0.9
# The process's other allocations blur the count of pages in a buffer smaller than this.
_MIN_CHECKED = 2**24


def nodes(root: Path = _NODES) -> dict[int, list[int]]:
    """The CPUs that this process may use, of each node that has such CPUs, and memory."""
    allowed = os.sched_getaffinity(0)
    if not (root / "has_memory").exists():  # A kernel without NUMA.
        return {0: sorted(allowed)}
    found = {
        node: sorted(parse_cpu_list((root / f"node{node}" / "cpulist").read_text()) & allowed)
        for node in sorted(parse_cpu_list((root / "has_memory").read_text()))
    }
    if not any(found.values()):
        raise TargetError("this process may use no CPU of a NUMA node that has memory")
    return {node: cpus for node, cpus in found.items() if cpus}


@contextmanager
def running_on(cpus: list[int]) -> Iterator[None]:
    """Keep the calling thread on these CPUs."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def allocate(size: int, node: int, cpus: list[int]) -> NDArray[np.uint8]:
    """Zeroed pages of their own on `node`, whose CPUs are `cpus`."""
    before = _bytes_by_node()
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # Where the kernel has no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    _bind(array, node)
    with running_on(cpus):
        array.fill(0)
    if size >= _MIN_CHECKED:
        require_local(_bytes_by_node() - before, node)
    return array


def pages_stay(node: int) -> bool:
    """False where Linux would move a buffer to the CPUs that use it, and we may not forbid it."""
    balancing = read_or_empty(_BALANCING) not in ("", "0")
    return not balancing or _bind(np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8), node)


def _bind(array: NDArray[np.uint8], node: int) -> bool:
    """Automatic balancing leaves pages with a policy alone. Containers often refuse the call."""
    if (number := _MBIND.get(platform.machine())) is None:
        return False
    mask = (ctypes.c_ulong * (node // 64 + 2))()
    mask[node // 64] = 1 << node % 64
    values = (number, array.ctypes.data, array.nbytes, _BIND, ctypes.addressof(mask))
    return ctypes.CDLL(None).syscall(*map(ctypes.c_ulong, (*values, 64 * len(mask), 0))) == 0


def require_local(taken: Counter[int], node: int) -> None:
    """A full node, or a memory policy, sends pages elsewhere without a word."""
    if taken[node] < _MIN_LOCAL * taken.total():
        raise TargetError(
            f"only {taken[node] / taken.total():.0%} of the buffer is on NUMA node {node}; "
            "free that node's memory, or run without numactl's memory policies"
        )


def _bytes_by_node() -> Counter[int]:
    taken: Counter[int] = Counter()
    path = Path("/proc/self/numa_maps")
    for line in path.read_text().splitlines() if path.exists() else []:
        if " file=" not in line:
            for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                taken[int(node)] += int(pages) * mmap.PAGESIZE
    return taken
