"""How wide the intervals of `noisy` targets are, and which setting limits them."""

import math
from collections.abc import Sequence

from benchmill.report.evidence import Evidence
from benchmill.spec.settings import Effort
from benchmill.table.measurements import Measurement, pluralize, relative_width
from benchmill.timing.stopping import MAX_REPEATS, USUAL_REPEATS


def noise_advice(measurements: Sequence[Measurement], evidence: Evidence) -> str:
    """Describe the noisy targets, with advice for the widest. Return "" if there is none."""
    noisy = (m for m in measurements if "noisy" in m.flags and not m.smoke)
    widths = {m: width for m in noisy if m.headline and (width := relative_width(m.headline))}
    if not widths:
        return ""
    widest = max(widths, key=widths.__getitem__)
    width, repeats = widths[widest], widest.row.repeats or 1
    count = len({(m.source, m.row.target) for m in widths})
    span = " to ".join(dict.fromkeys(f"±{x:.1%}" for x in (min(widths.values()), width)))
    return (
        f"{pluralize(count, 'target')} at {span}. The widest is {widest.row.target}, after "
        f"{repeats} processes: {_remedy(evidence.effort(widest), width, repeats)}."
    )


def _remedy(effort: Effort | None, width: float, repeats: int) -> str:
    if effort is None:
        return "raise `repeats` if it is a number, and otherwise `budget`"
    if effort.repeats != "auto" or repeats >= MAX_REPEATS:
        setting = "raise `repeats`"
    else:
        setting = f"raise `budget` above {effort.budget:g} s"
        if effort.timeout and repeats >= USUAL_REPEATS:
            setting += ", and keep `timeout` over twice the budget"
    needed = max(math.ceil(repeats * (width / effort.tolerance) ** 2), repeats + 1)
    return f"{setting}; ±{effort.tolerance * 100:g}% would take up to about {needed:,} processes"
