"""`health`: the inventory and the error counters of a node, read before and after a short load.

It reads the GPUs through NVML, so it can still name a fault that keeps CUDA from starting.
"""

import os
import platform
import time
from collections.abc import Mapping, Sequence
from typing import Any, cast

from benchmill.machine import adapters, host, nvml, pcie, xid
from benchmill.machine.adapters import Port
from benchmill.machine.cuda_probe import list_gpus
from benchmill.machine.fabric import Fabric, find_fabric, named_ports
from benchmill.machine.gpu_state import GpuState, current_link, read_state
from benchmill.machine.gpus import Gpus
from benchmill.machine.pcie import PcieLink
from benchmill.results.samples import Blocks, CaseSamples, Findings, Place
from benchmill.results.status import Status
from benchmill.spec.cases import case_name
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.health.checks import (
    GPU_CHECKS,
    Checked,
    Observed,
    Peers,
    adapter_check,
    xid_check,
)
from benchmill.tasks.health.load import under_load
from benchmill.tasks.health.spec import COUNTERS, HealthSettings
from benchmill.tasks.reported import Spawn

Cases = dict[str, CaseSamples]
Checks = dict[str, Checked | None]


def measure(job: MeasureJob, spawn: Spawn) -> Cases:
    settings = cast(HealthSettings, job.target.settings)
    ports, started = adapters.ports(), time.monotonic()
    checks: Checks = {}
    inventory = _host_inventory(ports)
    gpus: list[Observed] = []
    of_gpus: Cases = {}
    if job.target.sees_gpus:
        cuda = list_gpus()
        gpus, checks = _inspect_gpus(settings, cuda, job.target.placement.device == "cuda")
        inventory |= {"gpus": max(len(gpus), len(cuda.usable)), "driver": nvml.driver()}
        for gpu in gpus:
            peers = [peer for peer in gpus if peer.after.name == gpu.after.name]
            of_gpus |= _gpu_cases(settings, gpu, peers, cuda)
    later, names = adapters.ports(), settings.adapters
    fabric = named_ports(later, names) if isinstance(names, str) else find_fabric(later)
    checks["adapters"] = adapter_check(ports, later, fabric, settings, time.monotonic() - started)
    in_vm = any(gpu.after.virtual for gpu in gpus)
    rates = {port.name: _port_rate(port, in_vm) for port in later if port.linked}
    cases = {"": _record(settings, inventory | _fabric_inventory(fabric, rates))}
    for port in later:
        link = f"{port.link_layer} at {port.rate}" if port.active else port.state
        items = {"link": link, "firmware": port.firmware, "port_rate": rates.get(port.name)}
        # An idle port's counters cannot rise, so one that has stopped hides nothing.
        counters = port.counters if port.linked or port in fabric.broken else {}
        cases[case_name(adapter=port.name)] = _record(settings, items | counters)
    return cases | _verdicts(settings, checks) | of_gpus


def _port_rate(port: Port, in_vm: bool) -> float:
    """Return the GB/s that the port and its way to the CPU allow. A VM makes up its PCIe links."""
    path = [] if in_vm else pcie.links_to_cpu(port.pci_path)
    return min([port.bandwidth, *(link.rate for link in path)])


def _fabric_inventory(fabric: Fabric, rates: Mapping[str, float]) -> dict[str, Any]:
    return {
        "fabric": " ".join(port.name for port in fabric.linked) or "none",
        "fabric_rate": sum(rates[port.name] for port in fabric.linked),
    }


def _host_inventory(ports: Sequence[Port]) -> dict[str, Any]:
    lists = adapters.SYSFS.glob("devices/system/node/node[0-9]*/cpulist")
    nodes = [host.parse_cpu_list(host.read_or_empty(path)) for path in lists]
    cpus = sorted(map(len, nodes), reverse=True)
    return {
        "host_memory": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30,
        "active_ports": sum(port.active for port in ports),
        "kernel": platform.release(),
        "bios": host.read_or_empty(adapters.SYSFS / "class/dmi/id/bios_version"),
        "cpu": host.cpu_name(),
        "numa_layout": f"{'+'.join(map(str, cpus))} CPUs" if cpus else None,
        "adapter_names": " ".join(port.name for port in ports) or "none",
    }


