"""Stream the timed requests of a Mooncake, BurstGPT or Azure trace. Needs no torch."""

import csv
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from benchmill.data.chats import count_of
from benchmill.data.columns import plain
from benchmill.data.tables import json_record
from benchmill.results.status import TargetError

BLOCK_TOKENS = 512
"""What one of Mooncake's `hash_ids` stands for."""
_MAX_LINE = 2**22
_FORMS = (
    "a trace is Mooncake's JSON Lines (timestamp, input_length, output_length), BurstGPT's CSV "
    "(Timestamp, Request tokens, Response tokens) or Azure's (TIMESTAMP, ContextTokens, "
    "GeneratedTokens)"
)
# These follow from the other columns, or describe how the request was once served.
_NO_LOAD = ("timestamp", "hash_ids", "total_tokens", "log_type", "elapsed_time")


class _TraceForm(NamedTuple):
    prompt: str
    output: str
    seconds: float
    """The unit of a timestamp that is a number."""


_KNOWN = (
    _TraceForm("input_length", "output_length", 1e-3),
    _TraceForm("request_tokens", "response_tokens", 1),
    _TraceForm("contexttokens", "generatedtokens", 1),
)


class TraceRow(NamedTuple):
    line: int
    seconds: float
    """Since the trace's first row."""
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()
    """Prompts share a prefix for as long as these are equal."""


@dataclass
class TraceFacts:
    requests: int = 0
    seconds: float = 0.0
    longest: TraceRow = TraceRow(0, 0, 0, 0)  # noqa: RUF009  It is a tuple.
    empty: int = 0
    """The rows with no prompt or no output, which were failed requests and are left out."""
    unused: dict[str, None] = field(default_factory=dict)
    """The columns that are not obeyed."""


def read_trace(path: Path, facts: TraceFacts | None = None) -> Iterator[TraceRow]:
    """Yield the requests in order. `facts` are kept up to date with those so far."""
    facts, start, last = facts or TraceFacts(), None, 0.0
    for line, row in _rows(path):
        where = f"{path}:{line}"
        form = next((x for x in _KNOWN if x.prompt in row and x.output in row), None)
        if form is None or "timestamp" not in row:
            raise TargetError(f"{where}: this is no timed request; {_FORMS}")
        time = _seconds(where, row["timestamp"], form)
        start = time if start is None else start
        if time - start < last:
            raise TargetError(f"{where}: this row is earlier than the one before; sort the trace")
        last = time - start
        prompt, output = (count_of(where, key, row[key], least=0) for key in form[:2])
        facts.unused |= {key: None for key in row if key and key not in (*_NO_LOAD, *form[:2])}
        if not (prompt and output):
            facts.empty += 1
            continue
        arrival = TraceRow(line, last, prompt, output, _blocks(where, row.get("hash_ids"), prompt))
        facts.requests, facts.seconds = facts.requests + 1, last
        if prompt + output > facts.longest.prompt_tokens + facts.longest.output_tokens:
            facts.longest = arrival
        yield arrival
    if not facts.requests:
        raise TargetError(f"{path} holds no request; {_FORMS}")


def facts_of(path: Path, most: int) -> TraceFacts:
    """Check and describe the trace's first `most` requests."""
    stat = path.stat()
    return _facts(path, most, stat.st_size, stat.st_ctime_ns)


@lru_cache(maxsize=8)
def _facts(path: Path, most: int, _size: int, _changed: int) -> TraceFacts:
    facts = TraceFacts()
    for _ in islice(read_trace(path, facts), most):
        pass
    return facts


def _rows(path: Path) -> Iterator[tuple[int, Mapping[str, Any]]]:
    lines = _filled_lines(path)
    number, first = next(lines, (0, ""))
    if first.lstrip().startswith("{"):
        yield from ((n, json_record(f"{path}:{n}", x)) for n, x in chain([(number, first)], lines))
    elif first:
        delimiter = max(",;\t", key=first.count)
        header = list(map(plain, _cells(f"{path}:{number}", first, delimiter)))
        if not any(x.prompt in header for x in _KNOWN):
            raise TargetError(f"{path}:{number}: this is no header of a trace; {_FORMS}")
        for number, line in lines:
            if any(cells := _cells(f"{path}:{number}", line, delimiter)):
                yield number, dict(zip(header, cells, strict=False))


def _cells(where: str, line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise TargetError(f"{where}: this is not valid CSV ({error})") from None


def _filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))
        with path.open(encoding=encoding, errors="replace") as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), 1):
                if len(line) == _MAX_LINE:
                    raise TargetError(f"{path}:{number}: this line is over 4 MiB long; {_FORMS}")
                if line.strip():
                    yield number, line
    except OSError as error:
        raise TargetError(f"{path} cannot be read: {error.strerror or error}") from None


def _seconds(where: str, value: Any, form: _TraceForm) -> float:
    try:
        if isinstance(value, str) and ":" in value:
            moment = datetime.fromisoformat(value.strip())
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        if math.isfinite(number := float(value)):
            return number * form.seconds
    except (TypeError, ValueError, OverflowError):
        pass
    raise TargetError(f"{where}: its timestamp is no number, and no time like 2023-11-16 18:15:46")


def _blocks(where: str, ids: Iterable[Any] | None, tokens: int) -> tuple[int, ...]:
    if not ids:
        return ()
    if not (isinstance(ids, list) and all(type(x) is int for x in ids)):
        raise TargetError(f"{where}: `hash_ids` must be a list of whole numbers")
    if not tokens // BLOCK_TOKENS <= len(ids) <= math.ceil(tokens / BLOCK_TOKENS):
        raise TargetError(
            f"{where}: it has {len(ids):,} `hash_ids` for {tokens:,} tokens, and each must stand "
            f"for {BLOCK_TOKENS}"
        )
    return tuple(ids)
