"""Xid errors, which are the NVIDIA driver's reports of faults, judged by NVIDIA's Xid catalog."""

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

KERNEL_LOG = Path("/dev/kmsg")
# As in Azure's health checks. What an older one did to the GPU still shows in the other checks.
MAX_AGE_HOURS = 2

# The catalog's immediate action is a reset, a restart of the machine, or a repair.
_FAULTS = {
    46: "the GPU stopped processing",
    48: "double-bit ECC error",
    54: "auxiliary power is not connected",
    62: "microcontroller halt",
    64: "a bad row or page of memory could not be replaced",
    74: "NVLink error",
    79: "the GPU has fallen off the bus",
    95: "uncontained ECC error",
    109: "context switch timeout",
    110: "security fault",
    119: "GSP timeout",
    120: "GSP error",
    136: "link training failed",
    140: "unrecovered ECC error",
    143: "the GPU could not be initialized",
    # Blackwell's. The log says which of these are not fatal.
    **dict.fromkeys(range(144, 151), "NVLink error"),
    151: "key rotation error",
    155: "NVLink error",
    156: "a resource was retired",
    158: "fatal timeout",
}
# The catalog puts these down to the application, or says to ignore them. For all the rest it asks
# for no reset, but for a look, so they are warnings.
_HARMLESS = {11, 13, 25, 31, 32, 37, 43, 45, 63, 69, 106, 107}
_WARNINGS = {
    80: "corrupted data sent to the GPU",
    92: "high rate of single-bit ECC errors",
    94: "contained ECC error",
    154: "the GPU's recovery action changed",
}
# A record is "priority,number,microseconds since boot,flags;text". For a MIG instance, the
# brackets also hold " GPU-I:01 GPU-CI:00".
_RECORD = re.compile(
    r"^\d+,\d+,(?P<time>\d+)[^;\n]*;.*?NVRM: Xid \((?:PCI:)?"
    r"(?P<address>[0-9a-fA-F]{4,}(?::[0-9a-fA-F]{2}){2})[^)\n]*\): (?P<number>\d+)(?P<text>.*)",
    re.MULTILINE,
)
_LONGEST_RECORD = 2**16


class Xid(NamedTuple):
    number: int
    old: bool = False
    nonfatal: bool = False

    @property
    def is_fault(self) -> bool:
        return self.number in _FAULTS and not (self.old or self.nonfatal)

    @property
    def text(self) -> str:
        notes = [_FAULTS.get(self.number) or _WARNINGS.get(self.number)]
        notes += ["not fatal" * self.nonfatal, f"over {MAX_AGE_HOURS} hours ago" * self.old]
        known = ", ".join(filter(None, notes))
        return f"Xid {self.number} ({known})" if known else f"Xid {self.number}"


def describe_faults(xids: Iterable[Xid]) -> str:
    """Name the Xids that fail a node."""
    return ", ".join(xid.text for xid in sorted(set(xids)) if xid.is_fault)


def describe_warnings(xids: Iterable[Xid]) -> str:
    """Name the Xids that are worth a look, but prove no fault now."""
    doubtful = {xid for xid in xids if not xid.is_fault and xid.number not in _HARMLESS}
    return ", ".join(xid.text for xid in sorted(doubtful))


def logged() -> dict[str, list[Xid]] | None:
    """Return the Xids in the kernel's log by PCI address, or None if this user may not read it."""
    try:
        records = list(_records())
    except OSError:
        return None
    if not records:  # A container's stand-in for the log.
        return None
    xids: dict[str, list[Xid]] = {}
    for found in _RECORD.finditer(b"".join(records).decode(errors="replace")):
        old = _seconds_since_boot() - int(found["time"]) / 1e6 > MAX_AGE_HOURS * 3600
        xid = Xid(int(found["number"]), old, "Nonfatal" in found["text"].split())
        xids.setdefault(f"{found['address'].lower()}.0", []).append(xid)
    return xids


def _seconds_since_boot() -> float:
    """The log's clock, like this one, stands still while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def _records() -> Iterator[bytes]:
    with os.fdopen(os.open(KERNEL_LOG, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        while True:
            with suppress(BrokenPipeError):  # The record was overwritten, and the next one follows.
                if not (record := file.read(_LONGEST_RECORD)):
                    return
                yield record
