"""`rdma`: perftest on each adapter in turn, to itself or to its namesake on another node."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from typing import TypeVar, cast

import psutil

from benchmill.machine import adapters, host, numa, ranks
from benchmill.machine.adapters import Port
from benchmill.machine.cuda_probe import list_gpus
from benchmill.machine.fabric import Fabric, fault_of, find_fabric, named_ports, network_ports
from benchmill.machine.gpus import Gpu
from benchmill.results.samples import CaseSamples, Findings
from benchmill.results.status import Skipped, TargetError
from benchmill.spec.cases import case_name
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.rdma import perftest
from benchmill.tasks.rdma.spec import RdmaSettings
from benchmill.tasks.reported import Spawn, ended, last_lines, missing_program, timed

T = TypeVar("T")

_ALL_SIZES = [2**power for power in range(1, 24)]
_POLL_SECONDS = 0.05
_SERVER_EXIT_SECONDS = 5


def measure(job: MeasureJob, spawn: Spawn) -> dict[str, CaseSamples]:
    settings = cast(RdmaSettings, job.target.settings)
    has_ports = any(ranks.gather(bool(network_ports(adapters.ports()))))
    if not has_ports and (settings.adapter is None or job.target.smoke):
        raise Skipped("there is no InfiniBand or RoCE adapter")
    fabrics = _on_all_nodes(lambda: _chosen_ports(settings))
    gpus = _on_all_nodes(lambda: _prepare(job, settings, spawn))[ranks.rank()]
    fabric = fabrics[ranks.rank()]
    pair, cases = _Pair(settings, spawn, fabric, gpus), {}
    sizes = _ALL_SIZES if settings.message_size == "all" else [settings.message_size]
    # A position may stand for another name on each node.
    by_position = isinstance(settings.adapter, int)
    names = (p.name for each in fabrics[: 1 if by_position else None] for p in each.ports)
    for name in dict.fromkeys(names):
        own = fabric.ports[0].name if by_position else name
        try:
            measured = pair.measure(own, sizes)
        except TargetError as error:
            measured = [ended(error) for _ in sizes]
        for size, case in zip(sizes, measured, strict=True):
            cases[case_name(adapter=name, bytes=size)] = case
    return cases


def _on_all_nodes(action: Callable[[], T]) -> list[T]:
    """Return each node's result. An error on one node is raised on all, and names that node."""
    try:
        result: T | TargetError = action()
    except TargetError as error:
        result = type(error)(f"on {host.node_name()}, {error}") if ranks.count() > 1 else error
    results = ranks.gather(result)
    errors = [each for each in results if isinstance(each, TargetError)]
    if errors:
        raise max(errors, key=lambda error: error.status.fails)
    return cast(list[T], results)


def _prepare(job: MeasureJob, settings: RdmaSettings, spawn: Spawn) -> tuple[Gpu, ...]:
    """Check that perftest can do the test, and return the GPUs whose memory it may use."""
    if advice := missing_program(settings):
        raise TargetError(advice)
    if not settings.sees_gpus:
        return ()
    found = list_gpus() if job.target.sees_gpus else None
    if found is None or not found.usable:
        if found and (found.problem or job.target.placement.device == "cuda"):
            raise TargetError(found.problem or "GPUDirect needs a GPU, and none was found")
        raise Skipped("GPUDirect needs a GPU")
    if settings.gpu is not None and settings.gpu >= len(found.usable):
        raise TargetError(f"gpu: {settings.gpu} was asked for, but there are {len(found.usable)}")
    options = spawn([settings.program, "--help"]).communicate()[0]
    if "--use_cuda" not in options:
        raise TargetError(
            f"this {settings.program} was built without CUDA, as Debian's is; put the perftest of "
            "NVIDIA's DOCA or OFED on the PATH, or build one with CUDA_H_PATH"
        )
    if not adapters.has_peer_memory() and "--use_cuda_dmabuf" not in options:
        raise Skipped(
            f"GPUDirect needs the kernel module nvidia-peermem, which is not loaded, or an "
            f"{settings.program} that has --use_cuda_dmabuf"
        )
    return found.usable if settings.gpu is None else (found.usable[settings.gpu],)


def _chosen_ports(settings: RdmaSettings) -> Fabric:
    ports, wanted = adapters.ports(), settings.adapter
    if wanted is None:
        fabric = find_fabric(ports)
    elif isinstance(wanted, str):
        fabric = named_ports(ports, wanted)
    else:
        fabric = Fabric(tuple(ports[wanted : wanted + 1]))
    if fabric.missing or not fabric.ports:
        listed = ", ".join(f"{port.name} ({port.state})" for port in ports) or "none"
        lack = f"there is no adapter {', '.join(fabric.missing) or wanted}"
        lack = "no port of the fabric is active" if wanted is None else lack
        raise TargetError(f"{lack}; the node has {listed}")
    if (first := fabric.ports[0]).link_layer not in ("InfiniBand", "Ethernet"):
        raise Skipped(
            f"{first.name} is neither InfiniBand nor RoCE. AWS's EFA has no reliable connections, "
            "which this test needs; `collective` with `nodes: 2` measures it"
        )
    return fabric


