"""Read the rows of a CSV, JSON Lines or Parquet file: whole, or as their texts and labels."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from benchmill.data.columns import choose, likeness_to_header, plain
from benchmill.results.status import TargetError
from benchmill.spec.model import Columns

MAX_BYTES, MAX_ROWS = 2**25, 100_000
_HEADER_LINES = 20
# CoLA's files have no header.
_COLA_ROW = re.compile(r"[^\t]+\t[01]\t[*?]*\t[^\t]+")
_COLA_HEADER = ["source", "label", "mark", "sentence"]
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]++|"")*+"(?![^\t\n])')
_TOTAL = re.compile(r"\s*(grand |sub)?totals?:?\s*", re.IGNORECASE)


class Sample(NamedTuple):
    line: int
    """In a Parquet file, the row from 1."""
    text: str
    text_pair: str
    label: str


class TextTable(NamedTuple):
    samples: Sequence[Sample]
    label_names: Sequence[str] = ()
    """What the labels 0, 1 and so on stand for, where the file says."""


class Records(NamedTuple):
    names: Sequence[str]
    """The plain names of all the file's columns."""
    rows: Sequence[tuple[int, dict[str, Any]]]
    """Each row's line, and its values by their plain names. In Parquet or a JSON array, the row."""


def read_table(path: Path, columns: Columns) -> TextTable:
    with _reading(path):
        return READERS[path.suffix.lower()](path, columns)


def read_records(path: Path, columns: Columns, wanted: Collection[str]) -> Records:
    """Return the rows with at least their `wanted` columns. A `.json` file may hold one array."""
    with _reading(path):
        reader = READERS.get(path.suffix.lower())
        if reader is _parquet:
            return _parquet_records(path, lambda names: [x for x in names if x in wanted])[0]
        if reader is not _delimited:
            return _json_records(path)
        _, header, rows = _delimited_rows(path, columns)
        if twice := [name for name in header if name in wanted and header.count(name) > 1]:
            raise TargetError(f"{path}: there are two columns named `{twice[0]}`")
        named = [(n, dict(zip(header, x, strict=False))) for n, x in _limited(path, rows)]
        _refuse_total(path, *((n, list(x.values())[:2]) for n, x in named[-1:]))
        return Records(header, named)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    if path.stat().st_size > MAX_BYTES:
        raise _too_large(path)
    try:
        yield
    except OSError as error:
        raise TargetError(f"{path} cannot be read: {error.strerror or error}") from None


def _delimited(path: Path, columns: Columns) -> TextTable:
    where, header, rows = _delimited_rows(path, columns)
    places = choose(where, header, columns)
    kept = _limited(path, rows)
    samples = [_sample(line, cells, places) for line, cells in kept]
    _refuse_total(path, *((n, [cells[0], samples[-1].text]) for n, cells in kept[-1:]))
    return TextTable(samples)


def _delimited_rows(
    path: Path, columns: Columns
) -> tuple[str, list[str], Iterator[tuple[int, list[str]]]]:
    """Return where the header is, its plain names, and each row's line and cells."""
    lines = _lines(path)
    skipped, delimiter, header = _find_header(path, lines, columns)

    def rows() -> Iterator[tuple[int, list[str]]]:
        tabs = delimiter == "\t" if len(header) > 1 else path.suffix.lower() == ".tsv"
        quoted = not tabs or _has_quoting(path, "\n".join(lines[skipped:]), len(header))
        csv.field_size_limit(MAX_BYTES)
        reader = csv.reader(
            (f"{line}\n" for line in lines[skipped:]),
            # With one column nothing is a delimiter, so a comma in a text needs no quotes.
            delimiter=delimiter if len(header) > 1 else "\0",
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        line = skipped + 1
        width = max((index for index, name in enumerate(header) if name), default=0) + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells[width:])):
                    raise TargetError(
                        f"{path}:{line}: this row has more cells than the header; put a text that "
                        f"holds {delimiter!r} in double quotes"
                    )
                repeats_header = len(cells) == len(header) and all(map(_is_named, cells, header))
                if any(map(str.strip, cells)) and not repeats_header:
                    yield line, cells
                line = skipped + 1 + reader.line_num
        except csv.Error as error:
            raise TargetError(
                f"{path}:{line}: this is not valid CSV ({error}); put a text that holds a double "
                'quote in double quotes, and write that quote as ""'
            ) from None

    return f"{path}:{max(skipped, 1)}", header, rows()


