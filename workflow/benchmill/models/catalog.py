"""Every model that a config can name. To add a family, write its module and add its line here."""

from __future__ import annotations

import importlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, cast

from benchmill.spec.model import ModelInstance, ModelSpec, Preprocess

if TYPE_CHECKING:
    import torch


class FamilyModule(Protocol):
    """What a family's module provides."""

    def build(self, model: ModelInstance) -> torch.nn.Module:
        """The model with its weights, in fp32 on the CPU. Torch has been seeded."""

    def sample(
        self, model: ModelInstance, module: torch.nn.Module, batch: int
    ) -> tuple[torch.Tensor, ...]:
        """One batch of inputs, unless the family is `one_file`. Torch has been seeded."""

    def preprocess(self, model: ModelInstance, module: torch.nn.Module) -> Preprocess | None:
        """How the model expects its images. Only for a family with `knows_preprocess`."""


@dataclass(frozen=True)
class Family:
    module: str
    packages: tuple[str, ...] = ()
    sizes: tuple[Literal["image_size", "seq_len"], ...] = ()
    optimizer: Literal["sgd", "adamw"] = "sgd"
    independent_samples: bool = True
    """The batch is the first axis of everything, and no sample affects another."""
    knows_preprocess: bool = False
    one_file: bool = False
    """The model is a file that holds its weights and describes its inputs."""
    any_length: bool = False
    """One export serves every `seq_len`."""
    only_generates: bool = False
    """It has no stored module, and no single forward pass of it is measured."""

    def builder(self) -> FamilyModule:
        return cast(FamilyModule, importlib.import_module(f"benchmill.models.{self.module}"))


FAMILIES = {
    "torchvision": Family("vision", ("torchvision",), ("image_size",), knows_preprocess=True),
    "convnets": Family("convnets", ("torchvision",), ("image_size",), knows_preprocess=True),
    "transformer": Family("transformer", ("transformers",), ("seq_len",), "adamw"),
    "lstm": Family("lstm", (), ("seq_len",)),
    "timm": Family("from_timm", ("timm",), ("image_size",), knows_preprocess=True),
    "hf": Family(
        "from_hf",
        ("transformers",),
        ("image_size", "seq_len"),
        "adamw",
        knows_preprocess=True,
        any_length=True,
    ),
    "decoder": Family("", ("transformers",), ("seq_len",), "adamw", only_generates=True),
    "endpoint": Family("", only_generates=True),
    "factory": Family(
        "from_factory", ("torchvision", "timm", "transformers"), independent_samples=False
    ),
    "onnx": Family("from_onnx", ("onnx", "onnxruntime"), independent_samples=False, one_file=True),
    "pt2": Family("from_program", independent_samples=False, one_file=True),
    "torchscript": Family("from_program", independent_samples=False, one_file=True),
}

SEQ_LEN = 512


@dataclass(frozen=True)
class BuiltIn:
    family: str
    image_size: int = 224
    smoke_image_size: int = 64
    max_seq_len: int | None = None
    millions: int = 150
    """At least its parameters, in millions. Decides how many exports fit in memory at once."""
    gmacs: float | None = None
    """Billions of multiply-adds for an image of 224 pixels a side, for the estimate of its time."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The keys that can resize it, with its own values."""


def _bert(width: int, layers: int, heads: int, millions: int = 150) -> BuiltIn:
    sizes = _gpt2(width, layers, heads).sizes | {"intermediate_size": 4 * width}
    return BuiltIn("transformer", max_seq_len=512, millions=millions, sizes=sizes)


def _gpt2(width: int, layers: int, heads: int, millions: int = 150) -> BuiltIn:
    sizes = {"hidden_size": width, "layers": layers, "heads": heads, "num_classes": 100}
    return BuiltIn("transformer", max_seq_len=1024, millions=millions, sizes=sizes)


# Each has its `gmacs`, from torchvision's metadata.
_TORCHVISION = """
    alexnet:0.71 convnext_base:15 convnext_small:8.7 convnext_tiny:4.5 densenet121:2.8
    densenet161:7.7 densenet169:3.4 densenet201:4.3 efficientnet_b0:0.39 efficientnet_b1:0.6
    efficientnet_b2:0.66 efficientnet_b3:1 efficientnet_b4:1.5 efficientnet_b5:2.5
    efficientnet_b6:3.4 efficientnet_b7:5.3 efficientnet_v2_l:12 efficientnet_v2_m:5.4
    efficientnet_v2_s:2.8 googlenet:1.5 mnasnet0_5:0.1 mnasnet0_75:0.21 mnasnet1_0:0.31
    mnasnet1_3:0.53 mobilenet_v2:0.3 mobilenet_v3_large:0.22 mobilenet_v3_small:0.057
    regnet_x_16gf:16 regnet_x_1_6gf:1.6 regnet_x_32gf:32 regnet_x_3_2gf:3.2 regnet_x_400mf:0.41
    regnet_x_800mf:0.8 regnet_x_8gf:8 regnet_y_16gf:16 regnet_y_1_6gf:1.6 regnet_y_32gf:32
    regnet_y_3_2gf:3.2 regnet_y_400mf:0.4 regnet_y_800mf:0.83 regnet_y_8gf:8.5 resnet101:7.8
    resnet152:12 resnet18:1.8 resnet34:3.7 resnet50:4.1 resnext101_32x8d:16 resnext101_64x4d:15
    resnext50_32x4d:4.2 shufflenet_v2_x0_5:0.04 shufflenet_v2_x1_0:0.14 shufflenet_v2_x1_5:0.3
    shufflenet_v2_x2_0:0.58 squeezenet1_0:0.82 squeezenet1_1:0.35 swin_b:15 swin_s:8.7 swin_t:4.5
    swin_v2_b:16 swin_v2_s:8.8 swin_v2_t:4.5 vgg11:7.6 vgg11_bn:7.6 vgg13:11 vgg13_bn:11 vgg16:15
    vgg16_bn:15 vgg19:20 vgg19_bn:20 vit_b_16:18 vit_b_32:4.4 wide_resnet101_2:23 wide_resnet50_2:11
"""

