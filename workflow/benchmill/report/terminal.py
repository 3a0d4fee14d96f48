"""What a run prints: a line for each finished target, and the summary that ends it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, product
from pathlib import Path
from string import ascii_lowercase
from textwrap import TextWrapper, shorten
from typing import IO, Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from benchmill.report.evidence import Evidence
from benchmill.report.noise import noise_advice
from benchmill.results.csvfile import RESULTS_FILE
from benchmill.results.rows import Row
from benchmill.results.run import read_run
from benchmill.results.status import Status
from benchmill.spec.text import printable
from benchmill.table.measurements import (
    Measurement,
    group,
    group_by,
    list_text,
    median_devices,
    pluralize,
    unit_of,
    value_text,
)
from benchmill.table.ratios import speedup_text
from benchmill.table.sources import Source
from benchmill.table.varied import varied_settings
from benchmill.table.words import FLAG_MEANINGS, device_text, tally

WIDTH = 100
ELLIPSIS = "..."
_NOTES = "notes"
_NARROWEST = 8
_MAX_LINES = 30
_MAX_FAILURES = 10
_MAX_REASON_LENGTH = 450
_MAX_CASE_LENGTH = 20


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which means a finding.


def console(file: IO[str] | None = None) -> Console:
    """Make a console that prints users' text as it is, and does not wrap a table in a file."""
    plain = _Console(file=file, markup=False, highlight=False, emoji=False)
    if not plain.is_terminal:
        plain.width = 1000
    return plain


@dataclass(frozen=True)
class Line:
    """One row of a table."""

    cells: Mapping[str, str]
    best: bool = False
    notes: Sequence[str] = ()
    """Its footnotes: the names of flags, or any text. Rows with the same one share a letter."""
    style: str = ""


def width_of(out: Console) -> int:
    return min(out.width, WIDTH) if out.is_terminal else WIDTH


def say(out: Console, text: str, style: str = "", indent: int = 0) -> None:
    """Print a paragraph within the width. A path or a name is never broken, so it can be copied."""
    wrapper = TextWrapper(
        width_of(out), " " * indent, " " * (indent + 2),
        break_long_words=False, break_on_hyphens=False,
    )  # fmt: skip
    out.print(wrapper.fill(printable(text)), style=style, soft_wrap=True)


def print_table(
    out: Console,
    lines: Sequence[Line | Mapping[str, str]],
    right: Collection[str] = (),
    title: str = "",
) -> None:
    """Print a table within the width, one line a row, without its empty columns.

    The columns named in `right` hold numbers, which are never cut. Where the rest does not fit,
    its longest cells lose their middle.
    """
    rows = [line if isinstance(line, Line) else Line(line) for line in lines]
    notes = dict.fromkeys(note for row in rows for note in row.notes)
    letters = dict(zip(notes, _footnote_letters(), strict=False))
    cells = [
        {name: " ".join(printable(text).split()) for name, text in row.cells.items()}
        | {_NOTES: ",".join(letters[note] for note in row.notes)}
        for row in rows
    ]
    names = [*dict.fromkeys(name for row in rows for name in row.cells), _NOTES]
    columns = {name: [printable(name), *(own.get(name, "") for own in cells)] for name in names}
    columns = {name: texts for name, texts in columns.items() if any(texts[1:])}
    if not columns:
        return
    widths = {name: max(map(cell_len, texts)) for name, texts in columns.items()}
    room = width_of(out) - 2 * len(columns)
    while sum(widths.values()) > room:
        widest = max(widths, key=lambda name: widths[name] * (name not in (*right, _NOTES)))
        if widest in right or widths[widest] <= _NARROWEST:
            break
        widths[widest] -= 1
    if title:
        say(out, title, "bold")
    for index, row in enumerate([Line({}, style="underline"), *rows]):
        parts = []
        for name, texts in columns.items():
            text = elided(texts[index], widths[name])
            padding = " " * (widths[name] - cell_len(text))
            parts.append(padding + text if name in right else text + padding)
        text = f"{'*' if row.best else ' '} {'  '.join(parts)}".rstrip()
        out.print(text, style="bold green" if row.best else row.style, soft_wrap=True)
    for note, letter in letters.items():
        meaning = f": {FLAG_MEANINGS[note]}" if note in FLAG_MEANINGS else ""
        say(out, f"{letter}) {note}{meaning}", "dim", indent=2)
    out.print()