def _refuse_total(path: Path, last: tuple[int, Sequence[str]] = (0, ())) -> None:
    if any(map(_TOTAL.fullmatch, last[1])):
        raise TargetError(
            f"{path}:{last[0]}: the last row looks like a total; remove it, or move it up if it is "
            "a sample"
        )


def _is_named(cell: str, name: str) -> bool:
    return plain(cell[:200]) == name


def _find_header(path: Path, lines: Sequence[str], columns: Columns) -> tuple[int, str, list[str]]:
    """Return how many lines precede the samples, the delimiter, and the columns' plain names."""
    top = [(number, x) for number, x in enumerate(lines[:_HEADER_LINES], 1) if x.strip()]
    if not top:
        raise TargetError(f"{path} needs a header and a row for each text, but it is empty")
    if all(_COLA_ROW.fullmatch(line) for _, line in top):
        return 0, "\t", _COLA_HEADER
    readings = [
        (number, delimiter, list(map(plain, line[:100_000].replace('"', "").split(delimiter))))
        for number, line in top
        for delimiter in ("\t" if "\t" in line else ",;|")
    ]

    def likeness(reading: tuple[int, str, list[str]]) -> int:
        """Title lines may come before the header. A later line with a number in it is a sample."""
        number, _, names = reading
        is_sample = number > top[0][0] and any(map(str.isdecimal, names))
        return 0 if is_sample else likeness_to_header(names, columns)

    if likeness(best := max(readings, key=likeness)):
        return best
    return max((x for x in readings if x[0] == top[0][0]), key=lambda x: len(x[2]))


def _has_quoting(path: Path, text: str, width: int) -> bool:
    """Tell the TSV of pandas or a spreadsheet from a plain one, whose quotes are part of its texts.

    Those programs write no quote outside a quoted cell. A cell that would hold both tabs and line
    breaks is a quotation that runs over several rows.
    """
    if '"' in _QUOTED_CELL.sub("", text):
        return False
    long_cells = [cell for cell in _QUOTED_CELL.findall(text) if "\n" in cell]
    if long_cells and width == 1:
        raise TargetError(
            f"{path}: {long_cells[0][:40]!r} starts a quotation of several lines, which may be one "
            "text or one for each line; save the texts as CSV or JSON Lines"
        )
    return not any("\t" in cell for cell in long_cells)


def _json_lines(path: Path, columns: Columns) -> TextTable:
    names, records = _json_records(path)
    keys = _chosen(path, names, columns) if records else []
    return TextTable([_typed_sample(path, number, record, keys) for number, record in records])


def _chosen(path: Path, names: Sequence[str], columns: Columns) -> list[str | None]:
    return [None if place is None else names[place] for place in choose(str(path), names, columns)]


def _json_records(path: Path) -> Records:
    lines = _lines(path)
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    if path.suffix.lower() == ".json" and (text := "\n".join(lines)).lstrip().startswith("["):
        try:
            items = _limited(path, enumerate(json.loads(text), 1))
        except (ValueError, RecursionError) as error:
            raise TargetError(f"{path} is not valid JSON: {error}") from None
        records = [(n, _named(f"{path}:{n}", item, "item")) for n, item in items]
    else:
        records = [(n, json_record(f"{path}:{n}", line)) for n, line in _limited(path, filled)]
    return Records(list(dict.fromkeys(name for _, record in records for name in record)), records)


