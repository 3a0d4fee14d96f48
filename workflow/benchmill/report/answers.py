"""What `recommend` prints, for people or as CSV."""

from collections.abc import Sequence

from benchmill.report.terminal import console
from benchmill.results.csvfile import print_csv
from benchmill.table.choices import Advice, Option
from benchmill.table.generation_choices import GenerationOption, metrics_text
from benchmill.table.measurements import (
    list_text,
    number_text,
)

_SETTINGS = ("target", "runtime", "precision", "scenario", "batch_size", "params")
_ADVICE_COLUMNS = (
    "model", "workload", "device_name", *_SETTINGS, "throughput", "latency", "latency_metric",
    "output_error", "top1_loss", "peak_memory", "tied_with", "note",
)  # fmt: skip
_GENERATION_COLUMNS = ("token_throughput", "ttft", "tpot")


def show_advice(advice: Sequence[Advice], csv: bool) -> None:
    if csv:
        generates = any(isinstance(one.best, GenerationOption) for one in advice)
        columns = (*_ADVICE_COLUMNS, *(_GENERATION_COLUMNS if generates else ()))
        print_csv(columns, map(_advice_record, advice))
        return
    out = console()
    for one in advice:
        title = one.model + (f" ({one.workload})" if one.workload else "")
        title += f" on {one.device_name}" if one.device_name else ""
        verdict = one.best.name if one.best else "nothing fits"
        out.print(f"{title}: {verdict}", style="bold" if one.best else "red", soft_wrap=True)
        lines = []
        if one.best:
            lines += [evidence_of(one.best), f"target {one.best.measurement.row.target}"]
            if (plain := one.baseline) and plain is not one.best:
                lines.append(one.best.over(plain).against(plain.name))
            if others := [f"({option.name})" for option in one.tied if option is not plain]:
                lines.append(f"tied with {list_text(others)}")
        for line in (*lines, *one.notes):
            out.print(f"  {line}", soft_wrap=True)


def evidence_of(option: Option) -> str:
    if isinstance(option, GenerationOption):
        return metrics_text(option.measurement)
    width = "" if option.width is None else f" ±{option.width:.1%}"
    tail = "p99" if option.latency_metric == "latency_p99" else "slowest call"
    values = {
        f"{tail} {{}} ms": option.latency,
        "output error {}": option.error,
        "top1 lost {} points": option.top1_loss,
        "{} MiB": option.memory,
    }
    known = [text.format(number_text(v)) for text, v in values.items() if v is not None]
    return ", ".join([f"{number_text(option.throughput)}{width} samples/s", *known])


def _advice_record(advice: Advice) -> dict[str, object]:
    record: dict[str, object] = {
        "model": advice.model,
        "workload": advice.workload,
        "device_name": advice.device_name,
        "tied_with": ";".join(option.measurement.row.target for option in advice.tied),
        "note": ". ".join(advice.notes),
    }
    if best := advice.best:
        record |= {name: getattr(best.measurement.row, name) for name in _SETTINGS}
        record |= vars(best) | {"output_error": best.error, "peak_memory": best.memory}
    if isinstance(best, GenerationOption):
        requests = best.measurement.value("throughput")
        record |= {"throughput": requests, "token_throughput": best.throughput}
    return record
