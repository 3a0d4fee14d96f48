"""How often `compare` and `fleet` are wrong, in seeded simulations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator
from scipy.special import stdtrit

from benchmill.accept.fleet import inspect
from benchmill.regress.compare import Verdict, compare
from benchmill.results.rows import Row
from benchmill.results.status import Status
from benchmill.table.measurements import Measurement, group
from benchmill.table.sources import Source

_REPEATS = 7
_MODELS = {"NVIDIA A100-SXM4-80GB": 1.0, "NVIDIA H100 80GB HBM3": 2.4}


def _measured(
    random: Generator, blanks: Sequence[Row], truths: np.ndarray, spread: float
) -> list[Measurement]:
    """Each row gets the mean and the interval of 7 processes around its true value."""
    means = truths[:, None] * random.normal(1, spread, (len(blanks), _REPEATS))
    values = means.mean(axis=1)
    widths = stdtrit(_REPEATS - 1, 0.975) * means.std(axis=1, ddof=1) / np.sqrt(_REPEATS)
    return group(
        row.model_copy(update={"value": value, "ci_low": value - width, "ci_high": value + width})
        for row, value, width in zip(blanks, values.tolist(), widths.tolist(), strict=True)
    )


def _blank(**columns: str) -> Row:
    return Row.model_validate({"benchmark": "b", "status": Status.OK, "repeats": 7} | columns)


def compare_rates(
    spread: float, trials: int, slowdown: float = 0.0, targets: int = 200, cases: int = 1
) -> tuple[float, float]:
    """The share of comparisons that exit 1, and of those that call the first figure slower."""
    random = np.random.default_rng(0)
    blanks = [
        _blank(target=f"t{target}", task="matmul", case=f"size={case}", metric="latency_mean")
        for target in range(targets)
        for case in range(cases)
    ]
    before = np.ones(len(blanks))
    after = np.concatenate([[1 + slowdown], before[1:]])
    failed = caught = 0
    for _ in range(trials):
        base, new = (
            Source("", Path(), _measured(random, blanks, truths, spread))
            for truths in (before, after)
        )
        found = compare(base, new)
        failed += found.fails()
        caught += found.changes[0].verdict == Verdict.SLOWER
    return failed / trials, caught / trials


@dataclass(frozen=True)
class Fleet:
    gpus: int
    spread: float
    """Between healthy GPUs. Their processes differ by a further 1%."""
    figures: int = 1
    mixed: bool = False
    lasting: bool = False
    """A GPU is off by the same share in all figures, rather than by chance in each."""


def fleet_rates(
    fleet: Fleet, trials: int, slow: Mapping[int, float] | None = None, everywhere: bool = False
) -> tuple[float, float]:
    """The share of fleets with any finding, and of those in which just the `slow` GPUs are named.

    They fall short in the first figure, or `everywhere`.
    """
    random, slow = np.random.default_rng(0), slow or {}
    names = [list(_MODELS)[fleet.mixed and gpu // 8 % 2] for gpu in range(fleet.gpus)]
    blanks = [
        _blank(
            **{"target": f"t{figure // 10}", "task": "matmul", "case": f"size={figure}"},
            **{"node": f"n{gpu // 8}", "device": f"cuda:{gpu % 8}", "device_id": f"GPU-{gpu}"},
            **{"device_name": name, "metric": "flops"},
        )
        for figure in range(fleet.figures)
        for gpu, name in enumerate(names)
    ]
    raised = named = 0
    for _ in range(trials):
        offsets = random.normal(
            1, fleet.spread, (1 if fleet.lasting else fleet.figures, len(names))
        )
        truths = offsets * np.tile([_MODELS[name] for name in names], (fleet.figures, 1))
        for gpu, shortfall in slow.items():
            truths[: None if everywhere else 1, gpu] *= 1 - shortfall
        findings = inspect(_measured(random, blanks, truths.ravel(), 0.01)).findings
        raised += bool(findings)
        named += {finding.device_id for finding in findings} == {f"GPU-{gpu}" for gpu in slow}
    return raised / trials, named / trials


def compare_errors(trials: int = 400) -> None:
    for cases, count in ((1, trials), (10, trials // 20)):
        print(f"200 targets of {cases} figures, 7 repeats, {count:,} comparisons each:")
        for spread in (0.02, 0.08):
            failed, _ = compare_rates(spread, count, cases=cases)
            print(f"  identical runs at {spread:.0%} spread: {failed:.1%} exit 1")
        _, caught = compare_rates(0.02, count, slowdown=0.15, cases=cases)
        print(f"  one figure 15% slower at 2% spread: caught in {caught:.1%}")


def fleet_errors(trials: int = 400) -> None:
    for gpus, figures in ((512, 1), (8, 1), (3, 1), (8, 20), (3, 20)):
        count = trials if figures == 1 else trials // 4
        print(f"{gpus} GPUs, {figures} figures each, {count:,} fleets of each kind:")
        healthy = {"1%": Fleet(gpus, 0.01, figures), "4%": Fleet(gpus, 0.04, figures)}
        if figures > 1:
            healthy["4%, the same in all figures"] = Fleet(gpus, 0.04, figures, lasting=True)
        if gpus > 8:
            healthy["4%, two models"] = Fleet(gpus, 0.04, figures, mixed=True)
        for name, fleet in healthy.items():
            print(f"  healthy at {name}: {fleet_rates(fleet, count)[0]:.1%} raise a finding")
        for everywhere in (False, True)[: 1 + (figures > 1)]:
            _, named = fleet_rates(healthy["1%"], count, {1: 0.1}, everywhere)
            where = "all figures" if everywhere else "one figure"
            print(f"  one GPU 10% slow in {where}, at 1%: named alone in {named:.1%}")
