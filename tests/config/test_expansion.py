import csv
import io
import json

import pytest
from typer.testing import CliRunner

import benchmill
from benchmill.cli import app
from benchmill.config import load_mapping


def one(keys, model="resnet50", top=""):
    return f"{top}\nbenchmarks:\n  b: {{task: inference, model: {model}, {keys}}}\n"


def test_defaults(load):
    suite = load(one(""))
    (target,) = suite.targets
    settings = target.settings
    assert (suite.name, target.placement.device) == ("mine", "auto")
    assert (settings.runtime, settings.precision, settings.scenario) == (
        "pytorch",
        "fp32",
        "online",
    )
    assert load(one("scenario: offline")).targets[0].settings.batch_size == 32


def test_lists_multiply_and_online_is_one_target_of_batch_one(load):
    suite = load(
        one(
            "runtime: [pytorch, onnxruntime, tensorrt], precision: [fp16, int8], "
            "scenario: [online, offline], batch_size: [32, 128], "
            "exclude: [{runtime: pytorch, precision: int8}]",
            model="[resnet50, densenet169]",
        )
    )
    assert len({target.name for target in suite.targets}) == len(suite.targets) == 2 * 5 * 3
    sizes = {(t.settings.scenario, t.settings.batch_size) for t in suite.targets}
    assert sizes == {("online", 1), ("offline", 32), ("offline", 128)}


def test_a_key_multiplies_only_the_targets_that_it_affects(load):
    keys = "runtime: [pytorch, onnxruntime], compile: [false, true], seq_len: [16, 32]"
    models = [t.model.name for t in load(one(keys, "[resnet50, bert-base]")).targets]
    assert (models.count("resnet50"), models.count("bert-base")) == (3, 6)


def test_excluding_a_batch_size_keeps_online(load):
    keys = "scenario: [online, offline], batch_size: 128, exclude: [{batch_size: [64, 128]}]"
    assert [t.settings.scenario for t in load(one(keys)).targets] == ["online"]


def test_a_size_multiplies_only_the_models_that_have_it(load):
    keys = "hidden_size: [768, 1024, 96], exclude: [{hidden_size: 1024}]"
    targets = load(one(keys, "[bert-base, lstm]")).targets
    assert [t.settings.hidden_size for t in targets] == [None, 96, 768, 96]
    assert targets[0].name == load(one("", "bert-base")).targets[0].name
    assert len(load(one("layers: [1, 2]")).targets) == 1


def test_a_benchmark_may_be_a_list(load):
    suite = load("benchmarks: {b: [{task: vector}, {task: matmul}, {task: vector}]}")
    assert [(t.benchmark, t.settings.task) for t in suite.targets] == [
        ("b", "vector"),
        ("b", "matmul"),
    ]


def test_defaults_reach_the_tasks_that_know_them(load):
    suite = load("""
defaults: {runtime: onnxruntime, steps: 5, env: {A: 1, B: no}, exclude: [{runtime: tensorrt}]}
benchmarks:
  i: {task: inference, model: lstm, steps: 9, env: {A: "2"}}
  t: {task: training, model: lstm}
""")
    inference, training = suite.targets
    assert (inference.settings.runtime, inference.effort.steps) == ("onnxruntime", 9)
    assert inference.placement.env == {"A": "2", "B": "no"}
    assert training.effort.steps == 5


def test_smoke_keeps_the_targets_and_cuts_their_sizes():
    real, smoke = benchmill.plan("a100"), benchmill.plan("a100", {"smoke": True})
    assert list(real["target"]) == list(smoke["target"])
    assert smoke["batch_size"].max() == 2
    params = [json.loads(p) for p in smoke["params"][smoke["model"] != ""]]
    assert {(p.get("seq_len"), p.get("image_size")) for p in params} == {(8, None), (None, 64)}


def test_smoke_has_a_folder_of_its_own(load):
    assert load(one(""), "smoke=true").name == "mine-smoke"
    assert load(one("", top="smoke: true"), "smoke=false").name == "mine"


def test_the_command_lines_device_wins_over_a_benchmarks(load):
    text = one("device: cuda", top="device: cpu")
    assert load(text).targets[0].placement.device == "cuda"
    assert load(text, "device=cpu").targets[0].placement.device == "cpu"


def test_only_is_a_regular_expression_whatever_it_looks_like(load):
    text = one("", "[resnet50, resnet101, vgg11]")
    assert [t.model.name for t in load(text, "only=101").selected] == ["resnet101"]
    assert [t.model.name for t in load(text, "only=[v]gg|net50").selected] == ["resnet50", "vgg11"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_files(load, encoding):
    text = one("scenario: offline").replace("\n", "\r\n")
    assert load(text, encoding=encoding).targets == load(one("scenario: offline")).targets


def test_yaml_traps(load):
    suite = load(one("scenario: offline, batch_size: 010, tolerance: 1e-2", top="name: 1.10"))
    target = suite.targets[0]
    assert (suite.name, target.settings.batch_size, target.effort.tolerance) == ("1.10", 10, 0.01)


def test_a_merged_key_may_be_replaced(load):
    suite = load("""
x-base: &base {task: inference, model: lstm, precision: fp16}
benchmarks:
  b: {<<: *base, precision: bf16}
""")
    assert suite.targets[0].settings.precision == "bf16"


def test_keys_without_effect_are_noted(load):
    notes = load(one("seq_len: 16, exclude: [{precision: int8}]")).notes
    assert ["seq_len has no effect" in notes[0], "no target matches" in notes[1]] == [True, True]


def test_turning_off_what_a_runtime_lacks_is_no_error(load):
    (note,) = load(one("runtime: tensorrt, memory_format: contiguous")).notes
    assert "memory_format has no effect" in note
    with pytest.raises(benchmill.ConfigError, match="memory_format has no effect"):
        load(one("runtime: tensorrt, memory_format: channels_last"))


def test_plan_csv_has_the_columns_of_results_up_to_params():
    result = CliRunner().invoke(app, ["plan", "demo", "--csv", "--set", "only=^train"])
    (row,) = csv.DictReader(io.StringIO(result.stdout))
    assert " ".join(row) == (
        "benchmark target task model runtime precision scenario batch_size ranks params"
    )
    assert (row["task"], row["model"], row["ranks"]) == ("training", "resnet50", "1")


def test_a_mapping_stands_in_for_a_file(tmp_path):
    (tmp_path / "nets.py").write_text("")
    config = {
        "models": {"m": {"factory": "nets.py:build"}},
        "benchmarks": {"b": {"task": "inference", "model": "m"}},
    }
    suite = load_mapping(config, tmp_path, {"smoke": True})
    assert (suite.name, suite.targets[0].model.path) == ("benchmill-smoke", tmp_path / "nets.py")