def elided(text: str, width: int) -> str:
    """Replace the middle of a long text by "...", which `export` and `profile` read as any text."""
    kept = width - len(ELLIPSIS)
    short = text
    while cell_len(short) > width:
        short = text[: kept // 2] + ELLIPSIS + text[len(text) - (kept + 1) // 2 :]
        kept -= 1
    return short


def varying(settings: Sequence[Mapping[str, object]]) -> list[str]:
    """Return the keys whose values differ between the rows that have them."""
    keys = dict.fromkeys(key for own in settings for key in own)
    return [key for key in keys if len({str(own[key]) for own in settings if key in own}) > 1]


def _footnote_letters() -> Iterator[str]:
    for length in count(1):
        yield from map("".join, product(ascii_lowercase, repeat=length))


def show(folder: Path, rows: Sequence[Row]) -> None:
    """Print a run's summary: a table of its targets, its failures, and where its report is."""
    out, measurements = console(), group(rows)
    varied = varied_settings((m.row for m in measurements), "benchmark")
    targets = _timed_targets(measurements)
    extra = dict.fromkeys(name for cases in targets for name in cases[0].display.summary_metrics)
    lines = [_table_line(cases, varied(cases[0].row), extra) for cases in targets[:_MAX_LINES]]
    print_table(out, lines, right=("ms", "samples/s", *extra))
    if len(targets) > _MAX_LINES:
        out.print(f"... and {len(targets) - _MAX_LINES} more in the report")

    too_large = [m.row for m in measurements if m.row.status == Status.OOM and not m.row.fails]
    for target, its_rows in list(group_by(too_large, lambda row: row.target).items())[
        :_MAX_FAILURES
    ]:
        cases = list_text(row.case for row in its_rows)
        out.print(f"oom: {target}: too large for memory, no failure: {cases}", soft_wrap=True)

    run = read_run(folder)
    source = Source(run.name, folder / RESULTS_FILE, measurements, run)
    if measurements and (noise := noise_advice(measurements, Evidence([source]))):
        out.print(f"noisy: {noise}", soft_wrap=True)

    # Targets that did not run share a line if they share the cause, as all do after Ctrl-C.
    failed = group_by(
        (m.row for m in measurements if m.row.fails),
        lambda row: (row.reason if row.status == Status.NOT_RUN else row.target, row.status),
    )
    files_by_target = run.targets
    for its_rows in list(failed.values())[:_MAX_FAILURES]:
        files = files_by_target.get(its_rows[0].target)
        log = files and files.nodes.get(its_rows[0].node, files).log
        path = (folder / log).resolve() if log else None
        line = _failed_target(its_rows, varied(its_rows[0]), path, bool(files and files.nodes))
        out.print(line, style="red", soft_wrap=True)
    if len(failed) > _MAX_FAILURES:
        out.print(f"... and {len(failed) - _MAX_FAILURES} more failures in the report")
    out.print(tally(rows))
    out.print(f"Report: {folder / 'report.html'}", soft_wrap=True)


def target_line(
    rows: Sequence[Row], varied: Mapping[str, object], log: Path | None, with_node: bool
) -> str:
    """Describe one finished target: its status, name, varied settings and headline metric."""
    if failed := [row for row in rows if row.fails]:
        return _failed_target(failed, varied, log, with_node)
    name = _joined(rows[0].target, _settings_text(varied), rows[0].node if with_node else "")
    if not (timed := _timed_targets(group(rows))):
        return f"{rows[0].status}: {name}: {rows[0].reason}"
    best = _best_case(timed[0])
    devices = f"(median of {best.peers} devices)" if best.peers > 1 else ""
    flags = f"[{' '.join(best.flags)}]" if best.flags else ""
    return _joined(f"ok: {name}:", _headline_text(best, len(timed[0])), devices, flags)


def failure_line(status: Status, name: str, reason: str, log: Path | None) -> str:
    """Describe a failure on one line. A long reason is cut where a log has the rest."""
    if log is None:
        return f"{status}: {name}: {reason}"
    cause = shorten(reason, _MAX_REASON_LENGTH, placeholder="...")
    return f"{status}: {name}: {cause} (log: {log})"


def _failed_target(
    rows: Sequence[Row], varied: Mapping[str, object], log: Path | None, with_node: bool
) -> str:
    places = list_text(_joined(row.node, row.device) for row in rows) if with_node else ""
    targets = list_text(row.target for row in rows)
    settings = _settings_text(varied) if targets == rows[0].target else ""
    name = _joined(targets, settings, list_text(row.case for row in rows), places)
    return failure_line(rows[0].status, name, rows[0].reason, log)


def _timed_targets(measurements: Sequence[Measurement]) -> list[list[Measurement]]:
    """Group the cases that have a headline metric, by target and by model of device."""
    timed = median_devices(m for m in measurements if m.headline)
    return list(group_by(timed, lambda m: (m.row.target, m.row.device_name)).values())


def _best_case(cases: Sequence[Measurement]) -> Measurement:
    """Choose a sweep's fastest case, preferring those whose data does not fit in a cache."""
    metrics = [m.headline and m.headline.metric for m in cases]
    alike = [m for m, metric in zip(cases, metrics, strict=True) if metric == metrics[0]]
    if metrics[0] == "latency_mean":  # These cases are parts, and the last is the whole.
        return alike[-1]
    return max(alike, key=lambda m: ("cache-resident" not in m.flags, m.speed))


def _headline_text(m: Measurement, case_count: int) -> str:
    assert m.headline
    at = f" at {m.row.case}" if 0 < len(m.row.case) <= _MAX_CASE_LENGTH else ""
    among = f", of {pluralize(case_count, 'case')}" if case_count > 1 else ""
    value, _, interval = value_text(m.headline).partition(" ")
    return f"{_joined(value, unit_of(m.headline), interval)}{at}{among}"


def _table_line(
    cases: Sequence[Measurement], varied: Mapping[str, object], metrics: Collection[str]
) -> dict[str, str]:
    m = _best_case(cases)
    return {
        "target": m.row.target,
        "varied": _settings_text(varied),
        "device": f"median of {m.peers}" if m.peers > 1 else device_text(m.row.device),
        "ms": "" if m.row.case else value_text(m.time),
        "samples/s": m.shown("throughput"),
        **{metric: m.shown(metric) for metric in metrics},
        "sweep": _headline_text(m, len(cases)) if m.row.case else "",
        "speedup (paired 95%)": speedup_text(m),
        "flags": " ".join(m.flags),
    }


def _settings_text(settings: Mapping[str, object]) -> str:
    return " ".join(f"{key}={_short(x)}" for key, x in settings.items() if x is not None)


def _short(value: object) -> object:
    """A list of names, such as layers, would push the figures off the screen."""
    if isinstance(value, list) and all(isinstance(x, str) for x in value):
        return f"[{list_text(value, 2)}]"
    return value


def _joined(*parts: str) -> str:
    return " ".join(filter(None, parts))
