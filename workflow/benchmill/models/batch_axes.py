"""Which axis of each of a model's inputs is the batch."""

from collections.abc import Sequence

import torch

from benchmill.models import from_factory
from benchmill.models.catalog import FAMILIES
from benchmill.models.model_files import layout_of
from benchmill.models.tensors import Tensors
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelInstance


def batch_axes(
    model: ModelInstance, names: Sequence[str], example: Tensors, batch: int
) -> dict[str, int | None]:
    """Return each input's batch axis, or None if it has none. `example` is a batch of `batch`."""
    family = FAMILIES[model.spec.family]
    if family.independent_samples:
        return dict.fromkeys(names, 0)
    if family.one_file:
        layout = layout_of(model.spec)
        marked = {x: [axis.is_batch for axis in layout.axes[x]] for x in names}
        # A file with a fixed batch marks it in one input, and the others are laid out alike.
        usual = next((row.index(True) for row in marked.values() if any(row)), None)
        usual = usual if layout.fixed_batch else None
        return {name: row.index(True) if any(row) else usual for name, row in marked.items()}
    try:
        with torch.random.fork_rng(devices=[]):
            larger = from_factory.sample(model, torch.nn.Identity(), batch + 1)
        pairs = list(zip(names, example, larger, strict=True))
    except Exception as error:
        raise TargetError(
            f"an input of {model.spec.name} has several axes of {batch}, and its factory cannot "
            f"show which is the batch by making a batch of {batch + 1}; choose another "
            f"`batch_size`. It said: {error}"
        ) from error
    return {
        name: next((axis for axis in range(a.ndim) if a.shape[axis] != b.shape[axis]), None)
        for name, a, b in pairs
    }
