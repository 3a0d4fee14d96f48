"""Check nodes against pydantic fields, with errors that point at the line."""

import ast
import inspect
import os
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from benchmill.config.document import Node
from benchmill.config.spelling import choice, known_entries, spelled
from benchmill.spec.secrets import REFERENCE, SECRET_KEYS
from benchmill.spec.values import FunctionPath

Model = TypeVar("Model", bound=BaseModel)

_SCIENTIFIC = re.compile(r"\d+(\.\d*)?[eE]\+?\d{1,2}")
# What a value should be, by the first word of pydantic's error type.
_WANTED = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "string": "some text",
    "dict": "a mapping",
    "model": "a mapping",
    "path": "a path",
    "tuple": "a list",
}


def validate(model: type[Model], entries: Mapping[str, Node], what: str) -> Model:
    entries = known_entries(entries, model.model_fields, what)
    return model(**{key: value_of(model, key, node) for key, node in entries.items()})


def value_of(model: type[BaseModel], key: str, node: Node) -> Any:
    annotation = model.model_fields[key].annotation
    kinds, nested = _kinds(model, key)
    if key in SECRET_KEYS:
        node = _with_variables(node)
    if nested and _is_tuple(annotation) and node.value is not None:
        if not node.each():
            raise node.error(f"{key} is an empty list")
        return tuple(record_of(nested[0], key, item) for item in node.each())
    if nested and isinstance(node.value, dict):
        return validate(nested[0], node.value, key)
    if {str, Path} & set(kinds) and not {int, float, bool} & set(kinds):
        node = node.as_typed()
    value = _normalised(key, node, kinds)
    if value is not None and not isinstance(value, list) and _is_tuple(annotation):
        value = [value]
    try:
        return _adapter(model, key).validate_python(value)
    except ValidationError as error:
        raise node.error(_explain(key, node.plain(), error)) from None


def _with_variables(node: Node) -> Node:
    """Replace each value that is `${NAME}` with that environment variable's."""
    if isinstance(node.value, dict):
        return replace(node, value={key: _with_variables(x) for key, x in node.value.items()})
    if isinstance(node.value, list):
        return replace(node, value=list(map(_with_variables, node.value)))
    if not (isinstance(node.value, str) and (reference := REFERENCE.fullmatch(node.value))):
        return node
    if reference[1] not in os.environ:
        raise node.error(f"set the environment variable {reference[1]}, which {node.value} reads")
    return Node(os.environ[reference[1]], node.where)


@cache
def _kinds(model: type[BaseModel], key: str) -> tuple[list[Any], list[type[BaseModel]]]:
    kinds = list(leaves(model.model_fields[key].annotation))
    return kinds, [leaf for leaf in kinds if isinstance(leaf, type) and issubclass(leaf, BaseModel)]


def _normalised(key: str, node: Node, kinds: list[Any]) -> Any:
    """Return the value, with other spellings of a choice or a number normalised."""
    if isinstance(node.value, list):
        return [_normalised(key, item, kinds) for item in node.value]
    if not isinstance(node.value, str):
        return node.plain()
    text = node.value.strip()
    choices = [c for leaf in kinds if get_origin(leaf) is Literal for c in get_args(leaf)]
    if choices and not {":", "."} & set(text):  # It is a misspelt choice, and no function.
        kinds = [leaf for leaf in kinds if leaf is not FunctionPath]
    if all(get_origin(leaf) is Literal for leaf in kinds):
        return choice(node, choices, key)
    if int in kinds and _SCIENTIFIC.fullmatch(text):
        return float(text)
    return spelled(text, choices) or text


def record_of(model: type[Model], key: str, node: Node) -> Model:
    what = f"each item of {key}"
    entries = known_entries(node.entries(what), model.model_fields, what)
    needed = [name for name, field in model.model_fields.items() if field.is_required()]
    if not entries.keys() >= set(needed):
        raise node.error(f"{what} needs {', '.join(needed)}")
    return validate(model, entries, what)


@cache
def _adapter(model: type[BaseModel], key: str) -> TypeAdapter[Any]:
    field = model.model_fields[key]
    kind: Any = (
        Annotated[(field.annotation, *field.metadata)] if field.metadata else field.annotation
    )
    bare_model = isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
    return TypeAdapter(kind, config=None if bare_model else ConfigDict(allow_inf_nan=False))


def leaves(annotation: Any) -> Iterator[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        yield from leaves(arguments[0])
    elif origin in (Union, UnionType, tuple, dict):
        for argument in arguments[-1:] if origin is dict else arguments:
            yield from leaves(argument)
    elif annotation not in (type(None), ...):
        yield annotation


def descriptions(model: type[BaseModel]) -> dict[str, str]:
    """Return each key's help text. pydantic would parse them all whenever a command starts."""
    texts = {}
    for key, field in model.model_fields.items():
        owner = next(kind for kind in model.__mro__ if key in inspect.get_annotations(kind))
        texts[key] = " ".join((field.description or _docstrings(owner).get(key, "")).split())
    return texts


@cache
def _docstrings(kind: type) -> dict[str, str]:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    except (OSError, TypeError):  # A plugin may make its class with `create_model`.
        return {}
    texts = {}
    for pair in pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(target=ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                texts[key] = text
    return texts


def takes_list(model: type[BaseModel], key: str) -> bool:
    return _is_tuple(model.model_fields[key].annotation)


def _is_tuple(annotation: Any) -> bool:
    """Return whether the type is always a list, and never a single value."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _is_tuple(arguments[0])
    if origin in (Union, UnionType):
        return all(_is_tuple(argument) for argument in arguments if argument is not type(None))
    return origin is tuple


def _explain(key: str, value: object, error: ValidationError) -> str:
    """Say what the value should be. Of a list, only the first wrong item is described."""
    problems = error.errors()
    if in_items := [each for each in problems if any(type(step) is int for step in each["loc"])]:
        problems, key, value = in_items[:1], f"each item of {key}", in_items[0]["input"]
    wanted = dict.fromkeys(
        _WANTED.get(each["type"].partition("_")[0]) or each["msg"].rpartition("should be ")[2]
        for each in problems
    )
    if key.removeprefix("each item of ") in SECRET_KEYS:
        places = [str(each["loc"][0]).partition("=")[0] for each in problems if each["loc"]]
        subject = f"{places[0]} in {key}" if places else key
        return f"{subject} should be {' or '.join(wanted)}, as in {key}: {{NAME: value}}"
    shown = "empty" if value is None else repr(value)
    single = ": it takes one value, not a list" if isinstance(value, list) else ""
    return f"{key} should be {' or '.join(wanted)}, but is {shown}{single}"
