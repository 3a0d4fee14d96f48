"""Where a model comes from, and one instance of it at a size and seed."""

from pathlib import Path
from typing import Literal

from pydantic import AliasChoices, Field

from benchmill.spec.endpoint import Endpoint
from benchmill.spec.values import Count, Frozen, Index, Name, Positive


class Preprocess(Frozen):
    """Resize, crop the centre to the input, scale to 0..1, then normalise."""

    resize: Count | tuple[Count, Count] | None = None
    """The size before the crop: one side, or a height and a width. By default, the input's."""
    crop_mode: Literal["center", "squash", "border"] = "center"
    """The image covers that size, is stretched to it, or fits inside it on the mean colour."""
    crop_rounding: Literal["even", "down"] = "even"
    """How half of an odd margin is rounded: as torchvision does, or as transformers does."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] = (
        "bilinear"
    )
    bgr: bool = False
    """The model takes blue first. `mean` and `std` are in the model's order."""
    mean: tuple[float, ...] = Field(default=(0.0,), min_length=1)
    std: tuple[Positive, ...] = Field(default=(1.0,), min_length=1)


IMAGENET = Preprocess(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


AxisSize = Index | Literal["batch"]
Number = bool | int | float


class InputSpec(Frozen):
    """What a model's input holds, and its shape and type where the model's file does not say."""

    value: Number | tuple[Number, ...] | None = None
    """One number for every element, or a list with one for each place on the last axis."""
    range: tuple[int | float, int | float] | None = None
    """Draw each element evenly from the first number up to, but not including, the second."""
    shape: tuple[AxisSize, ...] | None = None
    """Such as `[batch, 3, 224, 224]`, for TorchScript, or an ONNX input that has no shape."""
    dtype: Literal["float32", "int64", "int32", "uint8", "bool"] = "float32"
    """The type of a TorchScript file's input."""


class ModelSpec(Frozen):
    name: str
    family: str
    """A key of `models.catalog.FAMILIES`."""
    source: str
    """What the family builds: an architecture, a hub id, or a factory's function."""
    endpoint: Endpoint | None = None
    """The server that runs it, and knows it by the name in `source`."""
    reference: "ModelSpec | None" = None
    """The model whose logits judge the server's tokens."""
    path: Path | None = None
    """The factory's file, the model's file, or a local Hugging Face folder."""
    weights: Literal["random", "pretrained"] | Path = Field("random", union_mode="left_to_right")
    revision: str | None = None
    """The branch, tag or commit of a hub model, as the config gives it."""
    commit: str | None = None
    """The commit that `revision` stood for when the run started."""
    num_classes: Count | None = None
    dims: dict[Name, AxisSize] = Field(default_factory=dict)
    inputs: dict[Name, InputSpec] = Field(default_factory=dict)
    static_shapes: bool = False
    files: tuple[Path, ...] = ()
    """Further files and folders that the model depends on."""
    preprocess: Preprocess | None = None
    classes: tuple[Name, ...] | None = None
    tokenizer: str | None = None
    """A hub id. A folder is in `tokenizer_folder`."""
    tokenizer_commit: str | None = None
    tokenizer_folder: Path | None = None

    @property
    def random_weights(self) -> bool:
        """Whether benchmill draws its weights. A factory, a file or a server brings its own."""
        own = self.family == "factory" or self.endpoint or (self.path and self.family != "hf")
        return self.weights == "random" and not own

    @property
    def paths(self) -> list[Path]:
        """Everything on disk whose content makes this model."""
        return [path for path in (self.path, self.weights, *self.files) if isinstance(path, Path)]


SIZE_KEYS = ("hidden_size", "layers", "heads", "intermediate_size", "input_size", "bidirectional")


class Columns(Frozen):
    """The columns of a `data_file` that the user has named. The others go by their usual names."""

    text: Name | None = None
    pair: Name | None = None
    label: Name | None = None


class ModelInstance(Frozen):
    """Everything that decides a model's weights and the shape of one sample."""

    spec: ModelSpec
    image_size: int | None = None
    seq_len: int | None = None
    sizes: dict[str, int] = Field(default_factory=dict)
    """Those of `SIZE_KEYS` that differ from a built-in model's own."""
    seed: int = 0
    shallow: bool = False
    """Cut a built-in transformer or LSTM to one layer, for a smoke run."""
    generates: bool = False
    """It generates text, and is loaded from its source each time, with no fp32 copy."""
    for_training: bool = False
    """Leave random weights as their library initialises them, without the repair."""
    texts: Path | None = None
    """A `data_file` of text. Without `seq_len`, its longest text decides the length."""
    columns: Columns = Columns()
    function_files: tuple[Path, ...] = ()
    """The files of the user's functions that run with it, such as a loss."""

    @property
    def code_files(self) -> list[Path]:
        """The user's files that are run. What their code reads decides reuse."""
        factory = self.spec.path if self.spec.family == "factory" else None
        return list(filter(None, [factory, *self.function_files]))


class Dataset(Frozen):
    """A user's real inputs: a `data_dir` of images, or a `data_file`."""

    path: Path = Field(validation_alias=AliasChoices("path", "folder"))  # Stored jobs have both.
    calibration_samples: int
    limit: int | None = None
    """Most samples to score, for a smoke run."""
    key: str
    """Changes with the content and with the fields above."""
    half: str | None = None
    """Which half of the samples is scored. Both share their calibration, and so their `key`."""

    @property
    def is_images(self) -> bool:
        return self.path.is_dir()