def json_record(where: str, line: str) -> dict[str, Any]:
    """Return the values of one line of JSON Lines, by their plain names."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    return _named(where, record, "line")


def _named(where: str, record: Any, what: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise TargetError(
            f'{where}: each {what} must be one JSON object, such as {{"text": "Fine."}}'
        )
    if len(named := {plain(key): value for key, value in record.items()}) < len(record):
        raise TargetError(f"{where}: two of its keys differ only in case, spaces or hyphens")
    return named


def _parquet(path: Path, columns: Columns) -> TextTable:
    (names, records), schema = _parquet_records(
        path, lambda names: [*filter(None, _chosen(path, names, columns))]
    )
    keys = _chosen(path, names, columns)
    label = schema.names[names.index(keys[2])] if keys[2] else None
    samples = [_typed_sample(path, number, record, keys) for number, record in records]
    return TextTable(samples, _class_label_names(schema.metadata or {}, label))


def _parquet_records(
    path: Path, select: Callable[[Sequence[str]], Sequence[str]]
) -> tuple[Records, Any]:
    """Read the columns that `select` picks of the plain names. Also return the file's schema."""
    import pyarrow  # It is slow to import.
    from pyarrow.parquet import ParquetFile

    rows: list[dict[str, Any]] = []
    try:
        with ParquetFile(path, pre_buffer=False) as file:
            if file.metadata.num_rows > MAX_ROWS:
                raise _too_long(path)
            schema, size = file.schema_arrow, 0
            names = list(map(plain, schema.names))
            keys = {schema.names[names.index(name)]: name for name in select(names)}
            # Small batches, since a compressed file may hold many times its size.
            for batch in file.iter_batches(16, columns=list(keys), use_threads=False):
                for record in batch.to_pylist():
                    rows.append({keys[key]: value for key, value in record.items()})
                    size += sum(len(str(value)) for value in record.values())
                if size > MAX_BYTES:
                    raise _too_large(path)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0]
        raise TargetError(f"{path} is not a readable Parquet file: {cause}") from None
    return Records(names, list(enumerate(rows, 1))), schema


def _class_label_names(metadata: dict[bytes, bytes], column: str | None) -> list[str]:
    """Hugging Face's `datasets` records the names of a ClassLabel in the file's schema."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return list(map(str, features[column]["names"]))
    except (KeyError, TypeError, ValueError):
        return []


READERS = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".parquet": _parquet,
}


def _lines(path: Path) -> list[str]:
    """Return the file's lines. Those of a Markdown code fence around them all are made empty."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    try:
        lines = path.read_text(encoding).split("\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TargetError(
            f"{path}:{line}: this is not UTF-8 text, and the file does not say what else it is; "
            "save it as UTF-8 (in Excel, as CSV UTF-8)"
        ) from None
    places = range(len(lines))
    first, last = (next((n for n in x if lines[n].strip()), 0) for x in (places, places[::-1]))
    if lines[first].startswith("```") and lines[last].strip() == "```":
        lines[first] = lines[last] = ""
    return lines


def _sample(line: int, cells: Sequence[str], places: Sequence[int | None]) -> Sample:
    return Sample(line, *("" if n is None or n >= len(cells) else cells[n].strip() for n in places))


def _typed_sample(
    path: Path, line: int, record: dict[str, Any], keys: Sequence[str | None]
) -> Sample:
    values = [record.get(key) if key else None for key in keys]
    for key, value in zip(keys, values, strict=True):
        if not isinstance(value, str | int | float | None):
            raise TargetError(f"{path}:{line}: `{key}` must be one string or number")
    return Sample(line, *("" if value is None else str(value).strip() for value in values))


def _limited(path: Path, rows: Iterable[Any]) -> list[Any]:
    if len(kept := list(islice(rows, MAX_ROWS + 1))) > MAX_ROWS:
        raise _too_long(path)
    return kept


def _too_large(path: Path) -> TargetError:
    return TargetError(
        f"{path} is larger than {MAX_BYTES >> 20} MiB, which is the limit for texts, unpacked; "
        "a few thousand of its rows are enough"
    )


def _too_long(path: Path) -> TargetError:
    return TargetError(
        f"{path} has more than {MAX_ROWS:,} rows, which is the limit; a few thousand are enough"
    )
