"""Rank the ways to run each model, and choose the fastest within the user's bounds."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from benchmill.results.status import Status
from benchmill.table.baselines import can_replace, plain
from benchmill.table.bounds import BOUNDS, MAX_PERPLEXITY_RISE, NO_BOUNDS, TIMES, Bounds
from benchmill.table.measurements import (
    Measurement,
    group_by,
    list_text,
    median_devices,
    number_text,
    pluralize,
    relative_width,
)
from benchmill.table.ratios import Ratio, group_of, paired_ratio
from benchmill.table.sizing import (
    Demand,
    Sizing,
    found_capacity,
    size,
    under_arrivals,
)
from benchmill.table.speedups import missing_speedups
from benchmill.table.words import name_of
from benchmill.table.workloads import samples_of, workload_of

_DOUBTFUL_GRADIENT = 0.5
_AS_MEASURED = ("error", "memory", "gradient_error", "cosine", "neighbor_recall", "kl")


@dataclass(frozen=True, eq=False)
class Option:
    measurement: Measurement
    throughput: float
    """The metric that `rate_metric` names."""
    width: float | None
    latency: float | None
    error: float | None
    top1_loss: float | None
    memory: float | None
    ttft: float | None = None
    tpot: float | None = None
    gradient_error: float | None = None
    cosine: float | None = None
    neighbor_recall: float | None = None
    kl: float | None = None
    perplexity_rise: float | None = None

    @property
    def name(self) -> str:
        return name_of(self.measurement)

    @property
    def target(self) -> str:
        return self.measurement.row.target

    @property
    def unit(self) -> str:
        m = self.measurement
        if rate_metric(m) == "token_throughput":
            return "tokens/s"
        return "requests/s" if m.positive("token_throughput") else "samples/s"

    def over(self, other: "Option") -> Ratio:
        """Return the ratio of the two throughputs, paired if the two took turns."""
        return paired_ratio(self.measurement, other.measurement) or Ratio.unpaired(
            self.throughput / other.throughput, self.width, other.width
        )

    def excess(self, bounds: Bounds) -> dict[str, float]:
        """Return the share of each bound that it takes, which is infinite if it is not known."""
        return {
            name: BOUNDS[name].excess(self._judged(name), limit)
            for name, limit in bounds.in_force(self.perplexity_rise is not None)
        }

    def breaks(self, bounds: Bounds) -> list[str]:
        return [name for name, share in self.excess(bounds).items() if share > 1]

    def broken_words(self, bounds: Bounds) -> str:
        return " and ".join(BOUNDS[name].words for name in self.breaks(bounds))

    def sizing(self, bounds: Bounds, demand: Demand) -> Sizing | None:
        """A time that was measured with no queue says nothing of the rate that holds it."""
        demand = demand if serves(self.measurement) else demand._replace(rate=None)
        timed = demand.rate and not bounds.given.keys().isdisjoint(TIMES)
        unknown = timed and not under_arrivals(self.measurement)
        return None if unknown else size(self.measurement, demand)

    def _judged(self, name: str) -> float | None:
        """A search for capacity has tested its own p99, which the slowest request may pass."""
        value, settings = getattr(self, name), self.measurement.settings
        tested = found_capacity(self.measurement) and settings.get("percentile", 99) >= 99
        held = settings.get(f"max_{name}") if tested and name in TIMES else None
        return min(held, value or held) if held else value


@dataclass
class Advice:
    model: str
    workload: str
    device_name: str
    source: str
    options: list[Option]
    """The fastest first."""
    best: Option | None = None
    tied: list[Option] = field(default_factory=list)
    """Those that the best is not shown to beat: ties, and those with too few repeats to tell."""
    notes: list[str] = field(default_factory=list)
    bounds: Bounds = NO_BOUNDS
    unchecked: list[Option] = field(default_factory=list)
    """Those that were timed, but cannot be chosen without real inputs."""

    def baseline_for(self, option: Option) -> Option | None:
        """Return the fastest plain fp32 that does an option's job, within the bounds if any is."""
        able = (m for m in self._fp32 if can_replace(m, option.measurement))
        found = [self._fp32[m] for m in plain(able)]
        return min(found, key=lambda o: bool(o.breaks(self.bounds)), default=None)

    @cached_property
    def _fp32(self) -> dict[Measurement, Option]:
        return {o.measurement: o for o in self.options if o.measurement.row.precision == "fp32"}

    def speedup(self, option: Option) -> "Speedup | None":
        """Return an option's speed over its baseline's. Every page and table prints this one."""
        baseline = self.baseline_for(option)
        if baseline is None or baseline.target == option.target:
            return None
        return Speedup(baseline.name, option.over(baseline))


