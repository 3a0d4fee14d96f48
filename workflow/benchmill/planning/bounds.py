"""Upper bounds on how long targets take, from their settings alone."""

import math
from collections.abc import Sequence

from benchmill.spec.target import Target


def measuring_seconds(target: Target, all_gpus: int | None = None) -> float | None:
    """Return the most that a target spends on warm-up and timed calls, or None if unlimited.

    `all_gpus` is how many `gpus: all` stands for, where that is known.
    """
    bounds = _by_budget(target, all_gpus), target.effort.timeout
    return min((bound for bound in bounds if bound is not None), default=None)


def _by_budget(target: Target, all_gpus: int | None) -> float | None:
    effort, settings, placement = target.effort, target.settings, target.placement
    if not settings.supported:
        return 0.0
    # These run for a count of calls or to the end of a search, whatever the budget.
    if effort.steps or effort.warmup_steps or not settings.obeys_budget:
        return None
    turns = target.gpus if target.gpus_take_turns and placement.device != "cpu" else 1
    count = all_gpus if turns == "all" else turns
    return count * (effort.budget + effort.duration) if count else None


def describe_bound(targets: Sequence[Target], fleet: bool) -> str:
    bounds = [measuring_seconds(target) for target in targets]
    each = " on each node" if fleet else ""
    total = f"at most {format_duration(sum(filter(None, bounds)))} of measuring{each}"
    if (unbounded := bounds.count(None)) == len(targets):
        return "their time has no bound without a `timeout`"
    if unbounded:
        total += f", and {unbounded} whose time has no bound without a `timeout`"
    timeouts = [target.effort.timeout for target in targets]
    if None in timeouts:
        return f"{total}; builds, start-up and checks come on top"
    longest = format_duration(sum(filter(None, timeouts)))
    return f"{total}; {longest} with start-up, if all were to time out"


def format_duration(seconds: float) -> str:
    """Return text such as "2 h 5 min", rounded up."""
    if seconds < 120:
        return f"{math.ceil(seconds)} s"
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
