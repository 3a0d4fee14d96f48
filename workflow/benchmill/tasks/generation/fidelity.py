"""How far the logits of the timed path are from a reference's, and how far they may be."""

import math
from collections import defaultdict

import torch
from torch.nn.functional import cross_entropy

from benchmill.results.status import Invalid

# Quantization errs more than a wrong cache does, so such a model is also held to its own logits.
CACHE_LIMIT = 0.1


def logit_error(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the relative L2 error, without each step's mean, which no prediction depends on."""
    logits, expected = (x - x.mean(dim=-1, keepdim=True) for x in (logits, expected))
    return float((logits - expected).norm(dim=-1).norm() / expected.norm(dim=-1).norm())


def compare(logits: torch.Tensor, expected: torch.Tensor) -> dict[str, float]:
    """Both are fp32, with the vocabulary on their last axis."""
    own, reference = logits.log_softmax(dim=-1), expected.log_softmax(dim=-1)
    divergence = (reference.exp() * (reference - own)).sum(dim=-1).mean()
    return {
        "output_error": logit_error(logits, expected),
        "kl_divergence": max(float(divergence), 0.0),
        "agreement": 100 * float((logits.argmax(-1) == expected.argmax(-1)).float().mean()),
    }


def score_text(
    logits: torch.Tensor, expected: torch.Tensor, tokens: torch.Tensor
) -> dict[str, float]:
    """Return the metrics of rows of real text. `tokens` are those that the logits predict."""
    metrics: defaultdict[str, float] = defaultdict(float)
    for own, exact, truth in zip(logits, expected, tokens, strict=True):  # This saves memory.
        row = compare(own, exact)
        row["perplexity"] = float(cross_entropy(own, truth))
        row["fp32_perplexity"] = float(cross_entropy(exact, truth))
        for name in ("kl_divergence", "agreement", "perplexity", "fp32_perplexity"):
            metrics[name] += row[name] / len(tokens)
    if not math.isfinite(metrics["kl_divergence"]):
        raise Invalid("the model gives NaN or infinity on a text that fp32 can score")
    return metrics | {x: math.exp(metrics[x]) for x in ("perplexity", "fp32_perplexity")}


def require_cache_length(found: int | None, given: int) -> None:
    """On real weights, a cache that is one place off errs little more than bf16's rounding does."""
    if found not in (None, given):
        raise Invalid(f"the cache is wrong: it holds {found} tokens after {given} were read")


def require_sound_cache(error: float) -> None:
    if not error <= CACHE_LIMIT:
        raise Invalid(
            f"the cache is wrong: the logits with it differ from the same model's without it by "
            f"{error:.3g} (relative L2), and the limit is {CACHE_LIMIT:g}"
        )
