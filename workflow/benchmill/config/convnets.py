"""Translate a config of NVIDIA's ConvNets. docs/convnets.md says what maps to what."""

from pathlib import Path
from typing import Any, Literal

from benchmill.config.document import Node, suggestion
from benchmill.config.fields import validate
from benchmill.config.native import Native, TopLevel, check_matrix_count
from benchmill.config.spelling import choice, known_entries, respelled, spelled
from benchmill.models.catalog import BUILT_IN
from benchmill.spec.values import Count, Frozen, Index, Name, NonNegative, Positive, Share

TABLES = ("precision", "platform", "mode", "models")
_CHOICES = ("platform", "mode", "model", "precision", "ranks", "nodes", "data_dir")
# These flags of ConvNets affect only its own logs, files or pretrained weights.
_IGNORED = (
    "print_freq", "raport_file", "workspace", "checkpoint_filename", "gather_checkpoints", "topk",
    "resume", "start_epoch", "run_epochs", "early_stopping_patience", "pretrained",
    "pretrained_from_file", "use_ema", "jit",
)  # fmt: skip
_RENAMED = {"warmup_epochs": "warmup", "loss_scale": "static_loss_scale", "model": "arch"}


class _Flags(Frozen):
    """The command-line flags of ConvNets, with its defaults."""

    arch: Name | None = None
    batch_size: Count = 256
    optimizer_batch_size: int = -1
    epochs: Count = 90
    lr: Positive = 0.1
    end_lr: NonNegative = 0
    warmup: Index = 0
    lr_schedule: Literal["step", "linear", "cosine"] = "step"
    optimizer: Literal["sgd", "rmsprop"] = "sgd"
    momentum: Share = 0.9
    nesterov: bool = False
    rmsprop_alpha: Share = 0.9
    rmsprop_eps: Positive = 0.001
    weight_decay: NonNegative = 1e-4
    bn_weight_decay: bool = False
    label_smoothing: Share = 0
    mixup: NonNegative = 0
    amp: bool = False
    static_loss_scale: Positive = 1
    memory_format: Literal["contiguous", "channels_last"] = "contiguous"
    prof: int = -1
    data_backend: Literal["pytorch", "synthetic", "dali-cpu", "dali-gpu"] = "dali-cpu"
    workers: Index = 5
    prefetch: Count = 2
    gpu_affinity: Name = "none"
    image_size: Count | None = None
    interpolation: Literal["bilinear", "bicubic", "triangular"] = "bilinear"
    augmentation: Literal["none", "autoaugment"] | None = None
    num_classes: Count = 1000
    training_only: bool = False
    evaluate: bool = False
    save_checkpoints: bool = True
    seed: Index | None = None


def translate(document: Node, overrides: dict[str, Node]) -> Native:
    top = respelled(document.value, [*TABLES, *TopLevel.model_fields])
    for name in TABLES:
        if not isinstance(top.get(name, Node(None, "")).value, dict):
            raise top.get(name, document).error(f"a ConvNets config needs the table `{name}`")
    allowed = [*_CHOICES, *TopLevel.model_fields, "defaults", *_Flags.model_fields]
    overrides = known_entries(overrides, allowed, "the overrides of a ConvNets config")
    chosen = {key: overrides.pop(key) for key in _CHOICES if key in overrides}
    chosen = {key: node for key, node in chosen.items() if node.value is not None}
    flags = {key: overrides.pop(key) for key in _Flags.model_fields if key in overrides}
    if missing := [key for key in ("platform", "mode") if key not in chosen]:
        lists = "; ".join(f"{key}= one of {', '.join(top[key].value)}" for key in missing)
        raise top[missing[0]].error(f"choose with --config or --set: {lists}")
    platform, mode = (choice(chosen[key], top[key].value, key) for key in ("platform", "mode"))

    notes: list[str] = []
    benchmarks: dict[str, list[Node]] = {}
    for count, (model, precision, entry) in enumerate(_entries(top, chosen, platform), 1):
        check_matrix_count(count, entry.where)
        label = choice(Node(precision, entry.where), top["precision"].value, "precision")
        layers = [top["precision"].value[label], top["platform"].value[platform], entry]
        given: dict[str, Node] = {}
        for layer in (*layers, top["mode"].value[mode]):
            what = "ConvNets' settings"
            given |= known_entries(layer.entries(what), [*_Flags.model_fields, *_IGNORED], what)
        benchmark = _Benchmark(given, flags, chosen, entry.where, notes)
        benchmarks.setdefault(model, []).append(benchmark.keys(model, label))
    top_level = {key: node for key, node in top.items() if key in TopLevel.model_fields}
    native = {"device": "cuda", "interleave": False, **top_level, "benchmarks": benchmarks}
    return Native(Node.of(native, document.where), overrides, notes)


def _entries(
    top: dict[str, Node], chosen: dict[str, Node], platform: str
) -> list[tuple[str, str, Node]]:
    """Yield the model, precision and keys of each requested entry that the grid has."""
    models = top["models"].value
    grid = {}
    for model, node in models.items():
        platforms = respelled(node.entries(f"the model {model!r}"), [platform])
        if platform in platforms:
            table = platforms[platform].entries(f"{model} on {platform}")
            grid[model] = respelled(table, top["precision"].value)
    if "model" in chosen:
        wanted = [choice(node, models, "model") for node in _several(chosen["model"])]
        for model in (model for model in wanted if model not in grid):
            others = ", ".join(models[model].entries(model))
            raise models[model].error(f"{model} has no entry for {platform}, only for {others}")
        grid = {model: table for model, table in grid.items() if model in wanted}
    labels = list(dict.fromkeys(label for table in grid.values() for label in table))
    if not labels:
        raise top["models"].error(f"no model has an entry for {platform}")
    if "precision" in chosen:
        what = f"precision for {platform}:"
        labels = [choice(node, labels, what) for node in _several(chosen["precision"])]
    return [
        (m, label, table[label]) for m, table in grid.items() for label in table if label in labels
    ]


