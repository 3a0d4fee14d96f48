"""The name of one case of a target: `key=value` pairs with spaces between them."""

from enum import StrEnum
from functools import lru_cache


class CaseKind(StrEnum):
    """What a case is. The first key of its name tells."""

    WHOLE = ""
    EPOCH = "epoch"
    CHECK = "check"
    LINK = "from"
    """From one node of its group, `to` another."""
    POINT = "point"
    """Any other, such as a size of a sweep."""


def case_name(**values: object) -> str:
    return " ".join(f"{key}={_text(value)}" for key, value in values.items() if value is not None)


def parse_case(name: str) -> dict[str, str]:
    return {key: value for key, _, value in (pair.partition("=") for pair in name.split())}


@lru_cache(2**12)
def kind_of(name: str) -> CaseKind:
    first = next(iter(parse_case(name)), "")
    return CaseKind(first) if first in set(CaseKind) else CaseKind.POINT


def _text(value: object) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
