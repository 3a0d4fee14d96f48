"""Decide what each input of a model file holds, and check what `inputs` asks for. No torch."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from benchmill.models.signature import Input, Layout
from benchmill.spec.model import InputSpec, Number

_SAMPLE_RATE = 16_000
# A float input of at most this many numbers, and with no batch, is a setting such as a speed.
_MAX_SETTINGS = 4
_LENGTH = re.compile(r"(^|[^a-z])(len|lens|lengths?)($|[^a-z])|(len|lens|lengths?)$")
_RATE = re.compile(r"sr|sampl(e|ing)_?rate")


class InputRule(NamedTuple):
    values: InputSpec | Literal["normal", "positions"]
    guessed: bool = False


def rules_for(layout: Layout, given: Mapping[str, InputSpec]) -> dict[str, InputRule]:
    """Return the rule for each input, in the file's order."""
    return {
        item.name: InputRule(given[item.name])
        if item.name in given and sets_values(given[item.name])
        else _usual_rule(item, layout)
        for item in layout.inputs
    }


def sets_values(spec: InputSpec) -> bool:
    return spec.value is not None or spec.range is not None


def mask_field(name: str) -> str | None:
    """PyTorch's padding masks are true where a token is hidden. Others are true where it shows."""
    if "mask" not in name.lower():
        return None
    return "padding_mask" if "pad" in name.lower() else "attention_mask"


def names_length(name: str) -> bool:
    return bool(_LENGTH.search(name.lower()))


def guesses(layout: Layout, given: Mapping[str, InputSpec]) -> dict[str, Number]:
    """Return the value of each input that had to be guessed."""
    return {
        name: rule.values.value
        for name, rule in rules_for(layout, given).items()
        if rule.guessed and isinstance(rule.values, InputSpec)
        if isinstance(rule.values.value, int | float)
    }


def describe_guesses(guessed: Mapping[str, Number]) -> str:
    """Say what was guessed, in the form in which the config would set it."""
    entries = (f"{name}: {{value: {json.dumps(value)}}}" for name, value in guessed.items())
    return (
        f"benchmill guessed `inputs: {{{', '.join(entries)}}}`; give the model that key, with the "
        "values of real use"
    )


def misfit(spec: InputSpec, dtype: str, shape: Sequence[int], rows: int | None) -> str | None:
    """Return why an input of this type and shape cannot hold the values, if it cannot."""
    listed = spec.value if isinstance(spec.value, tuple) else (spec.value or 0,)
    if len(listed) not in (1, *shape[-1:]):
        return f"has the shape {list(shape)}, so it cannot take a list of {len(listed)} values"
    if dtype.startswith(("float", "complex")):
        return None
    numbers = spec.range or listed
    if any(number != int(number) for number in numbers):
        return f"holds {dtype}, so it takes whole numbers only"
    drawn = [numbers[0], numbers[1] - 1] if spec.range else numbers
    count = 2 if dtype == "bool" else 2 ** int(dtype.rpartition("int")[2])
    low = -count // 2 if dtype.startswith("int") else 0
    high = low + count - 1
    if not all(low <= number <= high for number in drawn):
        return f"holds {dtype}, which runs from {low} to {high}"
    if rows and not all(-rows <= number < rows for number in drawn):
        return f"indexes a table of {rows} rows, so its values must be under {rows}"
    return None


def _usual_rule(item: Input, layout: Layout) -> InputRule:
    name = item.name.lower()
    if mask := mask_field(name):
        return _guess(item, 0) if mask == "padding_mask" else InputRule(InputSpec(value=1))
    if item.is_float:
        return _guess(item, 1) if _is_setting(item, layout) else InputRule("normal")
    if "position" in name and item.axes:
        return InputRule("positions")
    if item.rows:
        return InputRule(InputSpec(range=(0, item.rows)))
    if item.dtype == "uint8" and len(item.axes) >= 3:  # Pixels.
        return InputRule(InputSpec(range=(0, 256)))
    if item.dtype == "bool":
        return _guess(item, 0)
    if _RATE.fullmatch(name):
        return _guess(item, _SAMPLE_RATE)
    is_length = names_length(name) and len(item.axes) <= 2
    return _guess(item, _full_length(item, layout) if is_length else 1)


def _guess(item: Input, value: int) -> InputRule:
    typed = bool(value) if item.dtype == "bool" else float(value) if item.is_float else value
    return InputRule(InputSpec(value=typed), guessed=True)


def _is_setting(item: Input, layout: Layout) -> bool:
    sizes = [axis for axis in item.axes if isinstance(axis, int)]
    small = len(sizes) == len(item.axes) <= 1 and math.prod(sizes) <= _MAX_SETTINGS
    return small and any(len(other.axes) > 1 for other in layout.inputs)


def _full_length(item: Input, layout: Layout) -> int:
    """Return the length of the sequence that an input of lengths most likely describes."""
    others = sorted(layout.inputs, key=lambda other: not item.name.startswith(other.name))
    for other in others:
        axes = [x for x in layout.axes[other.name] if not x.is_batch and (x.size or 0) > 1]
        if other is not item and axes:
            return next((axis for axis in axes if axis.name), axes[0]).size or 1
    return 1
