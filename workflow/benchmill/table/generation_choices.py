"""How to run a language model: the most tokens a second within the user's bounds."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmill.table.choices import (
    Advice,
    Bounds,
    Option,
    advise,
    fastest_first,
    tail_metric,
)
from benchmill.table.measurements import (
    Measurement,
    group_by,
    list_text,
    median_devices,
    number_text,
    pluralize,
    relative_width,
)
from benchmill.table.workloads import workload_of

# These only decide which requests count, and are no way to run a model.
_UNNAMED = ("seed", "concurrency", "request_rate", "stall_timeout", "max_error_rate")


@dataclass(frozen=True, eq=False)
class GenerationOption(Option):
    """Its throughput is in tokens a second."""

    @property
    def name(self) -> str:
        return way_of(self.measurement)


def generated(measurements: Sequence[Measurement]) -> list[Measurement]:
    return [m for m in measurements if m.display.section == "generation"]


def load_of(m: Measurement) -> float:
    """Return the requests that are in flight together, or 0 under arrivals."""
    users = m.settings.get("concurrency")
    return m.positive("users") or m.row.batch_size or (users if isinstance(users, int) else 0)


def way_of(m: Measurement) -> str:
    """Describe how a target is run, such as "pytorch bf16, batch 8" or "16 users"."""
    if m.row.batch_size:
        load = f"{m.row.runtime} {m.row.precision}, batch {m.row.batch_size}"
    elif rate := m.settings.get("request_rate"):
        load = f"{rate:g} requests/s"
    else:
        load = users_text(load_of(m)) + " by search" * (m.row.scenario == "search")
    keys = [k for k in m.chosen if k in m.task.deployment_keys and k not in _UNNAMED]
    return ", ".join([load, *(f"{key}={m.settings[key]}" for key in keys)])


def metrics_text(m: Measurement) -> str:
    """Give the metrics that a choice rests on."""
    parts = [f"{m.shown('token_throughput')} tokens/s"]
    for time in ("ttft", "tpot"):
        if metric := tail_metric(m, time):
            statistic = "p99" if metric.endswith("p99") else "slowest"
            parts.append(f"{statistic} {time.upper()} {number_text(m.positive(metric))} ms")
    texts = {
        "output_error": "output error {}",
        "agreement": "{}% agreement",
        "peak_memory": "{} MiB",
    }
    values = {text: m.value(metric) for metric, text in texts.items()}
    parts += [text.format(number_text(v)) for text, v in values.items() if v is not None]
    return ", ".join(parts)


def users_text(users: float) -> str:
    """The mean of several searches need not be a whole number."""
    return pluralize(int(users), "user") if users == int(users) else f"{number_text(users)} users"


def recommend_generation(measurements: Sequence[Measurement], bounds: Bounds) -> list[Advice]:
    """One piece of advice for each model, workload and kind of device or server."""
    found = []
    for (source, model, workload), own in group_by(
        generated(measurements), lambda m: (m.source, m.row.model, workload_of(m))
    ).items():
        failed = {m.row.target: m for m in own if m.row.fails}
        usable = median_devices(m for m in own if not m.smoke and m.row.target not in failed)
        for device, alternatives in group_by(usable, lambda m: m.row.device_name).items():
            options = fastest_first(list(map(_option, alternatives)))
            advice = advise(Advice(model, workload, device, source, options), bounds)
            if failed:
                names = (f"({way_of(m)}: {m.row.status})" for m in failed.values())
                advice.notes.append(f"left out: {list_text(names)}")
            found.append(advice)
        if not usable:
            states = list_text("smoke" if m.ok and m.smoke else str(m.row.status) for m in own)
            note = f"it has no valid, real measurement; its rows are: {states}"
            found.append(Advice(model, workload, own[0].row.device_name, source, [], notes=[note]))
    return found


def _option(m: Measurement) -> Option:
    whole = tail_metric(m, "latency")
    return GenerationOption(
        m,
        throughput=m.positive("token_throughput"),
        width=relative_width(m.metrics["token_throughput"]),
        latency=m.positive(whole) or None,
        latency_metric=whole,
        error=m.value("output_error"),
        top1_loss=None,
        memory=m.value("peak_memory"),
        ttft=m.positive(tail_metric(m, "ttft")) or None,
        tpot=m.positive(tail_metric(m, "tpot")) or None,
    )
