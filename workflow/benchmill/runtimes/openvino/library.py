"""Import OpenVINO, which would send an event to an analytics service as it loads."""

import sys
from functools import cache
from typing import Any


def import_openvino() -> Any:
    """Older releases of its telemetry package ignore the opt-out. Without it, a stub is used."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


@cache
def shared_core() -> Any:
    """Return the one Core of this process, which is never freed.

    Each Core gives its thread a signal stack, and puts the earlier one back when it is freed. Two
    that are freed out of order leave an unmapped stack, and the next signal is then a SIGSEGV.
    """
    return import_openvino().Core()