class Speedup(NamedTuple):
    baseline: str
    """The settings of the fp32 that it is measured against."""
    ratio: Ratio


class Speedups:
    """The speed-up of each model's target, on the median of its devices."""

    def __init__(self, advice: Iterable[Advice]) -> None:
        self._found: dict[tuple[str, str, str], Speedup | None] = {}
        self._baselines = set()
        for one in advice:
            for option in (options := [*one.options, *one.unchecked]):
                self._found[key := _place(option.measurement)] = one.speedup(option)
                if len(options) > 1 and one.baseline_for(option) is option:
                    self._baselines.add(key)

    def of(self, m: Measurement) -> Speedup | None:
        return self._found.get(_place(m))

    def is_baseline(self, m: Measurement) -> bool:
        """Tell whether it is the plain fp32 that its rivals are measured against."""
        return _place(m) in self._baselines


def _place(m: Measurement) -> tuple[str, str, str]:
    return m.source, m.row.target, m.row.device_name


def has_random_weights(m: Measurement) -> bool:
    return m.settings.get("weights") == "random"


def untimed_copies(m: Measurement) -> bool:
    """Tell whether the time to move a request to or from a GPU is missing from its row."""
    applies = serves(m) and "boundary" in m.task.model_fields and m.row.device != "cpu"
    return applies and m.settings.get("boundary") not in ("host", "raw")


def needs_data(m: Measurement) -> bool:
    """Tell whether a trained model was calibrated and checked on made-up inputs.

    Its error on real inputs is then unknown, and can be a hundred times that of its row.
    """
    return "random-calibration" in m.flags and not has_random_weights(m)


def data_note(unchecked: Sequence[Option]) -> str:
    names = list_text(_boxed(option.name) for option in unchecked)
    return f"timed, but not chosen, since the inputs for calibration were made up: {names}"


def speedup_over_plain(
    m: Measurement, measurements: Sequence[Measurement], bounds: Bounds = NO_BOUNDS
) -> Speedup | None:
    """Return the name of a target's baseline in its run, and its speed over that one's."""
    return Speedups(recommend(measurements, bounds)).of(m)


def serves(m: Measurement) -> bool:
    """Tell whether its task answers requests, so that there is something to deploy."""
    return "latency_p99" in m.task.metrics


def recommend(
    measurements: Sequence[Measurement], bounds: Bounds, arrivals: bool = False
) -> list[Advice]:
    """Return one piece of advice for each task, model, workload and kind of device or server.

    With `arrivals`, the targets that were measured under arrivals are the only options, if any.
    """
    whole = (m for m in measurements if m.row.model and not m.row.case)
    models = group_by(whole, lambda m: (m.source, m.row.task, m.row.model))
    return [
        advice for own in models.values() for advice in _advice_for_model(own, bounds, arrivals)
    ]


