"""The words for a piece of advice. The report, `run`, `recommend` and `tune` all use these."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from benchmill.report.terminal import console, say
from benchmill.table.bounds import BOUNDS, TIMES, Bounds
from benchmill.table.choices import (
    Advice,
    Option,
    has_random_weights,
    serves,
    tail_metric,
)
from benchmill.table.measurements import (
    Measurement,
    amount_text,
    group_by,
    list_text,
    number_text,
    pluralize,
)
from benchmill.table.ratios import Ratio
from benchmill.table.sizing import Demand, measured_rate, under_arrivals
from benchmill.table.words import FLAG_MEANINGS, users_text
from benchmill.table.workloads import workload_of

_COSINE = "a cosine of {} with fp32"


class Fact(NamedTuple):
    text: str
    figure: str = ""
    """The number in the text that a reader should see first."""


@dataclass(frozen=True)
class Answer:
    title: str
    choice: str
    facts: list[Fact]
    """The choice's speed, its speed-up, and what it costs in accuracy."""
    remarks: list[str]


def title_of(m: Measurement, device: str, work: str = "") -> str:
    """Name the model, the work and the device, such as "bert (seq_len=128) on NVIDIA L4"."""
    task = "" if serves(m) else f" {m.row.task}"
    workload = f" ({work})" if (work := work or workload_of(m)) else ""
    return f"{m.row.model}{task}{workload}{f' on {device}' if device else ''}"


def answer_to(advice: Advice, device: str, speedup: tuple[str, Ratio] | None = None) -> Answer:
    """Word the advice's choice. `speedup` replaces its own, where a search has a better one."""
    best = advice.best
    assert best
    speedup = speedup or advice.speedup(best)
    facts = [Fact(speed_text(best), number_text(best.throughput))]
    if speedup:
        facts.append(Fact(speedup[1].against(speedup[0]), speedup[1].text))
    remarks = list(_remarks(advice, best))
    close = [option for option in advice.tied if not (speedup and option.name == speedup[0])]
    for tie, own in group_by(close, lambda option: best.over(option).equal).items():
        words = "tied with" if tie else "too few repeats to tell it from"
        remarks.append(f"{words} {list_text(f'({option.name})' for option in own)}")
    return Answer(title_of(best.measurement, device), best.name, [*facts, *accuracy(best)], remarks)


def sizing_lines(best: Option, bounds: Bounds, demand: Demand) -> list[str]:
    """Say how many replicas hold the rate, and what they cost."""
    m = best.measurement
    if demand == Demand():
        return []
    if (sizing := best.sizing(bounds, demand)) is None:
        if best.sizing(Bounds(), demand) is None:
            return ["it cannot be sized, since no rate above 0 is sure; measure more repeats"]
        return [
            "it cannot be sized for a bound on time, since its requests never waited in a queue; "
            "`benchmill tune --rate` measures that"
        ]
    held = f"{number_text(sizing.replica_rate)} requests/s"
    if under_arrivals(m):
        held = f"holds {held} with {1 - sizing.replica_rate / measured_rate(m):.0%} headroom"
    else:
        held = f"at full load does {held}"
        held += "" if best.width is None else ", the low end of its interval"
    lines = [f"one replica {held}"] if serves(m) else []
    if sizing.replicas and demand.rate:
        replicas = pluralize(sizing.replicas, "replica")
        lines[0] += f", so {demand.rate:,g} requests/s need {replicas}"
    if sizing.cost_per_million is not None:
        cost = f"at {sizing.cost_per_hour:,g} an hour, a million {sizing.cost_unit} cost "
        cost += number_text(sizing.cost_per_million)
        if sizing.replicas and (full := best.sizing(Bounds(), demand._replace(rate=None))):
            cost += f", or {number_text(full.cost_per_million or 0)} with each replica at that rate"
        generates = serves(m) and m.positive("token_throughput")
        lines.append(cost + ("; prompt tokens are not counted" if generates else ""))
    return lines


