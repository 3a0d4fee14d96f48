"""The JSON Schema of our own format: benchmill schema > configs/benchmill.schema.json"""

import json
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from benchmill.config.fields import descriptions
from benchmill.config.models import ModelKeys
from benchmill.config.native import TopLevel
from benchmill.models.catalog import BUILT_IN
from benchmill.models.decoders import DECODERS
from benchmill.spec.registry import TASKS
from benchmill.spec.settings import Effort, Placement
from benchmill.spec.task import Task

Schema = dict[str, Any]

# pydantic leaves these under their Python names where they follow a validator.
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


def schema_text() -> str:
    """One line for each key, so that a change reads as a short diff."""
    return _lines(_ConfigSchema().schema(), "") + "\n"


def _lines(value: Any, indent: str) -> str:
    nested = isinstance(value, dict) and ("description" not in value or "properties" in value)
    if not nested or len(json.dumps(value)) < 100:
        return json.dumps(value)
    items = (f"{indent} {json.dumps(k)}: {_lines(v, indent + ' ')}" for k, v in value.items())
    return "{\n" + ",\n".join(items) + f"\n{indent}}}"


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _one_or_more(item: Schema) -> Schema:
    own = {key: value for key, value in item.items() if key not in ("description", "default")}
    notes = {key: value for key, value in item.items() if key not in own}
    return notes | {"anyOf": [own, {"type": "array", "items": own, "minItems": 1}]}


def _closed(properties: Schema) -> Schema:
    # Editors that do not apply a merge key see it as a key.
    return {"type": "object", "properties": properties | {"<<": {}}, "additionalProperties": False}


class _Described(GenerateJsonSchema):
    def model_schema(self, schema: Any) -> Schema:
        found = super().model_schema(schema)
        for key, text in descriptions(schema["cls"]).items():
            found["properties"][key] |= {"description": text} if text else {}
        return found


class _ConfigSchema:
    def __init__(self) -> None:
        self._definitions: Schema = {
            "model-name": {"anyOf": [{"enum": [*BUILT_IN, *DECODERS]}, {"type": "string"}]}
        }

    def schema(self) -> Schema:
        shared = self._properties(Effort) | self._properties(Placement)
        shared["exclude"] = {
            "description": "Drop each target that matches all the keys of one item.",
            **_one_or_more({"type": "object"}),
        }
        tasks = {task: self._axes(settings) for task, settings in TASKS.usable.items()}
        anywhere: dict[str, list[Schema]] = {}
        for task, axes in tasks.items():
            self._definitions[task] = _closed(axes | {key: {} for key in shared})
            for key in axes:
                anywhere.setdefault(key, []).append(_ref(f"{task}/properties/{key}"))
        keys = {key: {"anyOf": choices} for key, choices in anywhere.items()}
        # Without its own `task`, a benchmark has that of `defaults`, and any task's key may fit.
        self._definitions["keys"] = _closed(keys | shared)
        by_task = [
            {
                "if": {"properties": {"task": {"const": task}}, "required": ["task"]},
                "then": _ref(task),
            }
            for task in tasks
        ]
        self._definitions["benchmark"] = {"allOf": [_ref("keys"), *by_task]}
        sections = {
            "defaults": {
                "description": "Given to every benchmark whose task has the key.",
                "allOf": [_ref("keys")],
            },
            "models": {
                "type": "object",
                "additionalProperties": _closed(self._properties(ModelKeys)),
            },
            "benchmarks": {
                "type": "object",
                "minProperties": 1,
                "additionalProperties": _one_or_more(_ref("benchmark")),
            },
        }
        return {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "title": "benchmill config",
            **_closed(self._properties(TopLevel) | sections),
            "patternProperties": {"^x-": {}},
            "required": ["benchmarks"],
            "definitions": self._definitions,
        }

    def _axes(self, settings: type[Task]) -> Schema:
        axes = self._properties(settings)
        if "model" in axes:
            axes["model"] = {"description": axes["model"]["description"], **_ref("model-name")}
        single = ("task", *settings.list_keys)
        return {k: v if k in single else _one_or_more(v) for k, v in axes.items()}

    def _properties(self, model: type[BaseModel]) -> Schema:
        place = "#/definitions/{model}"
        found = _loosened(model.model_json_schema(ref_template=place, schema_generator=_Described))
        self._definitions |= found.get("$defs", {})
        properties: Schema = found["properties"]
        return properties


def _loosened(value: Any) -> Any:
    """Drop pydantic's titles, and allow one value where the reader takes it for a list of one."""
    if isinstance(value, list):
        return list(map(_loosened, value))
    if not isinstance(value, dict):
        return value
    found = {
        _BOUNDS.get(key, key): _loosened(item) for key, item in value.items() if key != "title"
    }
    if isinstance(text := found.get("description"), str):
        found["description"] = " ".join(text.split())
    if found.get("type") == "array" and found.get("minItems", 1) <= 1:
        notes = {key: found.pop(key) for key in ("description", "default") if key in found}
        return notes | {"anyOf": [found, found["items"]]}
    return found
