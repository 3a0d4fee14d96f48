"""report.html and report.md."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import yaml
from markupsafe import Markup

from benchmill.accept.expected import Expected
from benchmill.accept.findings import Kind
from benchmill.accept.fleet import inspect
from benchmill.regress.trend import Trend
from benchmill.report import history, listings, phases, summary
from benchmill.report.charts import (
    devices,
    generation,
    inference,
    operators,
    roofline,
    sweeps,
    training,
)
from benchmill.report.charts.drawing import Machines
from benchmill.report.evidence import Evidence
from benchmill.report.noise import noise_advice
from benchmill.results.csvfile import collector_paused
from benchmill.results.files import write_text
from benchmill.spec.secrets import masked, redacted
from benchmill.spec.text import printable
from benchmill.table.choices import Bounds, Speedups, recommend
from benchmill.table.measurements import group_by, list_text, median_devices
from benchmill.table.sources import Source
from benchmill.table.words import FLAG_MEANINGS, devices_text, tally

# Past this many measurements, the tables give the median device in place of each.
_MAX_LINES = 30_000
_MAX_MODELS = 300
_MAX_CARDS = 10
_MAX_ANSWERS = 6
# GitHub takes 65,536 characters in a pull request's text or a comment.
_MARKDOWN_CHARACTERS = 60_000
_MARKDOWN_LINES = (60, 20, 5, 1)


def write_pages(sources: Sequence[Source], folder: Path) -> None:
    with collector_paused():
        content = _content(sources, folder)
        write_text(folder / "report.md", markdown_of("report", content))
        write_text(folder / "report.html", _html(content))


def _content(sources: Sequence[Source], folder: Path) -> dict[str, Any]:
    everything = [m for source in sources for m in source.measurements]
    evidence = Evidence(sources)
    for m in everything if evidence.secrets else ():
        m.row.reason = m.row.reason and masked(m.row.reason, evidence.secrets)
    middle = median_devices(everything)
    machines, advice = Machines(m for m in everything if m.ok), recommend(everything, Bounds())
    inspections, judged, findings, partly = [], [], [], set()
    for source in sources:
        name, expected = source.measurements[0].source, Expected.of([source])
        inspection, uneven = inspect(source.measurements, expected=expected), _partly_failed(source)
        inspections.append(inspection)
        partly |= uneven
        # A verdict takes something to hold the nodes to: peers, checks, a fleet, or pass marks.
        held = inspection.judged or inspection.checked or expected.nodes or expected.marks
        if has_verdicts := held and inspection.verdicts:
            judged.append((name, inspection))
        findings += [
            (name, finding)
            for finding in inspection.findings
            # A failure says something about a device only where another got through.
            if (finding.kind != Kind.FAILING or finding.target in uneven)
            and (finding.kind != Kind.UNMEASURED or has_verdicts)
        ]
    failures = listings.failures(everything, evidence, folder)
    shared = listings.shared_metrics(middle, machines) if machines.several else []
    # The sentences about devices cover what failed on only some of them.
    told = any(finding.kind == Kind.FAILING for _, finding in findings)
    explained = partly if told else set()
    past = history.history_of(sources[0]) if len(sources) == 1 else Trend([], [])
    sentences = [
        *summary.about_failures([f for f in failures if not explained.issuperset(f.targets)]),
        *summary.about_devices(findings, inspections),
        *summary.about_machines(shared),
        *summary.about_hardware(middle, machines),
        *phases.about_bottlenecks(middle, machines),
        *history.about_steps(past),
        *summary.cautions(everything, advice),
    ]
    if noise := noise_advice(everything, evidence):
        sentences.append(summary.Sentence("caution", "Noisy:", noise, "flags"))
    by_device = list(devices.sections(everything, [finding for _, finding in findings], evidence))
    models = list(dict.fromkeys(m.row.model for m in middle if m.row.model))
    first = set(models[:_MAX_MODELS])
    charted = group_by((m for m in middle if m.row.model in first), lambda m: m.display.section)
    speedups = Speedups(advice)
    by_task = [
        *inference.sections(charted.get("inference", []), speedups, machines, evidence),
        *operators.sections(charted.get("inference", []), machines, evidence),
        *generation.sections(charted.get("generation", []), machines),
        *training.sections(charted.get("training", []), machines),
        *sweeps.sections(middle, machines),
        *roofline.sections(middle, machines),
        history.trend_section(past),
    ]
    sections = [*by_device, *by_task] if findings else [*by_task, *by_device]
    brief = list(listings.metric_tables(middle, speedups))
    in_full = len(middle) < sum(m.ok for m in everything) <= _MAX_LINES
    listed = any(sentence.section == "findings" for sentence in sentences)
    return {
        "title": ", ".join(source.name for source in sources),
        "runs": [_about(source, past.warnings) for source in sources],
        "sentences": [
            *summary.about_verdicts(judged),
            *(sentence for sentence in sentences if sentence.tone == "problem"),
        ],
        "answers": summary.answers(advice, machines),
        "most_answers": _MAX_ANSWERS,
        "most_cards": _MAX_CARDS,
        "remarks": [sentence for sentence in sentences if sentence.tone != "problem"],
        "verdicts": listings.verdicts_table([(name, one.verdicts) for name, one in judged]),
        "findings": listings.findings_table(findings if listed else []),
        "failures": failures,
        "failures_table": listings.failures_table(failures),
        "side_by_side": listings.side_by_side(shared),
        "trend": history.trend_table(past),
        "sections": [section for section in sections if section.charts],
        "uncharted": len(models) - len(first),
        "brief_tables": brief,
        "tables": list(listings.metric_tables(everything, speedups)) if in_full else brief,
        "unmeasured": listings.unmeasured_table(everything),
        "flags": {f: FLAG_MEANINGS.get(f, "") for f in summary.flag_counts(everything)},
    }


def _partly_failed(source: Source) -> set[str]:
    """The targets that are whole on one device, and not on another."""
    places = {m: (m.row.target, m.row.node, m.row.device) for m in source.measurements}
    bad = {place for m, place in places.items() if not m.ok}
    return {place[0] for place in bad} & {place[0] for place in set(places.values()) - bad}


def _about(source: Source, warnings: Sequence[str]) -> dict[str, Any]:
    rows, run = [m.row for m in source.measurements], source.run
    days = sorted({row.measured_at[:10] for row in rows if row.measured_at})
    return {
        "name": source.name,
        "tally": tally(rows),
        "fails": any(row.fails for row in rows),
        "devices": devices_text(source.measurements),
        "days": " to ".join(dict.fromkeys([*days[:1], *days[-1:]])),
        "warnings": [*source.warnings, *warnings],
        "software": ", ".join(" ".join(item) for item in run.software.items()) if run else "",
        "machines": _machines(run.machines) if run else [],
        "config": run and yaml.safe_dump(redacted(run.config), sort_keys=False, allow_unicode=True),
    }


def _machines(machines: Sequence[dict[str, Any]]) -> list[str]:
    """Each kind of machine once."""
    kinds: dict[str, list[str]] = {}
    for machine in machines:
        gpus = machine.get("gpus") or {}
        counts = Counter(str(gpu.get("name")) for gpu in gpus.get("usable", []))
        parts = [
            machine.get("cpu"),
            machine.get("cpus") and f"{machine['cpus']} CPUs",
            machine.get("memory_mib") and f"{machine['memory_mib'] / 1024:,.0f} GiB",
            *(f"{count} \N{MULTIPLICATION SIGN} {name}" for name, count in counts.items()),
            gpus.get("driver") and f"driver {gpus['driver']}",
            machine.get("system"),
        ]
        kinds.setdefault(", ".join(filter(None, parts)), []).append(str(machine.get("node", "")))
    return [f"{list_text(nodes)}: {kind}" for kind, nodes in kinds.items() if kind]


def _environment(**options: Any) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("benchmill.report"),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
        **options,
    )
    environment.filters |= {"script_json": _script_json, "sentence": _sentence}
    return environment


def _sentence(text: str) -> str:
    """Make a sentence of a terminal's line, without the backticks that mark its keys."""
    return text and f"{text[0].upper()}{text[1:]}.".replace("`", "")


