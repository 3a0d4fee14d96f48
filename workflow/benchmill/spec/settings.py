"""The keys of a benchmark that all tasks share: how hard to try, and where to run."""

from typing import Annotated, Literal

from pydantic import Field

from benchmill.spec.secrets import Environment
from benchmill.spec.values import (
    Count,
    DeviceChoice,
    Frozen,
    Index,
    Name,
    NonNegative,
    Positive,
)


class Effort(Frozen):
    repeats: Count | Literal["auto"] = "auto"
    """Processes to measure in. `auto` adds them until the interval is within `tolerance` or
    `budget` is spent: at least 7, or as few as 3 when the budget ends first."""
    warmup_steps: Index | None = None
    """Calls before the timed ones, in each process. By default, until the time is steady."""
    steps: Count | None = None
    """Timed calls in each process. By default, enough to fill half a second (a second on a GPU)."""
    tolerance: Annotated[Positive, Field(lt=1)] = 0.02
    """Half-width of the 95% interval to aim for, as a share of the value."""
    budget: Positive = 30.0
    """Most seconds of warm-up and timed calls, over all repeats. Past the 10th process, loading
    counts too."""
    duration: NonNegative = 0.0
    """Least seconds under load, over all repeats, with every output checked: a burn-in."""
    time_limit: Positive | None = None
    """Most seconds of counted calls in each process: it ends `warmup_steps` at half of this, and
    `steps` at the whole."""
    timeout: Positive | None = None
    """Seconds after which the target is stopped. By default there is no limit."""
    hang_timeout: Positive | None = None
    """Seconds with no sign of life after which a target or its build has hung. By default 600;
    among GPUs or ranks, half of `timeout` if that is less."""
    max_error: Positive | None = None
    """Largest `output_error` that is still valid. By default, the precision's own limit."""

    def repeats_or(self, auto: int) -> int:
        """Return the repeats that were asked for, or this many where they are `auto`."""
        return auto if self.repeats == "auto" else self.repeats

    @property
    def counts_every_call(self) -> bool:
        return self.steps is not None and self.warmup_steps is not None


class Placement(Frozen):
    device: DeviceChoice = "auto"
    """Where to run. By default, the config's `device`."""
    gpus: Count | Literal["all", "any"] = 1
    """Measure on each of this many GPUs. `any` measures once, on a free one, beside other such
    targets. Ignored on a CPU, and with several ranks."""
    parallel: bool = True
    """Load those GPUs all at once, rather than in turn."""
    numa: Index | Literal["local"] | tuple[Index, ...] | None = None
    """Run on the CPUs of this NUMA node: a number, `local` for each GPU's own, or a list with a
    node for each GPU."""
    env: Environment = Field(default_factory=dict)
    """Environment variables for the measuring processes. A value `"${NAME}"` is read from your own
    environment. One that may be a secret is never saved."""
    ray_address: Name | None = None
    """Your Ray cluster, for `launcher: ray`. By default, a private Ray starts on this machine."""
