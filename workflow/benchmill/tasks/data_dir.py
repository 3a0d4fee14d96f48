"""Refuse class folders that a model's outputs cannot be matched with, while the run is planned."""

from pathlib import Path

from benchmill.data.listing import number_classes
from benchmill.models.classes import planned_classes
from benchmill.results.status import TargetError
from benchmill.spec.model import ModelSpec
from benchmill.spec.task import Contradiction


def check_class_folders(folder: Path, model: ModelSpec) -> None:
    if not (folder.is_dir() and (classes := planned_classes(model))):
        return
    try:
        numbering = number_classes(folder, classes)
    except TargetError as error:
        raise Contradiction("data_dir", f"data_dir: {error}") from None
    if numbering.count and classes.count and numbering.count != max(classes.count, 2):
        raise Contradiction(
            "data_dir",
            f"data_dir: {folder} has {numbering.count} classes, but {model.name} has "
            f"{classes.count}; its `classes` can list the folder of each output",
        )
