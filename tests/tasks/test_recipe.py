import pytest
import torch
import torchvision

from benchmill.config import ConfigError
from benchmill.tasks.training import recipe
from benchmill.tasks.training.spec import TrainingSettings
from tests.support import job_for


def settings(**keys):
    return TrainingSettings(model="m", **keys)


def rates(**keys):
    chosen = settings(lr=2.0, **keys)
    return [recipe.learning_rate(chosen, epoch) for epoch in range(chosen.epochs)]


def test_schedules():
    assert rates(epochs=5, warmup_epochs=4) == [0.5, 1, 1.5, 2, 2]
    assert rates(epochs=6, warmup_epochs=2, lr_schedule="linear") == [1, 2, 2, 1.5, 1, 0.5]
    step = rates(epochs=90, lr_schedule="step")
    assert [step[e] for e in (29, 30, 59, 60, 80)] == pytest.approx([2, 0.2, 0.2, 0.02, 0.002])


def test_cosine_equals_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    scheduler, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8, 0.1), [1.0, 2.0]
    for _ in range(8):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates(epochs=10, warmup_epochs=2, lr_schedule="cosine", end_lr=0.1) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("kind", ["sgd", "rmsprop", "adamw"])
def test_weight_decay_spares_every_batch_norm(kind):
    with torch.device("meta"):
        module = torchvision.models.resnet50()

    def spared(**keys):
        optimizer = recipe.make_optimizer(module, settings(optimizer=kind, **keys), "sgd")
        assert type(optimizer).__name__.lower() == kind
        free = [group for group in optimizer.param_groups if group["weight_decay"] == 0]
        return sum(parameter.numel() for group in free for parameter in group["params"])

    assert (spared(), spared(bn_weight_decay=True)) == (53_120, 0)


def test_mixup_blends_images_and_labels_alike():
    labels = torch.arange(6)
    (mixed,), soft = recipe.mix((torch.eye(6),), labels, alpha=5.0, classes=6)
    assert torch.equal(mixed, soft)
    assert soft.sum(dim=1).tolist() == pytest.approx([1] * 6)


def test_label_smoothing():
    scores, labels = torch.randn(5, 7, requires_grad=True), torch.arange(5)
    surprise = -scores.log_softmax(dim=1)
    expected = 0.9 * surprise.diagonal().mean() + 0.1 * surprise.mean()
    assert recipe.loss_of((scores,), labels, 0.1, 7).item() == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ranks": 8, "optimizer_batch_size": 128}, "no update would be made"),
        ({"data": "imagefolder"}, "needs data_dir"),
        ({"data": "imagefolder", "data_dir": "gone"}, "there is no folder .*gone"),
        ({"data_dir": "."}, "set `data`"),
        ({"model": "bert-base", "mixup": 0.2}, "cannot blend the tokens"),
        ({"runtime": "pytorch"}, "a key of generation, inference"),
    ],
)
def test_contradictions(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        job_for(tmp_path, **{"task": "training", "model": "resnet18", **keys})
