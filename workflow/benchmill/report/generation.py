"""What the report's first screen says of language models."""

from collections.abc import Iterator, Sequence

from benchmill.report.charts.drawing import Machines
from benchmill.report.summary import Sentence
from benchmill.table.choices import Bounds
from benchmill.table.generation_choices import (
    generated,
    metrics_text,
    recommend_generation,
    users_text,
)
from benchmill.table.measurements import Measurement, pluralize
from benchmill.table.workloads import workload_of

_MAX_SENTENCES = 4


def about_generation(measurements: Sequence[Measurement], machines: Machines) -> Iterator[Sentence]:
    searches = [m for m in generated(measurements) if m.positive("users") and not m.smoke]
    found = [(m, _held(m)) for m in searches]
    for advice in recommend_generation(measurements, Bounds()):
        if (best := advice.best) and best.measurement.row.scenario != "search":
            words = "generates most with" if len(advice.options) > 1 else "generates, with"
            found.append(
                (best.measurement, f"{words} {best.name}: {metrics_text(best.measurement)}")
            )
    for m, text in found[:_MAX_SENTENCES]:
        lead = f"{m.row.model} ({workload_of(m)})" + f" on {machines.name(m)}" * machines.several
        flags = f". It is flagged {', '.join(m.flags)}" * bool(m.flags)
        yield Sentence("result", lead, f"{text}{flags}.", "generation")
    if (rest := len(found) - _MAX_SENTENCES) > 0:
        text = "of language models below. The command benchmill recommend chooses for each."
        yield Sentence("result", pluralize(rest, "more workload"), text, "generation")


def _held(m: Measurement) -> str:
    bounds = {time.upper(): m.settings.get(f"max_{time}") for time in ("ttft", "tpot")}
    within = " and ".join(f"a {time} of {most:g} ms" for time, most in bounds.items() if most)
    interval = m.shown("users").partition(" ")[2]
    users = users_text(m.positive("users")) + f" ({interval})" * bool(interval)
    return f"holds {users} within {within}, at {m.shown('token_throughput')} tokens/s"
