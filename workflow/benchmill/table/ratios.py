"""How much faster one measurement is than another, with the 95% interval of that ratio."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from benchmill.table.measurements import Measurement, relative_width

# A ratio from one process or one round has no interval to tell its two sides apart.
_TIE_WITHOUT_INTERVAL = 0.05


class Ratio(NamedTuple):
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
    def interval(self) -> tuple[float, float] | None:
        if self.half_width is None:
            return None
        factor = math.exp(min(self.half_width, 50))
        return self.value / factor, self.value * factor

    @property
    def tied(self) -> bool:
        """Tell whether the interval holds 1."""
        reach = _TIE_WITHOUT_INTERVAL if self.half_width is None else self.half_width
        return abs(math.log(self.value)) <= reach

    @property
    def cell(self) -> str:
        """Return text for a table, such as "1.01 (0.98 to 1.04, a tie)"."""
        return f"{self._number(self.value)} ({self._ends}{', a tie' * self.tied})"

    def words(self, relation: str) -> str:
        """Return text such as "2.00 times as fast (95% interval 1.90 to 2.10, paired)"."""
        kind = "paired" if self.paired else "unpaired"
        ends = f"95% interval {self._ends}" if self.interval else self._ends
        return (
            f"{self._number(self.value)} times {relation} ({ends}, {kind}{', a tie' * self.tied})"
        )

    def against(self, name: str) -> str:
        """Say how the first side stands to the second, in words that can follow "is"."""
        if self.tied:
            return f"tied with {name}, at {self.words('its speed').replace(', a tie', '')}"
        return self.words(f"as fast as {name}")

    @property
    def _ends(self) -> str:
        return " to ".join(map(self._number, self.interval)) if self.interval else "no interval"

    def _number(self, value: float) -> str:
        # Two decimals would hide on which side of 1 an end lies, or round a small ratio to 0.
        fine = any(0 < abs(end - 1) < 0.005 or end < 0.1 for end in self.interval or ())
        return f"{value:.{3 if fine else 2}f}"


def baseline_of(m: Measurement) -> str:
    """Return the name of the target that it took turns with, or "" if it took none."""
    row = m.metrics.get("speedup")
    paired = row and m.positive("speedup") and row.reason.startswith("against ")
    return row.reason.removeprefix("against ") if row and paired else ""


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


def speedup_text(m: Measurement) -> str:
    if (ratio := speedup_of(m)) is None:
        return m.shown("speedup")
    return "1 (baseline)" if baseline_of(m) == m.row.target else ratio.cell


def paired_ratio(first: Measurement, second: Measurement) -> Ratio | None:
    """Return the first's speed per sample over the second's, if they took turns in one group."""
    above, below = speedup_of(first), speedup_of(second)
    if not (above and below and group_of(first) == group_of(second)):
        return None
    # Both share the baseline's noise. A sum of half-widths holds whatever their correlation.
    widths = [ratio.half_width for ratio in (above, below) if ratio.half_width is not None]
    return Ratio(above.value / below.value, sum(widths) if len(widths) == 2 else None, paired=True)


def speed_ratio(first: Measurement, second: Measurement) -> Ratio:
    """Return the ratio of the speeds of two measurements of the same work, paired if it can be."""
    widths = (relative_width(m.headline) if m.headline else None for m in (first, second))
    return paired_ratio(first, second) or Ratio.unpaired(first.speed / second.speed, *widths)
