"""Find out how fast your machines really run deep learning.

What this module exports is the Python API. Every other module is internal.
"""

import os
from typing import TYPE_CHECKING, Any

# These libraries upload telemetry unless this is set before they load. Every way into the package
# passes through here, and child processes inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Or transformers would ask a public service to convert a hub model that has only .bin weights.
os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"

if TYPE_CHECKING:
    from benchmill.api import ConfigError, ResultsError, load_results, plan, run

__all__ = ["ConfigError", "ResultsError", "load_results", "plan", "run"]


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that workers don't pay for pandas."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from benchmill import api

    return getattr(api, name)
