"""Find out how NCCL moves data, from its own log. It falls back to TCP sockets without a word."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from benchmill.results.samples import Findings

# One line for each connection, from transport/{p2p,shm,net}.cc. A plugin's name may hold spaces.
_CONNECTION = re.compile(r"NCCL INFO .* via (?:(P2P|SHM)/|(COLLNET|NET)/([^/\n]+)/(\S+))")
# From transport/nvls.cc, when a collective first uses NVLink SHARP. That multicast "is available"
# does not say that it was used.
_NVLS_BUFFERS = "NCCL INFO NVLS comm "


def log_to(path: Path) -> None:
    """Have NCCL log its set-up, which ends before anything is timed. Call it before NCCL runs."""
    if "NCCL_DEBUG_FILE" in os.environ:  # The user wants the log somewhere else.
        return
    if not _user_reads_log():
        os.environ |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"}
    elif (parts := os.environ.get("NCCL_DEBUG_SUBSYS", "^"))[:1] != "^":
        os.environ["NCCL_DEBUG_SUBSYS"] = f"{parts},INIT"
    os.environ["NCCL_DEBUG_FILE"] = str(path).replace("%", "%%")


def read_log(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def lines_to_show(log: str) -> list[str]:
    """Return the warnings, or all of the log if the user has asked for it."""
    return [line for line in log.splitlines() if _user_reads_log() or "NCCL WARN" in line]


def transports(log: str) -> set[str]:
    """Return such names as `P2P`, `NVLS`, `NET/Socket` and `NET/IB/GDRDMA`."""
    names = {
        local or f"{kind}/{network}{'/GDRDMA' * ('GDRDMA' in details)}"
        for local, kind, network, details in _CONNECTION.findall(log)
    }
    return names | {"NVLS"} if _NVLS_BUFFERS in log else names


def findings_of(ranks: Iterable[set[str]], nodes: int) -> Findings:
    """Judge the transports of all ranks."""
    each = list(ranks)
    used = sorted(set().union(*each))
    networks = [{name for name in own if name.startswith("NET/")} for own in each]
    flags = []
    if "NET/Socket" in used:
        flags.append("plain-sockets")
    elif any(own and not any(name.endswith("/GDRDMA") for name in own) for own in networks):
        flags.append("no-gpudirect")
    elif nodes > 1 and not used:
        flags.append("unverified-transport")
    texts = {"nvls": "on" if "NVLS" in used else "off"} if used else {}
    return Findings(flags=flags, evidence={"transport": used}, texts=texts)


def _user_reads_log() -> bool:
    return os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")
