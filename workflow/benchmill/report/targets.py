"""What a run prints: a line for each finished target, and the tables that end it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from textwrap import shorten

from rich.cells import cell_len
from rich.console import Console

from benchmill.report.advice import title_of
from benchmill.report.evidence import Evidence
from benchmill.report.noise import noise_advice
from benchmill.report.phases import bottlenecks
from benchmill.report.terminal import (
    WIDTH,
    Footnotes,
    Line,
    console,
    print_table,
    say,
    width_of,
)
from benchmill.results.csvfile import RESULTS_FILE
from benchmill.results.rows import Row
from benchmill.results.run import read_run
from benchmill.results.status import Status
from benchmill.table.choices import (
    Advice,
    Bounds,
    Option,
    Speedups,
    rank,
    rate,
    recommend,
)
from benchmill.table.measurements import (
    Measurement,
    group,
    group_by,
    list_text,
    median_devices,
    number_text,
    pluralize,
    unit_of,
    value_text,
)
from benchmill.table.ratios import baseline_of, speedup_of
from benchmill.table.sources import Source
from benchmill.table.varied import varied_settings
from benchmill.table.words import ELLIPSIS, device_text, settings_of, short_names, tally

_MAX_LINES, _MAX_TABLES = 60, 12
_MAX_FAILURES = 10
_MAX_REASON_LENGTH = 450
_MAX_CASE_LENGTH = 20
_LINE_LENGTH, _SHORTEST_NAME = WIDTH - len("[200/200] "), 24
_TEXTS = {"target", "device", "at"}
_TITLES = {"ttft_mean": "TTFT ms", "tpot_mean": "TPOT ms"}


def show_run(folder: Path, rows: Sequence[Row]) -> None:
    """Print a run's summary: tables of its targets, its failures, and where its report is."""
    out, measurements = console(), group(rows)
    varied = varied_settings((m.row for m in measurements), "benchmark")
    out.print()
    _print_tables(out, measurements, varied)
    too_large = (m.row for m in measurements if m.row.status == Status.OOM and not m.row.fails)
    for its_rows in list(group_by(too_large, lambda row: row.target).values())[:_MAX_FAILURES]:
        cases = list_text(row.case for row in its_rows)
        say(out, f"oom: {its_rows[0].target}: too large for memory, no failure: {cases}")

    run = read_run(folder)
    source = Source(run.name, folder / RESULTS_FILE, measurements, run)
    if measurements and (noise := noise_advice(measurements, Evidence([source]))):
        say(out, f"noisy: {noise}")

    # Targets that did not run share a line if they share the cause, as all do after Ctrl-C.
    failed = group_by(
        (m.row for m in measurements if m.row.fails),
        lambda row: (row.reason if row.status == Status.NOT_RUN else row.target, row.status),
    )
    for its_rows in list(failed.values())[:_MAX_FAILURES]:
        files = run.targets.get(its_rows[0].target)
        log = files and files.nodes.get(its_rows[0].node, files).log
        path = (folder / log).resolve() if log else None
        line = _failed_target(its_rows, varied(its_rows[0]), path, bool(files and files.nodes))
        out.print(line, style="red", soft_wrap=True)
    if len(failed) > _MAX_FAILURES:
        out.print(f"... and {len(failed) - _MAX_FAILURES} more failures in the report")
    say(out, tally(rows))
    out.print(f"Report: {folder / 'report.html'}", soft_wrap=True)


