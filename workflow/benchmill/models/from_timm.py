"""A timm model, by name."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch

from benchmill.models.hub import timm_place
from benchmill.models.repair import repair
from benchmill.models.weights import load_weights, only_tensors_unpickled
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelInstance, Preprocess


def build(model: ModelInstance) -> torch.nn.Module:
    spec = model.spec
    pretrained = spec.weights == "pretrained"
    options: dict[str, Any] = {}
    if spec.num_classes:
        options["num_classes"] = spec.num_classes
    try:
        config = timm.get_pretrained_cfg(spec.source)
        if config and model.image_size and config.fixed_input_size:
            options["img_size"] = model.image_size
        name = spec.source
        if spec.commit and config:
            options["pretrained_cfg_overlay"] = {"hf_hub_id": f"{config.hf_hub_id}@{spec.commit}"}
        elif spec.commit and (place := timm_place(spec)):
            name = f"hf-hub:{place[0]}@{spec.commit}"
        with only_tensors_unpickled():
            module = timm.create_model(name, pretrained=pretrained, **options)
    except (RuntimeError, OSError) as error:
        raise TargetError(f"`timm`: {spec.source} cannot be built: {error}") from error
    classes = module.pretrained_cfg.get("num_classes")
    if pretrained and spec.num_classes not in (None, classes):
        raise TargetError(
            f"the pretrained {spec.source} has {classes} classes, so num_classes: "
            f"{spec.num_classes} would give it a random head"
        )
    if spec.weights == "random" and not model.for_training:
        repair(module, _shape(model, module))
    elif isinstance(spec.weights, Path):
        load_weights(module, spec)
    return module


def sample(model: ModelInstance, module: torch.nn.Module, batch: int) -> tuple[torch.Tensor, ...]:
    return (torch.randn(batch, *_shape(model, module)),)


def preprocess(model: ModelInstance, module: torch.nn.Module) -> Preprocess:
    return from_data_config(timm.data.resolve_model_data_config(module), _shape(model, module)[1:])


def from_data_config(config: Mapping[str, Any], sides: tuple[int, int]) -> Preprocess:
    height, width = (math.floor(side / config["crop_pct"]) for side in sides)
    return Preprocess(
        resize=height if height == width else (height, width),
        crop_mode=config["crop_mode"],
        interpolation=config["interpolation"],
        mean=config["mean"],
        std=config["std"],
    )


def _shape(model: ModelInstance, module: torch.nn.Module) -> tuple[int, int, int]:
    channels, height, width = timm.data.resolve_model_data_config(module)["input_size"]
    return channels, model.image_size or height, model.image_size or width
