"""Check a pipeline's replies: against fp32's batches, and against each request run alone."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from benchmill.data.encoder import Arrays, Prepared
from benchmill.models.tensors import Tensors
from benchmill.runtimes.package import PipelinePlan

# Below this error a reply is its own, whatever other request has the same answer.
_ROUNDING = 1e-3
# Fewer values could land nearer to another answer by chance.
_MIN_VALUES = 16


def unbatched(feed: Arrays, how: dict[str, Any] | None, plan: PipelinePlan) -> list[Prepared]:
    """Split a padded batch into its samples, each at its own length."""
    fields, constants = (how or {}).get("fields", {}), (how or {}).get("constants", ())
    own = {field: feed[name] for name, field in fields.items()}
    rest = {name: x for name, x in feed.items() if name not in fields and name not in constants}
    ids = own.get("input_ids", np.zeros((plan.batch_size, 0)))
    real = np.ones(ids.shape, bool)
    if "attention_mask" in own or "padding_mask" in own:
        real = own["attention_mask"] != 0 if "attention_mask" in own else own["padding_mask"] == 0
    elif how and "lengths" in own:
        real = np.arange(ids.shape[1]) < own["lengths"][:, None]
        real = real[:, ::-1] if how["padding"]["direction"] == "left" else real
    types = own.get("token_type_ids", np.zeros_like(ids))
    return [
        Prepared(ids[row, kept], types[row, kept], {name: x[row] for name, x in rest.items()})
        for row, kept in enumerate(real)
    ]


def rebatched(replies: Sequence[Arrays], like: Tensors, how: dict[str, Any] | None) -> Tensors:
    """Join replies into outputs of these shapes, with zeros where the batch was padded."""
    left = how is not None and how.get("padding", {}).get("direction") == "left"
    outputs = []
    for name, example in zip(replies[0], like, strict=True):
        rows = [reply[name] for reply in replies]
        if rows[0].ndim and (length := example.shape[1]) > min(map(len, rows)):
            spare = [(length - len(row), 0) if left else (0, length - len(row)) for row in rows]
            rest = [(0, 0)] * (rows[0].ndim - 1)
            rows = [np.pad(row, [ends, *rest]) for row, ends in zip(rows, spare, strict=True)]
        outputs.append(torch.from_numpy(np.stack(rows)))
    return tuple(outputs)


def mismatch(replies: Sequence[Arrays | None], alone: Sequence[Arrays], limit: float) -> str | None:
    """Say how the replies differ from those to each request alone, if they do.

    They follow `alone`, over and over, and are None where a request was not sent. Padding and
    dynamic int8 let a batch move its answers, so all of them together have the target's limit.
    """
    answers = [_values(reply) for reply in alone]
    wrong = size = 0.0
    for number, reply in enumerate(replies):
        if reply is None:
            continue
        found, own = _values(reply), answers[number % len(answers)]
        if found.shape != own.shape:
            return "the size of a reply depends on the other requests in its batch"
        error, scale = float(np.linalg.norm(found - own)), float(np.linalg.norm(own))
        wrong, size = wrong + error**2, size + scale**2
        if error > _ROUNDING * scale and found.size >= _MIN_VALUES:
            like = (other for other in answers if other.shape == own.shape)
            if any(np.linalg.norm(found - other) < error / 4 for other in like):
                return "a request got the answer to another one"
    if (pooled := math.sqrt(wrong / (size or 1))) <= limit:
        return None
    return (
        f"replies differ from those to each request alone by {pooled:.3g} (relative L2), and the "
        f"limit is {limit:g}, so the model mixes the samples of a batch or keeps state"
    )


def _values(reply: Arrays) -> np.ndarray:
    """Rounding may flip an argmax, so whole numbers count only where there are no floats."""
    floats = [x for x in reply.values() if x.dtype.kind == "f"]
    return np.concatenate([x.ravel() for x in floats or reply.values()], dtype=np.float64)
