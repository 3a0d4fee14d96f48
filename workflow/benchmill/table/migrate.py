"""Complete the `params` of rows that version 0.1.0 stored. Their names and values stay.

That version left out each key that had its default, and all of a model's definition.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from benchmill.models.catalog import BUILT_IN, FAMILIES
from benchmill.models.decoders import DECODERS
from benchmill.results.rows import PLAN_COLUMNS, Row
from benchmill.results.run import RunInfo
from benchmill.spec.endpoint import Endpoint
from benchmill.spec.hashing import digest, slug
from benchmill.spec.jobs import JOB_FILE
from benchmill.spec.model import ModelSpec
from benchmill.spec.registry import task_named
from benchmill.spec.settings import Effort, Placement
from benchmill.spec.variants import PREFIX, definition_of, traits_of, variants_of
from benchmill.table.measurements import group_by

Json = dict[str, Any]

# Its hashes had 8 digits, and it numbered the targets that differed only in effort or placement.
_FORMER_NAME = re.compile(r"(.+-[0-9a-f]{8})(-[0-9]{1,5})?")


def former_name(target: str) -> str | None:
    """For a target of version 0.1.0, return its name without the number."""
    return match[1] if (match := _FORMER_NAME.fullmatch(target)) else None


@cache
def former_defaults(task: str) -> Json:
    """Return the keys that a task had. Those of a plugin are taken to be unchanged."""
    table = yaml.safe_load(Path(__file__).with_name("former_defaults.yaml").read_bytes())
    fields = task_named(task).model_fields
    plugin = {key: field.default for key, field in fields.items() if not field.is_required()}
    return table["all"] | table.get(task, plugin)


def migrate(rows: Sequence[Row], run: RunInfo | None, folder: Path) -> None:
    """Rewrite the rows' `params` in place. `folder` is where `run`'s paths start."""
    names = {name: former_name(name) for name in {row.target for row in rows}}
    targets = group_by((row for row in rows if names[row.target]), lambda row: row.target)
    for alike in group_by(targets, names.get).values():
        saved = [_saved_target(name, run, folder) for name in alike]
        for name, job, variant in zip(alike, saved, _variants(saved), strict=True):
            model, definition = _model_of(targets[name][0], job, run)
            for own in group_by(targets[name], lambda row: row.params).values():
                params = variant | definition | _settings(own[0], model)
                text = json.dumps(params, sort_keys=True, ensure_ascii=False)
                for row in own:
                    row.params = text


def _saved_target(name: str, run: RunInfo | None, folder: Path) -> Json:
    """Read a target from its job's file, if that is still there."""
    with suppress(OSError, ValueError, KeyError):
        if run:
            return json.loads((folder / run.targets[name].folder / JOB_FILE).read_bytes())["target"]
    return {}


def _variants(saved: Sequence[Json]) -> list[Json]:
    """The first release did not write in the rows how its numbered targets differed."""
    with suppress(KeyError, ValidationError):
        return variants_of(
            [traits_of(Effort(**each["effort"]), Placement(**each["placement"])) for each in saved]
        )
    return [{} for _ in saved]


def _model_of(row: Row, job: Json, run: RunInfo | None) -> tuple[ModelSpec | None, Json]:
    """Return a row's model, or one of its family, and what is certain of its definition."""
    name = row.model
    with suppress(KeyError, ValidationError):
        model = ModelSpec.model_validate(job["model"])
        return model, definition_of(model)
    if row.runtime == "endpoint":
        return ModelSpec(name=name, family="endpoint", source="", endpoint=Endpoint(url="")), {}
    models = (run.config.get("models") or {}) if run else {}
    if entry := models.get(name):
        from benchmill.config.spelling import spelled  # Its package imports SciPy.

        keys = {spelled(key, [*FAMILIES, "weights"]): value for key, value in entry.items()}
        family = next((family for family in FAMILIES if keys.get(family)), "factory")
        given = str(keys.get("weights") or "random")
        weights = spelled(given, ("random", "pretrained")) or Path(given).name
        own = weights == "random" and (family == "factory" or FAMILIES[family].one_file)
        return ModelSpec(name=name, family=family, source=""), {} if own else {"weights": weights}
    if name in BUILT_IN or name in DECODERS:
        family = BUILT_IN[name].family if name in BUILT_IN else "decoder"
        model = ModelSpec(name=name, family=family, source=name)
        if run and run.config:
            return model, definition_of(model)
        if _is_named_as_built_in(row):
            return model, {"weights": "random"}
    return None, {}


def _is_named_as_built_in(row: Row) -> bool:
    """Tell from its hash that no config gave a built-in name to a model with other weights."""
    defaults, definition = former_defaults(row.task), {"name": row.model, "source": row.model}
    for ranks in ({}, {"ranks": "all"}):
        values = _stored_values(row) | ranks
        keys = {key: value for key, value in values.items() if value != defaults.get(key)}
        hashed = [row.task, keys, definition]
        of_model = hashed + [row.benchmark] * (slug(row.benchmark) != row.benchmark)
        of_generation = [*hashed, {}, row.benchmark]
        if str(former_name(row.target))[-8:] in (digest(of_model, 8), digest(of_generation, 8)):
            return True
    return False


def _stored_values(row: Row) -> Json:
    """Return the settings that a row holds, in `params` or in columns of their own."""
    values = {k: v for k, v in json.loads(row.params).items() if not k.startswith(PREFIX)}
    columns = {key: getattr(row, key) for key in PLAN_COLUMNS}
    columns["ranks"] = (row.ranks or 1) // values.get("nodes", 1)
    keys = {"model", *former_defaults(row.task)} - {"task"}
    return {key: value for key, value in columns.items() if value and key in keys} | values


def _settings(row: Row, model: ModelSpec | None) -> Json:
    """Add the defaults that applied. Where the model is unknown, those that apply to any."""
    stored, defaults = json.loads(row.params), former_defaults(row.task)
    try:
        settings = task_named(row.task).model_validate(defaults | _stored_values(row))
    except (ValidationError, TypeError, ZeroDivisionError):  # Its plugin is gone, or it was edited.
        return stored
    models = [model]
    if row.model and model is None:
        models = [ModelSpec(name=row.model, family=x, source="") for x in ("hf", "factory")]
    first, *others = map(settings.applied, models)
    applied = {k: v for k, v in first.items() if k in stored or all(k in x for x in others)}
    known = (defaults.keys() | stored.keys()) - set(PLAN_COLUMNS)
    stored.pop("tf32_optional", None)  # The column `precision` says what became of it.
    return stored | {key: value for key, value in applied.items() if key in known}
