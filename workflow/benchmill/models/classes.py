"""The names and the order of a model's classes. Needs no torch."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from benchmill.data.columns import plain
from benchmill.data.labels import Classes
from benchmill.models.catalog import file_beside
from benchmill.models.hub import NotOnHub, hub_config, timm_place
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelSpec

_IMAGENET_1K = 1000
# timm's lists, by their lengths. They are read as files, since importing timm imports torch.
_SYNSETS = {
    _IMAGENET_1K: "imagenet_synsets.txt",
    11221: "imagenet21k_miil_synsets.txt",
    11821: "imagenet12k_synsets.txt",
    21841: "imagenet22k_synsets.txt",
    21842: "imagenet22k_ms_synsets.txt",
    21843: "imagenet21k_goog_synsets.txt",
}


def classes_of(spec: ModelSpec, outputs: int | None = None) -> Classes:
    """`outputs` is the last axis of the model's first output, once it has been built."""
    if spec.classes:
        return Classes(spec.classes, count=len(spec.classes))
    config, is_own = _config(spec)
    names, count = _names(config), spec.num_classes
    if names and count in (None, len(names)):
        count = len(names) if is_own else count
        if any(name != f"LABEL_{output}" for output, name in enumerate(names)):
            return Classes(names, _synsets_named(names), count)
    from_library = spec.family in ("timm", "torchvision") and spec.weights == "pretrained"
    if from_library:
        tag = spec.source.partition(".")[2]
        usual = _IMAGENET_1K if not tag or "in1k" in tag else None
        count = count or outputs or config.get("num_classes") or usual
    file = _SYNSETS.get(count or outputs or 0)
    synsets = _timm_list(file) if file else []
    lemmas = [_lemmas().get(synset, synset) for synset in synsets] if from_library else []
    return Classes(lemmas, synsets, count)


def planned_classes(spec: ModelSpec) -> Classes | None:
    """Return the classes that labels can be checked against before the model is built, if any."""
    if spec.random_weights:
        return None
    try:
        classes = classes_of(spec)
    except TargetError:  # Resolving the model's commit says what is wrong with the hub.
        return None
    told_by_timm = spec.family == "timm" and spec.weights == "pretrained" and not classes.count
    return None if told_by_timm else classes


def class_names(spec: ModelSpec, outputs: int | None = None) -> list[str]:
    """Return the name of each output, or nothing if they have none."""
    return list(classes_of(spec, outputs).names)


def config_files(spec: ModelSpec) -> list[Path]:
    return [file] if (file := file_beside(spec, "config.json")) else []


def _config(spec: ModelSpec) -> tuple[Mapping[str, Any], bool]:
    """Return the config that may name the classes, and whether it is surely this model's."""
    if spec.family == "hf":
        return _read(str(spec.path or spec.source), spec.commit or spec.revision), True
    if spec.family == "timm" and spec.weights == "pretrained" and (place := timm_place(spec)):
        return _read(*place), True
    if spec.tokenizer:
        return _read(spec.tokenizer, spec.tokenizer_commit), False
    folders = [spec.tokenizer_folder, *(file.parent for file in config_files(spec))]
    configs = (_read(str(x), None) for x in folders if x and (x / "config.json").is_file())
    return next(filter(_names, configs), {}), False


def _read(place: str, revision: str | None) -> Mapping[str, Any]:
    try:
        return hub_config(place) if Path(place).is_dir() else _from_hub(place, revision)
    except NotOnHub:  # A tokenizer needs no config. A model that has none cannot be loaded.
        return {}


_from_hub = cache(hub_config)


def _names(config: Mapping[str, Any]) -> list[str]:
    given = config.get("id2label") or config.get("label_names") or {}
    pairs = given.items() if isinstance(given, dict) else enumerate(given)
    names = {int(index): str(name) for index, name in pairs}
    return [names.get(index, "") for index in range(max(names, default=-1) + 1)]


def _synsets_named(names: Sequence[str]) -> list[str]:
    """Return ImageNet's ids if these are its names. TensorFlow's models start with a background."""
    extra = int(len(names) == _IMAGENET_1K + 1)
    if (file := _SYNSETS.get(len(names) - extra)) is None:
        return []
    synsets, lemmas = _timm_list(file), _lemmas()
    same = sum(
        plain(name.partition(",")[0]) in (synset, plain(lemmas.get(synset, "").partition(",")[0]))
        for name, synset in zip(names[extra:], synsets, strict=True)
    )
    # Libraries respell a few names, to tell two cranes apart.
    return [""] * extra + synsets if same > 0.95 * len(synsets) else []


@cache
def _lemmas() -> dict[str, str]:
    pairs = (line.partition("\t") for line in _timm_list("imagenet_synset_to_lemma.txt"))
    return {synset: lemma for synset, _, lemma in pairs}


@cache
def _timm_list(name: str) -> list[str]:
    file = distribution("timm").locate_file(f"timm/data/_info/{name}")
    return Path(str(file)).read_text("utf-8").splitlines()
