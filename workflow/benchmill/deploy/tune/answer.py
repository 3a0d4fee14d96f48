"""What a search ends with: sentences, a chart of all that was tried, and the manifest's record."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmill.deploy.export import package
from benchmill.deploy.export.terminal import show_package
from benchmill.deploy.recommend import export_offer
from benchmill.deploy.tune.candidates import Candidate, baseline_among
from benchmill.deploy.tune.settings_folder import answer_files, write_folder
from benchmill.deploy.tune.start import Started
from benchmill.deploy.tune.tuner import TuneResult
from benchmill.report.advice import accuracy, answer_to, sizing_lines, speed_text
from benchmill.report.pages import html_of
from benchmill.report.terminal import Line, console, print_table, say
from benchmill.runtimes.registry import RUNTIMES
from benchmill.table.bounds import BOUNDS
from benchmill.table.choices import has_random_weights
from benchmill.table.measurements import group_by, number_text
from benchmill.table.sizing import Demand
from benchmill.table.words import setting_text

CHART_FILE = "search.html"
_BAR_LENGTH, _MAX_LINES = 10, 40
# A longer name needs the bar's room.
_LONGEST_BESIDE_BAR = 44
_NO_DEMAND = Demand()


def deliver(result: TuneResult, search: Started, demand: Demand, output: Path | None) -> None:
    """Write the winner's folder, or say why there is none."""
    winner, space = result.winner, result.space
    assert winner and winner.option
    source, m, own = winner.source, winner.measurement, space.rules.tunes_own
    if has_random_weights(m) and not own:
        print("No package was written, since the weights are random. Tune a trained model,")
        print("such as hf:ID, timm:NAME or file.py:function, or set `weights` to a file.")
        return
    if output is None:
        offer = None if own else export_offer(source, m)
        print(offer or "Nothing was written; --output names a folder for the answer.")
        return
    budget = search.budget if math.isfinite(search.budget) else None
    record: dict[str, Any] = {
        "goal": search.goal,
        "bounds": asdict(winner.bounds),
        "budget": budget,
    }
    sizing = winner.option.sizing(winner.bounds, demand)
    if sizing and result.confirmed and demand != _NO_DEMAND:
        record["sizing"] = demand._asdict() | sizing._asdict()
    record |= {"confirmed": result.confirmed, "tried": tried(result)}
    files = {CHART_FILE: chart(m.row.model, result, demand)}
    if own:
        written = answer_files(result, space, search.suite, search.base, record)
        write_folder(output, files | written)
        say(console(), f"Settings: {', '.join(str(output / name) for name in written)}", "bold")
    else:
        show_package(package.export(source, m, output, record, files, result.speedup), output)
    say(console(), f"Chart: {output / CHART_FILE}")


def sentences(result: TuneResult, demand: Demand = _NO_DEMAND) -> list[str]:
    """Return the answer in words. The first sentence is the verdict."""
    notes = [*result.advice.notes, *result.notes]
    if (winner := result.winner) is None or winner.option is None:
        return ["Nothing fits.", *_nearest_miss(result), *notes]
    answer, space = answer_to(result.advice, "", result.speedup), result.space
    lines = [f"Winner: {answer.choice}", *(fact.text for fact in answer.facts)]
    if space.own:
        changes = ", ".join(setting_text(*x) for x in space.changes(winner.target).items())
        lines.insert(1, f"to change: {changes}" if changes else "that is your own set-up")
        own = (c for c in (*result.finalists, *result.screened) if c.target.name == space.own.name)
        if (first := next(own, None)) and not first.fits:
            reason = "" if first.option else f": {first.measurement.row.reason}"
            lines.append(f"your own set-up: {first.verdict}{reason}")
    if result.confirmed:
        lines += sizing_lines(winner.option, winner.bounds, demand)
    elif demand != _NO_DEMAND:
        lines.append("a screening is too short to count replicas or cost by; raise --budget")
    lines += answer.remarks
    if result.confirmed and any(space.rules.halves):
        checked = ("agreement", "cosine", "kl_divergence")
        if space.own:
            lines.append("it was confirmed on requests that the search did not use")
        elif any(winner.measurement.value(name) is not None for name in checked):
            lines.append("its accuracy is from samples that the search did not use")
    return [*lines, *notes]


