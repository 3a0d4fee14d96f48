"""Read what sentence-transformers saves beside a Hugging Face model. Needs no torch."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from benchmill.models.hf_config import USE_A_FACTORY, read_json
from benchmill.results.status import TargetError

MODULES_FILE = "modules.json"
_KINDS = ("Pooling", "Dense", "LayerNorm", "Dropout", "Normalize")
_TASKS = ("feature-extraction", "sequence-classification")
_OVERRIDES = (
    "model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args",
    "processor_kwargs", "processing_kwargs",
)  # fmt: skip


class SavedModule(NamedTuple):
    kind: str
    path: str
    config: dict[str, Any]


class SentenceSettings(NamedTuple):
    """What a plain Hugging Face model has is each field's default."""

    prompt: str = ""
    """The default prompt, which goes before each text."""
    lower_case: bool = False
    max_length: int | None = None
    width: int | None = None
    """An embedding is cut to so many values."""
    pairs: bool | None = None
    """A cross-encoder takes pairs of texts, and an embedder single ones. None is either."""


def sentence_settings(folder: Path) -> SentenceSettings:
    whole, encoder = _optional(folder / "config_sentence_transformers.json"), _encoder(folder)
    name, prompts = whole.get("default_prompt_name"), whole.get("prompts") or {}
    if name is not None and name not in prompts:
        raise TargetError(f"{folder} names {name!r} as its default prompt, and has no such prompt")
    config = _optional(folder / "config.json")
    marked = config.keys() & {"sbert_ce_default_activation_function", "sentence_transformers"}
    reranks = bool(marked) or whole.get("model_type") == "CrossEncoder"
    return SentenceSettings(
        prompt=prompts.get(name) or "",
        lower_case=bool(encoder.get("do_lower_case")),
        max_length=encoder.get("max_seq_length"),
        width=whole.get("truncate_dim"),
        pairs=reranks if reranks or (folder / MODULES_FILE).is_file() else None,
    )


def later_modules(name: str, folder: Path) -> list[SavedModule]:
    """Return the modules that follow the encoder, and refuse any that cannot be run."""
    if not (file := folder / MODULES_FILE).is_file():
        return []
    try:
        listed = [(str(x["type"]), str(x["path"])) for x in json.loads(file.read_bytes())]
    except (ValueError, TypeError, KeyError) as error:
        raise TargetError(f"{file} is no list of modules with a type and a path: {error}") from None
    modules = []
    for number, (kind, path) in enumerate(listed):
        short = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else ""
        allowed = _KINDS[1:] if number > 1 else _KINDS[:1] if number else ("Transformer",)
        if short not in allowed:
            raise unsupported(name, f"the module {kind} in place {number}")
        if path and (number == 0 or Path(path).name != path or path == ".."):
            raise unsupported(name, f"its {short} in the folder {path!r}")
        modules.append(SavedModule(short, path, _optional(folder / path / "config.json")))
    encoder = _encoder(folder)
    if (task := encoder.get("transformer_task", _TASKS[0])) not in _TASKS:
        raise unsupported(name, f"the task {task!r}")
    if "message" in (encoder.get("modality_config") or ()):
        raise unsupported(name, "a chat template for its texts")
    if key := next((key for key in _OVERRIDES if encoder.get(key)), None):
        raise unsupported(name, f"settings of its own under {key}")
    return modules[1:]


def unsupported(name: str, what: str) -> TargetError:
    return TargetError(
        f"{name} is a sentence-transformers model with {what}, which `hf` cannot run; "
        f"{USE_A_FACTORY}"
    )


def _encoder(folder: Path) -> dict[str, Any]:
    """Early releases named the file after the architecture."""
    files = [folder / "sentence_bert_config.json", *sorted(folder.glob("sentence_*_config.json"))]
    return next(filter(None, map(_optional, files)), {})


def _optional(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}
