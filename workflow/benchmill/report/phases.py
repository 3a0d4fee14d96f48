"""Where the time of a training step goes, and its bottleneck in a sentence."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmill.report.advice import title_of
from benchmill.report.charts import drawing
from benchmill.report.summary import Sentence
from benchmill.table.measurements import Measurement, group_by, list_text

_MAX_WORKLOADS = 4
_WAITS, _LONG_WAIT = ("data_time", "communication_time"), 0.2


class StepPhase(NamedTuple):
    label: str
    noun: str
    remedy: str


_FASTER_KERNELS = "a narrower precision or compiling"
PHASES = {
    "data_time": StepPhase("waiting for data", "waiting for data", "more loader workers"),
    "forward_time": StepPhase("forward", "the forward pass", _FASTER_KERNELS),
    "backward_time": StepPhase("backward", "the backward pass", _FASTER_KERNELS),
    "communication_time": StepPhase("communication", "communication", "a larger batch"),
    "optimizer_time": StepPhase("optimizer", "the optimizer", "a larger batch"),
}


def phase_shares(m: Measurement) -> dict[str, float]:
    """Return each phase's share of a step by its metric, or nothing if the step was not split."""
    times = {metric: m.positive(metric) for metric in PHASES}
    total = sum(times.values())
    return {metric: ms / total for metric, ms in times.items()} if times["forward_time"] else {}


def bottlenecks(names: Mapping[Measurement, str]) -> Iterator[str]:
    """Give a sentence for each phase that is the longest of any of these targets of a workload."""
    shares = {m: own for m in names if not m.smoke and (own := phase_shares(m))}
    for (longest, wait), ms in group_by(shares, lambda m: _worst(shares[m])).items():
        whose = f" of {list_text(names[m] for m in ms)}" * (len(ms) < len(names))
        extent = _extent([shares[m][longest] for m in ms])
        text = f"The bottleneck{whose} is {PHASES[longest].noun}, at {extent} of a step"
        if wait:
            text += f", and {PHASES[wait].noun} takes {_extent([shares[m][wait] for m in ms])}"
        yield f"{text}; try {PHASES[wait or longest].remedy}."


def _worst(shares: Mapping[str, float]) -> tuple[str, str | None]:
    """Return the longest phase, and beside one that computes, a wait that is long too."""
    longest, wait = (max(metrics, key=shares.__getitem__) for metrics in (PHASES, _WAITS))
    return longest, wait if wait != longest and shares[wait] >= _LONG_WAIT else None


def _extent(shares: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares))))


def about_bottlenecks(
    measurements: Sequence[Measurement], machines: drawing.Machines
) -> Iterator[Sentence]:
    split = filter(phase_shares, measurements)
    workloads = group_by(split, lambda m: title_of(m, machines.name(m) * machines.several))
    for title, ms in list(workloads.items())[:_MAX_WORKLOADS]:
        names = {m: f"({name})" for m, name in drawing.names(ms).items()}
        if text := " ".join(bottlenecks(names)):
            yield Sentence("result", f"{title}:", text, "phases")
