"""Attention for one decoding step. transformers' own copies the cache for each query head that
shares it, and its mask rules out FlashAttention."""

import inspect
from typing import Any

import torch
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention

from benchmill.results.status import Invalid

_MAX_HEAD_SIZE, _MAX_SEQUENCES = 256, 65535
# bf16's rounding gives about 0.003, and one key too many or too few among three gives over 0.3.
_KERNEL_LIMIT, _FEW_KEYS = 0.03, 3


def install() -> None:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    def attend(layer: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> Any:
        rows, heads, length, size = query.shape
        plain = all(options.get(name) is None for name in ("softcap", "position_bias"))
        if length > 1 or mask is None or mask.shape[1] > 1 or not plain:
            return sdpa_attention_forward(layer, query, key, value, mask, **options)
        grouped, scale = query.reshape(rows, key.shape[1], -1, size), options.get("scaling")
        if flash := options.get("flash"):
            output = flash.attend(grouped, key, value, options["filled"], scale)
        else:
            output = scaled_dot_product_attention(grouped, key, value, mask, scale=scale)
        return output.reshape(rows, 1, heads, -1), None

    ALL_ATTENTION_FUNCTIONS["sdpa"] = attend


def has_flash_kernel(keys: torch.Tensor) -> bool:
    """Tell whether FlashAttention can read a cache of this shape, type and device."""
    if not (keys.is_cuda and torch.version.cuda and keys.element_size() == 2):
        return False
    rows, heads, _, size = keys.shape
    fits = size % 8 == 0 and size <= _MAX_HEAD_SIZE and rows * heads <= _MAX_SEQUENCES
    recent = "num_splits" in inspect.signature(varlen.varlen_attn).parameters
    return fits and recent and torch.cuda.get_device_capability(keys.device) >= (8, 0)


class Flash:
    """Reads only the filled part of a cache. Each key head of each row is a sequence of its own,
    which is how the cache already lies in memory."""

    def __init__(self, keys: torch.Tensor) -> None:
        rows, heads, length, _ = keys.shape
        self._query_starts = torch.arange(rows * heads + 1, dtype=torch.int32, device=keys.device)
        self._key_starts = self._query_starts * length

    def arguments(self, tokens: torch.Tensor) -> dict[str, Any]:
        """Return a model's further arguments, for a step that leaves `tokens` in the cache."""
        return {"flash": self, "filled": tokens.int().repeat(len(self._query_starts) - 1)}

    def attend(self, query: Any, key: Any, value: Any, filled: Any, scale: float | None) -> Any:
        """`query` has the axes: rows, key heads, the query heads of each, and their size."""
        group, size = query.shape[2:]
        return varlen.varlen_attn(
            query.reshape(-1, group, size),
            key.view(-1, 1, size),
            value.view(-1, 1, size),
            self._query_starts,
            self._key_starts,
            1,
            key.shape[2],
            scale=scale,
            enable_gqa=True,
            seqused_k=filled,
            # The kernel joins the parts of split keys rightly only where heads share them.
            num_splits=None if group > 1 else 1,
        )

    def verify(self, keys: torch.Tensor, values: torch.Tensor, heads: int) -> None:
        """Hold the kernel to plain attention, and overwrite one layer's cache to do so.

        Among hundreds of keys, one too many would hide within the limit on the logits.
        """
        rows, key_heads, length, size = keys.normal_().shape
        query = keys.new_empty(rows, key_heads, heads // key_heads, size).normal_()
        values.normal_()
        for count in (_FEW_KEYS, length - 1):
            filled = self.arguments(torch.tensor(count, device=keys.device))["filled"]
            found = self.attend(query, keys, values, filled, None).reshape(query.shape).float()
            expected = scaled_dot_product_attention(query, keys[:, :, :count], values[:, :, :count])
            error = float((found - expected).norm() / expected.float().norm())
            if not error <= _KERNEL_LIMIT:
                raise Invalid(
                    f"FlashAttention differs from plain attention by {error:.3g} (relative L2) "
                    f"on {count} keys, and the limit is {_KERNEL_LIMIT:g}"
                )
