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
    sizes: dict[str, int] = field(default_factory=dict)
    """The keys that can resize it, with its own values."""


def _bert(width: int, layers: int, heads: int, millions: int = 150) -> BuiltIn:
    sizes = _gpt2(width, layers, heads).sizes | {"intermediate_size": 4 * width}
    return BuiltIn("transformer", max_seq_len=512, millions=millions, sizes=sizes)


def _gpt2(width: int, layers: int, heads: int, millions: int = 150) -> BuiltIn:
    sizes = {"hidden_size": width, "layers": layers, "heads": heads, "num_classes": 100}
    return BuiltIn("transformer", max_seq_len=1024, millions=millions, sizes=sizes)


_TORCHVISION = """
    alexnet convnext_base convnext_small convnext_tiny densenet121 densenet161 densenet169
    densenet201 efficientnet_b0 efficientnet_b1 efficientnet_b2 efficientnet_b3 efficientnet_b4
    efficientnet_b5 efficientnet_b6 efficientnet_b7 efficientnet_v2_l efficientnet_v2_m
    efficientnet_v2_s googlenet mnasnet0_5 mnasnet0_75 mnasnet1_0 mnasnet1_3 mobilenet_v2
    mobilenet_v3_large mobilenet_v3_small regnet_x_16gf regnet_x_1_6gf regnet_x_32gf
    regnet_x_3_2gf regnet_x_400mf regnet_x_800mf regnet_x_8gf regnet_y_16gf regnet_y_1_6gf
    regnet_y_32gf regnet_y_3_2gf regnet_y_400mf regnet_y_800mf regnet_y_8gf resnet101 resnet152
    resnet18 resnet34 resnet50 resnext101_32x8d resnext101_64x4d resnext50_32x4d
    shufflenet_v2_x0_5 shufflenet_v2_x1_0 shufflenet_v2_x1_5 shufflenet_v2_x2_0 squeezenet1_0
    squeezenet1_1 swin_b swin_s swin_t swin_v2_b swin_v2_s swin_v2_t vgg11 vgg11_bn vgg13 vgg13_bn
    vgg16 vgg16_bn vgg19 vgg19_bn vit_b_16 vit_b_32 wide_resnet101_2 wide_resnet50_2
"""

BUILT_IN = {
    **dict.fromkeys(_TORCHVISION.split(), BuiltIn("torchvision")),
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