def _advice_for_model(
    own: Sequence[Measurement], bounds: Bounds, arrivals: bool
) -> Iterator[Advice]:
    source, model = own[0].source, own[0].row.model
    wrong = {m.row.target for m in own if m.row.status == Status.INVALID}
    usable = median_devices(m for m in own if not m.smoke and m.row.target not in wrong and rate(m))
    timed = {m.row.target for m in usable}
    failed = group_by((m for m in own if m.row.fails and m.row.target not in timed), workload_of)
    for (workload, device), alternatives in group_by(
        usable, lambda m: (workload_of(m), m.row.device_name)
    ).items():
        ranked = rank(alternatives)
        if arrivals:
            ranked = [option for option in ranked if under_arrivals(option.measurement)] or ranked
        options = [option for option in ranked if not needs_data(option.measurement)]
        advice = advise(Advice(model, workload, device, source, options), bounds)
        advice.unchecked = [option for option in ranked if needs_data(option.measurement)]
        if advice.unchecked:
            note = f"{data_note(advice.unchecked)}. Give real ones, with `benchmill run --data`"
            advice.notes.append(note)
        for status, ms in group_by(failed.get(workload, ()), lambda m: m.row.status).items():
            advice.notes.append(
                f"left out as {status}: {list_text(_boxed(name_of(m)) for m in ms)}"
            )
        yield advice
    answered = set(map(workload_of, usable))
    for workload, ms in (group_by(own, workload_of) if usable else {"": list(own)}).items():
        if not usable or (workload in failed and workload not in answered):
            states = list_text("smoke" if m.ok and m.smoke else str(m.row.status) for m in ms)
            note = f"it has no valid, real measurement; its rows are: {states}"
            yield Advice(model, workload, ms[0].row.device_name, source, [], notes=[note])


def _boxed(name: str) -> str:
    return f"({name})"


def rank(alternatives: Sequence[Measurement]) -> list[Option]:
    """Sort by throughput, but order those that were interleaved by their paired ratios."""
    scored = group_by((m for m in alternatives if m.value("top1") is not None), samples_of)
    top1 = {key: fp32[-1].value("top1") for key, ms in scored.items() if (fp32 := plain(ms))}
    options = [_option(m, top1) for m in alternatives]
    rates = {option: option.throughput for option in options}
    for key, members in group_by(options, lambda o: group_of(o.measurement)).items():
        if key:
            speedups = {option: option.measurement.positive("speedup") for option in members}
            baseline = median(option.throughput / speedups[option] for option in members)
            rates |= {option: baseline * speedups[option] for option in members}
    return sorted(options, key=lambda option: -rates[option])


def rate_metric(m: Measurement) -> str:
    """Tokens count where the task has them, unless it searched for a rate of requests."""
    by_requests = m.task.judged_metrics(m.row.scenario)[:1] == ("throughput",)
    return (
        "token_throughput" if m.positive("token_throughput") and not by_requests else "throughput"
    )


def rate(m: Measurement) -> float:
    """Return its tokens or samples a second, or 0 if they are unknown."""
    known = m.positive(rate_metric(m))
    if known or m.row.scenario == "server" or not m.positive("latency_mean"):
        return known
    return 1e3 * (m.row.batch_size or 1) / m.positive("latency_mean")


def tail_metric(m: Measurement, time: str) -> str:
    """Name the metric that a bound on p99 is tested on: with too few calls, the maximum."""
    return next((name for name in (f"{time}_p99", f"{time}_max") if m.positive(name)), "")


def _option(m: Measurement, references: dict[str, float | None]) -> Option:
    top1 = m.value("top1")
    reference = None if top1 is None else references.get(samples_of(m))
    speed = rate_metric(m) if m.positive(rate_metric(m)) else "latency_mean"
    perplexity, exact = m.positive("perplexity"), m.positive("fp32_perplexity")
    return Option(
        m,
        throughput=rate(m),
        width=relative_width(m.metrics[speed]),
        top1_loss=None if top1 is None or reference is None else round(reference - top1, 9),
        perplexity_rise=round(100 * (perplexity / exact - 1), 9) if perplexity and exact else None,
        **{name: m.value(BOUNDS[name].metric) for name in _AS_MEASURED},
        **{time: m.positive(tail_metric(m, time)) or None for time in TIMES},
    )


