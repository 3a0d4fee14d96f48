"""The precisions and the keys of generation in this process. Needs no torch."""

from collections.abc import Mapping
from typing import Any

from benchmill.runtimes.registry import BASELINE, RUNTIMES
from benchmill.spec.model import ModelSpec

QUANTIZED = ("int8", "int4")
# Relative L2 error of the logits. The docs have the measurements behind these.
LIMITS = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.1, "int8": 0.25, "int4": 0.7}
OPTIONAL_KEYS = {"compile", "recipe", "block_size"}


def keys_in_use(given: Mapping[str, Any], model: ModelSpec) -> set[str]:
    """Return which of `OPTIONAL_KEYS`, and of a server's keys, affect a target."""
    runtime = RUNTIMES.get(given.get("runtime", BASELINE))
    used = set(runtime.keys if runtime else ())
    if not model.random_weights:
        used |= {"data_file", "scored_half", *(["text_column"] if "data_file" in given else [])}
    if runtime and runtime.builds_generator and given.get("precision") in QUANTIZED:
        used |= {"block_size", *(["recipe"] if given["precision"] == "int4" else [])}
    return used
