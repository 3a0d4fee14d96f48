import copy
import json
import re
import sys
from pathlib import Path

import pytest
import torch

from benchmill.config import ConfigError
from benchmill.results.status import TargetError
from benchmill.tasks.training import run, trial
from benchmill.tasks.training.own import unwrapped
from tests.support import figures, job_for, measure, plan_of, workload, write_config
from tests.tasks import own_step

FILE = Path(own_step.__file__)
SEGMENTING = {"model": "segmenter", "loss": "dice", "data": "in_order"}


def keys_for(model, **keys):
    """A value that names a function of own_step.py stands for it."""
    own = {k: f"{FILE}:{v}" for k, v in keys.items() if hasattr(own_step, str(v))}
    models = {model: {"factory": f"{FILE}:{model}"}} if hasattr(own_step, model) else None
    return {"task": "training", "model": model, "models": models, "batch_size": 4} | keys | own


def training(folder, **keys):
    return workload(folder, **keys_for(**keys))


def loss_after(task, updates):
    for _ in range(updates):
        task.call()
        task.after()
    return task.check()["loss"]


def flops_after(task, updates):
    loss_after(task, updates)
    return (task.describe().metrics | task.check()).get("flops_per_sample", 0) * 1e9


def line_of(text):
    (number,) = (n for n, line in enumerate(FILE.read_text().splitlines(), 1) if text in line)
    return re.escape(f"{FILE}:{number}") + r"\b"


