"""Standard errors from saved intervals. All are relative, so they are errors of a logarithm."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from benchmill.results.rows import Row
from benchmill.table.measurements import relative_width


class StandardError(NamedTuple):
    size: float
    degrees_of_freedom: float

    def critical_distance(self, alpha: float) -> float:
        """Return the distance from the true value whose one-sided p-value is `alpha`."""
        return -_t_quantile(self.degrees_of_freedom, alpha) * self.size

    @property
    def half_width(self) -> float:
        """Half of the 95% interval."""
        return self.size * _t_quantile(self.degrees_of_freedom)

    def p_value(self, distance: float) -> float:
        """Return the one-sided probability that an estimate is off by `distance` or more."""
        from scipy.special import stdtr

        if self.size == 0:
            return float(distance <= 0)
        return float(stdtr(self.degrees_of_freedom, -distance / self.size))


def error_of(row: Row) -> StandardError | None:
    """Return a metric's standard error, or None if it comes from a single process."""
    width = relative_width(row)
    if width is None or not row.repeats or row.repeats < 2:
        return None
    return StandardError(width / _t_quantile(row.repeats - 1), row.repeats - 1)


def combined(*errors: StandardError) -> StandardError:
    """Return the error of a difference of independent estimates, by Welch's approximation."""
    variance = sum(error.size**2 for error in errors)
    if variance == 0:
        return StandardError(0.0, 1)
    shares = sum((error.size**2 / variance) ** 2 / error.degrees_of_freedom for error in errors)
    return StandardError(math.sqrt(variance), 1 / shares)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values by Holm's method, which bounds the probability of any false positive."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, p_values[index] * (len(p_values) - rank)))
        adjusted[index] = highest
    return adjusted


@lru_cache
def _t_quantile(degrees_of_freedom: float, level: float = 0.975) -> float:
    from scipy.special import stdtrit  # It is slow to import, and most reports need none.

    return float(stdtrit(degrees_of_freedom, level))
