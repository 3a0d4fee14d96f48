"""Turn the command's arguments into a search, and refuse what cannot be searched."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmill.config import ConfigError
from benchmill.config.document import Node
from benchmill.config.quick import require_data_used, with_data, with_defaults
from benchmill.deploy.quick import QUICK_TASK, load_argument, read_any_facts, require_loadable
from benchmill.deploy.tune.rounds import RoundRunner
from benchmill.deploy.tune.space import (
    Goal,
    Space,
    goal_keys,
    goal_of,
    rules_of,
    searchable_targets,
    value_of,
)
from benchmill.deploy.tune.tuner import Tuner
from benchmill.machine.fingerprint import this_machine
from benchmill.pipeline.resources import find_config
from benchmill.planning.commits import with_commits
from benchmill.report import terminal
from benchmill.runner.pauses import active_time
from benchmill.spec.registry import TASKS
from benchmill.spec.target import Suite, Target
from benchmill.table.bounds import BOUNDS, Bounds
from benchmill.table.sizing import Demand
from benchmill.tasks.search import CAPACITY, rules_of_task


class Started(NamedTuple):
    tuner: Tuner
    goal: Goal
    suite: Suite
    base: Path
    """The folder that the config's paths are relative to."""
    budget: float


def start(
    text: str,
    overrides: Mapping[str, Node],
    data: Path | None,
    goal: Goal | None,
    bounds: Bounds,
    demand: Demand,
    flags: Sequence[str],
    began: float,
    budget: float | None,
) -> Started:
    if flags and not flags[0].startswith("-"):
        raise ConfigError(f"`tune` takes one model or config, and {flags[0]} is a second")
    # Without its goal's keys, a config's batch sizes and streams would be dropped as it is read.
    usual = rules_of_task(TASKS[QUICK_TASK])[0]
    wanted = goal or (CAPACITY if demand.rate else "")
    bounded = wanted != CAPACITY or bounds.given.keys() & usual.bound_keys.keys()
    if bounded and wanted in list(usual.goals)[1:]:
        overrides = with_defaults(overrides, goal_keys(usual, wanted, bounds))
    overrides = with_data(overrides, data)
    suite, model, _ = load_argument(text, overrides, matrix=False, task=_task_for(bounds))
    targets = searchable_targets(suite)
    # With `fresh`, a later round keeps what an earlier one has built.
    suite = suite.model_copy(update={"targets": tuple(targets), "fresh_since": time.time()})
    require_data_used(suite, data)
    rules, say = rules_of(like := targets[0]), partial(terminal.say, terminal.console())
    goal = goal or (CAPACITY if demand.rate and CAPACITY in rules.goals else goal_of(suite))
    if goal not in rules.goals:
        raise ConfigError(f"--goal is {goal}, but this config has only {', '.join(rules.goals)}")
    if demand.rate and BOUNDS["latency"].metric not in like.settings.metrics:
        raise ConfigError(f"--rate counts requests, and {like.settings.task} answers none")
    bounds, budget = _checked(bounds, goal, targets), budget or rules.default_budget

    suite = with_commits(suite)
    facts = None
    if not (like.settings.remote or like.settings.starts_server):
        facts = read_any_facts(require_loadable(suite, model, began + budget - active_time()))
    if not rules.tunes_own and (spec := like.instance.spec).random_weights:
        say(f"{spec.name} has random weights, so the search will end with no package.")
    machine = this_machine(look_for_gpus=like.placement.device != "cpu")
    space = Space(suite, goal, machine, facts or {}, bounds)
    tuner = Tuner(space, RoundRunner(suite, machine, flags), bounds, say)
    return Started(tuner, goal, suite, Path.cwd() if model else find_config(text).parent, budget)


def _task_for(bounds: Bounds) -> str:
    """For a model with no config, return the first task that can be held to the bounds."""
    needed = {BOUNDS[name].metric for name in bounds.given}
    searchable = (name for name, task in TASKS.usable.items() if task.search_rules)
    able = (x for x in (QUICK_TASK, *searchable) if needed <= TASKS[x].metrics.keys())
    return next(able, QUICK_TASK)


def _checked(bounds: Bounds, goal: Goal, targets: Sequence[Target]) -> Bounds:
    """Add the config's own bounds on time, and refuse bounds that the task cannot be held to."""
    rules, settings = rules_of(targets[0]), targets[0].settings
    for name in bounds.given:
        if BOUNDS[name].metric not in settings.metrics:
            raise ConfigError(f"{BOUNDS[name].option} does not apply to {settings.task}")
    if goal == CAPACITY:
        for name, key in rules.bound_keys.items():
            if name not in bounds.given and (
                own := [x for t in targets if (x := value_of(t, key))]
            ):
                bounds = replace(bounds, **{name: min(own)})
        limits = [bounds.given[name] for name in rules.bound_keys if name in bounds.given]
        if not (limits and all(0 < limit < math.inf for limit in limits)):
            options = " or ".join(BOUNDS[name].option for name in rules.bound_keys)
            raise ConfigError(f"a search for capacity needs {options}, in ms above 0")
    if problem := rules.bounds_problem(targets[0], asdict(bounds)):
        raise ConfigError(problem)
    return bounds
