"""A target is named by its resolved settings, and `params` holds those that apply."""

import json
from itertools import permutations
from typing import Literal

import pytest

import benchmill
from benchmill.config import load_mapping
from benchmill.results.rows import plan_columns
from benchmill.spec.registry import TASKS
from benchmill.spec.target import Target
from benchmill.tasks.matmul.spec import MatmulSettings

RESNET = {"task": "inference", "model": "resnet50"}


@pytest.fixture
def targets(tmp_path):
    def load(*parts, **top):
        return load_mapping({"benchmarks": {"b": list(parts)}, **top}, tmp_path, {}).targets

    return load


def params(target):
    return json.loads(plan_columns(target)["params"])


@pytest.mark.parametrize(
    "keys",
    [
        {"steps": 5, "timeout": 9},
        {"gpus": "all", "device": "cuda"},
        {"image_size": 224, "pin_memory": False},
        {"env": {"HF_TOKEN": "hf_abcdef", "PYTHONPATH": "/home/me/code"}},
    ],
)
def test_what_does_not_change_the_measurement_keeps_the_name(targets, keys):
    assert targets(RESNET | keys)[0].name == targets(RESNET)[0].name


def test_each_measurement_has_its_own_name_in_any_config(targets):
    keys = [{}, {"seed": 1}, {"threads": 1}, {"image_size": 64}, {"boundary": "host"}, {"numa": 0}]
    keys += [{"env": {"OMP_NUM_THREADS": n}} for n in (1, 2)]
    keys += [{"runtime": "ort", "memory_format": x} for x in ("contiguous", "channels_last")]
    alone = [targets(RESNET | each)[0].name for each in keys]
    assert len(set(alone)) == len(keys)
    together = targets(*(RESNET | each for each in keys))
    assert [target.name for target in together] == alone
    assert [t.variant["variant.env.OMP_NUM_THREADS"] for t in together[6:8]] == ["1", "2"]


def test_a_models_definition_is_in_its_name(targets):
    models = [{"timm": "resnet18"}, {"torchvision": "resnet18"}, {"timm": "resnet34"}]
    models += [{"timm": "resnet18", "weights": "random"}, {"timm": "resnet18", "num_classes": 5}]
    found = [targets(RESNET | {"model": "m"}, models={"m": model})[0] for model in models]
    assert len({target.name for target in found}) == len(models)
    assert [params(t)["weights"] for t in found[2:4]] == ["pretrained", "random"]


def test_a_revision_is_in_the_name_and_its_commit_only_in_params(targets):
    (target,) = targets(RESNET)

    def with_model(**values):
        return target.model_copy(update={"model": target.model.model_copy(update=values)}).named()

    pinned = with_model(commit="a" * 40)
    assert (pinned.name, params(pinned)["commit"]) == (target.name, "a" * 40)
    assert with_model(revision="v2").name != target.name


@pytest.mark.parametrize("task", sorted(TASKS.keys() - {"unsupported"}))
def test_writing_out_the_defaults_keeps_the_name(targets, task):
    model = {"generation": "llama3.2-1b", "inference": "resnet50", "training": "resnet50"}.get(task)
    given = {"task": task} | ({"model": model} if model else {})
    (plain,) = targets(given)
    written = json.loads(json.dumps(plain.settings.applied(plain.model)))
    assert "seed" in written
    assert targets(written)[0].name == plain.name


def test_a_name_follows_the_value_and_not_the_default():
    class Later(MatmulSettings):
        seed: int = 7
        precision: Literal["fp32"] = "fp32"
        added: int | None = None

    def name(settings):
        return Target(benchmark="b", name="", settings=settings).named().name

    assert name(Later()) == name(MatmulSettings(seed=7)) != name(MatmulSettings())
    assert name(Later(seed=0)) == name(MatmulSettings())


def test_params_hold_the_defaults_that_apply_and_no_others(targets):
    eager, int8 = map(params, targets(RESNET, RESNET | {"runtime": "ort", "precision": "int8"}))
    assert eager.items() >= {"compile": False, "boundary": "device", "weights": "random"}.items()
    assert eager.keys().isdisjoint({"optimization", "calibrator", "pin_memory", "seq_len"})
    assert int8.items() >= {"optimization": "all", "calibrator": "minmax"}.items()
    assert "compile" not in int8


def test_no_name_depends_on_the_order_of_the_config(targets):
    parts = [{"env": {"MODE": "fast"}}, {"env": {"MODE": "slow"}}, {"steps": 9}, {}]
    names = set()
    for order in permutations(parts):
        found = targets(*({"task": "matmul"} | part for part in order))
        assert len({target.name for target in found}) == len(parts)
        names |= {(t.name, t.placement.env.get("MODE"), t.effort.steps) for t in found}
    assert len(names) == len(parts)


def test_folders_with_one_last_name_are_told_apart(targets, tmp_path):
    folders = ["x/cats/val", "x/dogs/val", "x/test"]
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
    found = targets(RESNET | {"data_dir": [*folders, "x/../x/cats/val"]})
    assert [params(target)["data_dir"] for target in found] == ["cats/val", "dogs/val", "test"]
    assert len({target.name for target in found}) == 3


def test_params_hold_no_secret_and_no_absolute_path(targets, tmp_path):
    (tmp_path / "nets.py").touch()
    models = {
        "m": {"factory": "nets.py:build"},
        "s": {"endpoint": "http://127.0.0.1:1/v1", "served_model": "x"},
    }
    models["s"]["extra_body"] = {"api_key": "hunter2"}
    disks = {"task": "disk", "folder": [str(tmp_path / "a/scratch"), str(tmp_path / "b/scratch")]}
    twins = [
        RESNET | {"model": "m", "env": {"HF_TOKEN": f"hunter{n}", "PYTHONPATH": str(tmp_path)}}
        for n in (2, 3)
    ]
    found = targets(disks, *twins, {"task": "generation", "model": "s"}, models=models)
    texts = {plan_columns(target)["params"] for target in found}
    assert len(texts) == 5
    assert not any("hunter" in text or "/" in text for text in texts)
    assert "weights" not in params(found[2])


def test_a_users_model_has_the_same_name_in_any_folder(tmp_path):
    names = set()
    for folder in (tmp_path / "here", tmp_path / "there"):
        folder.mkdir()
        (folder / "nets.py").touch()
        config = {"models": {"m": {"factory": "nets.py:f"}}, "benchmarks": {"b": RESNET}}
        (folder / "c.yaml").write_text(json.dumps(config).replace("resnet50", "m"))
        names |= set(benchmill.plan(folder / "c.yaml")["target"])
    assert len(names) == 1


@pytest.mark.parametrize(
    ("top", "devices"),
    [({}, ["cpu"]), ({"interleave": True}, ["cpu", "cuda"]), ({"interleave": False}, [])],
)
def test_targets_take_turns_on_a_cpu_by_default(tmp_path, top, devices):
    suite = load_mapping({"benchmarks": {"b": RESNET}, **top}, tmp_path, {})
    assert list(filter(suite.interleaves, ("cpu", "cuda"))) == devices
