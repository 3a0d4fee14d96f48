"""`recommend`: each model's fastest target within the user's bounds, and how to ship it."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmill.config import ConfigError
from benchmill.deploy.export.package import require_exportable
from benchmill.report.advice import answer_to, show_answer, sizing_lines
from benchmill.report.targets import print_options
from benchmill.report.terminal import WIDTH, Footnotes, console
from benchmill.results.csvfile import ResultsError, print_csv
from benchmill.spec.hashing import slug
from benchmill.table.bounds import Bounds
from benchmill.table.choices import Advice, recommend, serves, tail_metric
from benchmill.table.measurements import Measurement, group_by
from benchmill.table.sizing import Demand, Sizing
from benchmill.table.sources import Source, load_source
from benchmill.table.words import short_names
from benchmill.tasks.search import rules_of_task

_SETTINGS = ("target", "runtime", "precision", "scenario", "batch_size", "params")
_COLUMNS = (
    "model", "workload", "device_name", *_SETTINGS, "throughput", "latency", "latency_metric",
    "output_error", "top1_loss", "peak_memory", "tied_with", "note",
)  # fmt: skip
_TOKEN_COLUMNS = ("token_throughput", "ttft", "tpot")
_QUALITY_COLUMNS = ("gradient_error", "cosine", "neighbor_recall", "kl_divergence", "perplexity")
_MAX_FOLDER_LENGTH = 40


def advice_for(source: Source, bounds: Bounds, demand: Demand) -> list[Advice]:
    rivals, arrivals = group_by(_choosable(source), _shared_work), demand.rate is not None
    if advice := [
        replace(one, workload=", ".join(filter(None, [one.workload, shared])))
        for shared, own in rivals.items()
        for one in recommend(own, bounds, arrivals)
    ]:
        return advice
    raise ResultsError(
        f"{source.file}: has no inference results, and none of generation or training, to choose "
        "from"
    )


def _choosable(source: Source) -> list[Measurement]:
    return [m for m in source.measurements if serves(m) or m.task.search_rules]


def _shared_work(m: Measurement) -> str:
    """Describe what a choice must not change beyond the workload, such as the global batch."""
    values = {"batch_size": m.row.batch_size or 1, **m.settings}
    shared = (rules.same_work(values, m.row.ranks or 1) for rules in rules_of_task(m.task))
    return ", ".join(f"{k}={x}" for each in shared for k, x in each.items() if values.get(k) != x)


def is_answered(advice: Advice, demand: Demand) -> bool:
    if advice.best is None:
        return False
    return demand == Demand() or advice.best.sizing(advice.bounds, demand) is not None


def show_advice(
    advice: Sequence[Advice], source: Source, demand: Demand, with_tables: bool = True
) -> None:
    out, names = console(), short_names({m.row.target for m in source.measurements})
    footnotes = Footnotes([option.measurement.flags for one in advice for option in one.options])
    for one in advice:
        show_answer(one, demand)
        if one.best and (offer := export_offer(source, one.best.measurement)):
            out.print(f"  {offer}", soft_wrap=True)
        out.print()
        if with_tables and one.options:
            print_options(out, one.options, one, names, footnotes)
    if with_tables:
        footnotes.show(out)


def show_fastest(results: Path) -> None:
    """Print what `recommend` would say of a run without bounds, where anything is valid."""
    source = load_source(Path(os.path.relpath(results)))
    advice = recommend(_choosable(source), Bounds())
    console().print()
    valid = [one for one in advice if one.best or one.unchecked]
    show_advice(valid, source, Demand(), with_tables=False)


def export_offer(source: Source, m: Measurement) -> str | None:
    """Return the command that ships a target, or None if `export` would refuse it."""
    try:
        require_exportable(source, m)
    except ConfigError:
        return None
    target = short_names({each.row.target for each in source.measurements})[m.row.target]
    start = f"to ship it: benchmill export {shlex.join([str(source.folder), target])}"
    end = f"--output {slug(m.row.model)[-_MAX_FOLDER_LENGTH:].lstrip('-')}-package"
    return f"{start} {end}" if len(f"  {start} {end}") <= WIDTH else f"{start} \\\n    {end}"


def write_advice(advice: Sequence[Advice], demand: Demand) -> None:
    """Print CSV with a row for each piece of advice."""
    records = [_record(one, demand) for one in advice]
    columns = [*_COLUMNS, *(_TOKEN_COLUMNS * any(x.get("token_throughput") for x in records))]
    columns += [name for name in _QUALITY_COLUMNS if any(x.get(name) is not None for x in records)]
    print_csv([*columns, *(Sizing._fields * (demand != Demand()))], records)


def _record(advice: Advice, demand: Demand) -> dict[str, object]:
    record: dict[str, object] = {
        "model": advice.model,
        "workload": advice.workload,
        "device_name": advice.device_name,
    }
    notes = advice.notes
    if best := advice.best:
        m, notes = best.measurement, [*answer_to(advice, "").remarks, *notes]
        record |= {name: getattr(m.row, name) for name in _SETTINGS} | vars(best)
        record |= {"output_error": best.error, "peak_memory": best.memory}
        ties = (option.target for option in advice.tied if best.over(option).equal)
        record |= {"latency_metric": tail_metric(m, "latency"), "tied_with": ";".join(ties)}
        if tokens := m.value("token_throughput"):
            record |= {"throughput": m.value("throughput"), "token_throughput": tokens}
        record |= {name: m.value(name) for name in _QUALITY_COLUMNS}
        if sizing := best.sizing(advice.bounds, demand):
            record |= sizing._asdict()
        else:
            notes += sizing_lines(best, advice.bounds, demand)
    return record | {"note": ". ".join(notes)}
