"""Find the images and labels of a folder that has one subfolder for each class."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from benchmill.data.labels import Classes, outputs_of_folders, require_one_order
from benchmill.results.status import TargetError

_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
_SPLITS = {"train", "val", "valid", "validation", "test"}

Item = TypeVar("Item")


@dataclass(frozen=True)
class Numbering:
    outputs: dict[str, int]
    """The output that each class folder stands for."""
    count: int | None
    """How many classes the model must then have, if that is known."""


def number_classes(folder: Path, classes: Classes, any_order: bool = False) -> Numbering:
    """Go by the model's names, or else by the folders' sorted order, where that is clear.

    With `any_order` the model has yet to learn the classes, so sorted order is always right.
    """
    found = _class_folders(folder)
    if not found:
        return Numbering({}, None)
    try:
        if outputs := outputs_of_folders(str(folder), found, classes):
            return Numbering(outputs, classes.count)
    except TargetError:
        if not any_order:
            raise
    if not any_order:
        if _SPLITS.issuperset(map(str.lower, found)):
            raise TargetError(
                f"{folder} holds {', '.join(found)}, which are parts of a data set and no classes; "
                "give one of them"
            )
        require_one_order(str(folder), found)
    return Numbering({name: output for output, name in enumerate(found)}, len(found))


def folder_of_classes(root: Path, training: bool) -> Path:
    """Return where a tree with train/ and val/ has all its classes. val/ may lack some."""
    if (root / "train").is_dir():
        return root / "train"
    return root if training else root / "val"


def list_images(folder: Path) -> list[Path]:
    """Return the images in a folder, at any depth."""
    return _some(folder, _images(folder))


def label_images(folder: Path, numbering: Numbering) -> list[tuple[Path, int]]:
    """Return the images in the class folders, each with its output."""
    found, outputs = _class_folders(folder), numbering.outputs
    if unknown := [name for name in found if name not in outputs]:
        raise TargetError(f"{folder} has the class folder {unknown[0]!r}, which train/ lacks")
    found.sort(key=outputs.__getitem__)
    return _some(folder, ((x, outputs[name]) for name in found for x in _images(folder / name)))


def draw_apart(items: Sequence[Item], count: int, seed: int) -> tuple[list[Item], list[Item]]:
    """Return a seeded draw of `count` items, and all the others in a random order."""
    shuffled = list(items)
    random.Random(seed).shuffle(shuffled)
    return shuffled[:count], shuffled[count:]


def _class_folders(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise TargetError(f"the data folder {folder} does not exist")
    return sorted(entry.name for entry in folder.iterdir() if entry.is_dir() and _visible(entry))


def _images(folder: Path) -> list[Path]:
    # A class folder may be a link, which rglob would not follow from above.
    entries = list(folder.iterdir())
    files = [*entries, *(x for entry in entries if entry.is_dir() for x in entry.rglob("*"))]
    images = (path for path in files if path.suffix.lower() in _SUFFIXES)
    return sorted(path for path in images if _visible(path.relative_to(folder)))


def _some(folder: Path, images: Iterable[Item]) -> list[Item]:
    if not (listed := list(images)):
        raise TargetError(f"{folder} holds no images; it needs a subfolder of them for each class")
    return listed


def _visible(path: Path) -> bool:
    parts = (path.name,) if path.is_absolute() else path.parts
    return not any(part.startswith((".", "__MACOSX")) for part in parts)