@dataclass(frozen=True)
class _Pair:
    """The first rank runs the server and the last one the client. They may be the same."""

    settings: RdmaSettings
    spawn: Spawn
    fabric: Fabric
    gpus: tuple[Gpu, ...]

    def measure(self, name: str, sizes: list[int]) -> list[CaseSamples]:
        port = _on_all_nodes(lambda: self._active_port(name))[ranks.rank()]
        servers: list[subprocess.Popen[str]] = []
        with ExitStack() as cleanup:
            tcp_port = _on_all_nodes(lambda: self._serve(port, servers, cleanup))[0]
            try:
                output = _on_all_nodes(lambda: self._connect(port, tcp_port))[-1]
            except TargetError as error:  # A client often says only that the server went away.
                said = ranks.gather("".join(map(_last_words, servers)))[0]
                raise TargetError(f"{error}{said}") from None
        results = perftest.read_results(output)
        if absent := [size for size in sizes if size not in results]:
            raise TargetError(
                f"{self.settings.program} printed no result for {absent[0]} bytes: "
                f"{last_lines(output)}"
            )
        evidence = {"link": port.rate, "gpu": self._gpu(port, "server" if servers else "client")}
        cases, of_bandwidth = [], self.settings.test == "bandwidth"
        for size in sizes:
            iterations, seconds = results[size]
            work = {"bandwidth": float(size)} if of_bandwidth else {"latency": 1.0}
            cases.append(timed(seconds * iterations, iterations, work, Findings(evidence=evidence)))
        return cases

    def _serve(self, port: Port, servers: list["subprocess.Popen[str]"], cleanup: ExitStack) -> int:
        """Start the server, and return its TCP port once it listens. A client tries only once."""
        if ranks.rank() != 0:
            return 0
        with socket.socket() as unused:
            unused.bind(("", 0))
            tcp_port: int = unused.getsockname()[1]
        server = self._start(port, tcp_port, "server", cleanup)
        servers.append(server)
        deadline = time.monotonic() + self.settings.command_timeout
        while not _listens(server.pid, tcp_port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise TargetError(f"{self.settings.program} did not start{_last_words(server)}")
            time.sleep(_POLL_SECONDS)
        return tcp_port

    def _connect(self, port: Port, tcp_port: int) -> str:
        if ranks.rank() != ranks.count() - 1:
            return ""
        program, limit = self.settings.program, self.settings.command_timeout
        with ExitStack() as cleanup:
            client = self._start(port, tcp_port, "client", cleanup)
            try:
                output, _ = client.communicate(timeout=limit)
            except subprocess.TimeoutExpired:
                raise TargetError(
                    f"{program} was still running after {limit:g} s; raise `command_timeout` if "
                    "the link is only slow"
                ) from None
        if client.returncode:
            raise TargetError(f"{program} failed: {last_lines(output)}")
        return output

    def _start(
        self, port: Port, tcp_port: int, role: str, cleanup: ExitStack
    ) -> "subprocess.Popen[str]":
        gpu, dmabuf = self._gpu(port, role), not adapters.has_peer_memory()
        command = perftest.command(self.settings, port, tcp_port, gpu, dmabuf)
        if role == "client":
            command.append(os.environ["MASTER_ADDR"] if ranks.count() > 1 else "127.0.0.1")
        cpus = None if port.numa_node is None else numa.nodes().get(port.numa_node)
        with numa.running_on(cpus) if cpus else nullcontext():
            process = cleanup.enter_context(self.spawn(command))
        cleanup.callback(process.kill)
        return process

    def _gpu(self, port: Port, role: str) -> int | None:
        memory = self.settings.memory.split("-to-")[0 if role == "client" else -1]
        if memory == "host":
            return None
        nearest = _nearest(port, self.gpus)
        alike = [p.name for p in self.fabric.ports if _nearest(p, self.gpus) == nearest]
        place = alike.index(port.name) * len(nearest) // len(alike) if port.name in alike else 0
        return nearest[place].index

    def _active_port(self, name: str) -> Port:
        port = next((port for port in adapters.ports() if port.name == name), None)
        if port is None or not port.active:
            raise TargetError(f"{name} is {port.state if port else 'missing'}")
        if name in (broken.name for broken in self.fabric.broken) and self.fabric.linked:
            raise TargetError(fault_of(port, self.fabric))
        return port


def _nearest(port: Port, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs that are nearest to a port. In a VM, all may be on the same bus."""

    def nearness(gpu: Gpu) -> tuple[int, bool]:
        node = adapters.numa_node_of(adapters.pci_path(gpu.pci_address))
        return port.shared_bridges(gpu.pci_address), node == port.numa_node

    best = max(map(nearness, gpus))
    return sorted((gpu for gpu in gpus if nearness(gpu) == best), key=lambda gpu: gpu.pci_address)


def _listens(pid: int, tcp_port: int) -> bool:
    """Look without connecting, since the server accepts one connection only."""
    with suppress(psutil.Error):
        server = psutil.Process(pid)
        return any(
            each.status == psutil.CONN_LISTEN and each.laddr.port == tcp_port
            for process in (server, *server.children(recursive=True))
            for each in process.net_connections("tcp")
        )
    return False


def _last_words(server: "subprocess.Popen[str]") -> str:
    try:
        output, _ = server.communicate(timeout=_SERVER_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        return ""
    return f"; the server said: {last_lines(output)}" if server.returncode else ""
