"""What to deploy: the highest throughput within the user's bounds. See docs/deploy.md."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

from benchmill.results.status import Status
from benchmill.table.baselines import can_replace, plain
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
from benchmill.table.speedups import missing_speedups
from benchmill.table.workloads import name_of, samples_of, workload_of


@dataclass(frozen=True)
class Bounds:
    latency: float | None = None
    error: float | None = None
    top1_loss: float | None = None
    memory: float | None = None
    ttft: float | None = None
    tpot: float | None = None


BOUND_WORDS = {
    "latency": ("latency", " ms"),
    "error": ("output error", ""),
    "top1_loss": ("top1 lost", " points"),
    "memory": ("memory", " MiB"),
    "ttft": ("TTFT", " ms"),
    "tpot": ("TPOT", " ms"),
}


@dataclass(frozen=True, eq=False)
class Option:
    measurement: Measurement
    throughput: float
    width: float | None
    latency: float | None
    latency_metric: str
    error: float | None
    top1_loss: float | None
    memory: float | None
    ttft: float | None = None
    tpot: float | None = None

    @property
    def name(self) -> str:
        return name_of(self.measurement)

    def over(self, other: "Option") -> Ratio:
        """Return the ratio of the two throughputs, paired if the two took turns."""
        return paired_ratio(self.measurement, other.measurement) or Ratio.unpaired(
            self.throughput / other.throughput, self.width, other.width
        )

    def breaks(self, bounds: Bounds) -> list[str]:
        """A metric that was not measured is not known to be within its bound."""
        return [
            name
            for name, most in vars(bounds).items()
            if most is not None and (getattr(self, name) is None or getattr(self, name) > most)
        ]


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
    notes: list[str] = field(default_factory=list)
    bounds: Bounds = Bounds()
    unchecked: list[Option] = field(default_factory=list)
    """Those that were timed, but cannot be chosen without real inputs."""

    @property
    def baseline(self) -> Option | None:
        return self.baseline_for(self.best) if self.best else None

    def baseline_for(self, option: Option) -> Option | None:
        """Return the fastest plain fp32 that does an option's job, within the bounds if any is."""
        rivals = {o.measurement: o for o in self.options}
        able = (m for m in rivals if can_replace(m, option.measurement))
        found = [rivals[m] for m in plain(able)]
        return min(found, key=lambda o: bool(o.breaks(self.bounds)), default=None)


def has_random_weights(m: Measurement) -> bool:
    return m.settings.get("weights") == "random"


def needs_data(m: Measurement) -> bool:
    """Tell whether a trained model was calibrated and checked on made-up inputs.

    Its error on real inputs is then unknown, and can be a hundred times that of its row.
    """
    return "random-calibration" in m.flags and not has_random_weights(m)


def data_note(unchecked: Sequence[Option]) -> str:
    names = list_text(_boxed(option.name) for option in unchecked)
    return f"timed, but not chosen, since the inputs for calibration were made up: {names}"


def speedup_over_plain(
    m: Measurement, measurements: Sequence[Measurement], bounds: Bounds = Bounds()
) -> tuple[str, Ratio] | None:
    """Return the name of a target's baseline in its run, and its speed over that one's."""
    for advice in recommend(measurements, bounds):
        for option in advice.options:
            row = option.measurement.row
            if (row.target, row.device_name) == (m.row.target, m.row.device_name):
                baseline = advice.baseline_for(option)
                if baseline and baseline is not option:
                    return baseline.name, option.over(baseline)
    return None


def recommend(measurements: Sequence[Measurement], bounds: Bounds) -> list[Advice]:
    """One piece of advice for each model, workload and kind of device."""
    inference = [m for m in measurements if m.display.section == "inference" and not m.row.case]
    found = []
    for (source, model), own in group_by(inference, lambda m: (m.source, m.row.model)).items():
        invalid = [m for m in own if m.row.status == Status.INVALID]
        wrong = {m.row.target for m in invalid}
        usable = median_devices(
            m for m in own if not m.smoke and m.row.target not in wrong and _rate(m)
        )
        for (workload, device), alternatives in group_by(
            usable, lambda m: (workload_of(m), m.row.device_name)
        ).items():
            references = _top1_references(alternatives)
            ranked = fastest_first([_option(m, references) for m in alternatives])
            options = [option for option in ranked if not needs_data(option.measurement)]
            advice = advise(Advice(model, workload, device, source, options), bounds)
            advice.unchecked = [option for option in ranked if option not in options]
            if advice.unchecked:
                advice.notes.append(
                    f"{data_note(advice.unchecked)}. Give real ones, with `benchmill run --data`"
                )
            found.append(advice)
            if left_out := [name_of(m) for m in invalid if workload_of(m) == workload]:
                advice.notes.append(f"left out as invalid: {list_text(map(_boxed, left_out))}")
        answered = set(map(workload_of, usable))
        for workload, rows in (group_by(own, workload_of) if usable else {"": own}).items():
            if not usable or (workload not in answered and any(m.row.fails for m in rows)):
                states = list_text("smoke" if m.ok and m.smoke else str(m.row.status) for m in rows)
                note = f"it has no valid, real measurement; its rows are: {states}"
                device = rows[0].row.device_name
                found.append(Advice(model, workload, device, source, [], notes=[note]))
    return found


def _boxed(name: str) -> str:
    return f"({name})"


