"""Write CSV whose text stays text in a spreadsheet, and read it back after one has saved it."""

import csv
import gc
import io
import json
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from benchmill.results.files import write_text
from benchmill.results.rows import COLUMNS, Row
from benchmill.spec.text import printable

RESULTS_FILE = "results.csv"

# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first. Text that
# already has apostrophes there gets one more, so that reading can always take exactly one off.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_REQUIRED = [name for name, field in Row.model_fields.items() if field.is_required()]
_NUMBERS = ("batch_size", "ranks", "value", "ci_low", "ci_high", "repeats")
_GROUPED = {mark: re.compile(rf"-?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ",."}
_check_params = lru_cache(TypeAdapter(dict[str, Any]).validate_json)


class ResultsError(Exception):
    """A file is not a benchmill result, or cannot answer what was asked."""


def csv_text(columns: Sequence[str], records: Iterable[Mapping[str, object]]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_escape(record.get(column)) for column in columns] for record in records)
    return out.getvalue()


def print_csv(columns: Sequence[str], records: Iterable[Mapping[str, object]]) -> None:
    sys.stdout.write(printable(csv_text(columns, records)))


def six_digits(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    write_text(path, csv_text(COLUMNS, (row.model_dump() for row in rows)))


def read_rows(path: Path) -> list[Row]:
    """Read a CSV of rows, or the results.csv in a folder. Unknown columns are ignored."""
    if path.is_dir():
        path /= RESULTS_FILE
    with collector_paused():
        try:
            header, lines = _read_table(path)
        except (OSError, UnicodeDecodeError, csv.Error) as error:
            raise ResultsError(f"{path}: cannot be read: {error}") from None
        if not lines:
            raise ResultsError(f"{path}: holds no results")
        columns = [index for index, name in enumerate(header) if name in _NUMBERS]
        mark = _decimal_mark({c[i] for c in lines.values() for i in columns if i < len(c)})
        rows = []
        for line in list(lines):
            try:
                rows.append(_row(header, lines.pop(line), mark))
            except ValueError as error:
                raise ResultsError(f"{path}:{line}: {error}") from None
        return rows


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would double the time to build many acyclic objects."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _read_table(path: Path) -> tuple[list[str], dict[int, tuple[str, ...]]]:
    """Return the header, and the cells of each row that is not empty, by its line number."""
    data = path.read_bytes()
    if data.startswith(b"PK\x03\x04"):
        raise ResultsError(f"{path}: is a workbook or an archive; save the results as CSV")
    try:
        data = data.decode(json.detect_encoding(data)).encode()
    except UnicodeDecodeError:  # Excel saves plain CSV in this, in western Europe and the Americas.
        data = data.decode("cp1252").encode()
    text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline="")
    filled = (pair for pair in enumerate(text) if pair[1].strip(',;" \t\r\n'))
    skipped, first = next((pair for pair in filled if not pair[1].startswith("sep=")), (0, ""))
    reader = csv.reader(chain([first], text), delimiter=max(",;\t", key=first.count))
    header = [name.strip().lower() for name in next(reader)]
    if first and (missing := [name for name in _REQUIRED if name not in header]):
        raise ResultsError(f"{path}: not a benchmill result: it has no column {missing[0]!r}")
    if twice := [name for name in COLUMNS if header.count(name) > 1]:
        raise ResultsError(f"{path}: has two columns named {twice[0]!r}")
    lines = {}
    for cells in reader:
        if any(map(str.strip, cells)):  # Most cells repeat, and interning lets rows share them.
            lines[skipped + reader.line_num] = tuple(map(sys.intern, cells))
    return header, lines


def _row(header: Sequence[str], cells: Sequence[str], mark: str | None) -> Row:
    if any(cells[len(header) :]):
        raise ValueError("has more cells than the header has columns")
    values = {
        name: cell[1:] if cell[0] == "'" and _FORMULA.match(cell) else cell
        for name, cell in zip(header, cells, strict=False)
        if cell
    }
    for name in values.keys() & _NUMBERS if mark else ():
        cell = values[name]
        values[name] = cell.replace(",", "") if mark == "." else _with_point(name, cell)
    try:
        _check_params(values.get("params", "{}"))
        row = Row.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        column = problem["loc"][0] if problem["loc"] else "params"
        reason = "it is empty" if problem["type"] == "missing" else problem["msg"]
        raise ValueError(f"column {column!r}: {reason}") from None
    row.model_fields_set.clear()  # Nothing reads this set, and it is larger than the row.
    return row


def _decimal_mark(numbers: Collection[str]) -> str | None:
    """Return the file's decimal mark, or None if no number has a comma.

    A comma is the decimal mark, unless the whole file shows that it separates thousands.
    """
    wholes = [text.strip().partition(".")[0] for text in numbers if "," in text]
    grouping = any("." in text for text in numbers) and all(map(_GROUPED[","].fullmatch, wholes))
    return ("." if grouping else ",") if wholes else None


def _with_point(column: str, number: str) -> str:
    whole, comma, fraction = number.strip().partition(",")
    if not _GROUPED["."].fullmatch(whole):
        return number.replace(",", ".")
    if not comma:
        raise ValueError(
            f"column {column!r}: among decimal commas, {number} could be thousands or a fraction; "
            "save the file without thousands separators"
        )
    return f"{whole.replace('.', '')}.{fraction}"


def _escape(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