def show_answer(advice: Advice, demand: Demand) -> None:
    """Print the choice, or that nothing fits, and then the advice's notes."""
    out, lines = console(), advice.notes
    if advice.best:
        answer = answer_to(advice, advice.device_name)
        title = title_of(advice.best.measurement, advice.device_name, advice.workload)
        say(out, f"{title}: {answer.choice}", "bold")
        sizing = sizing_lines(advice.best, advice.bounds, demand)
        lines = [*(fact.text for fact in answer.facts), *sizing, *answer.remarks, *lines]
    else:
        workload = f" ({advice.workload})" if advice.workload else ""
        device = f" on {advice.device_name}" if advice.device_name else ""
        say(out, f"{advice.model}{workload}{device}: nothing fits", "red")
    for line in lines:
        say(out, line, indent=2)


def speed_text(option: Option) -> str:
    """Give its throughput, the times that a bound is tested on, and its memory."""
    m, width = option.measurement, "" if option.width is None else f" ±{option.width:.1%}"
    parts = [f"{number_text(option.throughput)}{width} {option.unit}"]
    for time in TIMES[1:] if option.ttft else TIMES:
        if value := getattr(option, time):
            statistic = "p99" if tail_metric(m, time).endswith("p99") else "slowest"
            parts.append(f"{statistic} {BOUNDS[time].words} {number_text(value)} ms")
    return ", ".join(parts + [f"{number_text(option.memory or 0)} MiB"] * bool(option.memory))


def accuracy(option: Option) -> Iterator[Fact]:
    m = option.measurement
    values = {
        "{} points of top-1 accuracy lost": option.top1_loss,
        "{}% top-1 accuracy": m.value("top1"),
        "{}% of predictions agree with fp32": m.value("agreement"),
        "{}% of fp32's nearest neighbors": option.neighbor_recall,
        _COSINE: option.cosine,
        "perplexity {} against fp32's " + number_text(m.positive("fp32_perplexity")): (
            None if option.perplexity_rise is None else m.value("perplexity")
        ),
        "{} nats of KL divergence": option.kl,
        "{} output error against fp32": option.error,
        "{} gradient error against fp32": option.gradient_error,
    }
    known = ((text, value) for text, value in values.items() if value is not None)
    if figures := {text: f"{v:.4f}" if text == _COSINE else number_text(v) for text, v in known}:
        parts = (text.format(figure) for text, figure in figures.items())
        yield Fact(", ".join(parts), next(iter(figures.values())))
    elif m.row.precision not in ("fp32", ""):
        yield Fact("its accuracy was not measured")


def _remarks(advice: Advice, best: Option) -> Iterator[str]:
    m = best.measurement
    if has_random_weights(m):
        yield "its weights are random, so a trained model has its speed, but not its error"
    elif m.settings.get("weights"):
        yield "its weights are trained"
    if share := m.positive("scaling_efficiency"):
        yield f"it reaches {share:.0%} of perfect scaling"
    fitting = [option for option in advice.options if not option.breaks(advice.bounds)]
    single = next((o for o in fitting if o.measurement.row.scenario == "online"), best)
    if single is not best and (time := single.measurement.time):
        yield f"one request at a time is fastest with {single.name}: {amount_text(time)}"
    for searched in (o.measurement for o in fitting if o.measurement.positive("users")):
        bounds = {time.upper(): searched.settings.get(f"max_{time}") for time in TIMES[1:]}
        within = " and ".join(f"a {time} of {most:g} ms" for time, most in bounds.items() if most)
        yield f"it holds {users_text(searched.positive('users'))} within {within}"
    # The interval shows the noise, and random weights have no real error to miss.
    told = ("noisy", "random-calibration") if has_random_weights(m) else ("noisy",)
    yield from (f"{x}: {FLAG_MEANINGS.get(x, 'see its row')}" for x in m.flags if x not in told)
