"""Print tables and paragraphs within 100 columns, in a terminal and in a pipe alike."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, product
from string import ascii_lowercase
from typing import IO, Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from benchmill.spec.text import printable
from benchmill.table.words import ELLIPSIS, FLAG_MEANINGS

WIDTH = 100
_NOTES, _ALL = "notes", "all rows"
_NARROWEST = 8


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


class Footnotes:
    """Gives each note a letter. Several tables may share one, and print it once at their end."""

    def __init__(self, every_row: Sequence[Sequence[str]] = ()) -> None:
        """Given the notes of every row, it says those that all rows have once, with no letter."""
        first = every_row[0] if len(every_row) > 1 else ()
        self._letters = {note: _ALL for note in first if all(note in own for own in every_row)}
        self._free = ("".join(x) for n in count(1) for x in product(ascii_lowercase, repeat=n))

    def marks(self, notes: Sequence[str]) -> str:
        self._letters |= {note: next(self._free) for note in notes if note not in self._letters}
        return ",".join(sorted({self._letters[note] for note in notes} - {_ALL}))

    def show(self, out: Console) -> None:
        for note, letter in self._letters.items():
            meaning = f": {FLAG_MEANINGS[note]}" if note in FLAG_MEANINGS else ""
            say(out, f"{letter}) {note}{meaning}", "dim", indent=2, hang=3)
        if self._letters:
            out.print()


def width_of(out: Console) -> int:
    return min(out.width, WIDTH) if out.is_terminal else WIDTH


def say(out: Console, text: str, style: str = "", indent: int = 0, hang: int = 2) -> None:
    """Print a paragraph within the width. No word is split, so that a name can be copied."""
    width, lines = width_of(out), [" " * indent]
    for gap, word in re.findall(r"(\s*)(\S+)", printable(text)):
        word = word if "/" in word else elided(word, width - indent - hang)  # A path stays whole.
        if lines[-1].strip() and cell_len(lines[-1] + gap + word) > width:
            lines.append(" " * (indent + hang) + word)
        else:
            lines[-1] += gap + word
    out.print("\n".join(lines), style=style, soft_wrap=True)


def print_table(
    out: Console,
    lines: Sequence[Line | Mapping[str, str]],
    right: Collection[str] = (),
    title: str = "",
    footnotes: Footnotes | None = None,
) -> None:
    """Print a table within the width, one line a row, without its empty columns.

    The columns named in `right` hold numbers, which are never cut. Where the rest does not fit,
    its longest cells lose their middle.
    """
    rows = [line if isinstance(line, Line) else Line(line) for line in lines]
    notes = footnotes or Footnotes()
    cells = [
        {name: " ".join(printable(text).split()) for name, text in row.cells.items()}
        | {_NOTES: notes.marks(row.notes)}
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
    out.print()
    if footnotes is None:
        notes.show(out)


def elided(text: str, width: int) -> str:
    """Replace the middle of a long text by "..."."""
    kept = width - len(ELLIPSIS)
    short = text
    while cell_len(short) > width:
        short = text[: kept // 2] + ELLIPSIS + text[len(text) - (kept + 1) // 2 :]
        kept -= 1
    return short
