from pathlib import Path

import pytest
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmill import load_results
from benchmill.data.batching import Batching, Draw
from benchmill.data.fashion_mnist import FashionMnist
from benchmill.data.labels import Classes
from benchmill.results.samples import read_samples
from benchmill.results.status import TargetError
from tests.pictures import draw_colours, write_idx
from tests.support import NETS, benchmill, figures, measure, workload, write_config

FOLDER = {"task": "training", "data": "imagefolder", "data_dir": "images", "batch_size": 8}


@pytest.fixture
def folder(tmp_path):
    draw_colours(tmp_path / "images/train", each=16)
    draw_colours(tmp_path / "images/val", each=5)
    return tmp_path


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs dataset-fashion-mnist"
)
def test_fashion_mlp_learns_fashion_mnist_through_the_pipeline(tmp_path):
    recipe = {"lr": 0.05, "lr_schedule": "cosine", "label_smoothing": 0.1, "batch_size": 128}
    benchmark = {"task": "training", "model": "fashion-mlp", "data": "fashion-mnist", "epochs": 3}
    config = write_config(tmp_path, {"b": benchmark | recipe}, defaults={"threads": 1})
    run = benchmill("run", config, cwd=tmp_path)
    assert run.returncode == 0, run.stdout
    assert "epoch 2/3: loss" in run.stderr
    top1 = (
        load_results(tmp_path / "results/test").query("metric == 'top1'").set_index("case")["value"]
    )
    assert list(top1.index) == ["", "epoch=1", "epoch=2", "epoch=3"]
    assert top1[""] == top1["epoch=3"] >= 85


def test_a_killed_run_goes_on_and_ends_where_an_unbroken_one_does(folder):
    keys = FOLDER | {"model": "nets:dropping", "epochs": 4, "repeats": 1, "workers": 2, "lr": 0.003}
    keys |= {"augmentation": "autoaugment", "mixup": 0.2, "lr_schedule": "cosine", "threads": 1}
    keys |= {"warmup_epochs": 1, "env": {"DIE_AT": str(folder / "mark")}}
    job, rows = measure(folder, **keys)
    unbroken = figures(rows)
    assert unbroken["top1"] > 70
    assert unbroken["top1"] % 5 == 0  # All 20 images count, though batches of 8 leave some over.

    (folder / "mark").write_text("26")  # In the third epoch, of 8 + 3 steps each.
    assert "SIGKILL" in measure(folder, **keys)[1][0].reason
    _, rows = measure(folder, **keys)
    assert read_samples(job.folder).devices[0].repeats[0].whole.resumed_after == [2]
    assert [figures(rows)[name] for name in ("loss", "val_loss")] == [
        unbroken["loss"],
        unbroken["val_loss"],
    ]

    # The trained weights can be evaluated, and score what they scored in training.
    models = {"m": {"factory": f"{NETS}:dropping", "weights": str(job.folder / "trained/run-1.pt")}}
    evaluated = figures(
        measure(folder, **FOLDER, models=models, model="m", mode="evaluate", repeats=1)[1]
    )
    assert evaluated["val_loss"] == pytest.approx(unbroken["val_loss"])
    assert "loss" not in evaluated
    assert evaluated["throughput"] == pytest.approx(8000 / evaluated["step_time"])


def test_a_slow_loader_is_flagged_and_its_wait_reported_apart(tmp_path):
    draw_colours(tmp_path / "images", each=2, side=700)
    _, rows = measure(tmp_path, **FOLDER, model="nets:classifier", workers=0, threads=1, repeats=1)
    found = figures(rows)
    assert "loader-bound" in rows[0].flags
    assert found["data_time"] + found["compute_time"] == pytest.approx(found["step_time"])


def test_bad_data_is_named(folder):
    def inspect(**keys):
        workload(folder, **FOLDER | {"model": "nets:classifier", "workers": 1} | keys).inspect()

    with pytest.raises(TargetError, match=r"4 classes, but resnet18 has 1000; set num_classes: 4"):
        inspect(model="resnet18", image_size=32)
    inspect(model="resnet18", image_size=32, num_classes=4)
    with pytest.raises(TargetError, match="has 64 images, and one step takes 80"):
        inspect(optimizer_batch_size=80)
    with pytest.raises(TargetError, match="does not hold FashionMNIST"):
        inspect(data="fashion-mnist")
    with pytest.raises(TargetError, match=r"samples of the shape \(1, 28, 28\)"):
        inspect(data="fashion-mnist", data_dir=write_idx(folder / "idx", 8, 8))
    (folder / "empty").mkdir()
    with pytest.raises(TargetError, match="empty holds no images"):
        inspect(data_dir="empty")
    (folder / "images/train/tint2/3.png").write_bytes(b"\x89PNG broken")
    with pytest.raises(TargetError, match=r"^\S+tint2/3\.png is not a readable image"):
        inspect(batch_size=64)


def test_evaluation_follows_the_models_classes_and_recipe(folder):
    def validation(**model):
        keys = FOLDER | {"mode": "evaluate", "workers": 0, "batch_size": 20}
        return workload(folder, **keys, models={"m": model}, model="m").validation

    names = ["tint3", "tint1", "tint2", "tint0"]
    how = {"resize": 20, "mean": [0.5], "std": [0.25]}
    found = validation(factory=f"{NETS}:classifier", classes=names, preprocess=how)
    (pixels,), labels = next(found._feed.epoch(0))
    steps = [v2.Resize(20), v2.CenterCrop(16), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    theirs = ImageFolder(folder / "images/val", v2.Compose([*steps, v2.Normalize([0.5], [0.25])]))
    for image, number in theirs:
        same = (pixels - image).abs().amax((1, 2, 3)) < 1e-4
        assert labels[same].tolist() == [names.index(theirs.classes[number])]

    found = validation(torchvision="squeezenet1_1", weights="random", num_classes=4)
    found.start()
    found.call()
    assert list(found.metrics()) == ["val_loss"]


def test_fashion_mnist_is_numbered_by_the_models_classes(tmp_path):
    folder = Path(write_idx(tmp_path / "idx", 8, 8))
    draw, backwards = Draw(list(range(8)), 0), Classes(list("9876543210"))
    own, turned = (FashionMnist(folder, True, x)[draw][1] for x in (Classes(), backwards))
    assert torch.equal(turned, 9 - own)


def test_a_quant_model_calibrates_on_the_real_images(folder):
    keys = FOLDER | {
        "model": "efficientnet-quant-b0",
        "num_classes": 4,
        "workers": 0,
        "smoke": True,
    }
    limit = workload(folder, **keys).module.features[0][0].quantizer.limit
    assert limit < 2.7  # No normalised pixel is larger, but noise reaches 3.9.


def test_ranks_share_validation_without_padding_and_reshuffle_each_epoch():
    def taken(seed, epoch):
        shards = [Batching(21, 4, rank, 3, steps=2, seed=seed, epoch=epoch) for rank in range(3)]
        return torch.tensor([i for shard in shards for draw in shard for i in draw.indices])

    assert taken(None, 0).sort().values.tolist() == list(range(21))
    assert torch.equal(taken(0, 1), taken(0, 1))
    assert not torch.equal(taken(0, 1), taken(0, 2))