def _inspect_gpus(
    settings: HealthSettings, cuda: Gpus, required: bool
) -> tuple[list[Observed], Checks]:
    """Return the GPUs, and the checks that concern the whole node."""
    handles, lost = nvml.all_handles()
    if not (handles or lost or cuda.usable or cuda.problem or required):
        return [], {}
    before, started = [read_state(handle) for handle in handles], time.monotonic()
    watches = [nvml.XidWatch(handle) for handle in handles]
    links, errors = _load(settings, handles, before, cuda)
    after = [read_state(handle) for handle in handles]
    logged, seconds = xid.logged(), time.monotonic() - started
    gpus = []
    for old, new, link, watch in zip(before, after, links, watches, strict=True):
        if not new.uuid:  # Nothing can be read of it any more.
            lost.append(f"the GPU at {old.pci_address} stopped answering")
            new = old
        in_log = None if logged is None else logged.pop(old.pci_address, [])
        path = [] if old.virtual else pcie.links_to_cpu(adapters.pci_path(old.pci_address))
        gpus.append(Observed(old, new, link, path, in_log, watch.new(), seconds))
    errors = errors or [cuda.problem] * bool(cuda.problem)
    lost = lost or ["no GPU was found"] * (not (handles or cuda.usable))
    checks: Checks = {
        "gpus": Checked(lost) if handles or lost else None,
        "cuda": Checked(list(filter(None, errors))) if errors or cuda.usable else None,
    }
    strays = [xid_check(xids, f" at {address}") for address, xids in (logged or {}).items()]
    faults, warnings = (
        [x for s in strays for x in s.faults],
        [x for s in strays for x in s.warnings],
    )
    if faults or warnings:
        checks["xid"] = Checked(faults, warnings)
    return gpus, checks


def _load(
    settings: HealthSettings, handles: Sequence[Any], states: Sequence[GpuState], cuda: Gpus
) -> tuple[list[PcieLink], list[str]]:
    """Return the best link that each GPU had under load, and CUDA's errors."""
    seen: list[list[PcieLink]] = [[] for _ in handles]
    loaded = {gpu.uuid for gpu in cuda.usable}

    def look() -> None:
        for links, handle, state in zip(seen, handles, states, strict=True):
            links += [current_link(handle)] if state.uuid in loaded else []

    errors = under_load(cuda.usable, settings.load_time, look)
    return [pcie.highest(*links) for links in seen], errors


def _gpu_cases(settings: HealthSettings, gpu: Observed, peers: Peers, cuda: Gpus) -> Cases:
    state = gpu.after
    numbered = {each.uuid: f"cuda:{each.index}" for each in cuda.usable}
    place = Place(
        node=host.node_name(),
        device=numbered.get(state.uuid, f"pci:{state.pci_address}"),
        name=state.name,
        uuid=state.uuid,
        serial=state.serial,
        pci_address=state.pci_address,
    )
    inventory = {
        "gpu_memory": state.memory_mib,
        "power_limit": state.power_limit_w,
        "nvlinks": sum(state.nvlinks.values()) if state.nvlinks else None,
        "pcie_width": gpu.loaded_link.width,
        "pcie_generation": gpu.loaded_link.generation,
        "logged_xids": None if gpu.logged is None else len(gpu.logged),
        **state.counters,
        "vbios": state.vbios,
        "ecc_mode": None if state.ecc_on is None else "on" if state.ecc_on else "off",
        "pcie_slot": gpu.slot.text,
        "host_link": gpu.host_link.text,
        "host_link_rate": gpu.host_link.rate or None,
    }
    checks = {name: check(gpu, peers, settings) for name, check in GPU_CHECKS.items()}
    cases = {"": _record(settings, inventory)} | _verdicts(settings, checks)
    return {
        Blocks.key(place.device, name): case.model_copy(update={"place": place})
        for name, case in cases.items()
    }


def _record(settings: HealthSettings, items: Mapping[str, Any]) -> CaseSamples:
    """Keep what is known. An item that is None or empty gets no row."""
    ignored = {name for each in settings.ignore for name in (each, *COUNTERS.get(each, ()))}
    kept = {k: v for k, v in items.items() if v not in (None, "") and k not in ignored}
    texts = {name: value for name, value in kept.items() if isinstance(value, str)}
    numbers = {name: value for name, value in kept.items() if name not in texts}
    return CaseSamples(findings=Findings(metrics=numbers, texts=texts))


def _verdicts(settings: HealthSettings, checks: Checks) -> Cases:
    return {
        case_name(check=name): _verdict(name, found)
        for name, found in checks.items()
        if name not in settings.ignore
    }


def _verdict(check: str, found: Checked | None) -> CaseSamples:
    found = found or Checked(unknown=[_UNKNOWN.get(check, _NOT_REPORTED)])
    if found.faults:
        return CaseSamples(status=Status.FAILED, reason="; ".join(found.faults))
    if found.unknown:
        return CaseSamples(status=Status.SKIPPED, reason=f"unknown: {'; '.join(found.unknown)}")
    texts = {"warning": "; ".join(found.warnings)} if found.warnings else {}
    return CaseSamples(findings=Findings(metrics={"faults": 0}, texts=texts))


_NOT_REPORTED = "the driver does not report it for this GPU"
_UNKNOWN = {
    "adapters": "there is no InfiniBand or RoCE adapter",
    "gpus": "NVML lists none of the GPUs",
    "cuda": "CUDA was shown no GPU",
    "xid": f"no Xid was new, and this user cannot read the earlier ones in {xid.KERNEL_LOG}",
    "pcie": "the link could not be read under load",
}