def fastest_first(options: list[Option]) -> list[Option]:
    """Sort by throughput, but order those that took turns by their paired ratios."""
    rates = {option: option.throughput for option in options}
    for key, members in group_by(options, lambda o: group_of(o.measurement)).items():
        if key:
            speedups = {option: option.measurement.positive("speedup") for option in members}
            baseline = median(option.throughput / speedups[option] for option in members)
            rates |= {option: baseline * speedups[option] for option in members}
    return sorted(options, key=lambda option: -rates[option])


def _rate(m: Measurement) -> float:
    if m.positive("throughput") or m.row.scenario == "server" or not m.positive("latency_mean"):
        return m.positive("throughput")
    return 1e3 * (m.row.batch_size or 1) / m.positive("latency_mean")


def _top1_references(alternatives: Sequence[Measurement]) -> dict[str, float | None]:
    exact = [m for m in alternatives if m.row.precision == "fp32" and m.value("top1") is not None]
    exact.sort(key=lambda m: m.row.runtime == "pytorch")
    return {samples_of(m): m.value("top1") for m in exact}


def tail_metric(m: Measurement, time: str) -> str:
    """Name the metric that a bound on p99 is tested on: with too few calls, the maximum."""
    return next((name for name in (f"{time}_p99", f"{time}_max") if m.positive(name)), "")


def _option(m: Measurement, references: dict[str, float | None]) -> Option:
    tail = tail_metric(m, "latency")
    top1 = m.value("top1")
    reference = None if top1 is None else references.get(samples_of(m))
    return Option(
        m,
        throughput=_rate(m),
        width=relative_width(m.metrics.get("throughput") or m.metrics["latency_mean"]),
        latency=m.positive(tail) or None,
        latency_metric=tail,
        error=m.value("output_error"),
        top1_loss=None if top1 is None or reference is None else round(reference - top1, 9),
        memory=m.value("peak_memory"),
    )


def advise(advice: Advice, bounds: Bounds) -> Advice:
    """Choose the first of its options that is within the bounds, or say why none is."""
    advice.bounds = bounds
    fitting = [option for option in advice.options if not option.breaks(bounds)]
    if not fitting:
        advice.notes += _why_not(advice.options, bounds)
        return advice
    advice.best = best = fitting[0]
    advice.tied = [option for option in fitting[1:] if tied(best, option)]
    advice.notes += _cautions(best, bounds)
    slow = missing_speedups(option.measurement for option in advice.options)
    advice.notes += dict.fromkeys(found.sentence for found in slow)
    if (fastest := advice.options[0]) is not best:
        broken = " and ".join(BOUND_WORDS[name][0] for name in fastest.breaks(bounds))
        gain = fastest.over(best).words("as fast")
        advice.notes.append(f"the bound on {broken} rules out an option {gain}")
    return advice


def tied(first: Option, second: Option) -> bool:
    """Whether the 95% interval of their ratio holds 1."""
    return first.over(second).tied


def _cautions(best: Option, bounds: Bounds) -> Iterator[str]:
    m = best.measurement
    boundary = m.settings.get("boundary", "device")
    if boundary != "host" and "boundary" in m.task.model_fields:
        which = "copies to and" if boundary == "device" else "copies"
        yield f"{which} from the device were not timed; `boundary: host` includes them"
    for time in ("latency", "ttft", "tpot"):
        tail, most = m.metrics.get(tail_metric(m, time)), getattr(bounds, time)
        if most is not None and tail and (high := tail.ci_high or 0) > most:
            words = f"p99 {BOUND_WORDS[time][0]}"
            yield f"the interval of its {words} reaches {number_text(high)} ms, past the bound"
    if has_random_weights(m):
        yield "its weights are random, so a trained model has its speed, but not its error"
    if best.width is None:
        yield "it was measured in one process, so it has no interval"
    if m.peers > 1:
        yield f"the metrics are those of the median of {m.peers:,} devices"
    if m.flags:
        yield f"it is flagged {', '.join(m.flags)}"
    if "forward-pass" in m.flags:
        yield "this times one forward pass, and generates no text; see `task: generation`"
    if "unfused-attention" in m.flags:
        yield "its attention is not fused, so this runtime could be faster than it was measured"


def _why_not(options: Sequence[Option], bounds: Bounds) -> Iterator[str]:
    broken = {option: option.breaks(bounds) for option in options}
    for name, (words, unit) in BOUND_WORDS.items():
        out = [option for option in options if name in broken[option]]
        if not out:
            continue
        # Those that only this bound keeps out show how far it would have to give.
        nearly = [option for option in out if len(broken[option]) == 1]
        values = [v for option in nearly or out if (v := getattr(option, name)) is not None]
        if not values:
            hint = "it was not measured" + (" beside fp32" if name == "top1_loss" else "")
        elif nearly:
            hint = f"{_rounded_up(min(values))}{unit} would let one in"
        else:
            hint = f"the lowest of them is {number_text(min(values))}{unit}"
        yield (
            f"the bound on {words}, {getattr(bounds, name):g}{unit}, rules out {len(out):,} of "
            f"{pluralize(len(options), 'option')}; {hint}"
        )


def _rounded_up(value: float) -> str:
    step = 10.0 ** (math.floor(math.log10(value)) - 2)
    return f"{math.ceil(value / step - 1e-9) * step:g}"
