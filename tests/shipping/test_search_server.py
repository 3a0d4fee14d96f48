"""The search of a server's flags, on a made-up server whose rate is its number of slots."""

import pytest

from benchmill.config import load_mapping
from benchmill.deploy.tune.space import Space
from benchmill.deploy.tune.start import start
from benchmill.deploy.tune.tuner import Tuner
from benchmill.machine.fingerprint import this_machine
from benchmill.results.rows import plan_columns
from benchmill.runner.pauses import active_time
from benchmill.table.bounds import Bounds
from benchmill.table.measurements import group
from benchmill.table.sizing import Demand
from benchmill.table.sources import Source
from benchmill.tasks.search import CAPACITY
from tests.analysis.made import figure
from tests.support import write_config

MODELS = {"m": {"serve": ["sh", "{port}", "{slots}"], "served_model": "tiny"}}


class Rounds:
    pace = 0.0

    def interleaves(self, first, others):
        return False

    def seconds(self, label, targets):
        return len(targets)

    def run(self, label, targets, deadline, planned_end=None):
        rows = []
        for target in targets:
            columns = plan_columns(target) | {"device": "cpu"}
            del columns["target"]
            rate = target.settings.serve_args["slots"]
            values = {"throughput": rate, "token_throughput": 8 * rate, "ttft_max": 100}
            rows += [figure(target.name, x, 0.002, name, **columns) for name, x in values.items()]
        return Source(label, None, group(rows))


@pytest.mark.parametrize(("slots", "in_final"), [(3, [2, 3]), (10, [10])])
def test_a_far_slower_set_up_leaves_the_final_round_to_the_winner(tmp_path, slots, in_final):
    keys = {"task": "generation", "model": "m", "serve_args": {"slots": [2, slots]}}
    config = {"device": "cpu", "models": MODELS, "benchmarks": {"b": keys}}
    suite, bounds = load_mapping(config, tmp_path, {}), Bounds(ttft=500)
    space = Space(suite, CAPACITY, this_machine(False), {}, bounds)
    result = Tuner(space, Rounds(), bounds, lambda line: None).tune(active_time() + 1000)
    assert [each.target.settings.serve_args["slots"] for each in result.finalists] == in_final
    assert result.confirmed
    assert result.speedup[1].value == pytest.approx(slots / 2)


@pytest.mark.parametrize(("budget", "winner"), [(None, 4), (600, 2)])
def test_a_slow_server_is_searched_to_the_end_unless_there_is_a_budget(
    tmp_path, monkeypatch, budget, winner
):
    slow = Rounds()
    slow.seconds = lambda label, targets: 3600 * len(targets)
    monkeypatch.setattr("benchmill.deploy.tune.start.RoundRunner", lambda *arguments: slow)
    keys = {"task": "generation", "model": "m", "serve_args": {"slots": [2, 4]}}
    config, began = write_config(tmp_path, {"b": keys}, models=MODELS), active_time()
    search = start(str(config), {}, None, None, Bounds(ttft=500), Demand(), [], began, budget)
    result = search.tuner.tune(began + search.budget)
    assert result.winner.target.settings.serve_args == {"slots": winner}
