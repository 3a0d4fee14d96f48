"""Refuse a training `data_file` while the run is planned, as far as its faults can be known."""

from pathlib import Path

from benchmill.data.chats import FORMATS, holds_chats, read_chats
from benchmill.models.tokenizer_source import tokenizer_source
from benchmill.results.status import TargetError
from benchmill.spec.model import Columns, ModelSpec
from benchmill.spec.task import Contradiction


def check_file(path: Path, model: ModelSpec, columns: Columns) -> None:
    try:
        _check(path, model, columns)
    except TargetError as error:
        raise Contradiction("data_file", f"data_file: {error}") from None


def _check(path: Path, model: ModelSpec, columns: Columns) -> None:
    if path.is_dir():
        raise TargetError(f"{path} is a folder; for images, set `data: imagefolder` and `data_dir`")
    if not path.is_file():
        raise TargetError(f"there is no file {path}")
    if model.family == "decoder":
        raise TargetError(
            f"{model.name} is only a shape, and has no tokenizer; name the model by `hf`, with "
            "`weights: random` if you like"
        )
    if path.suffix.lower() == ".npz":
        from benchmill.data import arrays  # NumPy is slow to import.

        arrays.read_shapes(path)
    elif not holds_chats(path):
        raise TargetError(f"{path} must be {FORMATS} for text, or an .npz of arrays")
    elif tokenizer_source(model) is None:
        raise TargetError(
            f"{path} holds text, but {model.name} has no tokenizer; a model under `models` takes "
            "a hub id or a folder as its `tokenizer`"
        )
    else:
        read_chats(path, columns.text)
