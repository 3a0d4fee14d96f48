"""A package's `encode` against the libraries' own preprocessing, and `export` by its command."""

import errno
import json
import runpy
import shutil
from functools import partial

import numpy as np
import onnx
import onnx.parser
import pytest
import tokenizers
import torch
from torchvision import transforms

from benchmill.deploy.export import package as packages
from benchmill.deploy.export import worker
from benchmill.results.status import TargetError
from tests.analysis.made import command
from tests.models.test_recipes import IMAGES, TEXTS, save_tokenizer
from tests.shipping.test_export import draft
from tests.support import benchmill, build_for, job_for, write_config

HEADER = '<ir_version: 8, opset_import: ["": 17]>'
TOKENS = ", ".join(
    f"int64[batch, length] {name}"
    for name in ("input_ids", "attention_mask", "token_type_ids", "position_ids")
)
# The sum of each token's id, type and position, over the tokens that `counted` shows.
TEXT_GRAPH = """g ({tokens}, float[1] speed) => (float[batch, 1] y) <int64[1] axis = {{1}}> {{
    a = Add(input_ids, token_type_ids)  b = Add(a, position_ids)  c = Mul(b, {counted})
    d = ReduceSum(c, axis)  e = Cast<to = 1>(d)  y = Mul(e, speed) }}"""
IMAGE_GRAPH = """g (float[batch, 3, 16, 16] x) => (float[batch, 2] y)
<float[3, 2] w = {1, 2, 3, 4, 5, -6}> {
    a = ReduceMax<axes = [2, 3], keepdims = 0>(x)  y = MatMul(a, w) }"""
SIDES = {"padding_side": "left", "truncation_side": "left", "model_max_length": 12}
TARGET = {"model": "m", "runtime": "onnxruntime", "calibration_samples": 1}


def save_graph(folder, text):
    onnx.save(onnx.parser.parse_model(f"{HEADER}\n{text}"), folder / "model.onnx")


def text_model(folder, counted="attention_mask"):
    (folder / "m").mkdir()
    save_graph(folder / "m", TEXT_GRAPH.format(tokens=TOKENS, counted=counted))
    rows = [f"{a},{b}" for a in TEXTS for b in TEXTS[:3]]
    (folder / "pairs.csv").write_text("\n".join(["text,text_pair", *rows]))
    keys = {"onnx": "m/model.onnx", "dims": {"length": 16}, "inputs": {"speed": {"value": 2}}}
    return save_tokenizer(folder / "m", **SIDES), {"m": keys}


def built(folder, models, **keys):
    plan, job = job_for(folder, models=models, **TARGET, **keys)
    build_for(plan, job)
    draft(job, folder / "package")
    return job


def shipped(job, folder):
    manifest = worker.write_package(job, folder / "package")
    return manifest, runpy.run_path(str(folder / "package/predict.py"))


def test_encode_makes_every_input_as_the_tokenizer_does_and_loads_it_once(tmp_path, monkeypatch):
    tokenizer, models = text_model(tmp_path)
    manifest, module = shipped(built(tmp_path, models, data_file="pairs.csv"), tmp_path)
    loads, load = [], tokenizers.Tokenizer.from_file
    monkeypatch.setattr(tokenizers.Tokenizer, "from_file", lambda x: loads.append(x) or load(x))
    for columns in ([TEXTS], [TEXTS[::2][:2]], [TEXTS, TEXTS[::-1]]):
        ours = module["encode"](*columns)
        options = {"padding": True, "truncation": True, "return_token_type_ids": True}
        theirs = dict(tokenizer(*columns, **options))
        positions = (np.cumsum(theirs["attention_mask"], 1) - 1).clip(0)
        theirs |= {"position_ids": positions.tolist(), "speed": [2]}
        assert {name: array.tolist() for name, array in ours.items()} == theirs
        assert module["load"]()(**ours)["y"].shape == (len(columns[0]), 1)
    assert len(loads) == 1
    figures = {name: figure.value for name, figure in manifest.figures.items()}
    assert min(figures["package_throughput"], figures["package_encode_time"]) > 0
    with pytest.raises(ValueError, match="encode takes a list"):
        module["encode"]("one text")


