"""The answer for a user's own set-up: a config with the winning settings, and a manifest."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from benchmill.config.document import Node
from benchmill.config.native import Native
from benchmill.config.printing import to_yaml
from benchmill.deploy.export.folder import staged
from benchmill.deploy.export.manifest import MANIFEST_FILE, Figure
from benchmill.deploy.tune.space import Space
from benchmill.deploy.tune.tuner import TuneResult
from benchmill.results.files import write_text
from benchmill.spec.target import Suite, Target
from benchmill.table.words import FLAG_MEANINGS

CONFIG_FILE = "config.yaml"
# The keys of a model that may name a file or a folder, relative to the config.
_PATH_KEYS = ("factory", "onnx", "pt2", "torchscript", "hf", "weights", "files", "tokenizer")


def answer_files(
    result: TuneResult, space: Space, suite: Suite, base: Path, tuning: Mapping[str, Any]
) -> dict[str, str]:
    """Return the text of each file. `base` is the folder of the user's config."""
    assert result.winner
    m, chosen = result.winner.measurement, space.answer(result.winner.target)
    figures = {
        name: Figure.model_validate(row.model_dump())
        for name, row in m.metrics.items()
        if m.value(name) is not None and name != "speedup"
    }
    if speedup := result.speedup:
        low, high = speedup[1].interval or (None, None)
        figures["speedup"] = Figure(value=speedup[1].value, unit="", ci_low=low, ci_high=high)
    manifest = {
        "format": 1,
        "model": m.row.model,
        "target": m.row.target,
        "settings": chosen.settings.applied(chosen.model),
        "changes": space.changes(result.winner.target),
        "device": {"name": m.row.device_name},
        "figures": {name: figure.model_dump() for name, figure in figures.items()},
        "baseline": speedup[0] if speedup else None,
        "paired": bool(speedup and speedup[1].paired),
        "flags": {flag: FLAG_MEANINGS.get(flag, "") for flag in m.flags},
        "tuning": tuning,
    }
    return space.rules.answer_files(chosen) | {
        CONFIG_FILE: _config(chosen, space, suite, base),
        MANIFEST_FILE: json.dumps(manifest, indent=1, ensure_ascii=False) + "\n",
    }


def write_folder(output: Path, files: Mapping[str, str]) -> None:
    with staged(output) as folder:
        for name, text in files.items():
            write_text(path := folder / name, text)
            if text.startswith("#!"):
                path.chmod((mode := path.stat().st_mode) | (mode & 0o444) >> 2)


def _config(chosen: Target, space: Space, suite: Suite, base: Path) -> str:
    assert chosen.model
    applies = chosen.settings.applicable(dict(chosen.settings), chosen.model)
    keys = {"task": chosen.settings.task, "model": chosen.model.name}
    keys |= {key: value for key, value in _not_default(chosen.settings).items() if key in applies}
    keys |= _not_default(chosen.effort) | _not_default(chosen.placement)
    models = {
        name: {key: _anchored(key, value, base) for key, value in entry.items()}
        for name, entry in (suite.config.get("models") or {}).items()
    }
    if changes := space.rules.answer_model(chosen):
        models[chosen.model.name] |= changes
    document = {"name": f"{suite.name}-tuned", **({"models": models} if models else {})}
    document["benchmarks"] = {"tuned": keys}
    return to_yaml(Native(Node.of(document, CONFIG_FILE), {}))


def _not_default(values: BaseModel) -> dict[str, Any]:
    """JSON mode would hide the secrets, which `to_yaml` turns into references."""
    return json.loads(json.dumps(values.model_dump(exclude_defaults=True), default=str))


def _anchored(key: str, value: Any, base: Path) -> Any:
    """Make a model's paths absolute, since the new config is in another folder."""
    if isinstance(value, list):
        return [_anchored(key, item, base) for item in value]
    if key.lower() not in _PATH_KEYS or not isinstance(value, str):
        return value
    file = value.rpartition(":")[0] if key.lower() == "factory" else value
    return str((base / value).absolute()) if (base / file).exists() else value
