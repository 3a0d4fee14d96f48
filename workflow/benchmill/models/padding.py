"""Find the positions of a model's outputs that belong to padding, and so are no answer."""

from collections.abc import Sequence

import torch

from benchmill.models.facts import Facts
from benchmill.models.input_rules import mask_field
from benchmill.models.tensors import Tensors

Masks = Sequence[torch.Tensor | None]
"""For each output, where it holds answers, in a shape that broadcasts. None is everywhere."""


def answer_masks(facts: Facts, inputs: Tensors, outputs: Tensors) -> Masks:
    """An output is per token if it starts with the axes of the attention mask."""
    real = _real_tokens(dict(zip(facts.input_names, inputs, strict=True)))
    if real is None or real.all():
        return ()
    masks: list[torch.Tensor | None] = []
    for name, output in zip(facts.output_names, outputs, strict=False):
        # Two axes of floats may be an embedding that happens to be as wide as the text is long.
        spans = "start" in name.lower() or "end" in name.lower()
        per_token = output.ndim > 2 or spans or not output.is_floating_point()
        fits = per_token and output.shape[:2] == real.shape
        masks.append(real.reshape(*real.shape, *[1] * (output.ndim - 2)) if fits else None)
    return masks


def unpadded_texts(names: Sequence[str], inputs: Tensors) -> list[Tensors]:
    """Return each text as a batch of one with no padding, or nothing if the batch has little."""
    real = _real_tokens(dict(zip(names, inputs, strict=True)))
    if real is None or real.sum() > real.numel() / 2:
        return []
    return [
        tuple((x[row, kept] if x.shape == real.shape else x[row])[None] for x in inputs)
        for row, kept in enumerate(real)
    ]


def masked(outputs: Tensors, masks: Masks) -> Tensors:
    """Return the outputs with zeros at their padding."""
    chosen = dict(enumerate(masks))
    return tuple(
        x if (mask := chosen.get(number)) is None else x.masked_fill(~mask.to(x.device), 0)
        for number, x in enumerate(outputs)
    )


def _real_tokens(inputs: dict[str, torch.Tensor]) -> torch.Tensor | None:
    masks = {name: x for name, x in inputs.items() if mask_field(name) and x.ndim == 2}
    ids = [x.shape for name, x in inputs.items() if name not in masks and not x.is_floating_point()]
    for name, mask in masks.items():
        if mask.shape in ids and ((mask == 0) | (mask == 1)).all():
            return mask == (mask_field(name) == "attention_mask")
    return None
