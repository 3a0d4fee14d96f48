"""Read a Hugging Face config, and say if `hf` cannot run its model. Needs no transformers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmill.results.status import TargetError

USE_A_FACTORY = "give it as a `factory` that returns the model and its inputs"


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise TargetError(f"{file} is not a JSON object: {error}") from None


def shards_of(weights: Path) -> list[Path]:
    """Return the files that a sharded checkpoint's index lists. Any other file has none."""
    if weights.suffix.lower() != ".json":
        return []
    names = read_json(weights).get("weight_map")
    if not (isinstance(names, dict) and names):
        raise TargetError(f"{weights} has no `weight_map`, so it is no checkpoint's index")
    shards = [weights.parent / name for name in sorted(set(map(str, names.values())))]
    for shard in shards:
        if not shard.is_file():
            raise TargetError(f"{weights} lists {shard.name}, which is missing")
    return shards


def config_problem(config: Mapping[str, Any]) -> str | None:
    """Return why the model cannot run, as the rest of a sentence that starts with its name."""
    if config.get("quantization_config"):
        return "is quantized already; give its fp32 form, and `precision` makes the others"
    if problem := kernel_problem(config):
        return problem
    has_head = any("For" in name for name in config.get("architectures") or ())
    mixed = config.get("audio_config") or (has_head and config.get("vision_config"))
    if config.get("text_config") and mixed:
        return f"mixes text with images or sound in a way that `hf` cannot draw; {USE_A_FACTORY}"
    return None


def kernel_problem(config: Mapping[str, Any]) -> str | None:
    """Refuse a kernel from the hub, which transformers would download and import."""
    for key, value in config.items():
        if "_implementation" in str(key) and "/" in str(value):
            return f"asks for the code of {value} from the hub; remove {key} from its config.json"
        if isinstance(value, Mapping) and (problem := kernel_problem(value)):
            return problem
    return None
