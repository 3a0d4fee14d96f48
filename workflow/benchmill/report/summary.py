"""The findings of the report's first screen, in plain sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import Literal

from benchmill.accept.findings import Finding, Kind
from benchmill.accept.fleet import Inspection
from benchmill.accept.verdicts import host_list, untested_list
from benchmill.report.advice import Answer, answer_to, title_of
from benchmill.report.charts.drawing import Machines
from benchmill.report.listings import Failure
from benchmill.report.verdicts import sensitivity_text, tally_text, untested_text
from benchmill.results.rows import Row
from benchmill.table.ceilings import peak_share
from benchmill.table.choices import Advice, data_note, untimed_copies
from benchmill.table.measurements import (
    Measurement,
    amount_text,
    group_by,
    list_text,
    pluralize,
    relative_width,
)
from benchmill.table.ratios import Ratio, speed_ratio
from benchmill.table.speedups import missing_speedups
from benchmill.table.words import FLAG_MEANINGS

_MAX_MODELS = 4
_MAX_PROBLEMS = 4
_LONGEST_REASON = 160
# These have sentences of their own, but for the last: a sweep starts in the caches on purpose.
_TOLD_ELSEWHERE = ("smoke", "noisy", "no-speedup", "cache-resident")
_EVIDENCE = {Kind.FAILING: "failures", Kind.THROTTLED: "power", Kind.ECC: ""}
_EVIDENCE |= dict.fromkeys((Kind.UNHEALTHY, Kind.WRONG_RESULT, Kind.ODD), "findings")


@dataclass(frozen=True)
class Sentence:
    tone: Literal["problem", "result", "caution"]
    lead: str
    text: str
    section: str = ""
    """Where the evidence is."""


def about_verdicts(runs: Sequence[tuple[str, Inspection]]) -> Iterator[Sentence]:
    for source, inspection in runs:
        lead = f"{source}: " * bool(source) + tally_text(inspection.verdicts)
        untested = untested_list(inspection.verdicts)
        if failed := host_list(inspection.verdicts):
            yield Sentence("problem", f"{lead}:", _brief(failed, 2 * _LONGEST_REASON), "verdicts")
        elif not (untested or inspection.judged):
            yield Sentence("caution", f"{lead},", "but no speed was judged.", "verdicts")
        elif not untested:
            yield Sentence("result", f"{lead}.", "", "verdicts")
        if untested:
            lead = f"{source}: " * bool(source) + untested_text(inspection.verdicts)
            yield Sentence("problem", f"{lead}:", _brief(untested, 2 * _LONGEST_REASON), "verdicts")


def about_failures(failures: Sequence[Failure]) -> Iterator[Sentence]:
    if not failures:
        return
    reasons = group_by(failures, lambda failure: failure.reason).values()
    first = max(reasons, key=lambda own: sum(len(failure.targets) for failure in own))[0]
    brief = _brief(first.reason, _LONGEST_REASON)
    count = len({target for failure in failures for target in failure.targets})
    example = "For one, " * (count > 1)
    text = f"{example}{first.targets[0]} ended as {first.status}: {brief}".rstrip(":. ")
    yield Sentence("problem", f"{pluralize(count, 'target')} failed.", f"{text}.", "failures")


def _brief(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


def about_devices(
    findings: Sequence[tuple[str, Finding]], inspections: Sequence[Inspection]
) -> Iterator[Sentence]:
    # The worst of each kind comes before the second worst of any.
    kinds = group_by(findings, lambda pair: pair[1].kind).values()
    ranked = sorted(((i, pair) for own in kinds for i, pair in enumerate(own)), key=lambda t: t[0])
    most = max(_MAX_PROBLEMS, len(kinds))
    for _, (source, finding) in ranked[:most]:
        lead = f"{source}: {finding.place}" if source else finding.place
        section = _EVIDENCE.get(finding.kind, "devices")
        yield Sentence("problem", lead, f"{_brief(finding.detail, 2 * _LONGEST_REASON)}.", section)
    if (rest := len(findings) - most) > 0:
        yield Sentence(
            "problem", pluralize(rest, "more finding"), "about nodes and GPUs.", "findings"
        )
    shares = [one.sensitivity for one in inspections if one.sensitivity is not None]
    if shares and not findings:
        yield Sentence(
            "result", "No device is out of line.", sensitivity_text(max(shares)), "devices"
        )


def about_machines(metrics: Sequence[dict[str, Measurement]]) -> Iterator[Sentence]:
    real = [metric for metric in metrics if not any(m.smoke for m in metric.values())]
    first, *others = list(dict.fromkeys(name for metric in real for name in metric)) or [""]
    for name in others[:_MAX_MODELS]:
        if ratios := [speed_ratio(f[name], f[first]) for f in real if name in f and first in f]:
            values = [ratio.value for ratio in ratios]
            # One host's noise is common to its metrics, so their mean is taken to be no surer.
            widths = [ratio.half_width for ratio in ratios if ratio.half_width is not None]
            mean = Ratio(
                geometric_mean(values), fmean(widths) if len(widths) == len(ratios) else None
            )
            spread = f", which range from {min(values):.2f} to {max(values):.2f}"
            text = (
                f"is {mean.against(first)}, as the geometric mean of "
                f"{pluralize(len(ratios), 'shared metric')}{spread * (len(ratios) > 1)}."
            )
            yield Sentence("result", name, text, "side-by-side")


def answers(advice: Sequence[Advice], machines: Machines) -> list[Answer]:
    """Return the choice for each model and workload. Of several machines, the fastest counts."""
    chosen = {one.best: one for one in advice if one.best}
    found = []
    for own in group_by(chosen, lambda best: title_of(best.measurement, "")).values():
        best = max(own, key=lambda option: option.throughput)
        found.append(answer_to(chosen[best], machines.name(best.measurement) * machines.several))
    return found


def about_hardware(measurements: Sequence[Measurement], machines: Machines) -> Iterator[Sentence]:
    real = [m for m in measurements if m.display.noun and m.headline and not m.smoke]
    real = [m for m in real if "cache-resident" not in m.flags]
    for machine, own in list(group_by(real, machines.name).items())[:_MAX_MODELS]:
        parts = []
        for ms in group_by(own, lambda m: m.row.task).values():
            best = max(ms, key=lambda m: m.speed)
            assert best.headline
            share = ""
            if found := peak_share(best):
                share = f" ({found:.0%} of its peak, {_share_interval(found, best.headline)})"
            noun = best.display.noun.replace("{precision}", best.row.precision)
            parts.append(f"{amount_text(best.headline)} {noun}{share}")
        listed = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
        yield Sentence("result", machine or "The device", f"reaches {listed}.", "hardware")


def _share_interval(share: float, row: Row) -> str:
    """Give the interval of a share that is in proportion to the row's value."""
    if (width := relative_width(row)) is None:
        return "no interval"
    return f"95% interval {max(share * (1 - width), 0):.0%} to {share * (1 + width):.0%}"


