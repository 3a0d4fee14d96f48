"""How often the 95% interval covers the truth, under the real stopping rule, in simulation."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.signal import lfilter

from benchmill.results.samples import Headline
from benchmill.spec.settings import Effort
from benchmill.timing.intervals import student
from benchmill.timing.stopping import Cost, StoppingRule

# A 5 ms model on a CPU: 100 timed calls and under a second in each process.
_CALLS, _SECONDS = 100, 0.85
_LOADING = 0.5
_MOST_PROCESSES = int(Effort().budget / (_SECONDS + _LOADING))
_NOISE = 0.02
# One call in a hundred takes twice as long.
_SPIKE_CHANCE, _SPIKE_SIZE = 0.01, 1.0


@dataclass(frozen=True)
class Setting:
    spread: float
    """Standard deviation between processes."""
    correlation: float
    """Between one call's noise and the next's."""
    spikes: bool


SETTINGS = [
    Setting(*values)
    for values in product((0, 0.005, 0.01, 0.02, 0.03, 0.05), (0, 0.5, 0.9), (False, True))
]


def coverage(setting: Setting, trials: int, calls: int = _CALLS) -> float:
    truth = 1 + setting.spikes * _SPIKE_CHANCE * _SPIKE_SIZE
    effort, covered = Effort(), 0
    for means in _process_means(setting, trials, calls):
        rule, used = StoppingRule(effort), 0
        while rule.reason() is None:
            rule.add(Headline(means[used], calls), Cost(_SECONDS, _SECONDS + _LOADING))
            used += 1
        estimate = student(means[:used])
        covered += abs(estimate.value - truth) <= (estimate.half_width or 0)
    return covered / trials


def _process_means(setting: Setting, trials: int, calls: int) -> Iterator[list[float]]:
    random, rho = np.random.default_rng(0), setting.correlation
    for done in range(0, trials, 1000):
        shape = (min(1000, trials - done), _MOST_PROCESSES, calls)
        shocks = random.normal(0, _NOISE, shape)
        shocks[..., 1:] *= np.sqrt(1 - rho**2)
        times = 1 + lfilter([1], [1, -rho], shocks)
        if setting.spikes:
            times += _SPIKE_SIZE * (random.random(shape) < _SPIKE_CHANCE)
        yield from (times.mean(axis=-1) * random.normal(1, setting.spread, shape[:2])).tolist()


def report(trials: int = 20_000) -> None:
    found = {setting: coverage(setting, trials) for setting in SETTINGS}
    for spikes in (False, True):
        own = {setting: share for setting, share in found.items() if setting.spikes == spikes}
        worst = min(own, key=lambda setting: own[setting])
        print(
            f"coverage in {len(own)} settings of {trials:,} trials, "
            f"{'with' if spikes else 'without'} spikes: {own[worst]:.1%} to {max(own.values()):.1%}"
            f" (lowest at spread {worst.spread:.1%}, correlation {worst.correlation})"
        )
    for spread in (0, 0.01):
        few = coverage(Setting(spread, 0, True), trials, calls=5)
        print(f"with spikes and only 5 calls in each process, at spread {spread:.0%}: {few:.1%}")
