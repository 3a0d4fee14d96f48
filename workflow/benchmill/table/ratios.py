"""How much faster one measurement is than another, with the 95% interval of that ratio."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from benchmill.results.csvfile import six_digits
from benchmill.table.measurements import Measurement, relative_width, speed_of

MARGIN = 0.05
"""Speeds within this share of each other are as good as equal."""
# The exponential of more than this would soon overflow.
_MAX_HALF_WIDTH = 50


class Ratio(NamedTuple):
    """One speed over another, so above 1 is faster."""

    value: float
    half_width: float | None
    """Half of the interval of its logarithm."""
    paired: bool = False

    @classmethod
    def unpaired(cls, value: float, *widths: float | None) -> "Ratio":
        """Make a ratio of independent estimates, whose relative half-widths add in quadrature."""
        known = [width for width in widths if width is not None]
        return cls(value, math.hypot(*known) if len(known) == len(widths) else None)

    @property
    def inverse(self) -> "Ratio":
        return self._replace(value=1 / self.value)

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.half_width is None:
            return None
        factor = math.exp(min(self.half_width, _MAX_HALF_WIDTH))
        return self.value / factor, self.value * factor

    @property
    def distinct(self) -> bool:
        """Tell whether the interval leaves out 1. Without one, the margin must be passed."""
        return abs(math.log(self.value)) > (MARGIN if self.half_width is None else self.half_width)

    @property
    def equal(self) -> bool:
        """Tell whether it is a tie: the interval holds 1, and lies within the margin."""
        if self.distinct or self.half_width is None:
            return False
        return abs(math.log(self.value)) + self.half_width <= math.log1p(MARGIN)

    @property
    def undecided(self) -> bool:
        """Tell whether there were too few repeats to show either a difference or a tie."""
        return not (self.distinct or self.equal)

    @property
    def columns(self) -> dict[str, float | None]:
        """Return its cells in a CSV."""
        values = map(six_digits, (self.value, *(self.interval or (None, None))))
        return dict(zip(("ratio", "ratio_low", "ratio_high"), values, strict=True))

    @property
    def text(self) -> str:
        return self._number(self.value)

    @property
    def cell(self) -> str:
        """Return text for a table, such as "1.01 (0.98 to 1.04, a tie)"."""
        return f"{self.text} ({self._ends}{self._remark})"

    @property
    def change(self) -> str:
        """Return text such as "2.3 times slower" or "4.1% faster"."""
        factor, word = (self.value, "faster") if self.value >= 1 else (1 / self.value, "slower")
        if factor >= 1.5:
            return f"{factor:,.{factor < 100:d}f} times {word}"
        return f"{factor - 1:.{factor < 1.1:d}%} {word}"

    @property
    def change_interval(self) -> str:
        """Return text such as "2.1 to 2.5 times slower" or "3.0% faster to 18% slower"."""
        if not self.interval:
            return ""
        slowest, fastest = (Ratio(end, None).change for end in self.interval)
        first, last = (slowest, fastest) if self.interval[0] >= 1 else (fastest, slowest)
        number, _, words = first.partition(" ")
        return f"{number if words == last.partition(' ')[2] else first} to {last}"

    def words(self, relation: str, remark: bool = True) -> str:
        """Return text such as "2.00 times as fast (95% interval 1.90 to 2.10, paired)"."""
        kind = ("paired" if self.paired else "unpaired") + self._remark * remark
        ends = f"95% interval {self._ends}" if self.interval else self._ends
        return f"{self.text} times {relation} ({ends}, {kind})"

    def against(self, name: str) -> str:
        """Say how the first side stands to the second, in words that can follow "is"."""
        if self.equal:
            return f"tied with {name}, at {self.words('its speed', remark=False)}"
        return self.words(f"as fast as {name}")

    @property
    def _remark(self) -> str:
        return ", a tie" if self.equal else ", too few repeats to tell" if self.undecided else ""

    @property
    def _ends(self) -> str:
        return " to ".join(map(self._number, self.interval)) if self.interval else "no interval"

    def _number(self, value: float) -> str:
        # Two decimals would hide on which side of 1 an end lies, or round a small ratio to 0.
        fine = any(0 < abs(end - 1) < 0.005 or end < 0.1 for end in self.interval or ())
        return f"{value:.{3 if fine else 2}f}"


def baseline_of(m: Measurement) -> str:
    """Return the name of the target that it took turns with, or "" if it took none."""
    return m.metrics["speedup"].baseline if m.positive("speedup") else ""


def group_of(m: Measurement) -> Hashable:
    """Return a key that is equal for measurements that are paired, or None if it took no turns."""
    name = baseline_of(m)
    return (name, m.source, m.row.node, m.row.device_name, m.row.case) if name else None


def speedup_of(m: Measurement) -> Ratio | None:
    """Return its paired ratio to the baseline of its group."""
    if not (baseline := baseline_of(m)):
        return None
    value, high = m.positive("speedup"), m.metrics["speedup"].ci_high
    if baseline == m.row.target:
        return Ratio(value, 0.0, paired=True)
    return Ratio(value, abs(math.log(high / value)) if high and high > 0 else None, paired=True)


def paired_ratio(first: Measurement, second: Measurement) -> Ratio | None:
    """Return the first's speed per sample over the second's, if they took turns in one group."""
    above, below = speedup_of(first), speedup_of(second)
    if not (above and below and group_of(first) == group_of(second)):
        return None
    # Both share the baseline's noise. A sum of half-widths holds whatever their correlation.
    widths = [ratio.half_width for ratio in (above, below) if ratio.half_width is not None]
    return Ratio(above.value / below.value, sum(widths) if len(widths) == 2 else None, paired=True)


def speed_ratio(first: Measurement, second: Measurement) -> Ratio:
    """Return the ratio of two speeds on one workload: per sample, and paired if it can be."""
    if paired := paired_ratio(first, second):
        return paired
    rows = first.rate, second.rate
    if not (rows[0] and rows[1] and rows[0].metric == rows[1].metric):
        rows = first.headline, second.headline
    own, other = filter(None, rows)
    return Ratio.unpaired(speed_of(own) / speed_of(other), *map(relative_width, (own, other)))