def _nearest_miss(result: TuneResult) -> Iterator[str]:
    everything = [*result.finalists, *result.screened]
    missed = [c for c in everything if c.option in result.advice.options or c.missed_times]
    if (nearest := min(missed, key=lambda candidate: candidate.excess, default=None)) is None:
        if not result.screened:
            yield "no measurement ended in time; raise --budget"
        failed = (c for c in everything if c.option is None)
        for reason, own in group_by(failed, lambda c: c.measurement.row.reason).items():
            others = f" (and {len(own) - 1} more)" * (len(own) > 1)
            yield f"{own[0].name}{others} is {own[0].verdict}: {reason}"
    elif option := nearest.option:
        facts = [speed_text(option), *(fact.text for fact in accuracy(option))]
        yield f"the nearest miss is {nearest.name}: {', '.join(facts)}"
    else:
        times = (f"{BOUNDS[x].words} {number_text(v)} ms" for x, v in nearest.missed_times.items())
        yield f"the nearest miss is {nearest.name}: {' and '.join(times)} at the lightest load"


def tried(result: TuneResult) -> list[dict[str, Any]]:
    """Return a record of each measurement, the fastest of each stage first."""
    records = []
    for stage, candidates in (("final", result.finalists), ("screening", result.screened)):
        baseline = baseline_among(candidates, result.space.own)
        for candidate in sorted(candidates, key=lambda candidate: -candidate.speed):
            records.append(_record(candidate, stage, baseline, result))
    return records


def _record(
    each: Candidate, stage: str, baseline: Candidate | None, result: TuneResult
) -> dict[str, Any]:
    m, error = each.measurement, result.space.rules.error_metric
    return {
        "stage": stage,
        "candidate": result.space.label(each.target) or each.name,
        "verdict": "winner" if each is result.winner else each.verdict,
        "speedup": round(each.speed / baseline.speed, 3) if baseline and each.option else None,
        "latency_mean": m.value("latency_mean"),
        "throughput": m.value("throughput") if each.option else None,
        error: m.value(error),
        "top1": m.value("top1"),
        "reason": m.row.reason if each.option is None else "",
        "run": each.source.name,
        "target": m.row.target,
    }


def chart(model: str, result: TuneResult, demand: Demand = _NO_DEMAND) -> str:
    records = tried(result)
    fastest = max((record["speedup"] or 0 for record in records), default=0)
    content = {"model": model, "records": records, "fastest": fastest or 1}
    content |= {"baseline": result.baseline_words, "error": result.space.rules.error_metric}
    return html_of("search", content | {"sentences": sentences(result, demand)})


def show(result: TuneResult, demand: Demand = _NO_DEMAND) -> None:
    out, records = console(), tried(result)
    fastest = max((record["speedup"] or 0 for record in records), default=0) or 1
    times, error = f"times {result.baseline_words}", result.space.rules.error_metric
    names = _without_shared([record["candidate"] for record in records])
    bar = _BAR_LENGTH * all(len(name) <= _LONGEST_BESIDE_BAR for name in names)
    lines = [
        Line(
            {
                "stage": record["stage"],
                "candidate": name,
                "speed": "#" * round(bar * (record["speedup"] or 0) / fastest),
                times: f"{record['speedup']:.2f}" if record["speedup"] else "",
                "error": number_text(record[error]) if record[error] else "",
                "verdict": record["verdict"],
            },
            best=record["verdict"] == "winner",
        )
        for record, name in zip(records, names, strict=True)
    ]
    shown = [line for place, line in enumerate(lines) if place < _MAX_LINES or line.best]
    print_table(out, shown, right=(times, "error"))
    if hidden := len(lines) - len(shown):
        say(out, f"{hidden} slower or failed ones are left out; {CHART_FILE} has all.")
    verdict, *details = sentences(result, demand)
    say(out, verdict, "bold" if result.winner else "red")
    for line in details:
        say(out, line, indent=2)


def _without_shared(names: Sequence[str]) -> list[str]:
    """Leave out the settings, and the runtime, that all have. The winner's line gives them."""
    parts = [name.split(", ") for name in names]
    shared = set.intersection(*(set(own[1:]) for own in parts)) if parts else set()
    names = [", ".join(part for part in own if part not in shared) for own in parts]
    runtimes = {name.partition(" ")[0] for name in names}
    one = len(runtimes) == 1 and runtimes <= RUNTIMES.keys()
    return [name.partition(" ")[2] if one else name for name in names]
