"""Turn the command's arguments into a search, and refuse what cannot be searched."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmill.config import ConfigError
from benchmill.config.document import Node
from benchmill.config.quick import require_data_used, with_data, with_defaults
from benchmill.deploy.quick import load_argument, read_any_facts, require_loadable
from benchmill.deploy.tune.rounds import RoundRunner
from benchmill.deploy.tune.space import Goal, Space, goal_of, rules_of, searchable_targets
from benchmill.deploy.tune.tuner import Tuner
from benchmill.machine.fingerprint import this_machine
from benchmill.planning.commits import with_commits
from benchmill.report import terminal
from benchmill.runner.pauses import active_time
from benchmill.table.choices import Bounds


def start(
    text: str,
    overrides: Mapping[str, Node],
    data: Path | None,
    goal: Goal | None,
    bounds: Bounds,
    flags: Sequence[str],
    deadline: float,
) -> tuple[Tuner, Goal]:
    if flags and not flags[0].startswith("-"):
        raise ConfigError(f"`tune` takes one model or config, and {flags[0]} is a second")
    if goal == "throughput":  # Or the config's batch sizes would be dropped as it is read.
        overrides = with_defaults(overrides, {"scenario": "offline"})
    suite, model, _ = load_argument(text, with_data(overrides, data), matrix=False)
    targets = searchable_targets(suite)
    # With `fresh`, a later round keeps what an earlier one has built.
    suite = suite.model_copy(update={"targets": tuple(targets), "fresh_since": time.time()})
    require_data_used(suite, data)
    spec, say = targets[0].instance.spec, partial(terminal.say, terminal.console())
    if problem := rules_of(targets[0]).bounds_problem(targets[0], asdict(bounds)):
        raise ConfigError(problem)

    suite = with_commits(suite)
    facts = read_any_facts(require_loadable(suite, model, seconds=deadline - active_time()))
    assert facts
    if spec.random_weights:
        say(f"{spec.name} has random weights, so the search will end with no package.")
    machine = this_machine(look_for_gpus=targets[0].placement.device != "cpu")
    goal = goal or goal_of(suite)
    space, rounds = Space(suite, goal, machine, facts), RoundRunner(suite, machine, flags)
    return Tuner(space, rounds, bounds, say), goal
