"""The checks of `health`. Each returns what it found, or None if the device does not report it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from benchmill.machine import xid
from benchmill.machine.adapters import Port
from benchmill.machine.fabric import Fabric, fault_of, network_ports
from benchmill.machine.gpu_state import GpuState
from benchmill.machine.pcie import PcieLink, highest, lowest
from benchmill.results.peaks import vendor_peak
from benchmill.tasks.health.spec import COUNTERS, HealthSettings

_RECOVERY_ACTIONS = {
    1: "a reset",
    2: "a reboot of the node",
    3: "a drain",
    4: "a drain and a reset",
    5: "a recovery of its IMEX domain",
    6: "a reset of its bus",
    7: "a reboot of the system",
}
# The NVLinks that each model uses: on its board, or with all of a card's bridges in place.
_BOARD_NVLINKS = {
    "V100 SXM2": 6, "A100 40 SXM": 12, "A100 80 SXM": 12, "H800 SXM": 8, "H100 SXM": 18,
    "H200 SXM": 18, "B200": 18,
}  # fmt: skip
_BRIDGE_NVLINKS = {
    "TITAN RTX": 2, "RTX A6000": 4, "A100 40 PCIe": 12, "A100 80 PCIe": 12, "H100 PCIe": 12,
    "H100 NVL": 12, "H200 NVL": 18,
}  # fmt: skip
# NVIDIA replaces a GPU after more than this many in one bank, and Azure after the first.
_MAX_SRAM_ERRORS = 4


@dataclass
class Checked:
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """What is worth a look, but proves no fault."""
    unknown: list[str] = field(default_factory=list)
    """Why the check cannot pass, though it found no fault."""

    def counters(
        self, before: Mapping[str, int], after: Mapping[str, int], seconds: float, of: str = ""
    ) -> "Checked":
        """Judge the rise of each error counter of `before`."""
        for name, old in before.items():
            metric, new = HealthSettings.metrics[name], after.get(name, old)
            if new - old > metric.allowed_rise(seconds):
                self.faults.append(f"{of}{name} rose by {new - old:,} under load")
            elif metric.is_saturated(new):
                self.unknown.append(f"{of}{name} has stopped at its maximum")
        return self


@dataclass(frozen=True)
class Observed:
    """One GPU, as it was before and after the load."""

    before: GpuState
    after: GpuState
    loaded_link: PcieLink
    """The best state of its PCIe link under load."""
    path: Sequence[PcieLink]
    """The most that each link on its way to the CPU can do. It is empty if that is hidden."""
    logged: Sequence[xid.Xid] | None
    """The Xids of the kernel's log, if this user may read it."""
    announced: Sequence[int]
    """The Xids that NVML announced during the load."""
    seconds: float

    @property
    def slot(self) -> PcieLink:
        """The most that its own link can do. A VM sees only the GPU's end of it."""
        if self.after.virtual:
            return self.loaded_link
        return lowest(self.after.pcie_slot, *self.path[:1])

    @property
    def host_link(self) -> PcieLink:
        """The slowest link on its way to the CPU."""
        return min([self.slot, *self.path], key=lambda link: link.rate) if self.path else PcieLink()

    def counters(self, check: str) -> Checked:
        names = COUNTERS[check]
        old = {name: count for name, count in self.before.counters.items() if name in names}
        return Checked().counters(old, self.after.counters, self.seconds)


Peers = Sequence[Observed]
"""The node's GPUs of the same model, with the one that is checked."""


def xid_check(xids: Iterable[xid.Xid], where: str = "") -> Checked:
    xids = list(xids)
    faults, warnings = xid.describe_faults(xids), xid.describe_warnings(xids)
    return Checked(
        [f"the driver reported {faults}{where}"] * bool(faults),
        [f"the driver reported {warnings}{where}"] * bool(warnings),
    )


def _xid(gpu: Observed, peers: Peers, settings: HealthSettings) -> Checked | None:
    # The log says more of an Xid than its number.
    recent = {each.number for each in gpu.logged or () if not each.old}
    found = xid_check([*(gpu.logged or ()), *map(xid.Xid, set(gpu.announced) - recent)])
    # NVML announces only new Xids, so without the log a clean record proves little.
    return found if gpu.logged is not None or found.faults or found.warnings else None


def _ecc(gpu: Observed, peers: Peers, settings: HealthSettings) -> Checked | None:
    state, found = gpu.after, Checked()
    if state.ecc_on is False and state.ecc_on_by_default:
        return Checked(["ECC is switched off"])
    if (count := state.counters.get("ecc_uncorrected_volatile")) is None:
        return None
    if count:
        found.faults.append(f"uncorrected ECC errors since the driver was loaded: {count:,}")
    sram = state.counters.get("sram_uncorrected_lifetime", 0)
    text = f"uncorrected SRAM errors in its lifetime: {sram:,}"
    if state.sram_worn_out or sram > _MAX_SRAM_ERRORS:
        found.faults.append(text + ", which is past NVIDIA's threshold" * state.sram_worn_out)
    elif sram:
        found.warnings.append(text)
    return found


def _remap(gpu: Observed, peers: Peers, settings: HealthSettings) -> Checked | None:
    if gpu.after.remap_pending is None:
        return None
    found = gpu.counters("remap")
    if gpu.after.remap_pending:
        found.faults.append("a remap of bad memory is pending, which takes a reset of the GPU")
    if gpu.after.remap_failed:
        found.faults.append("a remap of bad memory has failed, so the GPU needs replacing")
    return found


