"""What a search ends with: sentences, a chart of all that was tried, and the manifest's record."""

from collections.abc import Iterator
from typing import Any

from benchmill.deploy.tune.candidates import Candidate, baseline_among
from benchmill.deploy.tune.tuner import TuneResult
from benchmill.report.advice import answer_to, speed_text
from benchmill.report.pages import html_of
from benchmill.report.terminal import Line, console, print_table, say
from benchmill.table.choices import Bounds
from benchmill.table.measurements import number_text

CHART_FILE = "search.html"
_BAR_LENGTH, _MAX_LINES = 10, 40


def sentences(result: TuneResult, bounds: Bounds) -> list[str]:
    """Return the answer in words. The first sentence is the verdict."""
    notes = [*result.advice.notes, *result.notes]
    if (winner := result.winner) is None or winner.option is None:
        return ["Nothing fits.", *_nearest_miss(result, bounds), *notes]
    answer = answer_to(result.advice, "", result.speedup)
    lines = [f"Winner: {answer.choice}", *(fact.text for fact in answer.facts), *answer.remarks]
    if result.confirmed and winner.measurement.value("agreement") is not None:
        lines.append("its accuracy is from samples that the search did not use")
    return [*lines, *notes]


def _nearest_miss(result: TuneResult, bounds: Bounds) -> Iterator[str]:
    def excess(option: Any) -> list[float]:
        values = ((getattr(option, name), getattr(bounds, name)) for name in option.breaks(bounds))
        shares = [float("inf") if x is None else x / (most or 1e-9) for x, most in values]
        return [len(shares), *sorted(shares, reverse=True)]

    if nearest := min(result.advice.options, key=excess, default=None):
        yield f"the nearest miss is {nearest.name}: {speed_text(nearest)}"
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
        Line(
            {
                "stage": record["stage"],
                "candidate": record["candidate"],
                "speed": "#" * round(_BAR_LENGTH * (record["speedup"] or 0) / fastest),
                "times fp32": f"{record['speedup']:.2f}" if record["speedup"] else "",
                "error": number_text(record["output_error"]) if record["output_error"] else "",
                "verdict": record["verdict"],
            },
            best=record["verdict"] == "winner",
        )
        for record in records
    ]
    shown = [line for place, line in enumerate(lines) if place < _MAX_LINES or line.best]
    print_table(out, shown, right=("times fp32", "error"))
    if hidden := len(lines) - len(shown):
        say(out, f"{hidden} slower or failed ones are left out; a package's {CHART_FILE} has all.")
    verdict, *details = sentences(result, bounds)
    say(out, verdict, "bold" if result.winner else "red")
    for line in details:
        say(out, line, indent=2)
