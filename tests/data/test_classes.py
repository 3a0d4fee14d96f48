"""Labels and class folders mean the outputs that the model's own names say, or are refused."""

import json

import pytest
import torchvision
from timm.data import ImageNetInfo

from benchmill.config import ConfigError
from benchmill.data.labels import Classes, outputs_of
from benchmill.data.listing import number_classes
from benchmill.models import classes as model_classes
from benchmill.models.classes import classes_of
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelSpec
from tests.support import NETS, job_for

# Imagenette's tench, English springer and parachute, and their places among ImageNet's classes.
IMAGENETTE = {"n01440764": 0, "n02102040": 217, "n03888257": 701}
TWELVE = [str(number) for number in range(12)]


def outputs(labels, names):
    return list(outputs_of(dict.fromkeys(labels, "here"), Classes(names)).values())


def folders(root, names):
    for name in names:
        (root / "val" / name).mkdir(parents=True)
    return root / "val"


def spec(family, source="", **keys):
    return ModelSpec(name="m", family=family, source=source, **{"weights": "pretrained"} | keys)


def config_in(folder, names):
    (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    return folder


@pytest.mark.parametrize(
    ("labels", "names", "expected"),
    [
        (["Good", "BAD"], ["bad", "good"], [1, 0]),
        (["1", "0.0", "2,00"], ["a", "b", "c"], [1, 0, 2]),
        (["1", "2.0"], ["1", "2"], [0, 1]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (["-1", "1"], ["-1", "1"], [0, 1]),
        (["True", "False", "LABEL_1"], [], [1, 0, 1]),
        (["True", "False"], ["true", "false"], [0, 1]),
    ],
)
def test_labels_as_names_or_numbers(labels, names, expected):
    assert outputs(labels, names) == expected


@pytest.mark.parametrize(
    ("labels", "names"),
    [(["0", "1", "2"], ["1", "2", "3"]), (["-1", "1"], []), (["cat"], ["Cat", "CAT"])],
)
def test_ambiguous_labels(labels, names):
    with pytest.raises(TargetError, match="`classes`"):
        outputs(labels, names)


@pytest.mark.parametrize("model", [spec("timm", "resnet18.a1_in1k"), spec("torchvision", "vgg11")])
@pytest.mark.parametrize(
    "expected", [IMAGENETTE, {"tench": 0, "English_springer": 217}, {"2": 2, "10": 10, "999": 999}]
)
def test_some_of_imagenets_folders(tmp_path, model, expected):
    found = number_classes(folders(tmp_path, expected), classes_of(model))
    assert (found.outputs, found.count) == (expected, 1000)


def test_synsets_are_timms_for_any_model_of_that_size():
    for subset in ("1k", "12k", "21k-goog", "21k-miil", "22k", "22k-ms"):
        synsets = ImageNetInfo(f"imagenet-{subset}").label_names()
        assert classes_of(spec("factory", weights="random"), len(synsets)).synsets == synsets


def test_a_config_that_names_imagenets_classes(tmp_path):
    names = torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]
    val, model = folders(tmp_path, IMAGENETTE), spec("hf", path=config_in(tmp_path, names))
    assert number_classes(val, classes_of(model)).outputs == IMAGENETTE
    config_in(tmp_path, ["background", *names])
    assert number_classes(val, classes_of(model)).outputs["n02102040"] == 218
    with pytest.raises(TargetError, match=r"'background'.*`classes`"):
        number_classes(folders(tmp_path / "v2", TWELVE), classes_of(model))
    config_in(tmp_path, names[::-1])
    with pytest.raises(TargetError, match="`classes`"):
        number_classes(val, classes_of(model))


def test_names_come_from_a_folder_the_hub_or_beside_a_file(tmp_path, monkeypatch):
    val = folders(tmp_path, ["ant", "cat"])
    names = ["dog", "cat", "ant"]
    hub = {("a/b", "c0ffee"): {"id2label": dict(enumerate(names))}}
    hub["a/t", "c0ffee"] = {"label_names": names}
    monkeypatch.setattr(model_classes, "_from_hub", lambda *key: hub[key])
    for model in (
        spec("hf", path=config_in(tmp_path, names)),
        spec("hf", "a/b", commit="c0ffee"),
        spec("timm", "hf-hub:a/t", commit="c0ffee"),
        spec("onnx", path=tmp_path / "onnx/model.onnx"),
    ):
        assert number_classes(val, classes_of(model)).outputs == {"ant": 2, "cat": 1}


@pytest.mark.parametrize(
    "task", [{}, {"task": "training", "data": "imagefolder", "mode": "evaluate"}]
)
@pytest.mark.parametrize("names", [TWELVE, ["class2", "class10"], ["Zebra", "ant"]])
def test_folders_that_libraries_sort_differently_are_refused_by_plan(tmp_path, task, names):
    def plan(**model):
        models = {"m": {"factory": f"{NETS}:classifier", "preprocess": {}} | model}
        job_for(tmp_path, models=models, model="m", data_dir="." if task else "val", **task)

    val = folders(tmp_path, names)
    with pytest.raises(ConfigError, match=r"ambiguous.*`classes`"):
        plan()
    plan(classes=names)
    assert list(number_classes(val, Classes(), any_order=True).outputs) == sorted(names)


def test_splits_are_not_taken_for_two_classes(tmp_path):
    with pytest.raises(TargetError, match="parts of a data set"):
        number_classes(folders(tmp_path, ["train", "val"]), Classes())