def advise(advice: Advice, bounds: Bounds) -> Advice:
    """Choose the first of its options that is within the bounds, or say why none is."""
    advice.bounds = bounds
    # Under a growing queue, a longer run would break any bound.
    steady = [option for option in advice.options if "overloaded" not in option.measurement.flags]
    if overloaded := [option for option in advice.options if option not in steady]:
        advice.notes.append(
            f"left out as overloaded: {list_text(_boxed(x.name) for x in overloaded)}"
        )
    fitting = [option for option in steady if not option.breaks(bounds)]
    if not fitting:
        advice.notes += _why_not(steady, bounds)
        return advice
    advice.best = best = fitting[0]
    advice.tied = [option for option in fitting[1:] if not best.over(option).distinct]
    advice.notes += _cautions(best, bounds)
    slow = missing_speedups(option.measurement for option in advice.options)
    alike = group_by(slow, lambda x: attrgetter("runtime", "precision", "batch_size")(x.narrow.row))
    advice.notes += (first.sentence for first, *_ in alike.values())
    if (fastest := steady[0]) is not best:
        broken, gain = fastest.broken_words(bounds), fastest.over(best).words("as fast")
        advice.notes.append(f"the bound on {broken} rules out an option {gain}")
    if any("perplexity_rise" in option.breaks(bounds) for option in advice.options):
        advice.notes.append(
            f"perplexity may rise by {MAX_PERPLEXITY_RISE:g}%, unless you give --max-kl"
        )
    return advice


def _cautions(best: Option, bounds: Bounds) -> Iterator[str]:
    m = best.measurement
    if untimed_copies(m):
        which = "copies to and" if m.settings.get("boundary", "device") == "device" else "copies"
        yield f"{which} from the device were not timed; `boundary: host` includes them"
    for time in () if found_capacity(m) else TIMES:
        tail, most = m.metrics.get(tail_metric(m, time)), getattr(bounds, time)
        if most is not None and tail and (high := tail.ci_high or 0) > most:
            words = f"p99 {BOUNDS[time].words}"
            yield f"the interval of its {words} reaches {number_text(high)} ms, past the bound"
    if bounds.gradient_error is None and (best.gradient_error or 0) > _DOUBTFUL_GRADIENT:
        yield (
            "rounding alone moves this model's gradients so far that their check proves little; "
            "compare a short run's loss, or give --max-gradient-error"
        )
    if best.width is None:
        yield "it was measured in one process, so it has no interval"
    if m.peers > 1:
        yield f"the metrics are those of the median of {m.peers:,} devices"


def _why_not(options: Sequence[Option], bounds: Bounds) -> Iterator[str]:
    broken = {option: option.breaks(bounds) for option in options}
    for name, limit in bounds.in_force(has_perplexity=True):
        if not (out := [option for option in options if name in broken[option]]):
            continue
        # Those that only this bound keeps out show how far it would have to give.
        bound, nearly = BOUNDS[name], [option for option in out if len(broken[option]) == 1]
        values = [v for option in nearly or out if (v := getattr(option, name)) is not None]
        if not values:
            hint = "it was not measured" + (" beside fp32" if name == "top1_loss" else "")
        elif nearly and bound.option:
            hint = f"{_letting_in(values, bound.least)}{bound.unit} would let one in"
        else:
            which, nearest = ("highest", max(values)) if bound.least else ("lowest", min(values))
            hint = f"the {which} of them is {number_text(nearest)}{bound.unit}"
            hint += "" if bound.option else ", and --max-kl replaces this bound"
        yield (
            f"the bound on {bound.words}, {limit:g}{bound.unit}, rules out {len(out):,} of "
            f"{pluralize(len(options), 'option')}; {hint}"
        )


def _letting_in(values: Sequence[float], least: bool) -> str:
    """Return the tightest round bound that one of the values is within."""
    if least:
        return f"{math.floor(max(values) * 1e4) / 1e4:g}"
    step = 10.0 ** (math.floor(math.log10(value := min(values))) - 2)
    return f"{math.ceil(value / step - 1e-9) * step:g}"
