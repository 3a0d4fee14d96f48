"""How each runtime is shipped. A module's `pack` writes the artifact, and names a loader.

A loader's source is copied into predict.py, so it imports for itself, and uses no other name of
its module.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmill.deploy.export.manifest import Tensor

MODULES = {
    "onnxruntime": "onnx_runtime",
    "openvino": "open_vino",
    "pytorch": "pytorch",
    "tensorrt": "tensor_rt",
}


@dataclass(frozen=True)
class Packed:
    artifact: str
    loader: Callable[[Path, dict[str, Any], bool], Callable[[dict[str, Any]], Sequence[Any]]]
    """It takes the artifact, the manifest, and whether to specialise for the measured shapes."""
    inputs: list[Tensor]
    outputs: list[Tensor]
    packages: list[str]
    settings: dict[str, Any] = field(default_factory=dict)
    """What the loader reads, beside the target's own keys."""
