"""What a target is besides its task's settings: its model's definition, effort and placement."""

import json
from collections.abc import Mapping
from typing import Any

from benchmill.spec.hashing import digest
from benchmill.spec.model import ModelSpec
from benchmill.spec.secrets import hidden
from benchmill.spec.settings import Effort, Placement
from benchmill.spec.values import portable

PREFIX = "variant."
"""It starts the keys of effort and placement that tell apart targets with the same settings."""
COMMITS = ("commit", "tokenizer_commit")
"""They are looked up when a run starts, and so are in no name."""
# `files` only decides when to measure again. A server's address is like a device's name.
_NO_DEFINITION = ("name", "family", "path", "files", "endpoint", "reference")
DEFINITION_KEYS = {*ModelSpec.model_fields, "extra_body", "serve"} - set(_NO_DEFINITION)
_MAX_SHOWN = 80


def fingerprint(value: object) -> str:
    """Stand in for a value that is too long for a row, or is a secret or a path."""
    return f"#{digest(value, 6)}"


def definition_of(model: ModelSpec) -> dict[str, Any]:
    """Return what makes a model the one that it is, for a row's `params`."""
    values = {k: v for k, v in portable(model).items() if v and k not in _NO_DEFINITION}
    file = model.path.name if model.path else ""
    values["source"] = ":".join(filter(None, [model.family, file, model.source]))
    if model.weights == "random" and not model.random_weights:
        del values["weights"]
    if model.endpoint and model.endpoint.extra_body:
        values["extra_body"] = fingerprint(hidden(model.endpoint.extra_body))
    if model.endpoint and model.endpoint.command:
        values["serve"] = fingerprint(model.endpoint.command)
    return {key: fingerprint(value) if _is_long(value) else value for key, value in values.items()}


def _is_long(value: object) -> bool:
    return not isinstance(value, str) and len(json.dumps(value)) > _MAX_SHOWN


def shown_env(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` with a fingerprint in place of each possible secret and each path."""
    shown = {}
    for name, value in hidden(env).items():
        if value.startswith("<hidden "):  # The placeholder has the same digits.
            shown[name] = f"#{value[-7:-1]}"
        else:
            shown[name] = fingerprint(value) if "/" in value else value
    return shown


def named_by(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a target's `params` that its name hashes.

    A secret or a path in `env` is likely to differ between machines, so it counts only where it
    tells two targets apart. The rest of `env`, and `numa`, always count, and so not in a variant.
    """
    env = params.get("env", {})
    plain = {name: value for name, value in env.items() if not value.startswith("#")}
    unplain = {f"{PREFIX}env.{name}" for name in env.keys() - plain.keys()}
    left_out = (f"{PREFIX}numa", *COMMITS)
    hashed = {
        key: value
        for key, value in plain_numbers(params).items()
        if key in unplain or not (key in left_out or key.startswith(f"{PREFIX}env."))
    }
    return hashed | {"env": plain}


def plain_numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Write 99.0 as 99, so that the two hash alike."""
    return {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in values.items()}


def traits_of(effort: Effort, placement: Placement) -> dict[str, Any]:
    """Flatten a target's effort and placement into keys of `params`."""
    traits = dict(effort) | dict(placement)
    traits |= {f"env.{name}": value for name, value in shown_env(traits.pop("env")).items()}
    traits["ray_address"] = placement.ray_address and fingerprint(placement.ray_address)
    return {PREFIX + key: value for key, value in traits.items()}


def variants_of(traits: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keep of each target's traits those in which they differ."""
    keys = sorted({key for each in traits for key in each})
    keys = [key for key in keys if any(each.get(key) != traits[0].get(key) for each in traits)]
    return [{key: each.get(key) for key in keys} for each in traits]
