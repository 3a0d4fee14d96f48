"""Texts and arrays calibrate, check, score and time a target."""

import csv

import numpy as np
import onnx
import pytest
import torch
import transformers

from benchmill.models.labelled import open_dataset
from benchmill.results.status import TargetError
from tests.support import workload
from tests.tasks.test_check import HARD_NETS

WORDS = [f"w{number}" for number in range(40)]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """A classifier of pairs, a file for it, and whether transformers gets each row right."""
    folder, random = tmp_path_factory.mktemp("texts"), np.random.default_rng(0)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(vocabulary)})
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=45, num_hidden_layers=1, initializer_range=0.3, **sizes
    )
    config.id2label = {0: "NO", 1: "YES"}
    model = transformers.BertForSequenceClassification(config).eval()
    for part in (tokenizer, model):
        part.save_pretrained(folder / "bert")
    rows = [
        [" ".join(random.choice(WORDS, random.integers(1, 7))) for _ in range(2)]
        + [random.choice(["no", "yes"])]
        for _ in range(60)
    ]
    with (folder / "pairs.csv").open("w") as file:
        csv.writer(file).writerows([["text", "text_pair", "label"], *rows])
    guesses = [model(**tokenizer(a, b, return_tensors="pt")).logits.argmax() for a, b, _ in rows]
    assert 5 < sum(guesses) < 55
    return folder, [row[2] == ["no", "yes"][x] for row, x in zip(rows, guesses, strict=True)]


def classify(folder, weights="pretrained", **keys):
    models = {"m": {"hf": "bert", "weights": weights}}
    keys = {"data_file": "pairs.csv", "calibration_samples": 10} | keys
    return workload(folder, models=models, model="m", **keys)


def test_accuracy_is_that_of_the_texts_that_do_not_calibrate(texts):
    folder, right = texts
    task = classify(folder, scenario="offline", batch_size=8)
    found, job = task.inspect(), task.request.job
    data = open_dataset(job.model, job.dataset)
    scored = [row for row, _ in data.held_out]
    assert sorted(scored + [row for row, _ in data.calibration]) == list(range(60))
    assert found.metrics["top1"] == pytest.approx(100 * np.mean([right[row] for row in scored]))
    assert (found.metrics["agreement"], found.evidence["checked_samples"]) == (100, 50)
    assert found.evidence["input_shapes"][0] == [8, 16]  # The longest pair has 15 tokens.


def test_random_weights_are_not_scored_against_labels(texts):
    found = classify(texts[0], weights="random").inspect()
    assert (found.metrics["agreement"], "top1" in found.metrics) == (100, False)


def test_cut_texts_are_flagged(texts):
    assert "truncated-text" in classify(texts[0], seq_len=8).inspect().flags


@pytest.fixture
def score(tmp_path):
    def load(batch=6, model=None, **arrays):
        np.savez(tmp_path / "a.npz", **arrays)
        models = {"m": {"factory": f"{HARD_NETS}:time_first"} | (model or {})}
        models["m"] = {key: value for key, value in models["m"].items() if value}
        keys = {"data_file": "a.npz", "calibration_samples": 4, "max_error": 9}
        return workload(
            tmp_path, models=models, model="m", scenario="offline", batch_size=batch, **keys
        )

    return load


STEPS = np.random.default_rng(0).normal(size=(44, 7, 9))
BEST = STEPS[:, 0, :3].argmax(1)


def test_arrays_are_fed_by_name_and_scored_past_the_reference(score, monkeypatch):
    monkeypatch.setattr("benchmill.models.reference._REAL", (24, 1e12))
    found = score(label=BEST, steps=STEPS).inspect()
    assert (found.metrics["top1"], found.metrics["agreement"]) == (100, 100)
    assert (found.evidence["checked_samples"], found.evidence["top1_samples"]) == (24, 40)
    assert score(label=BEST, scale=-1, steps=STEPS).inspect().metrics["top1"] == 0


@pytest.mark.parametrize("batch", [7, 9])
def test_arrays_follow_the_batch_axis_where_another_is_as_long(score, batch):
    assert score(batch, steps=STEPS, label=BEST).inspect().metrics["top1"] == 100


def test_arrays_follow_the_batch_axis_of_a_file(score, tmp_path):
    helper, kind = onnx.helper, onnx.TensorProto.FLOAT
    graph = helper.make_graph(
        [helper.make_node("Gather", ["steps", "first"], ["scores"])],
        "first step",
        [helper.make_tensor_value_info("steps", kind, [7, "batch", 9])],
        [helper.make_tensor_value_info("scores", kind, ["batch", 9])],
        [onnx.numpy_helper.from_array(np.array(0), "first")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    onnx.save(model, tmp_path / "a.onnx")
    task = score(7, {"factory": None, "onnx": "a.onnx"}, x=STEPS, label=STEPS[:, 0].argmax(1))
    assert task.inspect().metrics["top1"] == 100


@pytest.mark.parametrize(("classes", "labels"), [([2, 1, 0], 2 - BEST), ([1, 2, 3], BEST + 1.0)])
def test_classes_numbers_the_labels_of_arrays(score, classes, labels):
    task = score(model={"classes": classes}, steps=STEPS, label=labels)
    assert task.inspect().metrics["top1"] == 100


def test_agreement_counts_the_predictions_that_changed(score):
    task = score(steps=STEPS)
    run, job = task._session.run, task.request.job
    task._session.run = lambda: run() + torch.tensor([0.5, 0, 0])
    rows = [row for row, _ in open_dataset(job.model, job.dataset).held_out]
    same = ((STEPS[:, 0, :3] + [0.5, 0, 0]).argmax(1) == BEST)[rows]
    metrics = task.inspect().metrics
    assert metrics["agreement"] == pytest.approx(100 * same.mean())
    assert (metrics["agreement"] < 100, "top1" in metrics) == (True, False)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": STEPS}, "'x' is neither `label` nor one of the model's inputs.*steps, scale"),
        ({"steps": STEPS[:, :5]}, r"has the shape \(6, 5, 9\), but m takes \(7, 6, 9\)"),
        ({"steps": STEPS * np.nan}, "NaN"),
        ({"steps": STEPS, "label": BEST + 1}, "has the label 3, but the model's 3 classes"),
    ],
)
def test_arrays_that_do_not_fit(score, arrays, cause):
    with pytest.raises(TargetError, match=cause):
        score(**arrays).inspect()
