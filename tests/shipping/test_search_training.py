"""The search for training, on a made-up machine whose speeds and memory follow a formula."""

import json

import pytest

from benchmill.config import ConfigError, load_mapping, load_suite
from benchmill.deploy.tune import answer
from benchmill.deploy.tune.space import Space
from benchmill.deploy.tune.start import Started
from benchmill.deploy.tune.tuner import Tuner
from benchmill.machine.gpus import Gpus
from benchmill.planning.plan import Plan
from benchmill.results.rows import plan_columns
from benchmill.runner.pauses import active_time
from benchmill.table.bounds import NO_BOUNDS, Bounds
from benchmill.table.measurements import group
from benchmill.table.sizing import Demand
from benchmill.table.sources import Source
from tests.analysis.made import ended, figure
from tests.doubles.tensorrt_target import GPU
from tests.shipping.test_search import MACHINE

NET = "def build(batch_size): ...\ndef load(batch_size): ...\n"
GAINS = {"fp32": 1, "tf32": 1.5, "amp-bf16": 2, "amp-fp16": 1.9, "fp8": 2.5}
ERRORS = {"fp32": 1e-6, "tf32": 1e-3, "fp8": 0.2}


def metrics_of(settings, wait):
    """Grouping saves padding, a small batch has overhead, and activations fill the memory."""
    padding = 1 + 2 / settings.accumulation if settings.group_by_length else 3
    ms = 100 * padding * (1 + 4 / settings.batch_size) / GAINS[settings.precision]
    ms *= (1.2 if settings.activation_checkpointing else 1) * (1.1 if settings.compile else 1)
    waited = wait / (1 + (settings.workers or 0))
    memory = 100 + settings.batch_size * (2 if settings.activation_checkpointing else 20)
    return {
        "throughput": 1e3 * settings.accumulation * settings.batch_size / (ms + waited),
        "step_time": ms + waited,
        "data_time": waited,
        "peak_memory": memory,
        "gradient_error": ERRORS.get(settings.precision, 0.05),
    }


class Rounds:
    pace = 0.0

    def __init__(self, wait=0, fails=lambda settings: False):
        self.measured, self.calls, self._wait, self._fails = [], set(), wait, fails

    def interleaves(self, first, others):
        return True

    def seconds(self, label, targets):
        return len(targets)

    def run(self, label, targets, deadline, planned_end=None):
        rows = []
        for target in targets:
            self.measured.append(target.settings)
            self.calls.add((target.effort.warmup_steps, target.effort.steps))
            columns = plan_columns(target) | {"device": "cpu"}
            del columns["target"]
            if self._fails(target.settings):
                rows.append(ended(target.name, "failed", reason="net.py:3: oops", **columns))
                continue
            for metric, value in metrics_of(target.settings, self._wait).items():
                rows.append(figure(target.name, value, 0.002, metric, **columns))
        return Source(label, None, group(rows))


@pytest.fixture
def tune(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmill.machine.host.cpu_computes_in", lambda precision: True)
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "texts.csv").write_text("text\n" + "a few words\n" * 40)

    def tune(rounds=None, bounds=NO_BOUNDS, facts=(), gpu=None, output=None, **keys):
        config = {
            "device": "cuda" if gpu else "cpu",
            "models": {"net": {"factory": "net.py:build"}, "lm": {"hf": "some/model"}},
            "benchmarks": {"b": {"task": "training", "model": "net", "batch_size": 32} | keys},
        }
        suite = load_mapping(config, tmp_path, {})
        machine = MACHINE.model_copy(update={"gpus": Gpus(usable=(gpu,))}) if gpu else MACHINE
        space = Space(suite, "throughput", machine, dict(facts), bounds)
        tuner = Tuner(space, rounds or Rounds(), bounds, lambda line: None)
        result = tuner.tune(active_time() + 1000)
        if output:
            started = Started(tuner, "throughput", suite, tmp_path, 1000)
            answer.deliver(result, started, Demand(price=2), output)
        return result

    return tune


def changes(result):
    return result.space.changes(result.winner.target)


def test_it_finds_the_best_split_of_one_global_batch_and_pairs_it_with_the_users_own(tune):
    result = tune(rounds := Rounds(), model="lm", data_file="texts.csv")
    assert changes(result) == {
        "batch_size": 8, "group_by_length": True, "precision": "amp-bf16",
        "optimizer_batch_size": 32,
    }  # fmt: skip
    assert {x.accumulation * x.batch_size for x in rounds.measured} == {32}
    assert rounds.calls == {(1, 2)}  # So all of them time the same texts.
    assert not any(x.activation_checkpointing for x in rounds.measured)
    assert result.speedup[0] == "your set-up (pytorch fp32, batch 32)"
    assert result.speedup[1].value == pytest.approx(2 * (3 * 1.125) / (1.5 * 1.5))


@pytest.mark.parametrize(("own", "ranks"), [(24, 1), (7, 1), (6, 2)])
def test_an_odd_global_batch_is_kept_too(tune, own, ranks):
    tune(rounds := Rounds(), Bounds(memory=130), batch_size=own, ranks=ranks)
    assert {x.accumulation * x.batch_size * x.world for x in rounds.measured} == {own * ranks}
    assert len({x.batch_size for x in rounds.measured}) > 1


