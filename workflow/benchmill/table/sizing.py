"""How many replicas of a choice hold a rate, and what they cost."""

import math
from typing import NamedTuple

from benchmill.table.measurements import Measurement


class Demand(NamedTuple):
    rate: float | None = None
    """Requests a second, over all replicas."""
    price: float | None = None
    """Of one replica, for an hour."""


class Sizing(NamedTuple):
    replica_rate: float
    """The requests a second that one replica is sure to hold: the low end of its interval."""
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


def size(m: Measurement, demand: Demand) -> Sizing | None:
    """Return None if its throughput is unknown, or its interval reaches 0."""
    if not (row := m.metrics.get("throughput")) or not row.value:
        return None
    if (safe := row.value if row.ci_low is None else row.ci_low) <= 0:
        return None
    # By chance, more requests can end in a window than were sent in it.
    safe = min(safe, _offered_rate(m) or safe)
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
