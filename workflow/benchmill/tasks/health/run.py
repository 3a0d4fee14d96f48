"""`health`: the inventory and the error counters of a node, read before and after a short load.

It reads the GPUs through NVML, so it can still name a fault that keeps CUDA from starting.
"""

import os
import platform
from collections.abc import Mapping, Sequence
from typing import Any, cast

from benchmill.machine import adapters, host, nvml, xid
from benchmill.machine.adapters import Port
from benchmill.machine.cuda_probe import list_gpus
from benchmill.machine.gpu_state import GpuState, PcieLink, current_link, read_state
from benchmill.machine.gpus import Gpus
from benchmill.results.samples import Blocks, CaseSamples, Findings, Place
from benchmill.results.status import Status
from benchmill.spec.cases import case_name
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.health.checks import GPU_CHECKS, Faults, Observed, adapter_faults
from benchmill.tasks.health.load import under_load
from benchmill.tasks.health.spec import HealthSettings
from benchmill.tasks.reported import Spawn

Cases = dict[str, CaseSamples]


def measure(job: MeasureJob, spawn: Spawn) -> Cases:
    settings = cast(HealthSettings, job.target.settings)
    ports = adapters.ports()
    checks: dict[str, Faults] = {}
    inventory = _host_inventory(ports)
    of_gpus: Cases = {}
    if job.target.sees_gpus:
        required = job.target.placement.device == "cuda"
        of_gpus, checks, count = _inspect_gpus(settings, required)
        inventory |= {"gpus": count, "driver": nvml.driver()}
    later = adapters.ports()
    checks["adapters"] = adapter_faults(ports, later, settings.adapters)
    cases = {"": _record(settings, inventory)}
    for port in later:
        link = f"{port.link_layer} at {port.rate}" if port.active else port.state
        items = {"link": link, "firmware": port.firmware, **port.counters}
        cases[case_name(adapter=port.name)] = _record(settings, items)
    return cases | _verdicts(settings, checks) | of_gpus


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
    settings: HealthSettings, required: bool
) -> tuple[Cases, dict[str, Faults], int | None]:
    """Return the GPUs' cases, the checks that concern the whole node, and the number of GPUs."""
    handles, lost = nvml.all_handles()
    before = [read_state(handle) for handle in handles]
    watches = [nvml.XidWatch(handle) for handle in handles]
    cuda = list_gpus()
    if not (handles or lost or cuda.usable or cuda.problem or required):
        return {}, {}, 0
    links, errors = _load(settings, handles, before, cuda)
    after = [read_state(handle) for handle in handles]
    logged = xid.logged()
    cases: Cases = {}
    for old, new, link, watch in zip(before, after, links, watches, strict=True):
        if not new.uuid:  # Nothing can be read of it any more.
            lost.append(f"the GPU at {old.pci_address} stopped answering")
            new = old
        in_log = None if logged is None else logged.pop(old.pci_address, [])
        announced = watch.new()
        # NVML announces only new Xids, so without the log a clean record proves little.
        known = in_log is not None or xid.describe_faults(announced)
        most = max(sum(state.nvlinks.values()) for state in before if state.name == old.name)
        gpu = Observed(old, new, link, [*(in_log or []), *announced] if known else None, most)
        cases |= _gpu_cases(settings, gpu, cuda, None if in_log is None else len(in_log))
    checks: dict[str, Faults] = {
        "gpus": lost or ([] if handles else None if cuda.usable else ["no GPU was found"]),
        "cuda": errors or ([cuda.problem] if cuda.problem else [] if cuda.usable else None),
    }
    strays = {address: xid.describe_faults(xids) for address, xids in (logged or {}).items()}
    if faults := [f"the driver reported {text} at {at}" for at, text in strays.items() if text]:
        checks["xid"] = faults
    return cases, checks, max(len(handles), len(cuda.usable))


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
    return [
        PcieLink(
            max(filter(None, (link.width for link in links)), default=None),
            max(filter(None, (link.generation for link in links)), default=None),
        )
        for links in seen
    ], errors


def _gpu_cases(settings: HealthSettings, gpu: Observed, cuda: Gpus, logged: int | None) -> Cases:
    state, slot = gpu.after, gpu.after.pcie_slot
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
        "logged_xids": logged,
        **state.counters,
        "vbios": state.vbios,
        "ecc_mode": None if state.ecc_on is None else "on" if state.ecc_on else "off",
        "pcie_slot": f"Gen{slot.generation} x{slot.width}"
        if slot.generation and slot.width
        else "",
    }
    checks = {name: check(gpu, settings) for name, check in GPU_CHECKS.items()}
    cases = {"": _record(settings, inventory)} | _verdicts(settings, checks)
    return {
        Blocks.key(place.device, name): case.model_copy(update={"place": place})
        for name, case in cases.items()
    }


def _record(settings: HealthSettings, items: Mapping[str, Any]) -> CaseSamples:
    """Keep what is known. An item that is None or empty gets no row."""
    kept = {k: v for k, v in items.items() if v not in (None, "") and k not in settings.ignore}
    texts = {name: value for name, value in kept.items() if isinstance(value, str)}
    numbers = {name: value for name, value in kept.items() if name not in texts}
    return CaseSamples(findings=Findings(metrics=numbers, texts=texts))


def _verdicts(settings: HealthSettings, checks: Mapping[str, Faults]) -> Cases:
    return {
        case_name(check=name): _verdict(name, faults)
        for name, faults in checks.items()
        if name not in settings.ignore
    }


def _verdict(check: str, faults: Faults) -> CaseSamples:
    if faults is None:
        why = _UNKNOWN.get(check, "the driver does not report it for this GPU")
        return CaseSamples(status=Status.SKIPPED, reason=f"unknown: {why}")
    if faults:
        return CaseSamples(status=Status.FAILED, reason="; ".join(faults))
    return CaseSamples(findings=Findings(metrics={"faults": 0}))


_UNKNOWN = {
    "adapters": "there is no InfiniBand or RoCE adapter",
    "gpus": "NVML lists none of the GPUs",
    "cuda": "CUDA was shown no GPU",
    "xid": f"no Xid was new, and this user cannot read the earlier ones in {xid.KERNEL_LOG}",
    "pcie": "the link could not be read under load",
}
