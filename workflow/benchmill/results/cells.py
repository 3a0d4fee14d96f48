"""The cells of results.csv that hold more than one fact. Only this module knows their syntax."""

import re
from collections.abc import Iterable
from functools import lru_cache

# Each flag that was merged into another, which leads to the same action.
_MERGED_FLAGS = {
    "partial-int8": "partly-quantized",
    "partial-fp8": "partly-quantized",
    "unverified-int8": "unverified-precision",
    "unverified-fp8": "unverified-precision",
    "random-output": "weak-check",
}
_AGAINST = "against "


@lru_cache(2**16)
def items_of(cell: str) -> tuple[str, ...]:
    """Read a list of nodes, devices or flags, or a text that has an item for each GPU."""
    return tuple(cell.split(";")) if cell else ()


@lru_cache
def gpu_numbers_in(cell: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"cuda:([0-9]{1,3})", cell)))


def list_cell(items: Iterable[str]) -> str:
    return ";".join(items)


@lru_cache
def current_flags(cell: str) -> str:
    """Give the flags that an earlier release stored their present names."""
    return list_cell(dict.fromkeys(_MERGED_FLAGS.get(flag, flag) for flag in items_of(cell)))


def reasons_in(text: str) -> set[str]:
    """Read the metric `throttle_reasons`, of all its GPUs."""
    return {reason for item in items_of(text) if item for reason in item.split(" and ")}


def baseline_cell(target: str) -> str:
    """Return the `reason` of a `speedup` row."""
    return _AGAINST + target


def baseline_in(reason: str) -> str:
    return reason.removeprefix(_AGAINST) if reason.startswith(_AGAINST) else ""
