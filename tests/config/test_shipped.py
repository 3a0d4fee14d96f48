"""`convert`, the schema, and the configs that come with benchmill."""

import json

import pytest
import yaml
from jsonschema import Draft7Validator
from typer.testing import CliRunner

from benchmill.cli import app
from benchmill.pipeline.resources import shipped_configs
from tests.config.foreign import CONVNETS, SUPERBENCH, by_name, sample, suite_of
from tests.support import ROOT

SCHEMA = ROOT / "configs" / "benchmill.schema.json"
SHORT = "mode=benchmark_training_short"


def problems(text):
    validator = Draft7Validator(json.loads(SCHEMA.read_text()))
    return [error.message for error in validator.iter_errors(yaml.safe_load(text))]


def shipped(name):
    return suite_of(shipped_configs()[name]).targets


@pytest.mark.parametrize(
    ("file", "pairs"),
    [
        (SUPERBENCH, []),
        (SUPERBENCH, ["adaptive=true", "device=cpu", "only=lstm|mat"]),
        (CONVNETS, ["platform=Rack", "mode=full", "ranks=2", f"data_dir={ROOT}"]),
        (ROOT / "configs" / "a100.yaml", []),
        ("superbench-training.yaml", []),
        ("superbench-inference.yaml", []),
        ("convnets.yml", ["platform=DGXA100", SHORT]),
    ],
)
def test_a_converted_file_plans_the_same_targets(load, file, pairs):
    path = sample(file) if isinstance(file, str) else file
    result = CliRunner().invoke(app, ["convert", str(path), *(f"--set={pair}" for pair in pairs)])
    original, converted = suite_of(path, *pairs), load(result.stdout)
    assert (by_name(converted), converted.only) == (by_name(original), original.only)
    assert converted.monitor_interval == original.monitor_interval
    assert result.stdout.count("\n") < 2 * path.read_text().count("\n")
    assert problems(result.stdout) == []


def test_the_schema_is_current():
    """To renew it: benchmill schema > configs/benchmill.schema.json"""
    assert CliRunner().invoke(app, ["schema"]).stdout == SCHEMA.read_text()
    Draft7Validator.check_schema(json.loads(SCHEMA.read_text()))


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_fits_the_schema_and_plans_with_no_note(name):
    path = shipped_configs()[name]
    assert problems(path.read_text()) == []
    assert suite_of(path).notes == ()


@pytest.mark.parametrize(
    "keys",
    [
        "batchsize: 4",
        "precision: [fp16, fp61]",
        "batch_size: 0",
        "repeats: [1, 2]",
        "ranks: 2",
        "tolerance: 2",
    ],
)
def test_the_schema_finds_mistakes(keys):
    assert problems(f"benchmarks: {{b: {{task: inference, model: lstm, {keys}}}}}")


def measured(targets, *leaving_out):
    return {t.settings.model_dump_json(exclude=set(leaving_out)) for t in targets}


def test_training_8gpu_is_superbenchs_training():
    assert measured(shipped("training-8gpu")) == measured(
        suite_of(sample("superbench-training.yaml")).targets
    )


@pytest.mark.parametrize(
    ("name", "platform"), [("convnets-a100", "DGXA100"), ("convnets-v100", "DGX1V-16G")]
)
def test_the_convnets_configs_are_nvidias_recipes(name, platform):
    theirs = suite_of(sample("convnets.yml"), f"platform={platform}", SHORT, "ranks=all").targets
    assert measured(shipped(name)) == measured(theirs)


def has_kernels(columns):
    """A GPU has no int4 matmul or int8 LSTM, and ONNX Runtime only emulates int8 on one."""
    lacks_int8 = columns.get("runtime") == "onnxruntime" or columns.get("model") == "lstm"
    return columns.get("precision") not in ("int4", "int8" if lacks_int8 else "int4")


def test_a100_covers_superbenchs_inference():
    theirs = suite_of(sample("superbench-inference.yaml")).targets
    how = ["boundary", "pin_memory", "device_clock", "tf32_optional", "seed", "calls_per_step"]
    how += ["pause", "autotune", "tensor_cores", "ranks", "max_bytes", "size", "test"]
    how += ["memory_format", "cuda_graph"]
    runnable = [t for t in theirs if has_kernels(t.settings.columns())]
    assert measured(runnable, *how) - measured(shipped("a100"), *how) == set()


@pytest.mark.parametrize("name", ["a100", "h100", "t4"])
def test_a_gpu_config_has_each_runtime_at_its_best(name):
    targets = [t for t in shipped(name) if t.settings.task == "inference"]
    assert {t.placement.numa for t in targets} == {"local"}
    usual = [t.settings for t in targets if t.benchmark in ("vision", "language")]
    assert {(s.memory_format, s.cuda_graph) for s in usual} == {("auto", "auto")}
    assert ("onnxruntime", "int8") not in {(s.runtime, s.precision) for s in usual}  # Emulated.
    assert {t.placement.numa for t in shipped(name) if t.settings.task == "copy"} == {None}