def _html(content: dict[str, Any]) -> str:
    assets = resources.files("benchmill.report") / "templates"
    files = {"style": assets / "report.css", "script": assets / "report.js"}
    inline = {name: Markup(file.read_text(encoding="utf-8")) for name, file in files.items()}
    inline["plotly"] = Markup(_plotly_script() if content["sections"] else "")
    return html_of("report", content | inline)


def _plotly_script() -> str:
    return (resources.files("plotly") / "package_data/plotly.min.js").read_text(encoding="utf-8")


def _script_json(value: object) -> Markup:
    """Only `<` can end a script element early."""
    text = json.dumps(value, default=vars, ensure_ascii=False, separators=(",", ":"))
    return Markup(text.replace("<", "\\u003c"))


def html_of(name: str, content: dict[str, Any]) -> str:
    return _environment(autoescape=True).get_template(f"{name}.html.j2").render(content)


def markdown_of(name: str, content: dict[str, Any]) -> str:
    template = _environment(finalize=markdown_text).get_template(f"{name}.md.j2")
    for most in _MARKDOWN_LINES:
        if len(text := template.render(content, most=most)) <= _MARKDOWN_CHARACTERS:
            break
    return text


def markdown_text(value: object) -> str:
    """Nothing that a user or an error message wrote may become markup, or notify anybody."""
    line = printable(" ".join(str(value).split())).replace("&", "&amp;").replace("<", "&lt;")
    line = re.sub(r"([\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[#>])", r"\\\1", line)
    return re.sub(r"(?<!\w)@(?=\w)", "@&#8203;", line)
