"""The reference of config keys: python -m benchmill.config.reference > docs/keys.md"""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from benchmill.config.fields import descriptions, leaves
from benchmill.config.models import ModelKeys
from benchmill.config.native import TopLevel
from benchmill.config.pass_marks import Floor, PassMarks
from benchmill.spec.model import InputSpec, Preprocess
from benchmill.spec.registry import TASKS
from benchmill.spec.settings import Effort, Placement
from benchmill.spec.values import FunctionPath

_HEAD = """# Config keys

`python -m benchmill.config.reference` writes this page. [Configs](config.md) explains the format.
"""


def reference() -> str:
    general: dict[str, type[BaseModel]] = {
        "Top level": TopLevel,
        "`pass_marks`": PassMarks,
        "An item of `floors`": Floor,
        "A model under `models`": ModelKeys,
        "An input under a model's `inputs`": InputSpec,
        "A model's `preprocess`": Preprocess,
        "Effort, for any task": Effort,
        "Placement, for any task": Placement,
    }
    sections = [_section(title, _rows(model).values()) for title, model in general.items()]
    shared = _shared_rows(TASKS.usable.values())
    sections.append(_section("Shared keys", shared.values(), "Each task names those that it has."))
    for task, settings in TASKS.usable.items():
        rows = _rows(settings)
        own = [row for key, row in rows.items() if shared.get(key) != row]
        names = ", ".join(f"`{key}`" for key, row in rows.items() if shared.get(key) == row)
        sections.append(_section(f"`task: {task}`", own, f"[Shared keys](#shared-keys): {names}."))
        for key in settings.list_keys:
            (item,) = leaves(settings.model_fields[key].annotation)
            if isinstance(item, type) and issubclass(item, BaseModel):
                sections.append(_section(f"An item of `{key}`, in `{task}`", _rows(item).values()))
    return "\n".join([_HEAD, *sections])


def _shared_rows(tasks: Iterable[type[BaseModel]]) -> dict[str, str]:
    """Return the most common row of each key that several tasks inherit."""
    inherited = Counter(
        (key, row)
        for task in tasks
        for key, row in _rows(task).items()
        if key not in task.__annotations__
    )
    shared: dict[str, str] = {}
    for (key, row), count in inherited.most_common():
        if count > 1:
            shared.setdefault(key, row)
    return shared


def _section(title: str, rows: Iterable[str], intro: str = "") -> str:
    table = "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows])
    return "\n\n".join(filter(None, [f"## {title}", intro, table])) + "\n"


def _rows(model: type[BaseModel]) -> dict[str, str]:
    rows = {}
    for key, meaning in descriptions(model).items():
        field = model.model_fields[key]
        if key == "task" and not field.is_required():
            continue
        unset = field.is_required() or field.default_factory or field.default in (None, ())
        default = "" if unset else f"`{json.dumps(field.default)}`".replace('"', "")
        kinds = [kind for kind in leaves(field.annotation) if kind is not FunctionPath]
        if kinds and all(get_origin(kind) is Literal for kind in kinds):
            choices = ", ".join(f"`{choice}`" for kind in kinds for choice in get_args(kind))
            meaning += f" Values: {choices}."
        rows[key] = f"| `{key}` | {default} | {meaning.strip()} |"
    return rows


if __name__ == "__main__":
    print(reference(), end="")
