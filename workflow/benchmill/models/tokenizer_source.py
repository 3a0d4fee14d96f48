"""Find a model's own tokenizer. Needs no transformers."""

from pathlib import Path

from benchmill.models.catalog import file_beside
from benchmill.spec.model import ModelSpec

_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")
# The folder of a model's file may be a whole project, so not all of its files count.
_PATTERNS = (
    "tokenizer*", "vocab*", "merges.txt", "dict.txt", "*.model", "*.spm", "*.codes", "*.tiktoken",
    "added_tokens.json", "special_tokens_map.json", "chat_template*", "*config.json",
)  # fmt: skip


def tokenizer_source(spec: ModelSpec) -> str | None:
    """Return a folder or a hub id. A hub keeps ONNX files one folder below their tokenizer."""
    if given := spec.tokenizer_folder or spec.tokenizer:
        return str(given)
    if spec.path is None:
        return spec.source if spec.family == "hf" else None
    own = (file for name in _FILES if (file := spec.path / name).is_file())
    found = file_beside(spec, *_FILES) or next(own, None)
    return str(found.parent) if found else None


def tokenizer_files(spec: ModelSpec) -> list[Path]:
    """Return the files on disk that decide the tokens and the labels of a text."""
    folder = Path(tokenizer_source(spec) or "")
    found = (
        {x for pattern in _PATTERNS for x in folder.glob(pattern)} if folder.is_absolute() else ()
    )
    return sorted(file for file in found if file.is_file())
