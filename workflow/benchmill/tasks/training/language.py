"""The next-token loss. Labels are as in transformers: not shifted, and -100 where none counts."""

from typing import Any

import torch
from torch.nn import functional

from benchmill.models.decoders import is_causal

IGNORED = -100


def is_language_model(model: Any) -> bool:
    """Tell whether it is a causal language model of transformers, or peft's wrapper of one."""
    return hasattr(model, "config") and is_causal({"architectures": [type(model).__name__]})


def labelled(inputs: Any, labels: Any = None) -> tuple[dict[str, Any], torch.Tensor]:
    """Name the model's arguments. With no labels, each token but the padding is its own."""
    named = inputs if isinstance(inputs, dict) else {"input_ids": inputs[0]}
    named = {key: value for key, value in named.items() if key != "labels"}
    tokens = named["input_ids"]
    if labels is None:
        mask = named.get("attention_mask")
        labels = tokens if mask is None else tokens.masked_fill(mask == 0, IGNORED)
    if tokens.ndim != 2 or labels.shape != tokens.shape:
        raise ValueError(f"tokens {list(tokens.shape)} and labels {list(labels.shape)}")
    return named, labels


def counted_tokens(labels: torch.Tensor) -> torch.Tensor:
    return (labels[:, 1:] != IGNORED).sum()


def next_token_loss(logits: torch.Tensor, labels: torch.Tensor, smoothing: float) -> torch.Tensor:
    """Return the mean over the counted tokens, or zero if there are none."""
    # Shifting the logits in place of the labels would copy them.
    targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
    summed = functional.cross_entropy(
        logits.flatten(0, 1).float(), targets, reduction="sum", label_smoothing=smoothing
    )
    return summed / counted_tokens(labels).clamp(min=1)