@pytest.mark.parametrize("data", ["in_order", "stream", "by_sampler"])
@pytest.mark.parametrize("memory_format", ["contiguous", "channels_last"])
def test_the_users_step_gives_the_weights_of_a_plain_loop(tmp_path, data, memory_format):
    keys = SEGMENTING | {"data": data, "optimizer": "adagrad", "memory_format": memory_format}
    task = training(tmp_path, **keys)
    model = copy.deepcopy(task.module).to(memory_format=torch.contiguous_format)
    optimizer, losses = own_step.adagrad(model), []
    for images, masks in list(own_step.in_order(4))[:2] * 3:  # The third batch is not whole.
        optimizer.zero_grad()
        (loss := own_step.dice(model(images), masks)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert loss_after(task, 6) == pytest.approx(sum(losses) / 6, rel=1e-4)
    torch.testing.assert_close(task.module.state_dict(), model.state_dict(), atol=1e-4, rtol=0)
    assert task.describe().flags == []


@pytest.mark.parametrize("precision", ["bf16", "amp-bf16"])
def test_the_users_step_runs_in_16_bits_with_workers(tmp_path, precision):
    task = training(tmp_path, **SEGMENTING, precision=precision, workers=1)
    assert 0 < loss_after(task, 3) < 1
    assert task.min_calls == 4
    del task._batches, task._feed  # The garbage collector would take seconds to end its worker.


def test_a_slow_loader_of_the_users_is_flagged(tmp_path):
    _, rows = measure(tmp_path, **keys_for(**SEGMENTING | {"data": "slow"}), threads=1, repeats=1)
    assert "loader-bound" in rows[0].flags, rows[0].reason
    assert 40 <= figures(rows)["data_time"] < figures(rows)["step_time"]
    assert json.loads(rows[0].params)["loss"] == "own_step.py:dice"


def test_two_ranks_share_the_users_data_and_match_one(tmp_path):
    keys = SEGMENTING | {"data": "logged", "optimizer": "adagrad", "epochs": 2, "repeats": 1}
    log = tmp_path / "samples.log"
    job, rows = measure(
        tmp_path, **keys_for(**keys, batch_size=8), ranks=2, env={"SAMPLE_LOG": str(log)}
    )
    assert rows[0].status == "ok", rows[0].reason
    pairs = [line.split() for line in log.read_text().splitlines()]
    first, second = ([int(index) for rank, index in pairs if rank == own] for own in "01")
    first, second = first[8:24], second[8:24]  # The gradient check takes the first batch.
    assert sorted(first[:8] + second[:8]) == sorted(first[8:] + second[8:]) == list(range(16))
    assert first[:8] != first[8:]

    model = training(tmp_path, **keys, batch_size=8).module
    optimizer, data = own_step.adagrad(model), own_step.logged(8).tensors
    for epoch in (slice(8), slice(8, 16)):
        optimizer.zero_grad()
        for share in (first[epoch], second[epoch]):
            images = data[0][share]
            (own_step.dice(model(images).contiguous(), data[1][share]) / 2).backward()
        optimizer.step()
    trained = torch.load(job.folder / "trained/run-1.pt")["model"]
    torch.testing.assert_close(trained, model.state_dict(), atol=1e-4, rtol=0)


def test_validation_uses_the_users_loss(tmp_path):
    task = training(tmp_path, model="nets:mlp", loss="squared", mode="evaluate")
    task.validation.start()
    task.validation.call()
    assert 7 < task.validation.metrics()["val_loss"] < 7.5


@pytest.mark.parametrize(
    "model",
    [
        "one_column", "one_axis", "numbers_first", "time_first", "unit_length", "all_zero",
        "scores_and_penalty", "own_losses",
    ],
)  # fmt: skip
def test_each_output_gets_a_gradient(tmp_path, model):
    task = training(tmp_path, model=model)
    task.call()
    heads = task.module.heads[model == "numbers_first" :]
    assert all(head.weight.grad.abs().max() > 1e-6 for head in heads)


def test_a_models_own_losses_are_summed_as_they_are(tmp_path):
    assert loss_after(training(tmp_path, model="own_losses"), 1) == pytest.approx(5, abs=1e-3)


def test_a_dict_is_passed_by_name_and_the_output_named_loss_is_the_whole_loss(tmp_path):
    task = training(tmp_path, model="tagger", data="sentences")
    batch = torch.arange(5)[None], torch.ones(1, 5), torch.tensor([1])
    expected = unwrapped(task.module)(*batch)["loss"].item()
    assert loss_after(task, 1) == pytest.approx(expected)


@pytest.mark.parametrize("data", ["synthetic", "boxes"])
def test_ssdlite_trains_all_of_its_heads(tmp_path_factory, data):
    task = training(tmp_path_factory.mktemp("ssd"), model="ssdlite", data=data, batch_size=2)
    task.call()
    head = unwrapped(task.module).head
    for part in (head.classification_head, head.regression_head):
        assert all(parameter.grad is not None for parameter in part.parameters())
        assert sum(parameter.grad.abs().sum() for parameter in part.parameters()) > 0


@pytest.mark.parametrize("precision", ["fp32", "amp-fp16"])
def test_sparse_tables_train_in_the_rows_that_are_used(tmp_path, precision):
    task = training(tmp_path, model="recommender", lr=0.1, precision=precision)
    tables = task.module.bag.weight, task.module.rows
    before = [table.clone() for table in tables]
    loss_after(task, 3)
    for old, new in zip(before, tables, strict=True):
        assert not old[:25].equal(new[:25]) and old[25:].equal(new[25:])


FIRST, SECOND = 2 * 64 * 27 * 8, 2 * 64 * 72 * 2
FROZEN, ADAPTER = 2 * 32 * 32, 2 * 32 * 4
ENCODER = 2 * 5 * (4 * 16 * 16 + 2 * 16 * 32) + 4 * 5 * 5 * 16


@pytest.mark.parametrize(
    ("keys", "flops"),
    [
        (SEGMENTING, 2 * FIRST + 3 * SECOND),
        (SEGMENTING | {"optimizer": "head_only"}, FIRST + 2 * SECOND),
        ({"model": "lora"}, 3 * FROZEN + 11 * ADAPTER),
        ({"model": "depthwise"}, 2 * (2 * 64 * 3 * 8 + 3 * 36 * 8 * 9 + 3 * 36 * 8 * 2 * 4)),
        ({"model": "attention"}, 2 * 2 * 5 * 4 * 16 + 3 * ENCODER),
    ],
)
@pytest.mark.parametrize("forgets", [False, True])
def test_flops_are_those_of_the_passes_that_run(tmp_path, monkeypatch, keys, flops, forgets):
    for limit in ("_LARGE_PASS", "_LARGE_TENSOR") * forgets:
        monkeypatch.setattr(trial, limit, 0)
    task = training(tmp_path, **keys)
    assert flops_after(task, 1) == pytest.approx(flops)
    assert task.work["flops"] == pytest.approx(4 * flops)


def test_the_least_flops_cover_the_backward_pass(tmp_path):
    def metrics(model):
        found = training(tmp_path, model=model).describe().metrics
        return found["flops_per_sample"] * 1e9, found["min_flops_per_sample"] * 1e9

    flops, least = metrics("segmenter")
    assert least == pytest.approx(flops / 4)
    flops, least = metrics("attention")
    assert flops - least == pytest.approx(3 * 2 * 5 * 5 * 16)


def test_a_batch_of_another_shape_ends_the_flops_however_late_it_comes(tmp_path):
    task = training(tmp_path, **SEGMENTING | {"data": "growing"})
    assert flops_after(task, 10) and "flops" in task.work
    assert not flops_after(task, 1) and "flops" not in task.work


@pytest.mark.parametrize(
    ("data", "loss"),
    [
        ("in_order", torch.nn.functional.mse_loss),
        ("pixel_classes", torch.nn.functional.cross_entropy),
        ("smaller_masks", None),
    ],
)
def test_with_no_loss_the_users_labels_are_used_or_the_row_is_flagged(tmp_path, data, loss):
    task = training(tmp_path, model="segmenter", data=data)
    assert task.describe().flags == ([] if loss else ["unused-labels"])
    if loss:
        images, labels = next(iter(getattr(own_step, data)(4)))
        expected = loss(task.module(images), labels).item()
        assert loss_after(task, 1) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"loss": "unreduced"}, line_of("def unreduced") + r".*\[4, 2, 8, 8\], not a scalar"),
        ({"loss": "number"}, line_of("def number(") + ".*a float, not a tensor"),
        ({"loss": "detached"}, line_of("def detached") + ".*no trained weight"),
        ({"loss": "misspelt"}, "AttributeError.*" + line_of("is misspelt")),
        ({"loss": f"{FILE}:absent"}, "has no function 'absent'"),
        ({"data": "synthetic"}, line_of("def dice") + ".*class numbers"),
        ({"data": "empty"}, line_of("def empty") + ".*no whole batch of 4"),
        ({"batch_size": 11}, line_of("def in_order") + ".*no whole batch of 11"),
        ({"data": "grey"}, r"\[4, 1, 8, 8\].*" + line_of("def grey") + ".*3 channels"),
        ({"data": "fixed_size"}, line_of("def fixed_size") + ".*of 4, but makes 5"),
        ({"data": "uneven"}, line_of("def uneven") + ".*none has an axis of 4"),
        ({"data": "two_loaders"}, line_of("def two_loaders") + ".*a tuple, not a DataLoader"),
        ({"data": "triples"}, line_of("def triples") + r".*must be \(inputs, labels\)"),
        ({"data": "raising"}, "KeyError.*" + line_of("that raises")),
        ({"data": "raising", "workers": 1}, r": KeyError: \d+ \(at " + line_of("that raises")),
        ({"data": "hanging", "hang_timeout": 0.4}, "hung at " + line_of("that hangs")),
        ({"data": "stream", "epochs": 1}, line_of("def stream") + ".*`epoch_steps`"),
        ({"model": "nets:mlp", "loss": None, "data": "far_labels"}, "do not fit 16 classes"),
        ({"optimizer": "no_optimizer"}, line_of("def no_optimizer") + ".*not an optimizer"),
        ({"optimizer": "lbfgs"}, line_of("def lbfgs") + ".*closure"),
        (
            {"model": "recommender", "loss": None, "data": "synthetic", "optimizer": "adamw"},
            "adamw cannot train rows, whose gradient is sparse",
        ),
    ],
)
def test_a_fault_in_the_users_code_is_named(tmp_path, keys, message):
    with pytest.raises(TargetError, match=message):
        training(tmp_path, **SEGMENTING | keys).inspect()


