"""What NVML says of each GPU's make and health. Whatever it does not report is None."""

import ctypes
from dataclasses import dataclass
from typing import Any

import pynvml

from benchmill.machine import nvml
from benchmill.machine.gpus import NVLINK_MAXIMA
from benchmill.machine.nvml import query
from benchmill.machine.pcie import PcieLink

_RECOVERY_ACTION = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older bindings lack.
# For each kind of NVLink error: its fields on Hopper and on Blackwell, and its older counter.
_NVLINK_ERRORS = {
    "nvlink_replays": ((161,), pynvml.NVML_NVLINK_ERROR_DL_REPLAY),
    "nvlink_recoveries": ((162, 215), pynvml.NVML_NVLINK_ERROR_DL_RECOVERY),
    "nvlink_crc_errors": ((163, 208), pynvml.NVML_NVLINK_ERROR_DL_CRC_FLIT),
}
_MAX_NVLINKS = 36
_IN_A_VM = (
    pynvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH,
    pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
)
_ECC_KINDS = {
    "corrected": pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
    "uncorrected": pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
}
_ECC_SPANS = {"volatile": pynvml.NVML_VOLATILE_ECC, "lifetime": pynvml.NVML_AGGREGATE_ECC}
_RETIREMENT_CAUSES = (
    pynvml.NVML_PAGE_RETIREMENT_CAUSE_MULTIPLE_SINGLE_BIT_ECC_ERRORS,
    pynvml.NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR,
)


@dataclass(frozen=True)
class GpuState:
    uuid: str
    name: str
    serial: str
    pci_address: str
    virtual: bool
    """It is seen from inside a VM."""
    mig: bool
    vbios: str | None
    memory_mib: float | None
    power_limit_w: float | None
    default_power_limit_w: float | None
    ecc_on: bool | None
    ecc_on_by_default: bool | None
    remap_pending: bool | None
    """A bad row or page of memory stays in use until the GPU is reset."""
    remap_failed: bool | None
    sram_worn_out: bool
    """Its uncorrected SRAM errors are past the threshold at which NVIDIA replaces a GPU."""
    recovery_action: int | None
    pcie_slot: PcieLink
    """The most that the GPU and, outside a VM, its slot can do together."""
    nvlinks: dict[int, bool]
    """Whether each of its links is up."""
    counters: dict[str, int]
    """The error counters that it has."""


def read_state(handle: Any) -> GpuState:
    pci, memory = query("nvmlDeviceGetPciInfo", handle), query("nvmlDeviceGetMemoryInfo", handle)
    modes = query("nvmlDeviceGetEccMode", handle)
    default_modes = query("nvmlDeviceGetDefaultEccMode", handle)  # A list of one.
    # Correctable rows, uncorrectable rows, pending and failed. Older GPUs retire pages instead.
    rows = query("nvmlDeviceGetRemappedRows", handle)
    pending = rows[2] if rows else query("nvmlDeviceGetRetiredPagesPendingStatus", handle)
    states = {link: query("nvmlDeviceGetNvLinkState", handle, link) for link in range(_MAX_NVLINKS)}
    nvlinks = {link: bool(state) for link, state in states.items() if state is not None}
    mig_modes, sram = query("nvmlDeviceGetMigMode", handle), _sram_errors(handle)
    counters = _counters(handle, rows, [link for link, up in nvlinks.items() if up])
    if sram:
        counters["sram_uncorrected_lifetime"] = sram.aggregateUncParity + sram.aggregateUncSecDed
    return GpuState(
        uuid=query("nvmlDeviceGetUUID", handle) or "",
        name=query("nvmlDeviceGetName", handle) or "",
        serial=query("nvmlDeviceGetSerial", handle) or "",
        pci_address=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else "",
        virtual=query("nvmlDeviceGetVirtualizationMode", handle) in _IN_A_VM,
        mig=bool(mig_modes and mig_modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE),
        vbios=query("nvmlDeviceGetVbiosVersion", handle),
        memory_mib=memory.total / 2**20 if memory else None,
        power_limit_w=nvml.scaled(query("nvmlDeviceGetEnforcedPowerLimit", handle), 1e-3),
        default_power_limit_w=nvml.scaled(
            query("nvmlDeviceGetPowerManagementDefaultLimit", handle), 1e-3
        ),
        ecc_on=bool(modes[0]) if modes else None,
        ecc_on_by_default=bool(default_modes[0]) if default_modes else None,
        remap_pending=None if pending is None else bool(pending),
        remap_failed=bool(rows[3]) if rows else None,
        sram_worn_out=bool(sram and sram.bThresholdExceeded),
        recovery_action=nvml.field(handle, _RECOVERY_ACTION),
        pcie_slot=PcieLink(
            query("nvmlDeviceGetMaxPcieLinkWidth", handle),
            query("nvmlDeviceGetMaxPcieLinkGeneration", handle),
        ),
        nvlinks=nvlinks,
        counters=counters,
    )


def _sram_errors(handle: Any) -> Any:
    if not hasattr(pynvml, "c_nvmlEccSramErrorStatus_v1_t"):
        return None
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()  # The binding leaves the pointer to its caller.
    answer = query("nvmlDeviceGetSramEccErrorStatus", handle, ctypes.pointer(status))
    return None if answer is None else status


def current_link(handle: Any) -> PcieLink:
    """Read the PCIe link as it is now. An idle GPU narrows and slows it to save power."""
    return PcieLink(
        query("nvmlDeviceGetCurrPcieLinkWidth", handle),
        query("nvmlDeviceGetCurrPcieLinkGeneration", handle),
    )


def _counters(handle: Any, rows: tuple[int, ...] | None, links: list[int]) -> dict[str, int]:
    counters = {
        f"ecc_{kind}_{span}": query("nvmlDeviceGetTotalEccErrors", handle, kind_id, span_id)
        for kind, kind_id in _ECC_KINDS.items()
        for span, span_id in _ECC_SPANS.items()
    }
    counters["pcie_replays"] = query("nvmlDeviceGetPcieReplayCounter", handle)
    counters["remapped_rows"] = rows[0] + rows[1] if rows else None
    pages = [query("nvmlDeviceGetRetiredPages", handle, cause) for cause in _RETIREMENT_CAUSES]
    counters["retired_pages"] = None if None in pages else sum(map(len, pages))
    for name in _NVLINK_ERRORS:
        counts = [_nvlink_errors(handle, link, name) for link in links]
        if counts and None not in counts:
            # A sum would hide that one link's counter has stopped.
            stopped = set(counts).intersection(NVLINK_MAXIMA)
            counters[name] = max(filter(None, stopped), default=sum(filter(None, counts)))
    return {name: count for name, count in counters.items() if count is not None}


def _nvlink_errors(handle: Any, link: int, name: str) -> int | None:
    fields, counter = _NVLINK_ERRORS[name]
    for field in fields:
        if (count := nvml.field(handle, field, link)) is not None:
            return count
    return query("nvmlDeviceGetNvLinkErrorCounter", handle, link, counter)
