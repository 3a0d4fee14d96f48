"""The keys of `training`."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from benchmill.data.chats import holds_chats
from benchmill.data.listing import folder_of_classes
from benchmill.models.catalog import FAMILIES, SEQ_LEN
from benchmill.models.decoders import context_of
from benchmill.runtimes.registry import lacks_precision
from benchmill.spec.calls import CallSize
from benchmill.spec.metrics import Metric, standard
from benchmill.spec.model import Columns, ModelInstance, ModelSpec
from benchmill.spec.settings import Effort
from benchmill.spec.task import Artifacts, Builder, Contradiction, Display, Launch
from benchmill.spec.values import (
    Count,
    DeviceKind,
    Function,
    FunctionPath,
    Gpu,
    Index,
    Name,
    NonNegative,
    Positive,
    Share,
)
from benchmill.tasks.data_dir import check_class_folders
from benchmill.tasks.model import MODEL_METRICS, ModelTask
from benchmill.tasks.ranked import Ranked
from benchmill.tasks.training.file_check import check_file

_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
# None is a measure of speed by itself, so `throughput` stays the headline.
_OWN_METRICS = {
    "token_throughput": Metric("tokens/s"),
    **dict.fromkeys(
        ("forward_time", "backward_time", "communication_time", "optimizer_time"),
        Metric("ms"),
    ),
    "gradient_error": Metric(combine="max"),
    "mfu": Metric(),
}
_COLUMN_KEYS = ("text_column", "pair_column", "label_column")


class TrainingSettings(ModelTask, Ranked):
    task: Literal["training"] = "training"
    precision: Literal["fp32", "tf32", "fp16", "bf16", "amp-fp16", "amp-bf16", "fp8"] = "fp32"
    """`fp32` has TF32 off. `fp16` and `bf16` cast the weights; `amp-*` is autocast. `fp8` is
    `amp-bf16` with the blocks' linear layers in fp8, through torchao. It gains with `compile`,
    without which it also computes the unused gradients of frozen weights."""
    fp8_format: Literal["hybrid", "e4m3"] = "hybrid"
    """`hybrid` has gradients in e5m2 and the rest in e4m3. Each tensor has one scale."""
    lora_rank: Count | None = None
    """Freeze the model, and train LoRA adapters of this rank on the blocks' linear layers, through
    peft with its defaults. A last linear layer outside them is trained too, unless it is a
    language model's."""
    activation_checkpointing: bool = False
    """Keep only each block's input, and run the block again in the backward pass."""
    sharding: Literal["ddp", "fsdp"] = "ddp"
    """With several ranks: each holds the whole model, or a share of its weights, gradients and
    optimizer state, through FSDP2."""
    max_gradient_error: Positive | None = None
    """The `gradient_error` above which the target is `invalid`. By default, its precision's."""

    launcher: Literal["torchrun", "ray"] = "torchrun"
    """What starts the ranks. One rank under `torchrun` needs no launcher, and gets none."""

    data: Literal["synthetic", "fashion-mnist", "imagefolder"] | Function = "synthetic"
    """`synthetic` is random batches. Or your `file.py:function`, which takes the batch size and
    returns a DataLoader or a Dataset."""
    boundary: Literal["device", "input"] = "device"
    """Synthetic batches are already on the device, or their copy from the host is timed."""
    data_dir: Path | None = None
    """The folder of `imagefolder`, or of FashionMNIST's files if they are not Debian's."""
    data_file: Path | None = None
    """In place of `data`: texts or chats for a language model, labelled texts for a classifier,
    or an `.npz` of arrays by input name, with `label`. Texts are cut at `seq_len`, and padded to
    the longest of their batch. Of a chat, the replies are predicted; with no chat template, its
    messages are joined by newlines."""
    text_column: Name | None = None
    """The column of `data_file` that holds the text, if it has no usual name."""
    pair_column: Name | None = None
    """The column of a classifier's second text."""
    label_column: Name | None = None
    """The column of a classifier's label."""
    group_by_length: bool = False
    """Sort each update's texts by length before it is split into batches and ranks, so that they
    need less padding. The update keeps its samples, and so its gradient."""
    workers: Index | None = None
    """Loader processes for each rank. By default 4 for `imagefolder`, your DataLoader's own,
    or else none."""
    prefetch: Count = 2
    """Batches that each worker keeps ready."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    """The filter that resizes images."""
    augmentation: Literal["none", "autoaugment"] = "none"
    """What follows the random crop and flip."""

    epochs: Count | None = None
    """Run by epoch, once unless `repeats` is a number. By default, a few updates are timed."""
    mode: Literal["converge", "train", "evaluate"] = "converge"
    """In a run by epoch: train and validate after each epoch, only train, or only validate."""
    epoch_steps: Count | None = None
    """End each epoch after this many updates, and its validation after as many batches."""
    epoch_batches: Count | None = None
    """In place of `epoch_steps`, count batches. Training rounds up to whole updates, at least 2."""
    checkpoints: bool = True
    """Save after each epoch, so that a killed run goes on from there."""

    loss: Function | None = None
    """Your `file.py:function`, which takes the outputs and the labels, and returns a scalar."""
    optimizer: Literal["sgd", "rmsprop", "adamw"] | Function | None = None
    """By default AdamW for BERT, GPT-2 and `hf` models, and SGD for the others. Or your
    `file.py:function`, which takes the module and returns an optimizer."""
    fused_optimizer: bool = True
    """Make AdamW's update in one kernel."""
    lr: Positive = 1e-5
    """The peak learning rate, used as it is given."""
    momentum: Share = 0.9
    """For SGD and RMSprop."""
    nesterov: bool = True
    """For SGD with momentum."""
    weight_decay: NonNegative | None = None
    """By default 0.01 for AdamW, and 0.0001 for the others."""
    bn_weight_decay: bool = False
    """Decay the parameters of batch norms too."""
    rmsprop_alpha: Share = 0.9
    """RMSprop's decay of the squared gradients."""
    rmsprop_eps: Positive = 1e-3
    """RMSprop's epsilon, added outside the square root."""
    lr_schedule: Literal["constant", "cosine", "linear", "step"] = "constant"
    """After the warm-up. `step` divides by 10 at epochs 30, 60 and 80."""
    warmup_epochs: Index = 0
    """Epochs over which the rate rises to `lr`."""
    end_lr: NonNegative = 0.0
    """Where `cosine` ends."""
    label_smoothing: Share = 0.0
    """The share of each label that is spread over all classes."""
    mixup: NonNegative = 0.0
    """Mixup's alpha; 0 is off."""
    loss_scale: Positive = 65536.0
    """Where `amp-fp16`'s dynamic loss scale starts."""
    optimizer_batch_size: Count | None = None
    """Samples in each update, over all ranks, reached by accumulating gradients."""

    metrics = standard(
        *MODEL_METRICS, "step_time", "data_time", "compute_time", "run_time", "top5", "loss",
        "val_loss", "learning_rate", "fp8_share",
    ) | _OWN_METRICS  # fmt: skip
    display = Display(section="training")
    deployment_keys = (
        "precision", "batch_size", "threads", "memory_format", "compile", "deterministic",
        "tf32_optional", "pin_memory", "ranks", "nodes", "gpu_affinity", "launcher", "workers",
        "prefetch", "loss_scale", "pattern", "activation_checkpointing", "sharding",
        "group_by_length", "fp8_format", "max_gradient_error",
    )  # fmt: skip
    unused_errors: ClassVar[dict[str, str]] = {
        "data_dir": "set `data` to imagefolder or fashion-mnist",
        **dict.fromkeys((*_COLUMN_KEYS, "group_by_length"), "it is for a `data_file` of text"),
    }
    search_rules = "benchmill.tasks.training.search:TrainingSearch"
    has_profile = True
    memory_predictor = "benchmill.tasks.training.memory:predict"
    unstored_families = ("decoder",)

    @property
    def functions(self) -> dict[str, FunctionPath]:
        """The user's functions, by their keys."""
        return {key: value for key, value in self if isinstance(value, FunctionPath)}

    @property
    def reads_data(self) -> bool:
        return self.data != "synthetic" or self.data_file is not None

    @property
    def has_texts(self) -> bool:
        return self.data_file is not None and holds_chats(self.data_file)

    @property
    def shapes_vary(self) -> bool:
        """Whether one batch may have other shapes than the next."""
        return self.has_texts or "data" in self.functions

    @property
    def data_columns(self) -> Columns:
        return Columns(text=self.text_column, pair=self.pair_column, label=self.label_column)

    @property
    def autocast(self) -> str:
        """The precision of all that is not in fp8."""
        return "amp-bf16" if self.precision == "fp8" else self.precision

    @property
    def accumulation(self) -> int:
        """Batches in each update."""
        at_once = self.world * self.batch_size
        return (self.optimizer_batch_size or at_once) // at_once

    def epoch_limit(self, training: bool) -> int | None:
        """The most batches that a rank takes in an epoch."""
        per_update = self.accumulation if training else 1
        if self.epoch_batches and training:
            # The first update tunes kernels, so a second one is needed to time anything.
            return max(-(-self.epoch_batches // per_update), 2) * per_update
        return self.epoch_batches or (self.epoch_steps and self.epoch_steps * per_update)

    @classmethod
    def applicable(cls, values: dict[str, Any], model: ModelSpec | None) -> dict[str, Any]:
        assert model
        values = super().applicable(values, model)
        if values.get("mode") == "evaluate":
            values["epochs"] = 1
        data = values.get("data", "synthetic")
        optimizer = values.get("optimizer") or FAMILIES[model.family].optimizer
        launched = values.get("ranks", 1) != 1 or values.get("launcher") == "ray"
        own_data, own_optimizer = (isinstance(x, FunctionPath) for x in (data, optimizer))
        if model.family == "decoder":
            values["seq_len"] = values.get("seq_len") or SEQ_LEN
        file = values.get("data_file")
        if own_data or file:
            values.setdefault("mode", "train")
        texts = holds_chats(Path(file or ""))
        trains = values.get("mode") != "evaluate"
        several = values.get("ranks", 1) != 1 or values.get("nodes", 1) != 1
        applies_if = {
            ("data_dir", "workers", "prefetch"): data != "synthetic",
            ("data_dir",): not own_data,
            ("prefetch",): not own_data or values.get("workers"),
            ("boundary",): data == "synthetic" and not file,
            ("pin_memory",): data != "synthetic" or file or values.get("boundary") == "input",
            ("interpolation", "augmentation"): data == "imagefolder",
            ("mode", "epoch_steps", "epoch_batches", "checkpoints"): values.get("epochs"),
            ("lr_schedule", "warmup_epochs"): values.get("epochs") and not own_optimizer,
            ("lr", "end_lr", "weight_decay", "bn_weight_decay"): not own_optimizer,
            ("label_smoothing",): not values.get("loss"),
            ("end_lr",): values.get("epochs") and values.get("lr_schedule") == "cosine",
            ("momentum",): optimizer in ("sgd", "rmsprop"),
            ("fused_optimizer",): optimizer == "adamw",
            ("nesterov",): optimizer == "sgd",
            ("rmsprop_alpha", "rmsprop_eps"): optimizer == "rmsprop",
            ("loss_scale",): values.get("precision") == "amp-fp16",
            ("gpu_affinity",): launched,
            ("fp8_format",): values.get("precision") == "fp8",
            ("sharding",): several and trains,
            ("lora_rank", "activation_checkpointing", "max_gradient_error"): trains,
            (*_COLUMN_KEYS, "group_by_length"): texts,
        }
        for keys, applies in applies_if.items():
            for key in () if applies else keys:
                values.pop(key, None)
        return values

    def check(self, model: ModelSpec | None) -> None:
        assert model
        super().check(model)
        if problem := self.problem():
            raise Contradiction("optimizer_batch_size", problem)
        if self.data == "imagefolder" and self.data_dir is None:
            raise Contradiction("data", "data: imagefolder needs data_dir")
        scored_as_is = self.mode == "evaluate" or model.classes
        if self.data == "imagefolder" and self.data_dir and scored_as_is:
            folder = folder_of_classes(self.data_dir, self.mode != "evaluate")
            check_class_folders(folder, self.instance(model, False).spec)
        if self.mixup and (model.family in ("transformer", "decoder") or self.has_texts):
            raise Contradiction("mixup", f"mixup cannot blend the tokens of {model.name}")
        if self.mixup and "data" in self.functions:
            raise Contradiction("mixup", "with your own `data`, blend the batches in its loader")
        if self.epochs and self.mode != "train" and ("data" in self.functions or self.data_file):
            raise Contradiction("mode", "your own data has none for validation; set mode: train")
        if self.data_file and self.data != "synthetic":
            raise Contradiction("data_file", "set either data or data_file, and not both")
        if self.data_file:
            check_file(self.data_file, model, self.data_columns)
        if self.sharding == "fsdp" and self.memory_format == "channels_last":
            raise Contradiction("memory_format", "FSDP cannot shard weights in channels_last")
        if model.family == "decoder":
            self._check_decoder(model)
        if self.epoch_steps and self.epoch_batches:
            raise Contradiction("epoch_batches", "give either epoch_steps or epoch_batches")

    def _check_decoder(self, model: ModelSpec) -> None:
        if self.mode == "evaluate":
            raise Contradiction("mode", f"{model.name} has random weights, and nothing to evaluate")
        if self.data in ("fashion-mnist", "imagefolder"):
            raise Contradiction("data", f"{model.name} takes tokens, and not images")
        if (self.seq_len or 0) > (most := context_of(model) or 0):
            raise Contradiction("seq_len", f"{model.name} takes at most {most} tokens")

    def name_parts(self) -> list[str]:
        ray, ranks = "ray" * self.launch.on_ray, f"r{self.ranks}" * (self.ranks != 1)
        lora, fsdp = "lora" * bool(self.lora_rank), "fsdp" * (self.sharding == "fsdp")
        return [self.task, self.precision, lora, ray, fsdp, ranks, f"b{self.batch_size}"]

    def effort_for(self, effort: Effort) -> tuple[Effort, dict[str, str]]:
        if not self.epochs:
            return effort, {}
        repeats = effort.repeats_or(1)
        ignored = dict.fromkeys(
            ("steps", "duration", "time_limit"), "a run by epoch; see epoch_steps"
        )
        update = {"repeats": repeats, "steps": None, "duration": 0.0}
        return effort.model_copy(update=update), ignored

    def smoke_values(self, model: ModelSpec | None) -> dict[str, Any]:
        values = super().smoke_values(model)
        if self.optimizer_batch_size:
            at_once = values["ranks"] * values.get("batch_size", self.batch_size)
            values["optimizer_batch_size"] = min(self.accumulation, 2) * at_once
        if self.epochs:
            values |= {"epochs": 1, "epoch_steps": 2, "epoch_batches": None}
        keeps_own = "data" in self.functions and self.workers is None
        if self.data != "synthetic" and self.workers != 0 and not keeps_own:
            values["workers"] = 1
        return values

    @property
    def launch(self) -> Launch:
        return super().launch._replace(launcher=self.launcher)

    @property
    def obeys_budget(self) -> bool:
        return not self.epochs

    def problem(self) -> str | None:
        if self.accumulation > 0:
            return None
        return (
            f"optimizer_batch_size: {self.optimizer_batch_size} is less than one batch of "
            f"{self.batch_size} on each of {self.world} ranks, so no update would be made"
        )

    def skip_reason(
        self, model: ModelSpec | None, device: DeviceKind, gpu: Gpu | None
    ) -> str | None:
        if model and model.family == "onnx":
            return "PyTorch cannot train a model that is given as ONNX"
        if model and model.family in ("pt2", "torchscript"):
            return "a saved program is fixed in eval mode, so it cannot be trained; use a factory"
        if self.precision == "fp8" and device == "cpu":  # It is imitated, and flagged.
            return None
        return lacks_precision(self.precision, device, gpu)

    def packages(self) -> list[str]:
        images = ["pillow", "torchvision", "timm"] if self.data == "imagefolder" else []
        layers = ["peft"] * bool(self.lora_rank) + ["torchao"] * (self.precision == "fp8")
        return [*(["ray"] if self.launch.on_ray else []), *images, *layers]

    def instance(self, model: ModelSpec, smoke: bool) -> ModelInstance:
        files = tuple(dict.fromkeys(path.file for path in self.functions.values()))
        update = {
            "for_training": True,
            "function_files": files,
            "generates": model.family == "decoder",
        }
        return super().instance(model, smoke).model_copy(update=update)

    def artifacts(self, builder: Builder, smoke: bool, skipped: bool) -> Artifacts:
        if self.data_file:
            return Artifacts(data_file=builder.dataset(self.data_file, 0))
        if self.data != "fashion-mnist" or self.data_dir:
            return Artifacts(data=self.data_dir)
        # A smoke run must work on any machine, so there noise stands in, and its rows say so.
        return Artifacts(data=None if smoke and not _FASHION_MNIST.is_dir() else _FASHION_MNIST)

    @property
    def can_pause(self) -> bool:
        """A loader's workers would read ahead during a pause."""
        return super().can_pause and (self.data == "synthetic" or self.workers == 0)

    def call_size(self) -> CallSize:
        """Each batch of an update costs about three forward passes."""
        return CallSize(3 * self.batch_size * self.accumulation, compiled=self.compile)

    @property
    def driver(self) -> str:
        return "benchmill.tasks.training.driver" if self.epochs else "workload"
