"""torchvision's classifiers."""

from typing import Any

import torch
import torchvision

from benchmill.models.catalog import image_size
from benchmill.models.repair import repair
from benchmill.models.weights import load_weights, only_tensors_unpickled
from benchmill.spec.model import ModelInstance, Preprocess


def build(model: ModelInstance) -> torch.nn.Module:
    spec, size = model.spec, image_size(model)
    options: dict[str, Any] = {}
    if spec.num_classes:
        options["num_classes"] = spec.num_classes
    if spec.weights == "pretrained":
        with only_tensors_unpickled():
            return torchvision.models.get_model(spec.source, weights="DEFAULT", **options)
    if spec.source.startswith("vit_"):
        options["image_size"] = size
    if spec.source in ("googlenet", "inception_v3"):
        options["init_weights"] = model.for_training  # It takes seconds, and speed ignores it.
    module = torchvision.models.get_model(spec.source, **options)
    if spec.weights != "random":
        load_weights(module, spec)
    elif not model.for_training:
        repair(module, (3, size, size))
    return module


def sample(model: ModelInstance, module: torch.nn.Module, batch: int) -> tuple[torch.Tensor, ...]:
    size = image_size(model)
    return (torch.randn(batch, 3, size, size),)


def preprocess(model: ModelInstance, module: torch.nn.Module) -> Preprocess:
    usual = torchvision.models.get_model_weights(model.spec.source).DEFAULT.transforms()
    return Preprocess(
        resize=round(image_size(model) * usual.resize_size[0] / usual.crop_size[0]),
        interpolation=usual.interpolation.value,
        mean=usual.mean,
        std=usual.std,
    )