def _several(node: Node) -> list[Node]:
    words = [word for item in node.each() for word in item.name("the choice").split(",")]
    return [Node(word, node.where) for word in words]


class _Benchmark:
    def __init__(
        self,
        given: dict[str, Node],
        flags: dict[str, Node],
        chosen: dict[str, Node],
        where: str,
        notes: list[str],
    ) -> None:
        self._chosen, self._where, self._notes = chosen, where, notes
        # The program reads num_classes from its command line alone.
        if (classes := given.pop("num_classes", None)) and str(classes.value).strip() != "1000":
            self._note(
                classes, "num_classes has no effect in the file, as in ConvNets; use --config"
            )
        for key in (key for key in _IGNORED if key in given):
            self._note(given.pop(key), f"{key} has no effect in benchmill")
        self._given = {key: node for key, node in (given | flags).items() if node.value is not None}
        self._flags = validate(_Flags, self._given, "ConvNets' settings")

    def keys(self, name: str, label: str) -> Node:
        flags = self._flags
        if (model := spelled(flags.arch or name, BUILT_IN)) is None:
            hint = suggestion(flags.arch or name, BUILT_IN, cutoff=0.8)
            reason = f"benchmill has no built-in model {flags.arch or name}. {hint}".strip()
            self._notes.append(f"{self._where}: {name} gets an `unsupported` row: {reason}")
            return Node.of({"task": "unsupported", "reason": reason}, self._where)
        if flags.evaluate and flags.training_only:
            raise self._given["evaluate"].error("evaluate and training_only leave nothing to run")
        keys: dict[str, Any] = {
            "task": "training",
            "model": model,
            "precision": "amp-fp16" if flags.amp else "tf32" if label.lower() == "tf32" else "fp32",
            **flags.model_dump(include={"batch_size", "image_size", "memory_format", "seed"}),
            "num_classes": flags.num_classes if "num_classes" in self._given else None,
            "mode": "evaluate"
            if flags.evaluate
            else "train"
            if flags.training_only
            else "converge",
            "epochs": flags.epochs,
            "epoch_batches": flags.prof if flags.prof > 0 else None,
        }
        keys |= ({} if flags.evaluate else self._recipe()) | self._data() | self._launch()
        if flags.evaluate and flags.data_backend != "synthetic":
            self._note(self._given["evaluate"], "the weights are random, so there is no top1")
        nodes = {}
        for key, value in keys.items():
            source = self._given.get(_RENAMED.get(key, key))
            if value is not None:
                nodes[key] = Node.of(value, source.where if source else self._where)
        return Node(nodes, self._where)

    def _recipe(self) -> dict[str, Any]:
        flags = self._flags
        same = {
            "optimizer",
            "lr",
            "lr_schedule",
            "momentum",
            "weight_decay",
            "label_smoothing",
            "mixup",
        }
        same |= {"nesterov"} if flags.optimizer == "sgd" else {"rmsprop_alpha", "rmsprop_eps"}
        return flags.model_dump(include=same) | {
            "optimizer_batch_size": flags.optimizer_batch_size
            if flags.optimizer_batch_size > 0
            else None,
            "warmup_epochs": flags.warmup,
            "end_lr": flags.end_lr or None,
            "bn_weight_decay": flags.bn_weight_decay or None,
            "loss_scale": flags.static_loss_scale if flags.amp else None,
            "checkpoints": flags.save_checkpoints,
        }

    def _data(self) -> dict[str, Any]:
        flags, folder = self._flags, self._chosen.get("data_dir")
        if flags.data_backend == "synthetic":
            if folder:
                self._note(folder, "data_dir has no effect: this mode's data is synthetic")
            return {}
        if folder is None:
            raise self._chosen["mode"].error(
                "this mode reads real images: add data_dir=FOLDER, which holds train/ and val/, "
                "or data_backend=synthetic"
            )
        if flags.data_backend != "pytorch":
            source = self._given.get("data_backend", Node(None, self._where))
            self._note(source, f"PyTorch's loader reads the images, and not {flags.data_backend}")
        return {
            "data": "imagefolder",
            # It comes from the command line, so it is relative to the working folder.
            "data_dir": Node(
                str(Path(folder.name("data_dir")).expanduser().absolute()), folder.where
            ),
            "workers": flags.workers,
            "prefetch": flags.prefetch,
            # DALI's triangular filter is what Pillow calls bilinear.
            "interpolation": "bicubic" if flags.interpolation == "bicubic" else "bilinear",
            "augmentation": None if flags.evaluate else flags.augmentation,
        }

    def _launch(self) -> dict[str, Any]:
        keys: dict[str, Any] = {
            key: self._chosen[key] for key in ("ranks", "nodes") if key in self._chosen
        }
        if self._flags.gpu_affinity.lower() == "none":
            return keys
        if any(str(item.value) != "1" for node in keys.values() for item in node.each()):
            return keys | {"gpu_affinity": self._given["gpu_affinity"]}
        self._note(
            self._given["gpu_affinity"], "gpu_affinity has no effect on one rank; set ranks=N"
        )
        return keys

    def _note(self, node: Node, text: str) -> None:
        self._notes.append(f"{node.where}: {text}")
