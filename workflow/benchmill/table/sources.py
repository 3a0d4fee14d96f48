"""A saved run: its results.csv, and its run.json where there is one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from benchmill.results.csvfile import RESULTS_FILE, ResultsError, collector_paused, read_rows
from benchmill.results.rows import Row
from benchmill.results.run import RUN_FILE, RunInfo
from benchmill.table.measurements import Measurement, group, key_of
from benchmill.table.migrate import migrate


@dataclass
class Source:
    name: str
    file: Path
    measurements: list[Measurement]
    run: RunInfo | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def folder(self) -> Path | None:
        """Return the folder that run.json's paths are relative to, or None for a past run."""
        return self.file.parent if self.run and self.file.name == RESULTS_FILE else None


def load_rows(path: Path) -> list[Row]:
    """Read the rows of a run's folder or of a CSV, whichever release stored them."""
    return _load(path)[1]


def load_source(path: Path) -> Source:
    """Load a run from its folder, or from a CSV of results under any name."""
    with collector_paused():
        source, rows = _load(path)
        source.measurements = group(rows)
    _refuse_duplicates(source.file, rows, source.measurements)
    return source


def _load(path: Path) -> tuple[Source, list[Row]]:
    file = path / RESULTS_FILE if path.is_dir() else path
    rows = read_rows(file)
    name = file.resolve().parent.name if file.name == RESULTS_FILE else file.stem
    source = Source(name, file, [])
    # history/ keeps results-STAMP.csv beside run-STAMP.json.
    if named := re.fullmatch(r"results(-.+)?\.csv", file.name):
        details = file.with_name(f"run{named[1]}.json" if named[1] else RUN_FILE)
        try:
            source.run = RunInfo.model_validate_json(details.read_bytes())
        except FileNotFoundError:
            pass
        except (OSError, ValidationError):
            source.warnings.append(f"{details} cannot be read, so only {file.name} is used")
    if source.run and file.name == RESULTS_FILE:
        source.name = source.run.name
    migrate(rows, source.run, source.folder or file.absolute().parent.parent)
    return source, rows


def load_sources(paths: Sequence[Path]) -> list[Source]:
    """Load several runs, and give them names that tell them apart."""
    sources = [load_source(path) for path in paths]
    if len(sources) == 1:
        return sources
    files = [source.file.resolve() for source in sources]
    if len(set(files)) < len(files):
        raise ResultsError(f"{max(files, key=files.count)}: is given twice")
    choices = (
        [source.name for source in sources],
        [file.parent.name for file in files],
        [source.measurements[0].row.node for source in sources],
        [str(path) for path in paths],
    )
    names = next(names for names in choices if all(names) and len(set(names)) == len(names))
    for source, name in zip(sources, names, strict=True):
        source.name = name
        for measurement in source.measurements:
            measurement.source = name
    return sources


def _refuse_duplicates(file: Path, rows: Sequence[Row], grouped: Sequence[Measurement]) -> None:
    """Refuse two runs that were pasted into one file, which would read as the later one."""
    if sum(len(m.metrics) for m in grouped) == sum(1 for row in rows if row.metric):
        return
    seen: dict[tuple[str, ...], float | None] = {}
    for row in rows:
        if seen.setdefault((*key_of(row), row.metric), row.value) != row.value:
            raise ResultsError(
                f"{file}: has two values of {row.metric} for {row.target} on {row.node} "
                f"{row.device}; keep each run in a file of its own"
            )
