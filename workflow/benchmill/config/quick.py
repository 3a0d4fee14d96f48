"""Write the config of a quick comparison of one model, for the machine at hand."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmill.config.document import ConfigError, Node
from benchmill.config.matrix import BENCHMARK_KEYS
from benchmill.config.model_argument import ModelArgument
from benchmill.config.models import ModelKeys
from benchmill.config.native import TOP_KEYS, Native
from benchmill.config.spelling import respelled, spelled
from benchmill.spec.hashing import slug
from benchmill.spec.target import Suite

BENCHMARK = "quick"
_REPEATS = 5


def sets_any(overrides: Mapping[str, Node], *keys: str) -> bool:
    """Tell whether the command line sets one of these keys of a benchmark."""
    defaults = overrides["defaults"].entries("defaults") if "defaults" in overrides else {}
    return any(spelled(key, keys) for key in (*overrides, *defaults))


def with_data(overrides: Mapping[str, Node], data: Path | None) -> dict[str, Node]:
    """Add the real inputs of `--data` to the overrides, as a default of each benchmark."""
    if data is None:
        return dict(overrides)
    if not data.exists():
        raise ConfigError(f"--data: there is no file or folder {data}")
    return with_defaults(overrides, {_data_key(data): data.absolute()})


def with_defaults(overrides: Mapping[str, Node], defaults: Mapping[str, Any]) -> dict[str, Node]:
    """Add defaults to the overrides, whose own values win."""
    given = Node(dict(overrides), "command line")
    return Node.of({"defaults": dict(defaults)}, "command line").merged(given).value


def require_data_used(suite: Suite, data: Path | None) -> None:
    """Refuse `--data` where a benchmark's own data would win over it, or nothing would read it."""
    if data is None:
        return
    settings = [dict(target.settings) for target in suite.selected]
    used = {each.get(key) for each in settings for key in ("data_dir", "data_file")} - {None}
    if others := sorted(map(str, used - {data.absolute()})):
        raise ConfigError(f"--data is {data}, but a benchmark has {others[0]}; keep one")
    if not used:
        raise ConfigError(f"--data is {data}, but no benchmark takes a `{_data_key(data)}`")


def _data_key(data: Path) -> str:
    return "data_dir" if data.is_dir() else "data_file"


def model_config(
    model: ModelArgument, keys: Mapping[str, Any], overrides: Mapping[str, Node]
) -> Native:
    """Return a config of one benchmark with these keys, and each override where it belongs."""
    given = respelled(overrides, [*TOP_KEYS, *BENCHMARK_KEYS, *ModelKeys.model_fields])
    of_benchmark = {k: given.pop(k) for k in [*given] if k in BENCHMARK_KEYS and k not in TOP_KEYS}
    of_model = {key: given.pop(key) for key in [*given] if key in ModelKeys.model_fields}
    ours = {key: value for key, value in keys.items() if not sets_any(given, key)}
    built_in = {"torchvision": model.name, "weights": "random"} if of_model else {}
    definition = (model.keys or built_in) | of_model
    document = {
        "name": slug(model.name),
        "interleave": True,
        **({"models": {model.name: definition}} if definition else {}),
        "benchmarks": {BENCHMARK: {"task": "inference", "model": model.name} | ours | of_benchmark},
    }
    return Native(Node.of(document, model.text), given)


def quick_matrix(suited: Mapping[str, list[str]], overrides: Mapping[str, Node]) -> dict[str, Any]:
    """Return the keys of the matrix. Nothing is excluded from what the user names."""
    precisions = list(dict.fromkeys(each for own in suited.values() for each in own))
    keys: dict[str, Any] = {"runtime": list(suited), "precision": precisions, "repeats": _REPEATS}
    if sets_any(overrides, "runtime", "precision"):
        return keys
    lacking = {name: [p for p in precisions if p not in own] for name, own in suited.items()}
    rules = [{"runtime": name, "precision": left} for name, left in lacking.items() if left]
    return keys | ({"exclude": rules} if rules else {})
