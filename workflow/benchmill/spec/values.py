"""The value types that settings are made of."""

import re
from pathlib import Path, PosixPath
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    WithJsonSchema,
)


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class FunctionPath(PosixPath):
    """A user's `file.py:function`. As a path, it is resolved and named like any other."""

    @property
    def file(self) -> Path:
        return Path(str(self).rpartition(":")[0])

    @property
    def function(self) -> str:
        return self.name.rpartition(":")[2]


def _as_function(path: Path) -> FunctionPath:
    file, _, function = path.name.rpartition(":")
    if not file or not function.isidentifier():
        raise ValueError("Input should be `file.py:function`")
    return FunctionPath(path)


def _refuse_bool(value: object) -> object:
    # pydantic would read `true` as 1.
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _number_as_text(value: object) -> object:
    return str(value) if type(value) in (int, float) else value


def _with_suffix(value: object) -> object:
    if not isinstance(value, str) or value.strip().isdecimal():
        return _refuse_bool(value)
    if not (match := re.fullmatch(r"(\d+) ?([KMG])(iB)?", value.strip(), re.IGNORECASE)):
        raise ValueError("Input should be a number of bytes, or one such as 64K, 256MiB or 8G")
    return int(match[1]) * 1024 ** ("KMG".index(match[2].upper()) + 1)


_BYTES = {"type": ["integer", "string"], "minimum": 1, "pattern": r"^\d+ ?([KMGkmg](iB)?)?$"}
_SCALAR = {"type": ["string", "number", "boolean"]}

Bytes = Annotated[int, Field(gt=0), BeforeValidator(_with_suffix), WithJsonSchema(_BYTES)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_refuse_bool)]
Index = Annotated[int, Field(ge=0), BeforeValidator(_refuse_bool)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_refuse_bool)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_refuse_bool)]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_refuse_bool)]
Text = Annotated[str, BeforeValidator(_number_as_text), WithJsonSchema(_SCALAR)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_number_as_text)]
Function = Annotated[
    FunctionPath,
    GetPydanticSchema(lambda _, handler: handler(Path)),
    AfterValidator(_as_function),
    WithJsonSchema({"type": "string", "pattern": r".:\w+$"}),
]

DeviceKind = Literal["cpu", "cuda"]
DeviceChoice = Literal["auto", "cpu", "cuda"]


class Gpu(Frozen):
    index: int
    name: str
    uuid: str
    capability: tuple[int, int] | None
    """None where the GPU is not NVIDIA's."""
    memory_mib: int
    pci_address: str
    serial: str = ""
    exclusive: bool = False
    """Its compute mode allows one process at a time."""


def asks_for_nothing(value: object, default: object) -> bool:
    """Tell whether a value is its key's default, or turns off what `auto` may turn on."""
    return value == default or (default == "auto" and value in (False, "contiguous"))


def portable(spec: Frozen) -> dict[str, Any]:
    """Return the values that are set, defaults included, with each path cut to its last part."""
    return _without_folders(spec.model_dump(exclude_none=True))


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(map(_without_folders, value))
    return value.name if isinstance(value, Path) else value
