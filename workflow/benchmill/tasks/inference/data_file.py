"""Refuse a `data_file` while the run is planned, as far as its faults can be known then."""

from pathlib import Path

from benchmill.data import texts
from benchmill.models.catalog import FAMILIES
from benchmill.models.classes import planned_classes
from benchmill.models.model_files import layout_of
from benchmill.models.tokenizer_source import tokenizer_source
from benchmill.results.status import TargetError
from benchmill.spec.model import Columns, ModelSpec
from benchmill.spec.task import Contradiction


def check_data_file(
    path: Path, model: ModelSpec, calibration_samples: int, columns: Columns
) -> None:
    try:
        count = _sample_count(path, model, columns)
    except TargetError as error:
        raise Contradiction("data_file", f"data_file: {error}") from None
    if count <= calibration_samples:
        raise Contradiction(
            "data_file",
            f"data_file: {path} has {count} samples, so calibration_samples: "
            f"{calibration_samples} leaves none to score; lower that key, or add samples",
        )


def _sample_count(path: Path, model: ModelSpec, columns: Columns) -> int:
    if path.is_dir():
        raise TargetError(f"{path} is a folder; `data_dir` takes a folder of images")
    if not path.is_file():
        raise TargetError(f"there is no file {path}")
    if texts.holds_text(path):
        return _check_texts(path, model, columns)
    if path.suffix.lower() == ".npz":
        return _check_arrays(path, model)
    raise TargetError(
        f"{path} must end in one of {', '.join(texts.SUFFIXES)} for text, or in .npz for arrays; "
        "save it as one of those"
    )


def _check_texts(path: Path, model: ModelSpec, columns: Columns) -> int:
    samples = texts.read_texts(path, columns)
    if FAMILIES[model.family].sizes == ("image_size",):
        raise TargetError(f"{path} holds text, but {model.name} takes images; use `data_dir`")
    if tokenizer_source(model) is None:
        raise TargetError(
            f"{path} holds text, but {model.name} has no tokenizer; a model under `models` takes "
            "a hub id or a folder as its `tokenizer`"
        )
    if samples[0].label and (classes := planned_classes(model)):
        texts.read_labels(path, columns, classes)
    return len(samples)


def _check_arrays(path: Path, model: ModelSpec) -> int:
    from benchmill.data import arrays  # NumPy is slow to import.

    shapes = arrays.read_shapes(path)
    layout = layout_of(model) if FAMILIES[model.family].one_file else None
    if layout:
        for name, source in arrays.match_names(path, list(shapes), list(layout.axes)).items():
            sample = tuple(axis.size for axis in layout.axes[name] if not axis.is_batch)
            batched = len(sample) < len(layout.axes[name])
            if batched and shapes[source] and shapes[source][1:] != sample:
                raise TargetError(
                    f"{path}: a sample of {source!r} has the shape {shapes[source][1:]}, but "
                    f"{model.name} takes {sample}; the model's `dims` sets its dynamic axes"
                )
    is_input = (layout and arrays.LABEL in layout.axes) or arrays.LABEL in model.inputs
    if arrays.LABEL in shapes and not is_input and (classes := planned_classes(model)):
        arrays.read_labels(path, classes)
    return arrays.sample_count(shapes)
