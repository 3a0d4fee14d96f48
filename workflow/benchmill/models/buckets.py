"""Choose the few lengths that stand in for free shapes."""

import numpy as np

from benchmill.models.tokens import ALIGNMENT, read_tokens
from benchmill.spec.jobs import StoredModel


def buckets_of(stored: StoredModel, count: int) -> list[int]:
    """Return at most `count` lengths for the model's `data_file`. The last is the model's own."""
    tokens = read_tokens(stored.folder)
    return least_padding(np.diff(tokens.starts), tokens.how["length"], count)


def least_padding(lengths: np.ndarray, longest: int, count: int) -> list[int]:
    """Return the buckets that hold these texts in the fewest tokens, by dynamic programming."""
    ends = np.unique([*np.minimum(-(-lengths // ALIGNMENT) * ALIGNMENT, longest), longest])
    within = np.searchsorted(np.sort(lengths), ends, "right")
    # For each end, the cheapest buckets for the texts up to it, of which it is the last.
    best = [(int(end * texts), [int(end)]) for end, texts in zip(ends, within, strict=True)]
    for _ in range(count - 1):
        costs = np.array([cost for cost, _ in best])
        for last in reversed(range(1, len(ends))):
            totals = costs[:last] + ends[last] * (within[last] - within[:last])
            if totals[before := int(totals.argmin())] < costs[last]:
                best[last] = int(totals[before]), [*best[before][1], int(ends[last])]
    return best[-1][1]