BUILT_IN = {
    **{
        name: BuiltIn("torchvision", gmacs=float(gmacs))
        for name, gmacs in (each.split(":") for each in _TORCHVISION.split())
    },
    "convnext_large": BuiltIn("torchvision", millions=200),
    "inception_v3": BuiltIn("torchvision", image_size=299, smoke_image_size=299),
    "maxvit_t": BuiltIn("torchvision", smoke_image_size=224),
    "regnet_y_128gf": BuiltIn("torchvision", millions=650),
    "vit_h_14": BuiltIn("torchvision", smoke_image_size=56, millions=640),
    "vit_l_16": BuiltIn("torchvision", millions=310),
    "vit_l_32": BuiltIn("torchvision", millions=310),
    "resnext101-32x4d": BuiltIn("convnets"),
    "se-resnext101-32x4d": BuiltIn("convnets"),
    **{
        f"efficientnet-{variant}{size}": BuiltIn("convnets", image_size=side)
        for variant in ("", "widese-", "quant-")
        for size, side in (("b0", 224), ("b4", 380))
    },
    "conv3d": BuiltIn("convnets", image_size=128, smoke_image_size=48),
    "fashion-mlp": BuiltIn("convnets", image_size=28),
    "bert-base": _bert(768, 12, 12),
    "bert-large": _bert(1024, 24, 16, millions=340),
    "gpt2-small": _gpt2(768, 12, 12),
    "gpt2-medium": _gpt2(1024, 24, 16, millions=360),
    "gpt2-large": _gpt2(1280, 36, 20, millions=780),
    "gpt2-xl": _gpt2(1600, 48, 25, millions=1560),
    "lstm": BuiltIn(
        "lstm",
        sizes={
            "input_size": 256,
            "hidden_size": 1024,
            "layers": 8,
            "bidirectional": False,
            "num_classes": 100,
        },
    ),
}


# torchvision's pretrained weights are for these sizes, and the others for their model's own.
_PRETRAINED_SIZES = {
    "efficientnet_b1": 240, "efficientnet_b2": 288, "efficientnet_b3": 300, "efficientnet_b4": 380,
    "efficientnet_b5": 456, "efficientnet_b6": 528, "efficientnet_b7": 600,
    "efficientnet_v2_l": 480, "efficientnet_v2_m": 480, "efficientnet_v2_s": 384,
    "regnet_y_128gf": 384, "swin_v2_b": 256, "swin_v2_s": 256, "swin_v2_t": 256, "vit_h_14": 518,
}  # fmt: skip


def built_in(family: str, source: str) -> BuiltIn | None:
    entry = BUILT_IN.get(source)
    return entry if entry and entry.family == family else None


def is_convnet(spec: ModelSpec) -> bool:
    """Tell whether it is a built-in model that does most of its FLOPs in convolutions."""
    mostly_linear = ("alexnet", "convnext", "fashion-mlp", "maxvit", "swin", "vit")
    known = built_in(spec.family, spec.source) and spec.family in ("torchvision", "convnets")
    return bool(known) and not spec.source.startswith(mostly_linear)


def file_beside(spec: ModelSpec, *names: str) -> Path | None:
    """Find one of these files beside a model's file, or one folder up, where a hub keeps them."""
    folders = spec.path.parents[:2] if spec.path and FAMILIES[spec.family].one_file else ()
    return next(filter(Path.is_file, (folder / name for folder in folders for name in names)), None)


def processor_file(spec: ModelSpec) -> Path | None:
    return file_beside(spec, "preprocessor_config.json")


def is_fake_int8(spec: ModelSpec) -> bool:
    return spec.family == "convnets" and "quant" in spec.source


def sizes_of(model: ModelInstance) -> dict[str, int]:
    """All the sizes of a built-in transformer or LSTM."""
    sizes = BUILT_IN[model.spec.source].sizes | model.sizes
    sizes["num_classes"] = model.spec.num_classes or sizes["num_classes"]
    return sizes | ({"layers": 1} if model.shallow else {})


def image_size(model: ModelInstance) -> int:
    return model.image_size or usual_image_size(model.spec)


def usual_image_size(spec: ModelSpec) -> int:
    own = BUILT_IN[spec.source].image_size
    return _PRETRAINED_SIZES.get(spec.source, own) if spec.weights == "pretrained" else own
