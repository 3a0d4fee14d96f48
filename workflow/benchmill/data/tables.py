"""Read the text, the second text and the label of each row of a CSV, JSON Lines or Parquet file."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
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


def read_table(path: Path, columns: Columns) -> TextTable:
    if path.stat().st_size > MAX_BYTES:
        raise _too_large(path)
    try:
        return READERS[path.suffix.lower()](path, columns)
    except OSError as error:
        raise TargetError(f"{path} cannot be read: {error.strerror or error}") from None


def _delimited(path: Path, columns: Columns) -> TextTable:
    return TextTable(_limited(path, _delimited_samples(path, columns)))


def _delimited_samples(path: Path, columns: Columns) -> Iterator[Sample]:
    lines = _lines(path)
    skipped, delimiter, header = _find_header(path, lines, columns)
    places = choose(f"{path}:{max(skipped, 1)}", header, columns)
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
    line, width = skipped + 1, max(index for index, name in enumerate(header) if name) + 1
    total = None
    try:
        for cells in reader:
            if any(map(str.strip, cells[width:])):
                raise TargetError(
                    f"{path}:{line}: this row has more cells than the header; put a text that "
                    f"holds {delimiter!r} in double quotes"
                )
            repeats_header = len(cells) == len(header) and all(map(_is_named, cells, header))
            if any(map(str.strip, cells)) and not repeats_header:
                yield (sample := _sample(line, cells, places))
                total = line if any(map(_TOTAL.fullmatch, (cells[0], sample.text))) else None
            line = skipped + 1 + reader.line_num
    except csv.Error as error:
        raise TargetError(
            f"{path}:{line}: this is not valid CSV ({error}); put a text that holds a double "
            'quote in double quotes, and write that quote as ""'
        ) from None
    if total:
        raise TargetError(
            f"{path}:{total}: the last row looks like a total; remove it, or move it up if it is "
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
    filled = ((number, line) for number, line in enumerate(_lines(path), 1) if line.strip())
    records = [(n, _record(f"{path}:{n}", line)) for n, line in _limited(path, filled)]
    names = list(dict.fromkeys(name for _, record in records for name in record))
    places = choose(str(path), names, columns) if records else []
    keys = [None if place is None else names[place] for place in places]
    return TextTable([_typed_sample(path, number, record, keys) for number, record in records])


def _record(where: str, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise TargetError(
            f'{where}: each line must be one JSON object, such as {{"text": "Fine."}}'
        )
    if len(named := {plain(key): value for key, value in record.items()}) < len(record):
        raise TargetError(f"{where}: two of its keys differ only in case, spaces or hyphens")
    return named


def _parquet(path: Path, columns: Columns) -> TextTable:
    import pyarrow  # It is slow to import.
    from pyarrow.parquet import ParquetFile

    samples: list[Sample] = []
    try:
        with ParquetFile(path, pre_buffer=False) as file:
            if file.metadata.num_rows > MAX_ROWS:
                raise _too_long(path)
            schema, size = file.schema_arrow, 0
            places = choose(str(path), list(map(plain, schema.names)), columns)
            keys = [None if place is None else schema.names[place] for place in places]
            # Small batches, since a compressed file may hold many times its size.
            for batch in file.iter_batches(16, columns=[*filter(None, keys)], use_threads=False):
                for record in batch.to_pylist():
                    samples.append(sample := _typed_sample(path, len(samples) + 1, record, keys))
                    size += sum(map(len, sample[1:]))
                if size > MAX_BYTES:
                    raise _too_large(path)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0]
        raise TargetError(f"{path} is not a readable Parquet file: {cause}") from None
    return TextTable(samples, _class_label_names(schema.metadata or {}, keys[2]))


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
