"""Read a model that is named on the command line, in place of a config."""

from pathlib import Path
from typing import Any, NamedTuple

from benchmill.config.document import ConfigError
from benchmill.config.spelling import spelled
from benchmill.models.catalog import BUILT_IN
from benchmill.models.model_files import is_torchscript

FORMS = "a built-in name, file.onnx, file.pt2, file.py:function, hf:ID or timm:NAME"
_KEY_OF_SUFFIX = {".onnx": "onnx", ".pt2": "pt2"}
_WEIGHTS = "holds only weights; name it under `weights` in a config, or load it in file.py:function"
_NOT_RUNNABLE = {
    ".py": "needs the name of the function that builds the model, as in {text}:build",
    **dict.fromkeys((".bin", ".ckpt", ".pt", ".pth", ".safetensors"), _WEIGHTS),
    **dict.fromkeys(
        (".engine", ".gguf", ".h5", ".keras", ".pb", ".plan", ".tflite", ".xml"),
        f"is in a format that benchmill does not read; give {FORMS}",
    ),
}


class ModelArgument(NamedTuple):
    text: str
    name: str
    keys: dict[str, Any]
    """Its entry under `models`. It is empty for a built-in model."""


def parse_model(text: str) -> ModelArgument | None:
    """Return the model that the text names, or None if it has no model's form."""
    path = Path(text)
    family, colon, source = text.partition(":")
    if colon and (family := family.lower()) in ("hf", "timm"):
        if not (name := Path(source).name):
            raise ConfigError(f"{text} needs a model's name after the colon")
        return ModelArgument(text, name, {family: source})
    file, _, function = text.rpartition(":")
    if file.endswith(".py"):
        name = Path(file).stem if function == "build" else function
        return ModelArgument(text, name or Path(file).stem, {"factory": text})
    if key := _KEY_OF_SUFFIX.get(path.suffix.lower()):
        return ModelArgument(text, path.stem, {key: text})
    if is_torchscript(path):
        return ModelArgument(text, path.stem, {"torchscript": text})
    if problem := _NOT_RUNNABLE.get(path.suffix.lower()):
        raise ConfigError(f"{text} {problem.format(text=text)}")
    if not path.is_file() and (built_in := spelled(text, BUILT_IN)):
        return ModelArgument(text, built_in, {})
    return None
