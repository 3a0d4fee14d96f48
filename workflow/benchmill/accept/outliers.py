"""Find the peers that are significantly slower than the rest. docs/accept.md gives the rule.

Speeds are logarithms here, so that a difference is a ratio.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The probability that a healthy fleet gives any finding.
FAMILY_ALPHA = 0.01
# A few peers can agree by luck, but healthy devices of one model do differ by about this much.
_MIN_SPREAD = 0.01
# With few peers, Student's t needs a gap of dozens of standard deviations, and finds nothing.
# So the gap is capped at this many, of the deviation that the fleet's other metrics show.
MAX_DEVIATIONS = 6.5
_MIN_RELIABLE_CORE = 5


@dataclass(frozen=True)
class Core:
    """The peers that agree with each other."""

    centre: float
    spread: float
    size: int
    critical_distance: float
    """How far below the centre a device must be to count as an outlier."""


def core_of(speeds: Floats, alpha: float, noise: float, usual: float = 0.0) -> Core:
    """Grow a core outward from the median, until the next device is too far off to belong.

    At least half of the peers are in it, so slow devices cannot hide each other. `noise` is the
    standard error of one device's metric, and `usual` the spread of this fleet's other metrics.
    """
    from scipy.special import stdtrit  # It is slow to import, and most reports have no fleet.

    count = len(speeds)
    offsets = speeds - np.sort(speeds)[count // 2]
    offsets = offsets[np.argsort(np.abs(offsets), kind="stable")]
    sizes = np.arange(max((count + 1) // 2, 2), count + 1)
    means = np.cumsum(offsets)[sizes - 1] / sizes
    squares = np.cumsum(offsets**2)[sizes - 1] - sizes * means**2
    spreads = np.sqrt(np.maximum(squares, 0) / (sizes - 1))
    scales = np.maximum(spreads, max(noise, _MIN_SPREAD))
    # The limit is a share of the speed, as the logarithm of a normal variable is skewed.
    student = -np.log1p(np.maximum(stdtrit(sizes - 1, alpha) * scales, -0.99))
    limits = np.sqrt(1 + 1 / sizes) * np.minimum(
        student, MAX_DEVIATIONS * np.maximum(scales, usual)
    )
    # A few peers that were picked for agreeing understate the spread, so their limit is doubled.
    limits[sizes < min(count - 1, _MIN_RELIABLE_CORE)] *= 2
    apart = np.abs(offsets[sizes[:-1]] - means[:-1]) > limits[:-1]
    last = int(np.argmax(apart)) if apart.any() else len(sizes) - 1
    size = int(sizes[last])
    centre = float(np.sort(speeds)[count // 2] + np.median(offsets[:size]))
    # If no peer is an outlier, report the limit that the farthest one was tested against.
    critical_distance = limits[last] if size < count else limits[last - 1]
    return Core(centre, float(spreads[last]), size, float(critical_distance))


def is_outlier(speeds: Floats, core: Core) -> NDArray[np.bool_]:
    if core.size == len(speeds):
        return np.zeros(len(speeds), dtype=bool)
    return core.centre - speeds > core.critical_distance


def usual_spread(cores: list[Core]) -> float:
    """Return the median of several metrics' spreads, each corrected for its small sample."""
    from scipy.special import chdtri

    dof = np.array([core.size - 1 for core in cores])
    spreads = np.array([core.spread for core in cores])
    return float(np.median(spreads * np.sqrt(dof / chdtri(dof, 0.5))))
