"""Estimate the memory that a model takes, without loading it."""

import glob

from benchmill.models.catalog import FAMILIES, BuiltIn, built_in, sizes_of
from benchmill.models.decoders import shape_of
from benchmill.spec.model import ModelInstance, ModelSpec
from benchmill.spec.values import DeviceKind

_TYPICAL_MIB, _TYPICAL_HUB_MIB = 120, 500
# The host memory of a worker with its imports, and with CUDA's libraries too.
_PROCESS_MIB = {"cpu": 500, "cuda": 3000}
# A loaded model holds its weights, a runtime's packed copy or the gradients, and activations.
_LOADED_COPIES = 3
# The peak of an export or a quantization: the imports, and this many copies of the weights.
_BUILD_MIB, BUILD_COPIES = 1500, {"export": 3, "quantize": 10}


def process_mib(model: ModelInstance | None, device: DeviceKind) -> float:
    """Estimate the peak host memory of a process that measures on this device."""
    return _PROCESS_MIB[device] + (_LOADED_COPIES * weights_mib(model) if model else 0)


def build_mib(model: ModelInstance, kind: str) -> int:
    """Estimate the peak memory of an export or a quantization, erring on the large side."""
    spec = model.spec
    if entry := built_in(spec.family, spec.source):
        weights = (min(entry.millions, 150) if model.shallow else entry.millions) * 4
    else:
        least = 0 if FAMILIES[spec.family].one_file else 2 * _TYPICAL_HUB_MIB
        weights = max(_mib_on_disk(spec), least)
    return _BUILD_MIB + BUILD_COPIES[kind] * weights


def weights_mib(model: ModelInstance) -> float:
    spec = model.spec
    if model.generates and (shape := shape_of(model)):
        return 2 * shape.parameters / 2**20
    if entry := built_in(spec.family, spec.source):
        # The catalog has only upper bounds, and most image models are far below the default one.
        is_large = spec.family == "transformer" or entry.millions > BuiltIn.millions
        return 4 * entry.millions if is_large and not model.shallow else _TYPICAL_MIB
    return max(_mib_on_disk(spec), 1) if spec.path else _TYPICAL_HUB_MIB


def least_weights_mib(model: ModelInstance) -> float:
    """Return a size that the weights are known to reach in fp32, which may be 0."""
    spec = model.spec
    if spec.family == "transformer":
        sizes = sizes_of(model)
        width = sizes["hidden_size"]
        layer = 4 * width**2 + 2 * width * sizes.get("intermediate_size", 4 * width)
        return 4 * sizes["layers"] * layer / 2**20
    if entry := built_in(spec.family, spec.source):
        return 4e6 * entry.millions / 2**20 if entry.millions > BuiltIn.millions else 0
    if not spec.path or spec.family == "factory":
        return 0
    # A folder may hold the same weights in several formats.
    files = [spec.path] if FAMILIES[spec.family].one_file else spec.path.glob("model*.safetensors")
    external = spec.path.parent.glob(f"{glob.escape(spec.path.name)}[._]data")
    return sum(file.stat().st_size for file in (*files, *external)) / 2**20


def _mib_on_disk(spec: ModelSpec) -> int:
    """Return the size of a user's model files."""
    files = [file for path in spec.paths for file in (path, *path.glob("*"))]
    return sum(file.stat().st_size for file in files if file.is_file()) // 2**20
