"""Estimate the size of a model's weights without loading it."""

import glob

from benchmill.models.catalog import FAMILIES, BuiltIn, built_in, sizes_of
from benchmill.models.decoders import shape_of
from benchmill.spec.model import ModelInstance, ModelSpec

_TYPICAL_MIB, _TYPICAL_HUB_MIB = 120, 500


def weights_mib(model: ModelInstance) -> float:
    spec = model.spec
    if model.generates and (shape := shape_of(model)):
        return 2 * shape.parameters / 2**20
    if entry := built_in(spec.family, spec.source):
        # The catalog has only upper bounds, and most image models are far below the default one.
        is_large = spec.family == "transformer" or entry.millions > BuiltIn.millions
        return 4 * entry.millions if is_large and not model.shallow else _TYPICAL_MIB
    return max(mib_on_disk(spec), 1) if spec.path else _TYPICAL_HUB_MIB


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


def mib_on_disk(spec: ModelSpec) -> int:
    """Return the size of a user's model files."""
    files = [file for path in spec.paths for file in (path, *path.glob("*"))]
    return sum(file.stat().st_size for file in files if file.is_file()) // 2**20