def test_a_file_that_does_not_parse_is_named(tmp_path):
    (tmp_path / "unparsed.py").write_text("\ndef loss(outputs labels): pass")
    with pytest.raises(TargetError, match=r"SyntaxError.*/unparsed\.py:2"):
        training(tmp_path, model="nets:mlp", loss="unparsed.py:loss")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"loss": "mse"}, "loss should be `file.py:function`"),
        ({"data": "seg.py"}, "data should be .*`file.py:function`"),
        ({"data": "image-foldr"}, "Did you mean 'imagefolder'"),
        ({"optimizer": "gone.py:make"}, r"optimizer: there is no file .*gone\.py"),
        ({"mixup": 0.2}, "in its loader"),
        ({"epochs": 1, "mode": "converge"}, "set mode: train"),
    ],
)
def test_a_mistake_in_the_config_stops_the_plan(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        job_for(tmp_path, **keys_for(**SEGMENTING | keys))


def test_functions_in_files_of_one_name_are_different_targets(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "loss.py").touch()
    benchmark = {"task": "training", "model": "resnet18", "loss": ["a/loss.py:f", "b/loss.py:f"]}
    jobs = plan_of(write_config(tmp_path, {"b": benchmark})).selected
    assert [job.target.params["loss"] for job in jobs] == benchmark["loss"]


STEP = """
import torch
from pathlib import Path

def loss(outputs, labels):
    import step_gain
    return outputs.mean() * step_gain.GAIN * float(Path(__file__).with_name("gain").read_text())

class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        import step_pixels
        return torch.full((1, 28, 28), step_pixels.GAIN), 0

def load(batch):
    return Images()
"""


def test_an_edit_to_what_the_functions_import_or_read_leads_to_a_new_result(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    files = {"step.py": STEP, "step_gain.py": "GAIN = 2", "step_pixels.py": "GAIN = 1.0"}
    for name, text in (files := files | {"gain": "3"}).items():
        (tmp_path / name).write_text(text)
    keys = {"model": "fashion-mlp", "loss": "step.py:loss", "data": "step.py:load", "workers": 1}
    job = job_for(tmp_path, **keys_for(**keys))[1]
    run.prepare(job)
    first = job.folder
    del sys.modules["step"], sys.modules["step_gain"]
    for name, text in files.items():
        assert plan_of(tmp_path / "test.yaml").selected[0].folder == first
        (tmp_path / name).write_text(text + "\n")
        assert plan_of(tmp_path / "test.yaml").selected[0].folder != first, name
        (tmp_path / name).write_text(text)


def test_workers_are_added_to_a_stream_only_if_it_splits_itself(tmp_path):
    assert loss_after(training(tmp_path, **SEGMENTING | {"data": "split_stream"}, workers=2), 2) > 0
    with pytest.raises(TargetError, match="gives every worker the same samples"):
        loss_after(training(tmp_path, **SEGMENTING | {"data": "stream"}, workers=2), 2)
