"""Made-up GPUs, and an NVML that reads them. Constants and errors are the real pynvml's."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import psutil
import pynvml


@dataclass
class Card:
    """A GPU or a MIG instance. NVML does not support what is None."""

    uuid: str
    name: str = "Made-up A100"
    capability: tuple[int, int] = (8, 0)
    bus: int = 7
    board: str | None = None
    """Of a MIG instance, the UUID of its GPU."""
    mig_mode: bool = False
    temperature: int | None = 55
    reasons: int | None = 0
    corrected: int | None = 0
    uncorrected: int | None = 0
    strangers: int = 0
    """Other people's processes."""
    millijoules_per_call: int | None = 500
    kernel_ms: float = 2.0
    hung: bool = False
    exclusive: bool = False
    error: str | None = None
    """What CUDA says to any work."""
    calls: int = 0
    """Timed so far in this process."""
    lost: bool = False
    """It has fallen off the bus, and only its Xids can still be read."""
    xids: list[int] = field(default_factory=list)
    """Those that NVML has yet to announce."""
    vbios: str = "92.00.45"
    power_limit: int = 400_000
    memory_temperature: int | None = None
    ecc_on: int | None = 1
    ecc_by_default: int = 1
    rows: tuple[int, int, int, int] | None = (0, 0, 0, 0)
    retirement_pending: int | None = None
    recovery_action: int | None = 0
    nvlinks: list[int] = field(default_factory=lambda: [1] * 12)
    link_errors: int = 0
    """Of each kind, on each NVLink."""
    replays: int = 0
    crc_errors: int = 0
    """With `replays`, more on the first NVLink."""
    sram_errors: int | None = 0
    sram_worn_out: int = 0
    virtual: bool = False
    max_generation: int = 4
    pcie_width: int | None = 16
    pcie_generation: int | None = 4
    pcie_replays: int | None = 0


