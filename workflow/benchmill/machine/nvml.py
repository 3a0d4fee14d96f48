"""Read a GPU through NVML.

GPUs are found by UUID: NVML's indices follow neither CUDA's order nor CUDA_VISIBLE_DEVICES.
"""

import time
from typing import Any

import pynvml

from benchmill.results.samples import Reading

# The members of nvmlValue_t, by nvmlValueType_t.
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_MAX_EVENTS = 100
_WAIT_MS = 1  # NVIDIA's own bindings say that 0 waits for ever.


def query(function: str, *arguments: object) -> Any:
    """Call one of NVML's functions by name.

    Return None for what this device, driver, user or binding cannot read, or if a handle is None.
    """
    if not hasattr(pynvml, function) or any(argument is None for argument in arguments):
        return None
    try:
        return getattr(pynvml, function)(*arguments)
    except pynvml.NVMLError:
        return None


def field(handle: Any, number: int, scope: int = 0) -> int | None:
    """Read one of NVML's numbered fields. `scope` is the link, for a field of NVLink."""
    answers = query("nvmlDeviceGetFieldValues", handle, [(number, scope)])
    # The call succeeds for a field that the GPU lacks, and leaves its value at 0.
    if answers is None or answers[0].nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    return int(getattr(answers[0].value, _VALUE_MEMBERS[answers[0].valueType]))


def _started() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def _handle(uuid: str) -> Any:
    return query("nvmlDeviceGetHandleByUUID", uuid) if _started() else None


def driver() -> str:
    return (_started() and query("nvmlSystemGetDriverVersion")) or ""


def all_handles() -> tuple[list[Any], list[str]]:
    """Return the handles of the GPUs that this process may use, and what is wrong with the rest."""
    handles, lost = [], []
    count = (_started() and query("nvmlDeviceGetCount")) or 0
    for index in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            pynvml.nvmlDeviceGetUUID(handle)
            handles.append(handle)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:  # That is another job's GPU.
                lost.append(f"GPU {index} of the driver's {count} is missing: {error}")
    return handles, lost


def full_uuid(bare: str) -> str:
    """CUDA's UUID as nvidia-smi prints it, which starts with GPU- or MIG-."""
    # Whole GPUs first: a search that finds nothing wakes every GPU of the machine.
    for prefix in ("GPU", "MIG"):
        if (handle := _handle(f"{prefix}-{bare}")) is not None:
            return query("nvmlDeviceGetUUID", handle) or f"{prefix}-{bare}"
    return f"GPU-{bare}"


def serial(uuid: str) -> str:
    return query("nvmlDeviceGetSerial", _handle(uuid)) or ""


def is_exclusive(uuid: str) -> bool:
    """Tell whether the GPU's compute mode allows only one process."""
    mode = query("nvmlDeviceGetComputeMode", _handle(uuid))
    return mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS


def process_count(uuid: str) -> int:
    return len(query("nvmlDeviceGetComputeRunningProcesses", _handle(uuid)) or ())


class XidWatch:
    """Collects the Xid errors that a GPU has from now on."""

    def __init__(self, handle: Any) -> None:
        self._events = None if handle is None else query("nvmlEventSetCreate")
        if self._events is not None:
            kinds = pynvml.nvmlEventTypeXidCriticalError
            query("nvmlDeviceRegisterEvents", handle, kinds, self._events)

    def new(self) -> list[int]:
        """Return those since the last call. With none left, NVML's wait ends in an error."""
        xids: list[int] = []
        for _ in range(_MAX_EVENTS):
            if (event := query("nvmlEventSetWait_v2", self._events, _WAIT_MS)) is None:
                break
            xids.append(event.eventData)
        return xids


class Sensor:
    """One GPU or MIG instance. Without NVML, as on ROCm, it reads nothing."""

    def __init__(self, uuid: str, with_xids: bool = False) -> None:
        self._uuid = uuid
        self._device = self._board = _handle(uuid) if uuid else None
        self._mig = self._device is not None and uuid.startswith("MIG-")
        if self._mig:
            self._board = query("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", self._device)
        else:
            # CUDA may name an instance by its board, whose other instances are not ours.
            modes = query("nvmlDeviceGetMigMode", self._device)
            if modes and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
                self._device = None
        self._xids = XidWatch(self._board if with_xids else None)

    def joules(self) -> float | None:
        """The energy counter. It counts the whole board, so a MIG instance has none of its own."""
        if self._mig:
            return None
        return scaled(query("nvmlDeviceGetTotalEnergyConsumption", self._device), 1e-3)

    def read(self) -> Reading | None:
        device, board = self._device, self._board
        if device is None and board is None:
            return None
        rates = query("nvmlDeviceGetUtilizationRates", device)
        memory = query("nvmlDeviceGetMemoryInfo", device)
        processes = query("nvmlDeviceGetComputeRunningProcesses", device)
        reasons = query("nvmlDeviceGetCurrentClocksEventReasons", board)
        if reasons is None:  # Its name before driver 535.
            reasons = query("nvmlDeviceGetCurrentClocksThrottleReasons", board)

        def ecc(kind: int) -> int | None:
            return query("nvmlDeviceGetTotalEccErrors", board, kind, pynvml.NVML_VOLATILE_ECC)

        return Reading(
            time=time.time(),
            device_id=self._uuid,
            utilization=None if rates is None else rates.gpu,
            memory_mib=None if memory is None else memory.used / 2**20,
            temperature=query("nvmlDeviceGetTemperature", board, pynvml.NVML_TEMPERATURE_GPU),
            # A GPU without a sensor in its memory may answer 0.
            memory_temperature=field(board, pynvml.NVML_FI_DEV_MEMORY_TEMP) or None,
            power_w=scaled(query("nvmlDeviceGetPowerUsage", board), 1e-3),
            power_limit_w=scaled(query("nvmlDeviceGetEnforcedPowerLimit", board), 1e-3),
            sm_clock_mhz=query("nvmlDeviceGetClockInfo", board, pynvml.NVML_CLOCK_SM),
            memory_clock_mhz=query("nvmlDeviceGetClockInfo", board, pynvml.NVML_CLOCK_MEM),
            clock_reasons=reasons,
            ecc_corrected=ecc(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            ecc_uncorrected=ecc(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
            processes=None if processes is None else len(processes),
            xids=self._xids.new() or None,
        )


def scaled(value: int | None, factor: float) -> float | None:
    return None if value is None else value * factor
