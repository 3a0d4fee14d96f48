"""What `profile` prints, for people or as CSV."""

import sys
from pathlib import Path
from typing import Any

from benchmill.report.terminal import console, print_table, say
from benchmill.results.csvfile import print_csv
from benchmill.results.profile import Profile, by_operator
from benchmill.spec.text import printable
from benchmill.table.measurements import group_by, list_text, number_text

_ERRORS = ("error", "own_error", "output_error")
_TIMES = ("layer", "operator", "ms", "time_share")
_COLUMNS = (*_TIMES, *_ERRORS, "blamed")
_STEP_COLUMNS = (*_TIMES, "forward_ms", "backward_ms")
_MAX_LINES = 12


def show_profile(target: str, profile: Profile, csv: bool, trace: Path | None = None) -> None:
    records = _records(profile)
    trains = any(time.backward for time in profile.times)
    entry = [f"The error enters at {', '.join(profile.blamed)}."] if profile.blamed else []
    if profile.errors and not entry:
        entry = ["No layer has a large share of the error."]
    sentences = [*profile.notes, *entry, *filter(None, [profile.advice])]
    if trace and trace.exists():
        sentences.append(f"Open its trace in Perfetto: {trace}")
    if csv:
        print_csv(_STEP_COLUMNS if trains else _COLUMNS, records)
        print(*map(printable, sentences), sep="\n", file=sys.stderr)
        return
    out, total = console(), sum(time.ms for time in profile.times)
    say(out, target, "bold")
    if profile.times:
        kinds = (f"{name} {ms / total:.0%}" for name, ms in by_operator(profile.times).items())
        whole = "an update" if trains else "a call"
        out.print(f"Under the profiler, {whole}'s operators take {number_text(total)} ms:")
        say(out, list_text(kinds, most=6), indent=2)
        numbers = (_STEP_COLUMNS if trains else _TIMES)[2:]
        shown = [x | {"operator": x["longest"]} for x in records] if trains else records
        print_table(out, _lines(shown, "ms", numbers), right=numbers)
    if profile.errors:
        say(
            out,
            "`error` is that of a layer's output, `own_error` the same on exact inputs, and "
            "`output_error` that of the model's output if no other layer had any.",
        )
        print_table(out, _lines(records, "output_error", _ERRORS), right=_ERRORS)
    for sentence in sentences:
        say(out, sentence)
    if len(records) > _MAX_LINES:
        out.print(f"--csv lists all {len(records):,} layers.")


def _records(profile: Profile) -> list[dict[str, Any]]:
    records = {layer.layer: layer.model_dump() for layer in profile.errors}
    total = sum(time.ms for time in profile.times)
    for layer, times in group_by(profile.times, lambda time: time.layer).items():
        ms, operators = sum(time.ms for time in times), " ".join(by_operator(times))
        record = records.setdefault(layer, {"layer": layer})
        record |= {"operator": operators, "ms": ms, "time_share": ms / total}
        record["longest"] = next(iter(by_operator(times)))
        if backward := sum(time.ms for time in times if time.backward):
            record |= {"forward_ms": ms - backward, "backward_ms": backward}
    return [
        {name: float(f"{x:.4g}") if isinstance(x, float) else x for name, x in record.items()}
        | {"blamed": str(layer in profile.blamed).lower()}
        for layer, record in records.items()
    ]


def _lines(
    records: list[dict[str, Any]], largest: str, columns: tuple[str, ...]
) -> list[dict[str, str]]:
    chosen = sorted((x for x in records if x.get(largest)), key=lambda x: -x[largest])
    return [
        {"layer": record["layer"], "operator": record["operator"]}
        | {name: _cell(name, record[name]) for name in columns if name in record}
        for record in chosen[:_MAX_LINES]
    ]


def _cell(column: str, value: float) -> str:
    if column == "time_share":
        return f"{value:.1%}"
    return f"{value:.3g}" if column in _ERRORS else number_text(value)