def test_a_model_that_sees_its_padding_gets_the_padding_that_was_measured(tmp_path):
    _, models = text_model(tmp_path, counted="input_ids")
    _, module = shipped(built(tmp_path, models, data_file="pairs.csv"), tmp_path)
    assert module["encode"](["w1"])["input_ids"].shape == (1, 16)


def test_with_no_data_the_built_in_texts_check_the_package_and_it_keeps_its_own_limit(tmp_path):
    _, models = text_model(tmp_path)
    tokenizer = save_tokenizer(tmp_path / "m", model_max_length=40)
    manifest, module = shipped(built(tmp_path, models), tmp_path)
    assert "package_encode_time" in manifest.figures
    for text in ("w1", "w2 " * 50):
        theirs = tokenizer([text], truncation=True)["input_ids"]
        assert module["encode"]([text])["input_ids"].tolist() == theirs


def test_a_tokenizer_that_gives_other_tokens_than_were_measured_fails_the_check(tmp_path):
    _, models = text_model(tmp_path)
    job = built(tmp_path, models, data_file="pairs.csv")
    worker.inference.prepare(job)
    save_tokenizer(tmp_path / "m", **SIDES | {"truncation_side": "right"})
    with pytest.raises(TargetError, match="`encode` makes another input_ids"):
        shipped(job, tmp_path)


def test_encode_prepares_files_images_and_arrays_as_torchvision_does(tmp_path):
    save_graph(tmp_path, IMAGE_GRAPH)
    files = [tmp_path / f"images/{number % 2}/{number}.png" for number in range(len(IMAGES))]
    for file, image in zip(files, IMAGES, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        image.save(file)
    how = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    models = {"m": {"onnx": "model.onnx", "preprocess": how | {"resize": 19}}}
    _, module = shipped(built(tmp_path, models, data_dir="images"), tmp_path)
    steps = [transforms.Resize(19), transforms.CenterCrop(16), transforms.ToTensor()]
    theirs = torch.stack([*map(transforms.Compose([*steps, transforms.Normalize(**how)]), IMAGES)])
    given = [files[0], str(files[1]), IMAGES[2], np.array(IMAGES[3])]
    np.testing.assert_allclose(module["encode"](given)["x"], theirs, atol=1e-6)
    assert "pillow==" in (tmp_path / "package/requirements.txt").read_text()


SECRET = "made-up-secret-1234"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    _, models = text_model(folder := tmp_path_factory.mktemp("run"))
    keys = {
        "task": "inference",
        "data_file": "pairs.csv",
        "env": {"MY_TOKEN": SECRET},
        "repeats": 1,
    }
    done = benchmill("run", write_config(folder, {"b": TARGET | keys}, models=models), cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


def export(run, output):
    return command("export", run / "results/test", "onnxruntime", "--output", output)


def test_a_package_holds_its_own_speed_and_no_secret(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    result = export(run, tmp_path)
    assert result.exit_code == 0, result.output
    assert not [path for path in tmp_path.iterdir() if SECRET.encode() in path.read_bytes()]
    manifest = json.loads((tmp_path / "manifest.json").read_bytes())
    assert {"latency_mean", "package_latency"} <= manifest["figures"].keys()
    assert "auto" not in manifest["settings"].values()


@pytest.mark.parametrize("name", ["tokenizer.json", "model.onnx"])
def test_a_file_that_changed_since_the_run_is_refused(run, tmp_path, monkeypatch, name):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    file = run / "m" / name
    original = file.read_bytes()
    file.write_bytes(original.replace(b"w1", b"w!").replace(b"Add", b"Sub"))
    result = export(run, tmp_path / "out")
    file.write_bytes(original)
    assert result.exit_code == 2 and f"{name} has changed since" in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_full_disk_is_named(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    with monkeypatch.context() as patch:  # A worker that dies with no word, on a full disk.
        patch.setattr(packages.execute, "call", partial(packages.execute.call, python=["false"]))
        usage = shutil.disk_usage(tmp_path)._replace(free=0)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        died = export(run, tmp_path / "out")

    def write_text(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(packages, "write_text", write_text)
    for result in (died, export(run, tmp_path / "out")):
        assert result.exit_code == 1 and "the disk is full" in result.stderr
    assert not (tmp_path / "out").exists()