@dataclass
class Nvml:
    cards: list[Card]
    """In NVML's order."""
    contexts: Path | None = None
    """A folder in which each process that opens a card leaves a file."""
    driver: str | None = "580.82.07"
    """None where there is no NVML library."""
    missing: set[str] = field(default_factory=set)
    """Functions that this driver is too old for."""
    _started_in: int | None = None

    def __getattr__(self, name):
        real = getattr(pynvml, name)
        if not (name.startswith("nvml") and callable(real)):
            return real
        own = object.__getattribute__(self, f"_{name}")

        def call(*arguments):
            if self.driver is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
            if name in self.missing:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
            if name != "nvmlInit" and self._started_in != os.getpid():
                raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
            if arguments and getattr(arguments[0], "lost", False):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
            return own(*arguments)

        return call

    def open_context(self, card):
        if card.exclusive and self.contexts:
            holders = {int(file.suffix[1:]) for file in self.contexts.glob(f"{card.uuid}.*")}
            if any(map(_alive, holders - {os.getpid()})):
                raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        if self.contexts:
            (self.contexts / f"{card.uuid}.{os.getpid()}").touch()

    def _nvmlInit(self):
        self._started_in = os.getpid()

    def _nvmlSystemGetDriverVersion(self):
        return self.driver

    def _nvmlDeviceGetHandleByUUID(self, uuid):
        for card in self.cards:
            if card.uuid == uuid:
                return card
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def _nvmlDeviceGetUUID(self, card):
        return card.uuid

    def _nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self, card):
        return self._nvmlDeviceGetHandleByUUID(card.board)

    def _nvmlDeviceGetMigMode(self, card):
        return _of_board(card, [int(card.mig_mode)] * 2)

    def _nvmlDeviceGetComputeMode(self, card):
        return pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS if card.exclusive else 0

    def _nvmlDeviceGetSerial(self, card):
        return _of_board(card, f"serial-{card.bus}")

    def _nvmlDeviceGetTotalEnergyConsumption(self, card):
        return 10**9 + _of_board(card, card.millijoules_per_call) * card.calls

    def _nvmlDeviceGetUtilizationRates(self, card):
        return _of_board(card, None if card.mig_mode else SimpleNamespace(gpu=97, memory=40))

    def _nvmlDeviceGetMemoryInfo(self, card):
        return SimpleNamespace(used=3 * 2**30, total=40 * 2**30)

    def _nvmlDeviceGetComputeRunningProcesses(self, card):
        files = self.contexts.glob(f"{card.uuid}.*") if self.contexts else ()
        ours = sum(_alive(int(file.suffix[1:])) for file in files)
        # As in a container, the ids are the host's.
        return [SimpleNamespace(pid=10**7 + n) for n in range(ours + card.strangers)]

    def _nvmlDeviceGetCurrentClocksEventReasons(self, card):
        return _of_board(card, card.reasons)

    _nvmlDeviceGetCurrentClocksThrottleReasons = _nvmlDeviceGetCurrentClocksEventReasons

    def _nvmlDeviceGetTotalEccErrors(self, card, kind, counter):
        corrected = kind == pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED
        earlier = 100 * (counter != pynvml.NVML_VOLATILE_ECC)
        return earlier + _of_board(card, card.corrected if corrected else card.uncorrected)

    def _nvmlDeviceGetTemperature(self, card, sensor):
        assert sensor == pynvml.NVML_TEMPERATURE_GPU
        return _of_board(card, card.temperature)

    def _nvmlDeviceGetPowerUsage(self, card):
        return _of_board(card, 250_500)

    def _nvmlDeviceGetEnforcedPowerLimit(self, card):
        return _of_board(card, card.power_limit)

    def _nvmlDeviceGetClockInfo(self, card, clock):
        return _of_board(card, {pynvml.NVML_CLOCK_SM: 1410, pynvml.NVML_CLOCK_MEM: 1215}[clock])

    def _nvmlDeviceGetCount(self):
        return sum(card.board is None for card in self.cards)

    def _nvmlDeviceGetHandleByIndex(self, index):
        return [card for card in self.cards if card.board is None][index]

    def _nvmlDeviceGetName(self, card):
        return card.name

    def _nvmlDeviceGetPciInfo(self, card):
        return pynvml.nvmlPciInfo_t(bus=card.bus)

    def _nvmlDeviceGetVbiosVersion(self, card):
        return card.vbios

    def _nvmlDeviceGetPowerManagementDefaultLimit(self, card):
        return 400_000

    def _nvmlDeviceGetEccMode(self, card):
        return [_of_board(card, card.ecc_on)] * 2

    def _nvmlDeviceGetDefaultEccMode(self, card):
        return _of_board(card, None if card.ecc_on is None else [card.ecc_by_default])

    def _nvmlDeviceGetRemappedRows(self, card):
        return _of_board(card, card.rows)

    def _nvmlDeviceGetRetiredPagesPendingStatus(self, card):
        return _of_board(card, card.retirement_pending)

    def _nvmlDeviceGetRetiredPages(self, card, cause):
        return [0x1000] * _of_board(card, card.retirement_pending)

    def _nvmlDeviceGetMaxPcieLinkWidth(self, card):
        return 16

    def _nvmlDeviceGetMaxPcieLinkGeneration(self, card):
        return card.max_generation

    def _nvmlDeviceGetVirtualizationMode(self, card):
        return pynvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH * card.virtual

    def _nvmlDeviceGetSramEccErrorStatus(self, card, status):
        assert status.contents.version == pynvml.nvmlEccSramErrorStatus_v1
        status.contents.aggregateUncSecDed = _of_board(card, card.sram_errors)
        status.contents.bThresholdExceeded = card.sram_worn_out
        return pynvml.NVML_SUCCESS

    def _nvmlDeviceGetCurrPcieLinkWidth(self, card):
        return _of_board(card, card.pcie_width)

    def _nvmlDeviceGetCurrPcieLinkGeneration(self, card):
        return _of_board(card, card.pcie_generation)

    def _nvmlDeviceGetPcieReplayCounter(self, card):
        return _of_board(card, card.pcie_replays)

    def _nvmlDeviceGetNvLinkState(self, card, link):
        return _of_board(card, dict(enumerate(card.nvlinks)).get(link))

    def _nvmlDeviceGetNvLinkErrorCounter(self, card, link, counter):
        kinds = {
            pynvml.NVML_NVLINK_ERROR_DL_REPLAY: card.replays,
            pynvml.NVML_NVLINK_ERROR_DL_CRC_FLIT: card.crc_errors,
        }
        count = card.link_errors + kinds.get(counter, 0) * (link == 0)
        return _of_board(card, count if card.capability[0] < 9 else None)

    def _nvmlDeviceGetFieldValues(self, card, fields):
        """As the real one, it answers 0 and an error of its own for a field that it lacks."""
        ((number, link),) = fields
        hopper = {
            pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY: card.replays,
            pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY: 0,
            pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_CRC: card.crc_errors,
        }
        blackwell = {
            pynvml.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS: 0,
            pynvml.NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS: card.crc_errors,
        }
        of_links = {9: hopper, 10: blackwell}.get(card.capability[0], {})
        value = {
            pynvml.NVML_FI_DEV_MEMORY_TEMP: card.memory_temperature,
            pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION: card.recovery_action,
            **{key: card.link_errors + more * (link == 0) for key, more in of_links.items()},
        }.get(number)
        answer = pynvml.c_nvmlFieldValue_t(valueType=pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG)
        answer.nvmlReturn = pynvml.NVML_ERROR_NOT_SUPPORTED if value is None else 0
        answer.value.ullVal = value or 0
        return [answer]

    def _nvmlEventSetCreate(self):
        return SimpleNamespace(card=None)

    def _nvmlDeviceRegisterEvents(self, card, kinds, events):
        assert kinds == pynvml.nvmlEventTypeXidCriticalError
        events.card = card

    def _nvmlEventSetWait_v2(self, events, timeout_ms):
        assert timeout_ms > 0
        if not (events.card and events.card.xids):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        return pynvml.c_nvmlEventData_t(eventData=events.card.xids.pop(0))


def _of_board(card, value):
    if value is None or card.board:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return value


def _alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def bare_card(uuid, **others):
    """A card with no energy counter, thermometer, ECC, NVLink or view of its PCIe link."""
    nothing = ("millijoules_per_call", "temperature", "reasons", "corrected", "uncorrected")
    nothing += ("ecc_on", "rows", "recovery_action", "pcie_width", "pcie_generation", "sram_errors")
    return Card(uuid, **dict.fromkeys(nothing), nvlinks=[], **others)
