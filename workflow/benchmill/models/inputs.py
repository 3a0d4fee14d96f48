"""Draw a model's inputs by name, and give every model one flat list of named tensors."""

import dataclasses
import inspect
from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from benchmill.models.input_rules import InputRule, misfit, rules_for, sets_values
from benchmill.models.model_files import layout_of
from benchmill.models.tensors import Tensors, distinct
from benchmill.results.status import TargetError
from benchmill.spec.model import InputSpec, ModelSpec

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""The arguments of a call, by position and by name."""


class Named(torch.nn.Module):
    """A module of ours that takes tensors by position, and knows the model's names for them."""

    input_names: tuple[str, ...]


class Unflattened(Named):
    """Calls a model whose arguments are nested, passed by name, or not all tensors."""

    def __init__(
        self, model: torch.nn.Module, example: Arguments, names: Sequence[str] | None = None
    ) -> None:
        super().__init__()
        self.model = model
        _register_dataclasses(example)
        pairs, self._structure = pytree.tree_flatten_with_path(example)
        self._slots = [i for i, (_, leaf) in enumerate(pairs) if isinstance(leaf, torch.Tensor)]
        self._constants = [None if i in self._slots else leaf for i, (_, leaf) in enumerate(pairs)]
        places = [_place(model, pairs[slot][0]) for slot in self._slots]
        self.input_names = tuple(names or _short_names(places))

    def forward(self, *inputs: torch.Tensor) -> Any:
        leaves = list(self._constants)
        for slot, tensor in zip(self._slots, inputs, strict=True):
            leaves[slot] = tensor
        positional, named = pytree.tree_unflatten(leaves, self._structure)
        return self.model(*positional, **named)


def tensors_of(arguments: Arguments) -> Tensors:
    """Return the tensors of a call, in the order in which `Unflattened` takes them."""
    _register_dataclasses(arguments)
    leaves = pytree.tree_leaves(arguments)
    for leaf in leaves:
        if not isinstance(leaf, torch.Tensor | int | float | str | None):
            raise TargetError(
                f"an input is of the type {type(leaf).__name__}; inputs may be tensors, numbers "
                "and text, in any nesting of tuples, lists, dicts and dataclasses"
            )
    return tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))


def input_names(module: torch.nn.Module, count: int) -> list[str]:
    """Return the model's own name for each of the `count` tensors that it is called with."""
    if isinstance(module, Named):
        return list(module.input_names)
    names = parameter_names(module)
    return distinct([names[i] if i < len(names) else f"input_{i}" for i in range(count)])


def parameter_names(module: torch.nn.Module) -> list[str]:
    """Return the names of the arguments that `forward` takes by position."""
    if schema := getattr(module.forward, "schema", None):  # TorchScript.
        return [argument.name for argument in schema.arguments[1:]]
    parameters = inspect.signature(module.forward).parameters.values()
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def draw_for_file(spec: ModelSpec, batch: int) -> Tensors:
    """Draw a batch for a model that is one file."""
    layout = layout_of(spec)
    rules = rules_for(layout, spec.inputs)
    return tuple(
        _draw(rules[item.name], layout.shape(item.name, batch), getattr(torch, item.dtype))
        for item in layout.inputs
    )


def with_given_values(spec: ModelSpec, names: Sequence[str], drawn: Tensors) -> Tensors:
    """Replace the inputs that the model's `inputs` gives a value or a range."""
    tensors = dict(zip(names, drawn, strict=True))
    for name, given in spec.inputs.items():
        if name not in tensors:
            raise TargetError(
                f"`inputs` names {name!r}, but the inputs of {spec.name} are {', '.join(names)}"
            )
        shape, dtype = tensors[name].shape, tensors[name].dtype
        if problem := misfit(given, str(dtype).removeprefix("torch."), shape, None):
            raise TargetError(f"`inputs`: the input {name!r} of {spec.name} {problem}")
        if sets_values(given):
            tensors[name] = _draw(InputRule(given), shape, dtype)
    return tuple(tensors.values())


def _draw(rule: InputRule, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    match rule.values:
        case "normal":
            return torch.randn(shape, dtype=dtype)
        case "positions":
            return torch.arange(shape[-1], dtype=dtype).expand(shape).contiguous()
        case InputSpec(range=(low, high)) if dtype.is_floating_point:
            return torch.empty(shape, dtype=dtype).uniform_(low, high)
        case InputSpec(range=(low, high)):
            return torch.randint(int(low), int(high), tuple(shape)).to(dtype)
    assert isinstance(rule.values, InputSpec)
    return torch.tensor(rule.values.value, dtype=dtype).squeeze().expand(shape).contiguous()


def _register_dataclasses(value: Any) -> None:
    for leaf in pytree.tree_leaves(value):
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            pytree.register_dataclass(type(leaf))
            _register_dataclasses(leaf)


def _place(model: torch.nn.Module, path: Sequence[Any]) -> list[str | int]:
    """Return the argument's name, and then the keys and positions inside it."""
    first, *rest = (
        getattr(step, {"SequenceKey": "idx", "MappingKey": "key"}.get(type(step).__name__, "name"))
        for step in path[1:]
    )
    if isinstance(first, int):
        first = dict(enumerate(parameter_names(model))).get(first, f"input_{first}")
    return [first, *rest]


def _short_names(places: Sequence[Sequence[str | int]]) -> list[str]:
    """A tensor in a dict is known by its key alone, unless another has that key too."""
    whole = ["_".join(map(str, place)) for place in places]
    last = [place[-1] for place in places]
    pairs = zip(last, whole, strict=True)
    return distinct([x if isinstance(x, str) and last.count(x) == 1 else y for x, y in pairs])


def as_arguments(model: torch.nn.Module, inputs: Any) -> Arguments:
    """Read a factory's inputs. A dict holds keyword arguments, unless `forward` takes it whole."""
    if isinstance(inputs, Mapping):
        names = parameter_names(model)
        whole = len(names) == 1 and names[0] not in inputs
        return ((dict(inputs),), {}) if whole else ((), dict(inputs))
    items = inputs if isinstance(inputs, tuple | list) else [inputs]
    return tuple(dict(x) if isinstance(x, UserDict) else x for x in items), {}