def _recovery(gpu: Observed, peers: Peers, settings: HealthSettings) -> Checked | None:
    if (action := gpu.after.recovery_action) is None:
        return None
    wanted = _RECOVERY_ACTIONS.get(action, f"the recovery action {action}")
    return Checked([f"the driver asks for {wanted}"] if action else [])


def _nvlink(gpu: Observed, peers: Peers, settings: HealthSettings) -> Checked | None:
    links = gpu.after.nvlinks
    expected = _expected_nvlinks(gpu.after, peers) if settings.nvlinks is None else settings.nvlinks
    if not (links or expected):
        return None
    found = gpu.counters("nvlink")
    up, down = sum(links.values()), [str(link) for link, is_up in links.items() if not is_up]
    if up < (expected or 0):
        which = f"NVLink {down[0]} is" if len(down) == 1 else f"NVLinks {', '.join(down)} are"
        advice = " (if that is by design, set `nvlinks`)" * (settings.nvlinks is None)
        found.faults.append(
            f"{which} down: " * bool(down) + f"{up} of {expected} NVLinks are up{advice}"
        )
    elif up and down and settings.nvlinks is None and expected != _nvlinks_of(gpu.after):
        found.warnings.append(
            f"{up} of {len(links)} NVLinks are up. How many should be is not known, so only peers "
            "judge it; or set `nvlinks`"
        )
    return found


def _nvlinks_of(state: GpuState) -> int | None:
    peak = vendor_peak(state.name)
    return (_BOARD_NVLINKS | _BRIDGE_NVLINKS).get(peak.gpu) if peak else None


def _expected_nvlinks(state: GpuState, peers: Peers) -> int | None:
    """Return None where links may be down by design."""
    most = max(sum(peer.before.nvlinks.values()) for peer in peers)
    if state.mig:  # MIG turns them off.
        return None
    if not ((peak := vendor_peak(state.name)) and peak.gpu in _BOARD_NVLINKS):
        # A card without a bridge has none up.
        return (_nvlinks_of(state) or most) if most and state.nvlinks else None
    # A VM or a job may have a part of a board, whose links to the rest are off.
    whole_board = len(peers) >= (8 if state.virtual else 4)
    return _nvlinks_of(state) if whole_board or (most and not state.virtual) else None


def _pcie(gpu: Observed, peers: Peers, settings: HealthSettings) -> Checked | None:
    now, found = gpu.loaded_link, gpu.counters("pcie")
    # A cloud may give a GPU fewer lanes by design, but then all of a VM's alike.
    most = highest(*(peer.loaded_link for peer in peers)) if gpu.after.virtual else gpu.slot
    if now.generation and most.generation and now.generation < most.generation:
        found.faults.append(
            f"its PCIe link is at generation {now.generation} under load, of {most.generation}"
        )
    if not (now.width and most.width):
        return found if found.faults else None
    if now.width < most.width:
        found.faults.append(f"its PCIe link is at x{now.width} under load, of x{most.width}")
    if gpu.after.virtual and now.rate < gpu.after.pcie_slot.rate:
        found.warnings.append(
            f"its PCIe link is {now.text}, and the GPU can do {gpu.after.pcie_slot.text}. A VM "
            "hides what the slot can do, so only peers judge it"
        )
    return found


def _power(gpu: Observed, peers: Peers, settings: HealthSettings) -> Checked | None:
    limit, default = gpu.after.power_limit_w, gpu.after.default_power_limit_w
    if limit is None or default is None:
        return None
    return Checked(
        [f"its power limit is {limit:g} W, of {default:g} by default"] * (limit < default)
    )


GPU_CHECKS: dict[str, Callable[[Observed, Peers, HealthSettings], Checked | None]] = {
    "xid": _xid,
    "ecc": _ecc,
    "remap": _remap,
    "recovery": _recovery,
    "nvlink": _nvlink,
    "pcie": _pcie,
    "power": _power,
}


def adapter_check(
    before: Sequence[Port],
    after: Sequence[Port],
    fabric: Fabric,
    settings: HealthSettings,
    seconds: float,
) -> Checked | None:
    """Any port can have errors, but only the fabric's must be up."""
    if not (before or after or settings.adapters):
        return None
    found, earlier = Checked(), {port.name: port for port in before}
    for port in network_ports(after):
        old = earlier.get(port.name, port)
        if old.linked or port.linked:
            found.counters(old.counters, port.counters, seconds, f"{port.name}: ")
        if port in fabric.linked and not port.active:
            found.faults.append(f"{port.name} is in {port.state}: no subnet manager has set it up")
        elif old.active and not port.active:
            found.faults.append(f"{port.name} went down under load")
    found.faults += [f"no port is named {name}" for name in fabric.missing]
    active, size = sum(port.active for port in fabric.linked), len(fabric.ports)
    expected = settings.adapters if isinstance(settings.adapters, int) else size
    if active < expected:
        causes = [fault_of(port, fabric) for port in fabric.broken or fabric.unused]
        because = f": {', '.join(causes)}" if causes else ""
        found.faults.append(f"{active} of the fabric's {expected} ports are active{because}")
    elif fabric.unused and not settings.adapters:
        found.warnings.append(
            f"no link on {', '.join(port.name for port in fabric.unused)}. That may be by design, "
            "so only peers judge it; or set `adapters`"
        )
    return found
