"""Estimate the size of a model's weights without loading it."""

from benchmill.models.catalog import BuiltIn, built_in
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


def mib_on_disk(spec: ModelSpec) -> int:
    """Return the size of a user's model files."""
    files = [file for path in spec.paths for file in (path, *path.glob("*"))]
    return sum(file.stat().st_size for file in files if file.is_file()) // 2**20