def cautions(measurements: Sequence[Measurement], advice: Sequence[Advice]) -> Iterator[Sentence]:
    counts = flag_counts(measurements)
    if "smoke" in counts:
        text = "Its sizes are tiny, so its metrics mean nothing and nothing is recommended."
        yield Sentence("problem", "This is a smoke run.", text)
    chosen = [one.best.measurement for one in advice if one.best]
    if any(map(untimed_copies, chosen)):
        text = "Set “boundary: host” to include the time to and from the GPU."
        yield Sentence("caution", "Copies were not timed.", text)
    for one in [one for one in advice if one.unchecked][:_MAX_MODELS]:
        text = f"Some targets were {data_note(one.unchecked)}. Run it with --data."
        yield Sentence("caution", f"{one.model} needs real inputs.", text, "inference")
    if slow := [f"{x.narrow.row.model} on {x.sentence}" for x in missing_speedups(measurements)]:
        yield Sentence(
            "caution", "A narrower precision gained nothing:", f"{list_text(slow)}.", "flags"
        )
    if doubts := {f: n for f, n in counts.items() if f not in _TOLD_ELSEWHERE}:
        listed = list_text(
            (f"{flag} ({pluralize(n, 'target')})" for flag, n in doubts.items()), most=6
        )
        yield Sentence("caution", "Some metrics are flagged:", f"{listed}.", "flags")


def flag_counts(measurements: Sequence[Measurement]) -> dict[str, int]:
    """How many targets carry each flag."""
    found = {(m.source, m.row.target, flag) for m in measurements if m.ok for flag in m.flags}
    counts = Counter(flag for _, _, flag in found)
    return {flag: counts[flag] for flag in (*FLAG_MEANINGS, *sorted(counts)) if counts[flag]}