def _print_tables(
    out: Console, measurements: Sequence[Measurement], varied: Callable[[Row], Mapping[str, object]]
) -> None:
    """Print a table for each model's workload, and one for all other targets."""
    models = median_devices(m for m in measurements if m.row.model and not m.row.case and rate(m))
    tables = group_by(models, lambda m: (m.row.task, title_of(m, m.row.device_name)))
    chosen = (one for one in recommend(measurements, Bounds()) if one.best)
    advice = {(o.target, one.device_name): one for one in chosen for o in one.options}
    names = short_names({m.row.target for m in measurements})
    footnotes = Footnotes([m.flags for m in measurements if m.headline])
    for (_, title), ms in list(tables.items())[:_MAX_TABLES]:
        found = filter(None, (advice.get((m.row.target, m.row.device_name)) for m in ms))
        own = next(found, Advice("", "", "", "", []))
        most = _MAX_LINES // min(len(tables), _MAX_TABLES)
        print_options(out, rank(ms), own, names, footnotes, title, most)
        if sentences := list(bottlenecks({m: names[m.row.target] for m in ms})):
            for sentence in sentences:
                say(out, sentence, indent=2)
            out.print()
    tabled = {m.row.target for m in models}
    others = _timed_targets([m for m in measurements if m.row.target not in tabled])
    lines = [_sweep_line(cases, varied(cases[0].row)) for cases in others[:_MAX_LINES]]
    title = list_text(filter(None, (cases[0].row.device_name for cases in others)))
    print_table(out, lines, {x for line in lines for x in line.cells} - _TEXTS, title, footnotes)
    footnotes.show(out)
    for noun, rest in (("model", len(tables) - _MAX_TABLES), ("target", len(others) - _MAX_LINES)):
        if rest > 0:
            out.print(f"... and {pluralize(rest, f'more {noun}')} in the report")


def print_options(
    out: Console,
    options: Sequence[Option],
    advice: Advice,
    names: Mapping[str, str],
    footnotes: Footnotes,
    title: str = "",
    most: int = 10,
) -> None:
    """Print the ways to run one workload, the fastest first. `names` are the short ones."""
    speedups, best = Speedups([advice]), advice.best and advice.best.target
    shown = [
        option
        for place, option in enumerate(options)
        if place < most or option.target == best or speedups.is_baseline(option.measurement)
    ]
    settings = {option: settings_of(option.measurement) for option in shown}
    shared = [
        x for x in settings[shown[0]].values() if all(x in settings[o].values() for o in shown)
    ]
    varied = {
        o: {key: x for key, x in own.items() if x not in shared} for o, own in settings.items()
    }
    cells = {
        option: _load_cell(option.measurement, own.pop("load", ""))
        | {"target": names[option.target]}
        | _metric_cells(option, speedups)
        for option, own in varied.items()
    }
    columns = {name for own in cells.values() for name, text in own.items() if text}
    taken = sum(max(len(x), *(len(own.get(x, "")) for own in cells.values())) + 2 for x in columns)
    marks = max(len(footnotes.marks(_notes(option, advice))) for option in shown) + len(",z")
    room = width_of(out) - taken - len("*   ") - max(marks, len("notes"))
    lines: list[Line] = []
    # Rows with one baseline stand together, so that their speed-ups can be read down the column.
    for rivals in group_by(shown, advice.baseline_for).values():
        lines += [Line({})] * bool(lines)
        for option in rivals:
            words, spilled = list(varied[option].values()), list[str]()
            while words and cell_len(", ".join(words)) > room:  # A footnote, so that none is cut.
                spilled.insert(0, words.pop())
            notes = _notes(option, advice) + [f"with {', '.join(spilled)}"] * bool(spilled)
            label = {"settings": ", ".join(words)}
            lines.append(Line(label | cells[option], option.target == best, notes))
    if title:
        title = ": ".join(filter(None, [title, ", ".join(shared)]))
        if (peers := max(option.measurement.peers for option in shown)) > 1:
            title += f" (median of {peers:,} devices)"
    if len(shown) < len(options):
        title += f"{'; ' * bool(title)}{len(shown)} of {len(options):,} targets"
    print_table(out, lines, columns, title, footnotes)


def _load_cell(m: Measurement, load: str) -> dict[str, str]:
    """Give a batch size a column of plain numbers. A server's load keeps its unit."""
    return {"batch": str(m.row.batch_size)} if load and m.row.batch_size else {"load": load}


def _plus_minus(width: float | None) -> str:
    return f" ±{width:.{int(width < 0.1)}%}" if width else ""


