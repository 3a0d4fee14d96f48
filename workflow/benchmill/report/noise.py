"""Say how wide the intervals of `noisy` targets are, and the one step that narrows them."""

import math
from collections.abc import Sequence

from benchmill.report.evidence import Evidence
from benchmill.spec.settings import Effort
from benchmill.table.measurements import Measurement, pluralize, relative_width

# Nobody waits longer than this many times the first run for a narrower interval.
_MAX_FACTOR = 5


def noise_advice(measurements: Sequence[Measurement], evidence: Evidence) -> str:
    """Describe the noisy targets, with advice for the widest. Return "" if there is none."""
    noisy = (m for m in measurements if "noisy" in m.flags and not m.smoke)
    widths = {m: width for m in noisy if m.headline and (width := relative_width(m.headline))}
    if not widths:
        return ""
    widest = max(widths, key=widths.__getitem__)
    count = len({(m.source, m.row.target) for m in widths})
    span = " to ".join(dict.fromkeys(f"±{x:.1%}" for x in (min(widths.values()), widths[widest])))
    step = _next_step(widest, evidence.effort(widest) or Effort(), widths[widest])
    return f"{pluralize(count, 'target')} at {span}. {step}"


def _next_step(m: Measurement, effort: Effort, width: float) -> str:
    from benchmill.timing.stopping import MAX_REPEATS  # It imports NumPy.

    goal, repeats = f"±{effort.tolerance * 100:g}%", m.row.repeats or 1
    if "shared-device" in m.flags:
        return "Another process was using the device: stop it, and measure again."
    # With few repeats, most of the width is Student's t, which a few more bring down.
    factor = 3 if repeats < 4 else max(math.ceil((width / effort.tolerance) ** 2), 2)
    if factor > _MAX_FACTOR or repeats * factor > MAX_REPEATS:
        return f"This machine is too noisy for {goal}: measure again on an idle one."
    if effort.repeats != "auto":
        return f"For narrower intervals, set repeats to {repeats * factor}."
    budget = effort.budget * factor
    timeout = f" and timeout to {2 * budget:g}" * (0 < (effort.timeout or 0) < 2 * budget)
    return f"For narrower intervals, set budget to {budget:g}{timeout}."
