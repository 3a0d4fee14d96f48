"""Count the bytes of the tensors that are alive, while a step runs without its arithmetic."""

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, get_args
from unittest.mock import patch

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from benchmill.models.weightless import Weightless
from benchmill.results.memory import Part


@dataclass(eq=False)
class _Allocation:
    size: int = 0
    part: Part | None = "activations"
    """None for what would stay on the host."""


class Ledger(Weightless):
    """Torch's own trackers also count DTensor's fake tensors, which have the unsharded size."""

    def __init__(self) -> None:
        super().__init__()
        self._alive: dict[int, _Allocation] = {}
        self._changes: list[tuple[_Allocation, int]] = []
        self._start = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        """FSDP frees and restores its gathered weights by a resize, which is no operator."""
        resize = torch.UntypedStorage.resize_

        def resized(storage: torch.UntypedStorage, size: int) -> Any:
            result = resize(storage, size)
            self._note(storage, "communication")
            return result

        with patch.object(torch.UntypedStorage, "resize_", resized), self:
            yield

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = super().run(func, args, kwargs)
        if func is torch.ops.aten.mkldnn_rnn_layer.default and not result[-1].numel():
            result = (*result[:-1], self._lstm_workspace(args[0], result[0]))
        part: Part = "communication" if func.namespace == "c10d" else "activations"
        self.assign((args, kwargs, result), part)
        return result

    def assign(self, tensors: Any, part: Part | None) -> None:
        """Count the tensors in a tree as this part, unless they have a more specific one."""
        for storage in _storages(tensors):
            self._note(storage, part)

    def start(self) -> None:
        """Look for the peak from here on. Until now, the model was being built on the host."""
        self._start = len(self._changes)

    def peak(self) -> dict[Part, int]:
        alive, highest = Counter[Part](), Counter[Part]()
        for number, (allocation, change) in enumerate(self._changes, 1):
            if allocation.part:
                alive[allocation.part] += change
            if number >= self._start and alive.total() > highest.total():
                highest = alive.copy()
        return {part: highest[part] for part in get_args(Part)}

    def _note(self, storage: torch.UntypedStorage, part: Part | None) -> None:
        if (allocation := self._alive.get(key := id(storage))) is None:
            allocation = self._alive[key] = _Allocation()
            weakref.finalize(storage, lambda: self._resize(self._alive.pop(key), 0))
        allocation.part = min(allocation.part, part, key=_PRECEDENCE.index)
        self._resize(allocation, storage.nbytes())

    def _resize(self, allocation: _Allocation, size: int) -> None:
        if size != allocation.size:
            self._changes.append((allocation, size - allocation.size))
            allocation.size = size

    def _lstm_workspace(self, inputs: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        """Torch's shape rule leaves it empty. This is within 3% of what oneDNN keeps in fp32."""
        states = 9 * outputs.numel() + 6 * max(inputs.numel(), outputs.numel())
        size = [states * outputs.itemsize]
        return super().run(torch.ops.aten.empty.memory_format, [size], {"dtype": torch.uint8})


_PRECEDENCE = (None, *get_args(Part))


def _storages(tree: Any) -> Iterator[torch.UntypedStorage]:
    for tensor in (x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)):
        if is_traceable_wrapper_subclass(tensor):  # A DTensor, or a weight in fp8.
            yield from _storages([getattr(tensor, x) for x in tensor.__tensor_flatten__()[0]])
        elif tensor.is_sparse:
            yield from _storages([tensor._indices(), tensor._values()])
        elif tensor.device.type == "cpu" and tensor.layout == torch.strided:
            yield tensor.untyped_storage()