def test_batch_norm_keeps_its_micro_batch_unless_the_config_lists_others(tune):
    facts, bounds = {"batch_norm": True}, Bounds(memory=500)
    result = tune(rounds := Rounds(), bounds, facts)
    assert {x.batch_size for x in rounds.measured} == {32}
    assert changes(result)["activation_checkpointing"]
    assert "your own set-up: over the bound on memory" in answer.sentences(result)
    assert any("batch norm" in line for line in answer.sentences(result))
    result = tune(None, bounds, facts, batch_size=[32, 16], optimizer_batch_size=32)
    assert result.winner.target.settings.batch_size == 16


def test_bounds_on_memory_and_on_gradients_hold(tune):
    winner = tune(None, Bounds(memory=200, gradient_error=1e-4)).winner.target.settings
    # Checkpointing costs 20%, and a batch of 4 would cost 78%.
    assert (winner.precision, winner.batch_size, winner.activation_checkpointing) == (
        "fp32", 32, True,
    )  # fmt: skip
    result = tune(None, Bounds(memory=50))
    assert result.winner is None and "102 MiB" in answer.sentences(result)[1]


def test_workers_are_tried_only_where_the_step_waits_for_data(tune):
    assert changes(tune(Rounds(wait=900), data="net.py:load"))["workers"] == 8
    tune(rounds := Rounds(), data="net.py:load")
    assert {x.workers for x in rounds.measured} == {None}


@pytest.mark.parametrize(
    ("capability", "precisions"),
    [
        ((7, 0), {"fp32", "amp-fp16"}),
        ((8, 0), {"fp32", "tf32", "amp-bf16"}),
        ((9, 0), {"fp32", "tf32", "amp-bf16", "fp8"}),
    ],
)
def test_a_gpu_gets_the_precisions_that_it_has(tune, capability, precisions):
    gpu = GPU.model_copy(update={"capability": capability})
    tune(rounds := Rounds(), gpu=gpu, model="lm", facts={"flops": 10, "linear_flops": 9})
    assert {x.precision for x in rounds.measured} == precisions


def test_candidates_with_a_loader_take_turns_so_that_their_speed_up_is_paired(tune, tmp_path):
    keys = {"task": "training", "model": "net", "data": "net.py:load", "workers": [0, 2]}
    config = {"device": "cpu", "interleave": True, "results": str(tmp_path / "results")}
    config |= {"models": {"net": {"factory": "net.py:build"}}, "benchmarks": {"b": keys}}
    first, second = Plan(load_mapping(config, tmp_path, {}), MACHINE).selected
    assert first.group and first.group == second.group


def test_a_short_budget_goes_first_to_the_users_own_set_up_and_the_likely_winner(tune):
    rounds = Rounds()
    rounds.seconds = lambda label, targets: 250 * len(targets)
    tune(rounds, model="lm", data_file="texts.csv")
    assert [(x.precision, x.batch_size) for x in rounds.measured[:2]] == [
        ("fp32", 32), ("amp-bf16", 16),
    ]  # fmt: skip


def test_a_key_that_is_otherwise_left_alone_is_searched_over_the_configs_list(tune):
    tune(rounds := Rounds(), threads=[1, 2])
    assert {x.threads for x in rounds.measured} == {1, 2}


def test_a_compilation_that_overruns_costs_neither_other_steps_nor_the_final_round(tune):
    rounds = Rounds(wait=900)
    whole = rounds.run
    rounds.run = lambda label, targets, *ends: (
        None if any(t.settings.compile for t in targets) else whole(label, targets, *ends)
    )
    rounds.built = lambda targets: {target.name for target in targets}
    result = tune(rounds, data="net.py:load")
    assert result.confirmed and changes(result)["workers"] == 8


def test_no_change_is_advised_where_nothing_gains(tune):
    result = tune(precision="fp32")
    assert changes(result) == {} and "that is your own set-up" in answer.sentences(result)


def test_an_error_in_the_users_code_ends_the_search_and_is_told_once(tune):
    result = tune(rounds := Rounds(fails=lambda settings: True))
    assert result.winner is None and len(rounds.measured) < 10
    assert sum("net.py:3: oops" in line for line in answer.sentences(result)) == 1


def test_the_answer_is_a_config_that_loads_from_its_own_folder(tune, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret123")
    keys = {"data": "net.py:load", "epochs": 3, "lr": 0.5, "env": {"HF_TOKEN": "hf_secret123"}}
    tune(Rounds(wait=900), output=(folder := tmp_path / "out/tuned"), **keys)
    (target,) = load_suite(folder / "config.yaml", {}).targets
    found = target.settings
    assert (found.precision, found.workers, found.epochs, found.lr) == ("amp-bf16", 8, 3, 0.5)
    assert found.data.file == target.model.path == tmp_path / "net.py"
    assert target.placement.env == keys["env"]
    assert not any("hf_secret123" in path.read_text() for path in folder.iterdir())
    manifest = json.loads((folder / "manifest.json").read_text())
    own = 300 * 1.125
    assert manifest["figures"]["speedup"]["value"] == pytest.approx((own + 900) / (own / 2 + 100))
    assert manifest["changes"]["workers"] == 8 and manifest["tuning"]["confirmed"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"batch_size": [8, 16]}, "keeps the global batch"), ({"ranks": [1, 2]}, "number of ranks")],
)
def test_targets_that_make_different_updates_are_refused(tune, keys, message):
    with pytest.raises(ConfigError, match=message):
        tune(**keys)
