"""The keys of tasks that run a model. Needs no torch."""

from typing import Any, ClassVar, Literal

from benchmill.models.catalog import FAMILIES, SEQ_LEN, built_in, usual_image_size
from benchmill.models.model_files import layout_of
from benchmill.runtimes.registry import BASELINE, lacks_precision
from benchmill.spec.model import SIZE_KEYS, ModelInstance, ModelSpec
from benchmill.spec.task import Contradiction, Task
from benchmill.spec.values import Count, DeviceKind, Gpu, Name

MODEL_METRICS = (
    "throughput", "device_time", "parameters", "flops_per_sample", "min_flops_per_sample", "flops",
    "peak_memory", "energy", "load_time", "compile_time", "first_call_time", "top1",
)  # fmt: skip
_SMOKE_BATCH, _SMOKE_SEQ_LEN = 2, 8
_IMAGENET_CLASSES = 1000


class ModelTask(Task):
    """A task whose run module has `preload`, `prepare` and `load`, which returns a `Workload`."""

    model: Name
    """A built-in model, or a name under `models`."""
    batch_size: Count = 32
    """Samples in each call. `online` and `server` always use 1."""
    image_size: Count | None = None
    """Side of the square image. By default, the model's own."""
    seq_len: Count | None = None
    """Tokens or time steps in each sample. By default 512; a speech model has its own."""
    memory_format: Literal["auto", "contiguous", "channels_last"] = "auto"
    """Layout of images and convolution weights, in PyTorch, and in ONNX Runtime on a GPU. `auto` is
    the faster one for the model, precision and device."""
    compile: bool = False
    """Use `torch.compile`, in PyTorch."""
    tf32_optional: bool = False
    """On a device with no TF32, run `tf32` as `fp32` rather than skip it. The rows say `fp32`."""
    deterministic: bool = False
    """In PyTorch, use only algorithms that give the same result each time, and no autotuning."""
    pin_memory: bool = True
    """Copy batches to a GPU from pinned memory, where a copy is timed or a loader runs."""
    num_classes: Count | None = None
    """The size of the head, unless the model is a factory or a file. It must match real data's."""
    hidden_size: Count | None = None
    """The width of a built-in transformer or LSTM. Like the next five, by default its own."""
    layers: Count | None = None
    """The depth of a built-in transformer or LSTM."""
    heads: Count | None = None
    """Attention heads of a built-in transformer. They must divide `hidden_size`."""
    intermediate_size: Count | None = None
    """The width of BERT's feed-forward layers. GPT-2's is always four times `hidden_size`."""
    input_size: Count | None = None
    """Features in each of the LSTM's time steps."""
    bidirectional: bool | None = None
    """Run the LSTM in both directions."""

    unstored_families: ClassVar[tuple[str, ...]] = ()
    """The families with no stored module that it builds by itself."""

    @classmethod
    def applicable(cls, values: dict[str, Any], model: ModelSpec | None) -> dict[str, Any]:
        """Also fill in the model's own sizes."""
        assert model
        values = super().applicable(values, model)
        if values.get("precision") != "tf32":
            values.pop("tf32_optional", None)
        sizes, entry = FAMILIES[model.family].sizes, built_in(model.family, model.source)
        for key, usual in (
            ("image_size", entry and usual_image_size(model)),
            ("seq_len", entry and SEQ_LEN),
        ):
            if key not in sizes:
                values.pop(key, None)
            elif values.get(key) is None:
                values[key] = usual
        own = entry.sizes if entry else {}
        for key in values.keys() & {*SIZE_KEYS, *own}:
            if key not in own:
                del values[key]
            elif values[key] == own[key]:
                values[key] = None
        return values

    def check(self, model: ModelSpec | None) -> None:
        assert model
        if FAMILIES[model.family].only_generates and model.family not in self.unstored_families:
            others = " or training" * (model.family == "decoder")
            message = f"{model.name} can only be measured by task: generation{others}"
            raise Contradiction("model", message)
        entry = built_in(model.family, model.source)
        if entry and entry.max_seq_len and (self.seq_len or 0) > entry.max_seq_len:
            raise Contradiction("seq_len", f"{model.name} takes at most {entry.max_seq_len} tokens")
        pretrained = entry and model.weights == "pretrained"
        if pretrained and (self.num_classes or model.num_classes) not in (None, _IMAGENET_CLASSES):
            raise Contradiction(
                "num_classes",
                f"the pretrained {model.source} has {_IMAGENET_CLASSES} classes, so another "
                "`num_classes` would give it a random head",
            )
        if entry and "heads" in entry.sizes:
            width = self.hidden_size or entry.sizes["hidden_size"]
            if width % (heads := self.heads or entry.sizes["heads"]):
                key = "heads" if self.heads else "hidden_size"
                raise Contradiction(key, f"{heads} heads do not divide a hidden size of {width}")
        if self.num_classes and (model.family == "factory" or FAMILIES[model.family].one_file):
            raise Contradiction("num_classes", f"the head of {model.name} has a size of its own")
        if (folder := self.__dict__.get("data_dir")) and not folder.is_dir():
            raise Contradiction("data_dir", f"data_dir: there is no folder {folder}")

    def smoke_values(self, model: ModelSpec | None) -> dict[str, Any]:
        assert model
        values = super().smoke_values(model)
        if fixed_batch(model) is None:
            values["batch_size"] = min(self.batch_size, _SMOKE_BATCH)
        if "seq_len" in FAMILIES[model.family].sizes:
            values["seq_len"] = min(self.seq_len or _SMOKE_SEQ_LEN, _SMOKE_SEQ_LEN)
        # Trained weights may fit only the size that they were trained at.
        entry = built_in(model.family, model.source)
        if entry and self.image_size and model.weights == "random":
            values["image_size"] = min(self.image_size, entry.smoke_image_size)
        return values

    def columns(self) -> dict[str, Any]:
        return {"runtime": BASELINE} | super().columns()

    def resolved(self, device: DeviceKind, gpus: tuple[Gpu, ...], smoke: bool) -> dict[str, Any]:
        values = super().resolved(device, gpus, smoke)
        if self.tf32_optional and any(lacks_precision("tf32", device, x) for x in (None, *gpus)):
            values["precision"] = "fp32"
        return values

    def instance(self, model: ModelSpec, smoke: bool) -> ModelInstance:
        return ModelInstance(
            spec=model.model_copy(update={"num_classes": self.num_classes or model.num_classes}),
            image_size=self.image_size,
            seq_len=self.seq_len,
            sizes={key: size for key in SIZE_KEYS if (size := getattr(self, key))},
            seed=self.seed,
            shallow=smoke,
        )


def fixed_batch(model: ModelSpec) -> int | None:
    """Return the batch size of a model file that allows no other."""
    return layout_of(model).fixed_batch if FAMILIES[model.family].one_file else None
