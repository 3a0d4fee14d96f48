"""Find the largest batch that fits, in few trials."""

import math
from collections.abc import Callable

# At small batches the peak may be the optimizer's, and so show no slope yet.
_MAX_GROWTH = 16
_MAX_INTERPOLATIONS = 8


def largest_batch(peak_at: Callable[[int], int], start: int, limit: int) -> int:
    """Return a batch whose peak is within the limit while that of the next is not, or else 0."""
    fitting, too_large = 0, math.inf
    tried: list[tuple[int, int]] = []
    batch = start
    while True:
        tried.append((batch, peak := peak_at(batch)))
        fitting, too_large = (batch, too_large) if peak <= limit else (fitting, batch)
        if too_large == fitting + 1:
            return fitting
        earlier, its_peak = tried[-2] if len(tried) > 1 else (0, 0)
        slope = (peak - its_peak) / (batch - earlier)
        ceiling = min(too_large - 1, _MAX_GROWTH * max(fitting, start))
        if slope > 0 and len(tried) <= _MAX_INTERPOLATIONS:
            guess = batch + (limit - peak) / slope
        else:
            guess = (fitting + too_large) / 2
        batch = int(max(min(guess, ceiling), fitting + 1))
