"""Follow each headline metric through several runs. See docs/trend.md."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from itertools import pairwise
from pathlib import Path

from benchmill.regress.compare import noise_free_changes, software_changes
from benchmill.regress.levels import MIN_LEVEL_RUNS, find_levels
from benchmill.results.csvfile import RESULTS_FILE, ResultsError
from benchmill.results.rows import Row
from benchmill.table.matching import align, changed_settings
from benchmill.table.measurements import (
    Measurement,
    group_by,
    is_rate,
    list_text,
    median_devices,
    pluralize,
)
from benchmill.table.ratios import Ratio
from benchmill.table.sources import Source, load_source

HISTORY_FOLDER = "history"


@dataclass
class Point:
    run: Source
    """The first run that holds it."""
    time: datetime
    measurement: Measurement
    row: Row
    """Its headline metric, or another that its task wants judged."""
    level: float = 0.0
    step: Ratio | None = None
    """Set where a level starts: its speed over that of the level before."""
    settings: list[str] = field(default_factory=list)
    """How its target's settings differ from those of the point before."""
    changed: list[str] = field(default_factory=list)
    """At a step, the software and the noise-free metrics that differ from the point before."""

    @property
    def value(self) -> float:
        return self.row.value or 0.0

    @property
    def change(self) -> str:
        return "" if self.step is None else "faster" if self.step.value > 1 else "slower"


@dataclass
class History:
    points: list[Point]

    @property
    def row(self) -> Row:
        return self.points[-1].row

    @property
    def name(self) -> str:
        row = self.row
        metric = "" if row is self.points[-1].measurement.headline else row.metric
        place = row.device_name and f"on {row.device_name}"
        return " ".join(filter(None, [row.target, row.case, metric, place]))

    @property
    def steps(self) -> list[Point]:
        return [point for point in self.points if point.step]


@dataclass
class Trend:
    series: list[History]
    """Those with a step come first."""
    warnings: list[str]


def history_files(folder: Path) -> list[Path]:
    """List the results that a history/ folder keeps, the oldest first."""
    return sorted(folder.glob("results-*.csv"))


def load_runs(paths: Sequence[Path]) -> list[Source]:
    """Load CSVs, history/ folders, and run folders with their history, each file once."""
    files: dict[Path, Path] = {}
    for path in paths:
        found = [path]
        if path.is_dir():
            found = [*history_files(path), *history_files(path / HISTORY_FOLDER)]
            if (path / RESULTS_FILE).exists() or not found:
                found.append(path / RESULTS_FILE)
        files |= {file.resolve(): file for file in found}
    runs = [load_source(file) for file in files.values()]
    for run in runs:
        run.name = str(run.file)
    return runs


def trend(runs: Sequence[Source], margin: float = 0.05) -> Trend:
    warnings = [warning for run in runs for warning in run.warnings]
    times = {id(run): [_time(run, m) for m in run.measurements if _counts(m)] for run in runs}
    if empty := [run.name for run in runs if not times[id(run)]]:
        warnings.append(f"no valid speed, or only smoke rows, in {list_text(empty)}")
    # A run that reuses a result also holds a later one, or else it is a copy that adds nothing.
    ordered = sorted((run for run in runs if times[id(run)]), key=lambda run: max(times[id(run)]))
    points: dict[Hashable, dict[datetime, Point]] = {}
    # A target goes by its latest name.
    latest_first = ordered[::-1]
    renamed = align([run.measurements for run in latest_first], [run.name for run in latest_first])
    for run, aligned in zip(ordered, reversed(renamed), strict=True):
        if unknown := aligned.ambiguous:
            warnings.append(
                f"{run.name} does not record which variant each of {list_text(sorted(unknown))} "
                "is, so they are left out of it"
            )
        usable = [m for m in aligned.measurements if _counts(m) and m.row.target not in unknown]
        for key, point in _points(run, usable):
            first = points.setdefault(key, {}).setdefault(point.time, point)
            if not math.isclose(first.value, point.value, rel_tol=1e-4):  # CSVs are rounded.
                raise ResultsError(
                    f"{first.run.file} and {run.file} cannot be ordered in time: they have "
                    f"different results for {point.row.target} with the same measured_at, "
                    f"{point.row.measured_at}"
                )
    series = [_series([own[time] for time in sorted(own)], margin) for own in points.values()]
    if changed := [
        (one.row.target, p.settings) for one in series for p in one.points if p.settings
    ]:
        warnings.append(
            f"the settings of {list_text(target for target, _ in changed)} changed between runs: "
            f"{list_text((note for _, notes in changed for note in notes), 5)}"
        )
    if short := sum(len(one.points) < 2 * MIN_LEVEL_RUNS for one in series):
        warnings.append(
            f"finding a change of level takes {2 * MIN_LEVEL_RUNS} measurements, and there are "
            f"fewer for {pluralize(short, 'metric')}"
        )
    return Trend(sorted(series, key=lambda one: not one.steps), warnings)


def _counts(m: Measurement) -> bool:
    return bool(m.headline) and not m.smoke


def _time(run: Source, m: Measurement) -> datetime:
    try:
        return _parse_time(m.row.measured_at)
    except ValueError:
        raise ResultsError(
            f"{run.file} cannot be ordered in time: the measured_at of {m.row.target} is "
            f"{m.row.measured_at!r}, and not a time such as 2026-01-31T12:00:00Z"
        ) from None


@cache
def _parse_time(text: str) -> datetime:
    time = datetime.fromisoformat(text)
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def _points(run: Source, measurements: Sequence[Measurement]) -> Iterator[tuple[Hashable, Point]]:
    """Yield a point for each target, case and model of device, whatever its nodes are called."""
    for key, peers in group_by(
        measurements, lambda m: (m.row.target, m.row.case, m.row.device_name, m.row.ranks)
    ).items():
        (middle,) = median_devices(peers)
        time = max(_time(run, m) for m in peers)
        yield from (((key, row.metric), Point(run, time, middle, row)) for row in middle.judged)


def _series(points: list[Point], margin: float) -> History:
    rate = is_rate(points[0].row.task, points[0].row.metric)
    for before, point in pairwise(points):
        point.settings = changed_settings(before.measurement, point.measurement)
    for level in find_levels([point.value for point in points], margin):
        for point in points[level.start :]:
            point.level = level.value
        if step := level.step:
            before, point = points[level.start - 1 : level.start + 1]
            point.step = step if rate else step.inverse
            point.changed = software_changes(before.run.run, point.run.run)
            if not (before.run.run and point.run.run):
                point.changed = ["the software is unknown without run.json"]
            point.changed = point.changed or ["no software changed"]
            point.changed += noise_free_changes(before.measurement, point.measurement)
    return History(points)
