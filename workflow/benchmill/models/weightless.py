"""Run a model of any size without its memory or its arithmetic.

Fake tensors alone will not do: code cannot read their values, and transformers takes other paths
when it sees one. Here every tensor is an ordinary one, so `.item()`, masks, DDP and FSDP all work.
"""

import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._C._distributed_c10d import _create_work_from_future
from torch._guards import active_fake_mode
from torch._subclasses import fake_tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from benchmill.results.status import TargetError

# An operator really runs if none of its tensors has more elements. Code reads integers and
# booleans to choose its path, so those may be larger.
_SMALL_FLOATS, _SMALL_INTEGERS = 2**16, 2**24
# FSDP resizes what it got from `empty`, and only the allocator's own memory can be resized.
_MAX_RESIZABLE_BYTES = 2**32
# An operator whose shapes depend on values really runs too, and must not fill the host's memory.
_MAX_READ_BYTES = 2**31
_MAP_NORESERVE = 0x4000  # Linux's. Without it, no tensor could be larger than the host's memory.
_NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)


class _Blank(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    argument: int | None = None
    """For an output that is written in place, its position among the operator's tensors."""

    @classmethod
    def of(cls, tensor: torch.Tensor, argument: int | None = None) -> "_Blank":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, argument)

    @property
    def elements(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * step for size, step in steps)

    def zeros(self) -> torch.Tensor:
        """The kernel gives a mapping memory only where it is written."""
        if self.elements <= _SMALL_FLOATS:
            flat = torch.zeros(self.elements, dtype=self.dtype)
        else:
            pages = mmap.mmap(
                -1, self.elements * self.dtype.itemsize, mmap.MAP_PRIVATE | _MAP_NORESERVE
            )
            flat = torch.frombuffer(pages, dtype=self.dtype)
        empty = torch.empty(0, dtype=self.dtype)
        return empty.set_(flat.untyped_storage(), 0, self.shape, self.strides)


_Outputs = tuple[list[Any], pytree.TreeSpec]


class Weightless(TorchDispatchMode):
    """Skip each operator on large CPU tensors, and return zeros of the right shapes and types."""

    def __init__(self) -> None:
        super().__init__()
        self._fakes = fake_tensor.FakeTensorMode(allow_fallback_kernels=False)
        self._skipped: dict[tuple[Any, ...], _Outputs | None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if active_fake_mode():  # DTensor works out its shapes in this way.
            return func(*args, **(kwargs or {}))
        # A subclass comes back here with the plain tensors that it holds.
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        return self.run(func, args, kwargs or {})

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run or skip one operator on plain tensors."""
        if func.is_view and func._can_decompose():  # `to`, `reshape` and their like may copy.
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags or func.namespace == "profiler":
            return func(*args, **kwargs)
        leaves, layout = pytree.tree_flatten((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        if not all(map(_is_plain, tensors)):
            return func(*args, **kwargs)
        if func.namespace == "c10d":
            return _collective(func, args, kwargs, _are_small(tensors))
        described = (_Blank.of(x) if isinstance(x, torch.Tensor) else (type(x), x) for x in leaves)
        key = (func, *kwargs, *described)
        if key not in self._skipped:
            self._skipped[key] = self._outputs_if_skipped(func, leaves, layout)
        if (outputs := self._skipped[key]) is None:
            return func(*args, **kwargs)
        return pytree.tree_unflatten([_made(x, tensors) for x in outputs[0]], outputs[1])

    def _outputs_if_skipped(
        self, func: Any, leaves: list[Any], layout: pytree.TreeSpec
    ) -> _Outputs | None:
        with self._fakes:
            leaves = [_like(x) if isinstance(x, torch.Tensor) else x for x in leaves]
            args, kwargs = pytree.tree_unflatten(leaves, layout)
            try:
                results, result_layout = pytree.tree_flatten(func(*args, **kwargs))
            except _NEEDS_VALUES:
                size = max((x.nbytes for x in leaves if isinstance(x, torch.Tensor)), default=0)
                if size > _MAX_READ_BYTES:
                    raise TargetError(
                        f"{func} needs the values of a tensor of {size / 2**30:,.1f} GiB"
                    ) from None
                return None
        given, made = ([x for x in xs if isinstance(x, torch.Tensor)] for xs in (leaves, results))
        if not all(map(_is_plain, made)) or _are_small([*given, *made]):
            return None
        if "empty" in func.__name__ and made[0].nbytes <= _MAX_RESIZABLE_BYTES:
            return None
        storages = {id(x.untyped_storage()): number for number, x in enumerate(given)}
        written = [storages.get(id(x.untyped_storage())) for x in made]
        if not func._schema.is_mutable and any(number is not None for number in written):
            return None  # It is a view that its schema does not declare.
        blanks = map(_Blank.of, made, written)
        return [next(blanks) if isinstance(x, torch.Tensor) else x for x in results], result_layout


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.layout == torch.strided


def _are_small(tensors: Sequence[torch.Tensor]) -> bool:
    floats = any(x.is_floating_point() or x.is_complex() for x in tensors)
    return all(x.numel() <= (_SMALL_FLOATS if floats else _SMALL_INTEGERS) for x in tensors)


def _collective(func: Any, args: Sequence[Any], kwargs: dict[str, Any], small: bool) -> Any:
    """Stand in for a collective of the `fake` backend, which has no other ranks."""
    if func is torch.ops.c10d.allreduce_.default:  # DDP needs a result, and that backend has none.
        done: Any = torch.futures.Future()
        done.set_result(args[0])
        return args[0], _create_work_from_future(done).boxed()
    if not small:  # It is then left with nothing to copy.
        args = pytree.tree_map_only(torch.Tensor, lambda x: x.new_empty(0), args)
    return func(*args, **kwargs)


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


def _made(output: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if not isinstance(output, _Blank):
        return output
    if output.argument is None:
        return output.zeros()
    written = tensors[output.argument]
    return written if written.shape == output.shape else written.resize_(output.shape)
