"""Find the layers at which a narrower precision's error enters.

Each layer of the rounded model is run on exact inputs. Its result is then put into the exact model,
so the error of the output is that layer's alone, however much later layers amplify or hide it.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import torch

from benchmill.models.facts import Facts
from benchmill.models.padding import answer_masks
from benchmill.models.taps import Tap
from benchmill.models.tensors import Tensors
from benchmill.results.profile import LayerError
from benchmill.tasks.inference.fidelity import OutputCheck, Sums

# Below this, a layer differs only by the order of fp32 sums.
_MIN_OWN_ERROR = 1e-5
_MAX_TRIED = 200
_MAX_BLAMED = 8
# The layers that are left must be this far within the limit, since their errors add only roughly.
_MARGIN = 0.6
_LARGE_SHARE = 0.25


def errors_by_layer(
    exact: Tap,
    rounded: Tap,
    batches: Sequence[Tensors],
    size: int,
    comparison: OutputCheck,
    facts: Facts,
    unclipped: Collection[str] = (),
) -> tuple[list[LayerError], float]:
    """Return each layer's errors, and the error of the rounded model's output.

    The rounded model clips the tensors in `unclipped` only as it reads them.
    """
    squares: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(3, dtype=torch.float64))
    alone: dict[str, list[Sums]] = defaultdict(list)
    whole = []
    for inputs in batches:
        expected, wanted = exact.run(inputs, {}, record=True)
        outputs, passed_on = rounded.run(inputs, {}, record=True)
        masks = answer_masks(facts, inputs, expected)
        whole.append(comparison.sums(outputs, expected, size, masks))
        wanted = {k: x for k, x in wanted.items() if k in passed_on and x.numel()}
        wanted = {k: x for k, x in wanted.items() if passed_on[k].shape == x.shape}
        own = dict(rounded.run(inputs, wanted, record=True)[1])
        errors = {}
        for key, value in wanted.items():
            both = [passed_on[key], own.get(key, value)]
            if key in unclipped:
                both = [x.clamp(value.min(), value.max()) for x in both]
            own[key] = both[1] = both[1] if both[1].shape == value.shape else value
            sums = _squares(value, both)
            squares[key] += sums
            errors[key] = _relative(sums[2], sums[0])
        for key in sorted(errors, key=lambda key: -errors[key])[:_MAX_TRIED]:
            if errors[key] > _MIN_OWN_ERROR:
                changed, _ = exact.run(inputs, {key: own[key]}, record=False)
                alone[key].append(comparison.sums(changed, expected, size, masks))
    layers: dict[str, LayerError] = {}
    for key, (name, operator) in exact.layers.items():
        if key in squares:
            total, error, own_error = squares[key]
            layer = layers.setdefault(name, LayerError(layer=name, operator=operator))
            layer.error = _relative(error, total)
            layer.own_error = max(_relative(own_error, total), layer.own_error)
            if key in alone:
                layer.output_error = math.hypot(
                    comparison.worst(alone[key]).error, layer.output_error or 0
                )
    return list(layers.values()), comparison.worst(whole).error


def blame(errors: Sequence[LayerError], limit: float, past_limit: bool) -> list[str]:
    """Return the fewest layers without whose errors the rest would be within the limit.

    Of a model that is within it already, return those that have a large share of its error.
    """
    ranked = sorted(((x.output_error or 0, x.layer) for x in errors), key=lambda pair: -pair[0])
    blamed = []
    total = math.hypot(*(error for error, _ in ranked))
    for index, (error, layer) in enumerate(ranked[:_MAX_BLAMED]):
        rest = math.hypot(*(error for error, _ in ranked[index:]))
        large = error > 0 and error**2 >= _LARGE_SHARE * total**2
        if large or (past_limit and rest > _MARGIN * limit):
            blamed.append(layer)
    return blamed


def _squares(exact: torch.Tensor, others: Sequence[torch.Tensor]) -> torch.Tensor:
    """Masks are left out: they are infinite, or the lowest number that their type has."""
    kept = exact > -1e30
    tensors = [exact, *(other - exact for other in others)]
    return torch.stack(
        [torch.linalg.vector_norm(x[kept], dtype=torch.float64) ** 2 for x in tensors]
    )


def _relative(error: torch.Tensor, total: torch.Tensor) -> float:
    share = float(error) / (float(total) or 1)
    return math.sqrt(share) if math.isfinite(share) else math.inf
