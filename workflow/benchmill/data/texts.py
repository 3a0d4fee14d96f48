"""The samples of a file of texts, with optional pairs and labels. Needs no torch."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from benchmill.data.columns import USUAL_COLUMNS
from benchmill.data.labels import UNLABELLED, Classes, outputs_of
from benchmill.data.tables import READERS, Sample, TextTable, read_table
from benchmill.results.status import TargetError
from benchmill.spec.model import Columns

SUFFIXES = tuple(READERS)
_DECIMAL = re.compile(r"-?\d+([.,]\d+)?")
_FRACTION = re.compile(r"[.,]0*[1-9]")


def holds_text(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_texts(path: Path, columns: Columns = USUAL_COLUMNS) -> Sequence[Sample]:
    """Return the file's samples. Either all of them have a pair or a label, or none has."""
    return _table(path, columns).samples


def read_labels(path: Path, columns: Columns, classes: Classes) -> list[int] | None:
    """Return the output that is right for each sample, or None if the file has no classes."""
    samples, names = _table(path, columns)
    labels = [sample.label for sample in samples]
    if not labels[0] or (samples[0].text_pair and not columns.label and _are_scores(labels)):
        return None
    lines = {sample.label: sample.line for sample in reversed(samples)}
    places = {label: f"{path}:{lines[label]}" for label in dict.fromkeys(labels)}
    outputs = outputs_of(places, classes, names, "`label_column: none` scores nothing")
    return None if set(outputs.values()) == {UNLABELLED} else [outputs[label] for label in labels]


def _are_scores(labels: Sequence[str]) -> bool:
    """STS-B's pairs have a similarity from 0 to 5. A stray fraction among classes is a mistake."""
    fractions = sum(bool(_FRACTION.search(label)) for label in labels)
    return fractions > len(labels) / 5 and all(map(_DECIMAL.fullmatch, labels))


def _table(path: Path, columns: Columns) -> TextTable:
    stat = path.stat()
    return _checked_table(path, columns, stat.st_size, stat.st_ctime_ns)


@lru_cache(maxsize=4)
def _checked_table(path: Path, columns: Columns, _size: int, _changed: int) -> TextTable:
    table = read_table(path, columns)
    if not table.samples:
        raise TargetError(f"{path} holds no texts")
    for field, what in (("text", "text"), ("text_pair", "second text"), ("label", "label")):
        lacking = [sample.line for sample in table.samples if not getattr(sample, field)]
        if lacking and (field == "text" or len(lacking) < len(table.samples)):
            raise TargetError(f"{path}:{lacking[0]}: this row has no {what}; fill or remove it")
    return table
