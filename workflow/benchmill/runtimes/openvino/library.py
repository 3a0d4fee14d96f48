"""Import OpenVINO, which would send an event to an analytics service as it loads."""

import sys
from typing import Any


def import_openvino() -> Any:
    """Older releases of its telemetry package ignore the opt-out. Without it, a stub is used."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino
