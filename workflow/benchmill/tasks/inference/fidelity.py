"""How far outputs are from the fp32 reference, and how far they may be."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from benchmill.models.padding import Masks, masked
from benchmill.models.tensors import Tensors
from benchmill.results.status import Invalid
from benchmill.tasks.inference.parts import Part, find_parts, varying_axes
from benchmill.tasks.inference.spec import LIMITS


class Worst(NamedTuple):
    """The part of the outputs that is furthest from the reference."""

    error: float
    part: Part
    all_zero: bool = False


Sums = dict[Part, torch.Tensor]
"""A row for each sample: the squared error, the squared reference and the squared output."""


class OutputCheck:
    """Compares outputs with one reference, part by part and over many batches."""

    def __init__(self, references: Sequence[Tensors], batch: int, exact: bool) -> None:
        """`batch` is the size of the batches in `references`, which decide what the parts are."""
        if len({len(outputs) for outputs in references}) > 1:
            raise Invalid(
                "the number of the model's outputs depends on its input's values, so they cannot "
                "be checked; return a fixed number of tensors"
            )
        self._references, self._batch, self._exact = references, batch, exact
        self._varying = varying_axes(references)
        self.shapes_vary = any(self._varying)

    @cached_property
    def _parts(self) -> list[Part]:
        """Finding them reads all of the reference, which a timed process is spared."""
        parts, first = find_parts(self._references, self._batch), self._references[0]
        floats = [part for part in parts if _is_float(first[part.output])]
        return parts if self._exact or not floats else floats

    def of_one_batch(self, outputs: Tensors, expected: Tensors, masks: Masks = ()) -> torch.Tensor:
        """Return the largest error of any whole output, without waiting for the device."""
        return output_error(*self._answers(outputs, expected, masks), self._exact)

    def sums(self, outputs: Tensors, expected: Tensors, batch: int, masks: Masks = ()) -> Sums:
        outputs, expected = self._answers(tuple(x.cpu() for x in outputs), expected, masks)
        answers = masked(
            tuple(torch.ones_like(x, dtype=torch.bool) for x in expected), self._fitting(masks)
        )
        sums = {}
        for part in self._parts:
            x, y, counted = (part.of(side[part.output]) for side in (outputs, expected, answers))
            uneven_axes = {part.axis, *self._varying[part.output]}
            by_sample = x.shape[:1] == (batch,) and 0 not in uneven_axes
            x, y, counted = (z.reshape(batch if by_sample else 1, -1) for z in (x, y, counted))
            count = counted.sum(1).double()
            if _is_float(y):
                squares = [_squares(z) for z in (x.to(y.dtype) - y, y, x.to(y.dtype))]
                least = part.min_scale**2 * count
                squares[1] = torch.where(squares[2] > 0, squares[1].clamp(min=least), squares[1])
            else:
                squares = [(x != y).sum(1).double(), count, count]
            sums[part] = torch.stack(squares, 1)
        return sums

    def worst(self, batches: Iterable[Sums], samples: Sequence[int] = ()) -> Worst:
        """Pool the batches. `samples` says which sample each of their rows is.

        One that was run several times counts once, with its largest error.
        """
        listed, results = list(batches), []
        for part in self._parts:
            rows = torch.cat([sums[part] for sums in listed])
            if not rows.isfinite().all():
                return Worst(math.inf, part)
            if len(rows) == len(samples):
                largest = {samples[row]: row for row in rows[:, 0].argsort().tolist()}
                rows = rows[list(largest.values())]
            wrong, expected, output = rows.sum(0).tolist()
            share = wrong / (expected or 1)
            is_float = _is_float(self._references[0][part.output])
            results.append(Worst(math.sqrt(share) if is_float else share, part, not output))
        return max(results, key=lambda worst: worst.error)

    def _answers(
        self, outputs: Tensors, expected: Tensors, masks: Masks
    ) -> tuple[Tensors, Tensors]:
        """Return both in the same shapes, and with zeros where the input was padding."""
        outputs, expected = self._aligned(outputs, expected)
        _require_same_shapes(outputs, expected)
        return masked(outputs, self._fitting(masks)), masked(expected, self._fitting(masks))

    def _fitting(self, masks: Masks) -> Masks:
        """An output whose rows depend on the input's values has none for each token."""
        return [None if axes & {0, 1} else x for x, axes in zip(masks, self._varying, strict=False)]

    def _aligned(self, outputs: Tensors, expected: Tensors) -> tuple[Tensors, Tensors]:
        """Pad with zeros where the size depends on the input, so that a missing row is an error."""
        if not self.shapes_vary or len(outputs) != len(expected):
            return outputs, expected
        pairs = list(zip(outputs, expected, self._varying, strict=True))
        return (
            tuple(_padded(x, y.shape, axes) for x, y, axes in pairs),
            tuple(_padded(y, x.shape, axes) for x, y, axes in pairs),
        )


def limit_of(precision: str) -> float:
    return LIMITS[precision.removeprefix("amp-")]


def output_error(outputs: Tensors, expected: Tensors, exact: bool) -> torch.Tensor:
    """The largest error of any output, as a scalar on the outputs' device.

    For whole numbers it is the share that differ. Rounding may flip an argmax, so they count
    only when `exact`, or when there are no floats to judge by.
    """
    _require_same_shapes(outputs, expected)
    pairs = [(x, y.to(x.device)) for x, y in zip(outputs, expected, strict=True) if x.numel()]
    errors = [_relative(x, y) for x, y in pairs if _is_float(y)]
    if exact or not errors:
        errors += [(x != y).float().mean() for x, y in pairs if not y.is_floating_point()]
    return torch.stack(errors).max() if errors else torch.zeros(())


def describe_error(error: float, limit: float, precision: str, what: str = "the output") -> str:
    if not math.isfinite(error):
        hint = ", most likely from an overflow" if precision.endswith("fp16") else ""
        return f"the {precision} output holds NaN or infinity{hint}"
    return (
        f"{what} differs from the fp32 reference by {error:.3g} (relative L2), and the limit for "
        f"{precision} is {limit:g}"
    )


def _require_same_shapes(outputs: Tensors, expected: Tensors) -> None:
    if [x.shape for x in outputs] != [x.shape for x in expected]:
        found, wanted = ([tuple(x.shape) for x in side] for side in (outputs, expected))
        raise Invalid(f"the outputs have the shapes {found}, and the fp32 reference {wanted}")


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _squares(rows: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(rows.abs(), dim=1, dtype=torch.float64) ** 2


def _padded(tensor: torch.Tensor, shape: Sequence[int], axes: set[int]) -> torch.Tensor:
    for axis in axes if tensor.ndim == len(shape) else ():
        if axis < tensor.ndim and (lacking := shape[axis] - tensor.shape[axis]) > 0:
            sizes = [*tensor.shape[:axis], lacking, *tensor.shape[axis + 1 :]]
            tensor = torch.cat([tensor, tensor.new_zeros(sizes)], axis)
    return tensor


def _relative(output: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    # Scaled first, so that the squares of large values cannot overflow.
    scale = expected.abs().max()
    scale = torch.where(scale > 0, scale, 1)
    size = torch.linalg.vector_norm(expected / scale).clamp(min=1)
    return (torch.linalg.vector_norm((output.to(expected.dtype) - expected) / scale) / size).float()
