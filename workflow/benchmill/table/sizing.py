"""How many replicas of a choice hold a rate, and what they cost."""

import math
from typing import NamedTuple

from benchmill.table.measurements import Measurement

# A rate that held for one trial is at the edge of its bound, where p99 climbs steeply. The interval
# is that of the mean process, and leaves out a slower replica, a slower hour and a longer burst.
HEADROOM = 0.2


class Demand(NamedTuple):
    rate: float | None = None
    """Requests a second, over all replicas."""
    price: float | None = None
    """Of one replica, for an hour."""


class Sizing(NamedTuple):
    replica_rate: float
    """The requests a second to give one replica: the low end of its interval, or under arrivals
    the measured rate less `HEADROOM`, if that is lower."""
    replicas: int | None
    cost_per_hour: float | None
    cost_per_million: float | None
    """At the demand's rate, idle capacity included, or at `replica_rate` if it has none."""
    cost_unit: str


def under_arrivals(m: Measurement) -> bool:
    """Tell whether its times include the wait behind other requests."""
    return m.row.scenario in ("server", "search", "capacity", "replay")


def found_capacity(m: Measurement) -> bool:
    """Tell whether its load is the highest that held the bounds in its own settings."""
    return under_arrivals(m) and not (m.row.scenario == "replay" or _offered_rate(m))


def _offered_rate(m: Measurement) -> float | None:
    rate = m.settings.get("request_rate")
    return rate if isinstance(rate, int | float) else None


def measured_rate(m: Measurement) -> float:
    """By chance, more requests can end in a window than were sent in it."""
    return min(m.positive("throughput") or 0, _offered_rate(m) or math.inf)


def size(m: Measurement, demand: Demand) -> Sizing | None:
    """Return None if its throughput is unknown, or its interval reaches 0."""
    if not (row := m.metrics.get("throughput")) or not row.value:
        return None
    most = measured_rate(m) * (1 - HEADROOM * under_arrivals(m))
    if (safe := most if row.ci_low is None else min(most, row.ci_low)) <= 0:
        return None
    replicas = math.ceil(demand.rate / safe) if demand.rate else None
    serves, tokens = "latency_p99" in m.task.metrics, m.positive("token_throughput")
    if tokens:
        unit, each = (
            "output tokens" if serves else "tokens",
            m.positive("output_tokens") or tokens / row.value,
        )
    else:
        unit, each = "requests" if serves else "samples", 1.0
    if demand.price is None:
        return Sizing(safe, replicas, None, None, unit)
    hourly = demand.price * (replicas or 1)
    return Sizing(
        safe, replicas, hourly, 1e6 * hourly / (3600 * (demand.rate or safe) * each), unit
    )
