"""Find where noise could change a conclusion. docs/measuring.md gives the rule.

Every value is shown with its interval, so a wide one is not worth a flag by itself.
"""

import math
from collections.abc import Iterator, Sequence

from benchmill.table.baselines import can_replace
from benchmill.table.measurements import Measurement, group_by, relative_width
from benchmill.table.ratios import MARGIN, Ratio, speed_ratio, speedup_of
from benchmill.table.speedups import missing_speedups

NOISY = "noisy"


def noisy(measurements: Sequence[Measurement]) -> Iterator[Measurement]:
    """Yield the measurements whose intervals leave open a question that the results answer."""
    timed = [m for m in measurements if m.headline and not m.smoke]
    for m in timed:  # Is its speed-up real?
        ratio = speedup_of(m)
        if ratio and ratio.interval and ratio.undecided and abs(math.log(ratio.value)) > MARGIN:
            yield m
    for narrow, wide in missing_speedups(timed):  # Does it really gain nothing?
        if _could_lose(speed_ratio(wide, narrow)):
            yield _noisier(narrow, wide)
    models = (m for m in timed if m.row.model and m.row.scenario not in ("search", "capacity"))
    for rivals in group_by(models, lambda m: (m.place, m.row.case, m.workload_key)).values():
        for job in {(m.row.scenario, m.settings.get("max_latency")): m for m in rivals}.values():
            able = [m for m in rivals if can_replace(m, job)]
            best = max(able, key=lambda m: speed_ratio(m, job).value)
            for m in able:  # Is the best really the best?
                if m.row.target != best.row.target and _could_lose(speed_ratio(best, m)):
                    yield _noisier(m, best)


def _could_lose(ratio: Ratio) -> bool:
    """Tell whether the side that is taken to be no slower could be slower by over the margin."""
    return (
        ratio.interval is not None and not ratio.distinct and ratio.interval[0] < 1 / (1 + MARGIN)
    )


def _noisier(*both: Measurement) -> Measurement:
    def width(m: Measurement) -> float:
        paired = speedup_of(m)
        return (paired.half_width if paired else m.rate and relative_width(m.rate)) or 0.0

    return max(both, key=width)
