"""Let TensorRT-RTX, whose builder needs no GPU, answer benchmill's `import tensorrt`."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

FOLDER = Path(sys.prefix) / "tensorrt-rtx"
"""Where `make test` installs its wheels."""


def as_tensorrt(capability: str) -> ModuleType:
    """Return a module for `sys.modules["tensorrt"]` that builds for a GPU such as `SM80`."""
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    rtx: Any = importlib.import_module("tensorrt_rtx_bindings")

    class Builder(rtx.Builder):
        def create_builder_config(self) -> Any:
            config = super().create_builder_config()
            config.num_compute_capabilities = 1
            config.set_compute_capability(getattr(rtx.ComputeCapability, capability), 0)
            return config

    module = ModuleType("tensorrt")
    vars(module).update(vars(rtx), Builder=Builder, __version__=f"11.0+rtx{rtx.__version__}")
    return module
