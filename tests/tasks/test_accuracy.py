import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torchvision.transforms import v2

from benchmill.config import ConfigError
from benchmill.data.images import load_batch
from benchmill.data.listing import draw_apart, list_images
from benchmill.results.status import TargetError
from benchmill.spec.model import Preprocess
from tests import nets
from tests.pictures import draw_images
from tests.support import NETS, workload


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder of images and weights, and the model's top-1 by torchvision's own loader."""
    folder = tmp_path_factory.mktemp("accuracy")
    draw_images(folder / "images", each=200)
    to_input = v2.Compose(
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.25])]
    )
    data = torchvision.datasets.ImageFolder(folder / "images", to_input)
    pixels, labels = torch.stack([x for x, _ in data]), torch.tensor(data.targets)
    torch.manual_seed(0)
    model, _ = nets.classifier(1)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(120):
        batch = 2 * torch.randint(len(labels) // 2, (32,))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(pixels[batch]), labels[batch]).backward()
        optimizer.step()
    torch.save(model.state_dict(), folder / "weights.pt")
    right = dict(
        zip((path for path, _ in data.samples), model(pixels).argmax(1) == labels, strict=True)
    )
    _, held_out = draw_apart(list_images(folder / "images"), 32, seed=0)
    return folder, 100 * np.mean([right[str(path)] for path in held_out])


def inspect(folder, model_keys=(), **keys):
    model = {
        "factory": f"{NETS}:classifier",
        "weights": "weights.pt",
        "preprocess": {"mean": 0.5, "std": 0.25},
    }
    keys = {"scenario": "offline", "batch_size": 50, "data_dir": "images"} | keys
    return workload(folder, models={"m": model | dict(model_keys)}, model="m", **keys).inspect()


@pytest.mark.parametrize("runtime", ["pytorch", "onnxruntime"])
def test_top1_is_that_of_the_images_not_kept_for_calibration(trained, runtime):
    folder, expected = trained
    found = inspect(folder, runtime=runtime)
    assert 70 < expected < 100
    assert found.metrics["top1"] == pytest.approx(expected)
    assert found.evidence["top1_images"] == 800 - 32


def test_int8_keeps_top1_within_a_point(trained):
    folder, expected = trained
    found = inspect(folder, runtime="onnxruntime", precision="int8")
    assert found.metrics["int8_share"] == 1
    assert found.metrics["top1"] == pytest.approx(expected, abs=1)


def test_classes_gives_the_order_of_the_outputs(trained):
    backwards = [f"corner{label}" for label in (3, 2, 1, 0)]
    assert inspect(trained[0], {"classes": backwards}).metrics["top1"] < 15


def test_a_folder_with_some_classes_or_with_none(trained, tmp_path):
    (tmp_path / "corner2").symlink_to(trained[0] / "images/corner2")
    classes = {"classes": [f"corner{label}" for label in range(4)]}
    assert inspect(trained[0], classes, data_dir=str(tmp_path)).metrics["top1"] > 50
    with pytest.raises(TargetError, match=r"numbered for 1 classes.*`classes`"):
        inspect(trained[0], data_dir=str(tmp_path))
    found = inspect(trained[0], data_dir="images/corner2")
    assert (found.metrics["agreement"], "top1" in found.metrics) == (100, False)
    with pytest.raises(TargetError, match="leaves none to score"):
        inspect(trained[0], data_dir="images/corner2", calibration_samples=200)


def test_a_class_count_that_does_not_match(trained):
    with pytest.raises(TargetError, match=r"numbered for 4 classes.*\(50, 16\)"):
        inspect(trained[0], {"factory": f"{NETS}:convnet", "weights": "random"})


def test_preprocess_is_never_guessed(trained):
    with pytest.raises(ConfigError, match="needs `preprocess`"):
        inspect(trained[0], {"preprocess": None})


def test_bad_folders(tmp_path):
    with pytest.raises(TargetError, match="holds no images"):
        list_images(tmp_path)
    draw_images(tmp_path, each=1)
    (tmp_path / "corner0" / "._0.png").write_text("what macOS leaves behind")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    images = list_images(tmp_path)
    assert len(images) == 4
    (tmp_path / "corner0" / "0.png").write_text("not a picture")
    with pytest.raises(TargetError, match=r"corner0/0\.png is not a readable image"):
        load_batch(images, (3, 16, 16), Preprocess())


def test_preprocessing_equals_torchvisions(tmp_path):
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(301, 457, 3), dtype="uint8")
    )
    image.save(tmp_path / "a.png")
    theirs = torchvision.models.ResNet50_Weights.DEFAULT.transforms()
    ours = Preprocess(resize=232, mean=theirs.mean, std=theirs.std)
    torch.testing.assert_close(
        load_batch([tmp_path / "a.png"], (3, 224, 224), ours)[0], theirs(image)
    )
