"""Read an .npz of arrays by input name, with the samples along the first axis. Needs no torch."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from benchmill.data.labels import UNLABELLED, Classes, outputs_of
from benchmill.results.status import TargetError

MAX_BYTES = 2**32
LABEL = "label"
_HOW = "save it with numpy.savez(file, NAME=array), with an array for each of the model's inputs"

Shapes = dict[str, tuple[int, ...]]


def read_shapes(path: Path) -> Shapes:
    """Check the file by its headers alone, and return the shape of each array."""
    shapes = {}
    with _reading(path), zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise TargetError(
                f"{path} holds more than {MAX_BYTES >> 30} GiB, which is the limit for arrays; "
                "a thousand of its samples are enough"
            )
        for member in archive.namelist():
            with archive.open(member) as file:
                old = npy.read_magic(file) == (1, 0)
                read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
                shape, _, dtype = read_header(file)
            name = member.removesuffix(".npy")
            if dtype.kind not in ("biufU" if name == LABEL else "biuf"):
                raise TargetError(
                    f"{path}: the array {name!r} holds {dtype}, and not numbers; pad samples of "
                    "different lengths to one shape, and give text as CSV"
                )
            shapes[name] = shape
    counts = {name: shape[0] for name, shape in shapes.items() if shape}
    if not counts.keys() - {LABEL}:
        raise TargetError(f"{path} holds no array of samples; {_HOW}")
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise TargetError(f"{path}: the first axis of each array counts the samples, but {listed}")
    if LABEL in shapes and (not shapes[LABEL] or shapes[LABEL][1:] not in ((), (1,))):
        raise TargetError(
            f"{path}: `label` must hold one class for each sample, not {shapes[LABEL]}"
        )
    return shapes


def sample_count(shapes: Shapes) -> int:
    return next(shape[0] for shape in shapes.values() if shape)


def match_names(path: Path, arrays: Sequence[str], inputs: Sequence[str]) -> dict[str, str]:
    """Return the array of each input that has one. A model's only input takes the only array."""
    given = [name for name in arrays if name != LABEL or LABEL in inputs]
    if len(given) == len(inputs) == 1:
        return {inputs[0]: given[0]}
    if unknown := [name for name in given if name not in inputs]:
        raise TargetError(
            f"{path}: the array {unknown[0]!r} is neither `label` nor one of the model's inputs, "
            f"which are {', '.join(inputs)}"
        )
    return {name: name for name in given}


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    read_shapes(path)
    with _reading(path), np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    for name, array in arrays.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise TargetError(f"{path}: the array {name!r} holds NaN or infinity")
    return arrays


def read_labels(path: Path, classes: Classes) -> list[int] | None:
    """Return the output that is right for each sample, or None if every label is -1."""
    with _reading(path), np.load(path, allow_pickle=False) as archive:
        labels = archive[LABEL].ravel()
    values, firsts, inverse = np.unique(labels, return_index=True, return_inverse=True)
    places = {str(x): f"{path}, sample {n}" for x, n in zip(values.tolist(), firsts, strict=True)}
    outputs = outputs_of(places, classes)
    table = np.array([outputs[label] for label in places], int)
    return None if (table == UNLABELLED).all() else table[inverse].tolist()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise TargetError(f"{path} is not a readable .npz file ({error}); {_HOW}") from None
