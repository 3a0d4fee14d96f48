"""What a search ends with: sentences, a chart of all that was tried, and the manifest's record."""

from collections.abc import Iterator
from textwrap import shorten
from typing import Any

from benchmill.deploy.tune.candidates import Candidate, baseline_among
from benchmill.deploy.tune.tuner import TuneResult
from benchmill.report.answers import evidence_of
from benchmill.report.pages import html_of
from benchmill.report.terminal import console, print_table
from benchmill.table.choices import Bounds
from benchmill.table.measurements import number_text, value_text

CHART_FILE = "search.html"
_BAR_LENGTH = 20


def sentences(result: TuneResult, bounds: Bounds) -> list[str]:
    """Return the answer in words. The first sentence is the verdict."""
    if (winner := result.winner) is None or winner.option is None:
        return [
            "Nothing fits.",
            *_nearest_miss(result, bounds),
            *result.advice.notes,
            *result.notes,
        ]
    m = winner.measurement
    lines = [f"Winner: {winner.name}", f"{value_text(m.time)} ms, {evidence_of(winner.option)}"]
    if speedup := result.speedup:
        lines.append(speedup[1].against(speedup[0]))
    if (agreement := m.value("agreement")) is not None:
        scores = f"{number_text(agreement)}% of its predictions are those of fp32"
        if (top1 := m.value("top1")) is not None:
            scores += f", and {number_text(top1)}% are right"
        unseen = ", on samples that the search did not use" if result.confirmed else ""
        lines.append(scores + unseen)
    tied = (option.name for option in result.advice.tied)
    lines += [f"tied with {name}" for name in tied if not (speedup and name == speedup[0])]
    return [*lines, *result.advice.notes, *result.notes]


def _nearest_miss(result: TuneResult, bounds: Bounds) -> Iterator[str]:
    def excess(option: Any) -> list[float]:
        values = ((getattr(option, name), getattr(bounds, name)) for name in option.breaks(bounds))
        shares = [float("inf") if x is None else x / (most or 1e-9) for x, most in values]
        return [len(shares), *sorted(shares, reverse=True)]

    if nearest := min(result.advice.options, key=excess, default=None):
        yield f"the nearest miss is {nearest.name}: {evidence_of(nearest)}"
    elif not result.screened:
        yield "no measurement ended in time; raise --budget"
    for candidate in () if nearest else (*result.finalists, *result.screened):
        if candidate.option is None:
            yield f"{candidate.name} is {candidate.verdict}: {candidate.measurement.row.reason}"


def tried(result: TuneResult) -> list[dict[str, Any]]:
    """Return a record of each measurement, the fastest of each stage first."""
    records = []
    for stage, candidates in (("final", result.finalists), ("screening", result.screened)):
        baseline = baseline_among(candidates)
        for candidate in sorted(candidates, key=lambda candidate: -candidate.speed):
            records.append(_record(candidate, stage, baseline, candidate is result.winner))
    return records


def _record(each: Candidate, stage: str, baseline: Candidate | None, won: bool) -> dict[str, Any]:
    m = each.measurement
    return {
        "stage": stage,
        "candidate": each.name,
        "verdict": "winner" if won else each.verdict,
        "speedup": round(each.speed / baseline.speed, 3) if baseline and each.option else None,
        "latency_mean": m.value("latency_mean"),
        "output_error": m.value("output_error"),
        "top1": m.value("top1"),
        "reason": m.row.reason if each.option is None else "",
        "run": each.source.name,
        "target": m.row.target,
    }


def chart(model: str, result: TuneResult, bounds: Bounds) -> str:
    records = tried(result)
    fastest = max((record["speedup"] or 0 for record in records), default=0)
    content = {"model": model, "records": records, "fastest": fastest or 1}
    return html_of("search", content | {"sentences": sentences(result, bounds)})


def show(result: TuneResult, bounds: Bounds) -> None:
    out, records = console(), tried(result)
    fastest = max((record["speedup"] or 0 for record in records), default=0) or 1
    lines = [
        {
            "stage": record["stage"],
            "candidate": shorten(record["candidate"], 70, placeholder="..."),
            "speed": "#" * round(_BAR_LENGTH * (record["speedup"] or 0) / fastest),
            "times fp32": f"{record['speedup']:.2f}" if record["speedup"] else "",
            "error": number_text(record["output_error"]) if record["output_error"] else "",
            "verdict": record["verdict"],
        }
        for record in records
    ]
    print_table(out, lines, right=("times fp32", "error"))
    verdict, *details = sentences(result, bounds)
    out.print(verdict, style="bold" if result.winner else "red", soft_wrap=True)
    for line in details:
        out.print(f"  {line}", soft_wrap=True)