def _metric_cells(option: Option, speedups: Speedups) -> dict[str, str]:
    """Give the metrics that decide: speed, error and memory."""
    m = option.measurement
    own = [x for x in m.display.summary_metrics if x not in ("token_throughput", "users")]
    times = {_TITLES.get(x, x): m.value(x) for x in own} or {"ms": m.time.value if m.time else None}
    quality = "top1" if m.value("top1") is not None else "agreement"
    error = option.gradient_error if option.error is None else option.error
    costs = {"error": error, quality.replace("agreement", "agree") + " %": m.value(quality)}
    return {
        option.unit: number_text(option.throughput) + _plus_minus(option.width),
        **{name: "" if x is None else number_text(x) for name, x in times.items()},
        "speedup": _speedup_cell(m, speedups),
        **{name: "" if x is None else number_text(x) for name, x in costs.items()},
        "MiB": number_text(option.memory) if option.memory else "",
    }


def _speedup_cell(m: Measurement, speedups: Speedups) -> str:
    if speedups.is_baseline(m) or (baseline_of(m) == m.row.target and not speedups.of(m)):
        return "baseline"
    if (ratio := found.ratio if (found := speedups.of(m)) else speedup_of(m)) is None:
        return ""
    _, high = ratio.interval or (0, ratio.value)
    width = high / ratio.value - 1
    return "unknown" if ratio.undecided and width > 1 else ratio.text + _plus_minus(width)


def _notes(option: Option, advice: Advice) -> list[str]:
    broken = option.broken_words(advice.bounds)
    return option.measurement.flags + [f"ruled out by the bound on {broken}"] * bool(broken)


def _sweep_line(cases: Sequence[Measurement], varied: Mapping[str, object]) -> Line:
    m = _best_case(cases)
    cells = {
        "target": m.row.target,
        "device": f"median of {m.peers}" if m.peers > 1 else device_text(m.row.device),
        "result": _headline_text(m),
        "at": _case_text(m, len(cases)).removeprefix("at "),
        "speedup": _speedup_cell(m, Speedups([])),
    }
    cells |= {metric: m.shown(metric) for metric in m.display.summary_metrics}
    return Line(cells, notes=[*filter(None, [_settings_text(varied)]), *m.flags])


def target_line(
    rows: Sequence[Row], varied: Mapping[str, object], log: Path | None, with_node: bool
) -> str:
    """Describe one finished target: its status, name, varied settings and headline metric."""
    if failed := [row for row in rows if row.fails]:
        return _failed_target(failed, varied, log, with_node)
    status, result = rows[0].status, rows[0].reason
    if timed := _timed_targets(group(rows)):
        best = _best_case(timed[0])
        devices = f"(median of {best.peers} devices)" if best.peers > 1 else ""
        status = Status.OK
        result = _joined(_headline_text(best), _case_text(best, len(timed[0])), devices)
    about = _joined(_settings_text(varied), rows[0].node if with_node else "")
    room = max(_LINE_LENGTH - cell_len(f"{status}: {about} : {result}"), _SHORTEST_NAME)
    name = rows[0].target
    if cell_len(name) > room:  # Its end tells it from its neighbours.
        while cell_len(ELLIPSIS + name) > room:
            name = name.partition("-")[2] if "-" in name else name[1:]
        name = ELLIPSIS + name
    return f"{status}: {_joined(name, about)}: {result}".removesuffix(": ")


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


def _headline_text(m: Measurement) -> str:
    assert m.headline
    value, _, interval = value_text(m.headline).partition(" ")
    return _joined(value, unit_of(m.headline), interval)


def _case_text(m: Measurement, count: int) -> str:
    at = f"at {m.row.case}" if 0 < len(m.row.case) <= _MAX_CASE_LENGTH else ""
    return ", ".join(filter(None, [at, f"of {count:,} cases" * (count > 1)]))


def _settings_text(settings: Mapping[str, object]) -> str:
    tables = (x if isinstance(x, dict) else {key: x} for key, x in settings.items())
    return " ".join(f"{k}={_short(x)}" for each in tables for k, x in each.items() if x is not None)


def _short(value: object) -> object:
    """A list of names, such as layers, would push the figures off the screen."""
    if isinstance(value, list) and all(isinstance(x, str) for x in value):
        return f"[{list_text(value, 2)}]"
    return value


def _joined(*parts: str) -> str:
    return " ".join(filter(None, parts))
