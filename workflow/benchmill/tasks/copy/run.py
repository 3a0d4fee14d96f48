"""`copy`: between the host and a GPU, within a GPU, and between GPUs."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial

import torch

from benchmill.machine import numa
from benchmill.machine.kernels import Kernels
from benchmill.results.samples import Findings
from benchmill.results.status import Skipped, TargetError
from benchmill.tasks.copy.routes import Route, Transfer, routes
from benchmill.tasks.copy.spec import CopySettings
from benchmill.tasks.sweep import Bench, Case, Operation, Sweep

_PORTABLE_AND_MAPPED = 0x1 | 0x2
# Any GPU holds this many threads on each processor at once, so that no kernel waits for another.
_THREADS_PER_PROCESSOR = 1024
# The driver's peer access does not reach memory that torch has mapped in these ways.
_OTHER_ALLOCATORS = re.compile(r"expandable_segments:\s*True|cudaMallocAsync")
_kernels_on = cache(Kernels)


def sweep(settings: CopySettings, bench: Bench) -> Sweep:
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        if settings.loads_other_gpus and _OTHER_ALLOCATORS.search(os.environ.get(name, "")):
            raise TargetError(f'copies between GPUs need the plain allocator: env: {{{name}: ""}}')
    nodes = numa.nodes()
    found = routes(settings, bench.device.place.index, torch.cuda.device_count(), nodes)
    build = partial(_build, settings, bench, nodes)
    return Sweep([Case(r.name, partial(build, r), host_bytes=r.host_bytes) for r in found])


def _build(
    settings: CopySettings,
    bench: Bench,
    nodes: dict[int, list[int]],
    route: Route,
    cleanup: ExitStack,
) -> Operation:
    for transfer in route.transfers:
        if (peer := transfer.peer) is not None:
            # The driver would go through the host, and that is not what was asked for.
            if not torch.cuda.can_device_access_peer(transfer.by, peer):
                raise Skipped(f"cuda:{transfer.by} has no direct access to cuda:{peer}")
            _kernels_on(transfer.by).reach(peer)
    if route.numa is not None:
        cleanup.enter_context(numa.running_on(nodes[route.numa]))
    cleanup.callback(torch.cuda.set_stream, torch.cuda.current_stream())

    def buffer(gpu: int | None) -> torch.Tensor:
        if gpu is not None:
            return torch.empty(route.size, dtype=torch.uint8, device=f"cuda:{gpu}")
        # Not torch's pinned memory, whose cache would hand out another node's pages.
        assert route.numa is not None
        tensor = torch.from_numpy(numa.allocate(route.size, route.numa, nodes[route.numa]))
        if settings.pinned:
            _pin(tensor, cleanup)
        return tensor

    pairs = [(buffer(t.target), buffer(t.source)) for t in route.transfers]
    for _, source in pairs:
        source.copy_(torch.empty_like(source, device=bench.device.place).random_())
    copies = [
        _copier(settings, route, transfer, *pair)
        for transfer, pair in zip(route.transfers, pairs, strict=True)
    ]
    gpus = {end for t in route.transfers for end in (t.source, t.target) if end is not None}

    def call() -> None:
        for copy in copies:
            copy()

    def synchronize() -> None:
        for gpu in gpus:
            torch.cuda.synchronize(gpu)

    def check() -> float:
        for target, _ in pairs:
            target.zero_()
        synchronize()
        call()
        synchronize()
        place = bench.device.place
        return sum(not torch.equal(a.to(place), b.to(place)) for a, b in pairs) / len(pairs)

    cleanup.callback(synchronize)  # No copy may still be running when its memory is unpinned.
    flags = bench.cache_flags(route.bytes_moved) if settings.direction == "dtod" else []
    return Operation(
        call,
        {"bandwidth": route.bytes_moved},
        check,
        output=lambda: pairs[0][0],
        synchronize=synchronize,
        findings=Findings(flags=flags),
        exact=True,
    )


def _pin(tensor: torch.Tensor, cleanup: ExitStack) -> None:
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(
        runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, _PORTABLE_AND_MAPPED)
    )
    cleanup.callback(lambda: runtime.cudaHostUnregister(tensor.data_ptr()))


def _copier(
    settings: CopySettings,
    route: Route,
    transfer: Transfer,
    target: torch.Tensor,
    source: torch.Tensor,
) -> Callable[[], object]:
    """Each transfer has a stream of its own, so that those of a case run at once."""
    stream = torch.cuda.Stream(transfer.by)
    if settings.method == "kernel":
        processors = torch.cuda.get_device_properties(transfer.by).multi_processor_count
        sharing = sum(other.by == transfer.by for other in route.transfers)
        fair = max(processors * (_THREADS_PER_PROCESSOR // settings.block_threads) // sharing, 1)
        shape = settings.thread_blocks or fair, settings.block_threads
        return _kernels_on(transfer.by).copy(target, source, stream.cuda_stream, *shape)
    if transfer.peer is not None:
        return _kernels_on(transfer.by).memcpy(target, source, stream.cuda_stream)

    def copy() -> None:
        torch.cuda.set_stream(stream)
        target.copy_(source, non_blocking=True)

    return copy
