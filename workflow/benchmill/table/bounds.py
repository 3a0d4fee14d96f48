"""The bounds that `recommend` and `tune` hold a choice to."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

TIMES = ("latency", "ttft", "tpot")
MAX_PERPLEXITY_RISE = 5.0


class Bound(NamedTuple):
    words: str
    unit: str
    metric: str
    """A task can be held to the bound only if it reports this."""
    option: str = ""
    least: bool = False
    """It is a minimum."""

    def excess(self, value: float | None, limit: float) -> float:
        """Return the share of the bound that a value takes. Above 1 breaks it."""
        if value is None:
            return math.inf
        above, below = (limit, value) if self.least else (value, limit)
        return 1.0 if above == below else above / max(below, 1e-12)


BOUNDS = {
    "latency": Bound("latency", " ms", "latency_p99", "--max-latency"),
    "error": Bound("output error", "", "output_error", "--max-error"),
    "top1_loss": Bound("top1 lost", " points", "top1", "--max-top1-loss"),
    "memory": Bound("memory", " MiB", "peak_memory", "--max-memory"),
    "ttft": Bound("TTFT", " ms", "ttft_p99", "--max-ttft"),
    "tpot": Bound("TPOT", " ms", "tpot_p99", "--max-tpot"),
    "gradient_error": Bound("gradient error", "", "gradient_error", "--max-gradient-error"),
    "cosine": Bound("cosine", "", "cosine", "--min-cosine", least=True),
    "neighbor_recall": Bound(
        "neighbor recall", "%", "neighbor_recall", "--min-neighbor-recall", least=True
    ),
    "kl": Bound("KL divergence", " nats", "kl_divergence", "--max-kl"),
    "perplexity_rise": Bound("the rise in perplexity", "%", "perplexity"),
}
ACCURACY = frozenset(BOUNDS) - {*TIMES, "memory"}


@dataclass(frozen=True)
class Bounds:
    latency: float | None = None
    error: float | None = None
    top1_loss: float | None = None
    memory: float | None = None
    ttft: float | None = None
    tpot: float | None = None
    gradient_error: float | None = None
    cosine: float | None = None
    neighbor_recall: float | None = None
    kl: float | None = None

    @classmethod
    def of_options(cls, options: Mapping[str, Any]) -> "Bounds":
        """Read a command's parameters, such as `max_latency`."""
        names = {name: x.option[2:].replace("-", "_") for name, x in BOUNDS.items() if x.option}
        return cls(**{name: options[parameter] for name, parameter in names.items()})

    @property
    def given(self) -> dict[str, float]:
        return {name: limit for name, limit in vars(self).items() if limit is not None}

    def in_force(self, has_perplexity: bool) -> Iterator[tuple[str, float]]:
        """A language model's perplexity has a bound, unless the user gives one on accuracy."""
        yield from self.given.items()
        if has_perplexity and ACCURACY.isdisjoint(self.given):
            yield "perplexity_rise", MAX_PERPLEXITY_RISE


NO_BOUNDS = Bounds()
