"""Which jobs take turns when a group is measured, and which of them is the baseline."""

from collections.abc import Iterable
from itertools import chain

from benchmill.runtimes.registry import BASELINE
from benchmill.spec.jobs import MeasureJob, units

# A baseline that has its result runs again in this subfolder of a member, and is not recorded.
STAND_IN = ".baseline"


def plainest_first(jobs: Iterable[MeasureJob]) -> list[MeasureJob]:
    """Sort eager PyTorch in fp32 before other fp32, and that before the rest."""

    def departures(job: MeasureJob) -> tuple[bool, bool, bool]:
        settings = dict(job.target.settings)
        return (
            settings.get("precision") != "fp32",
            bool(settings.get("compile")),
            settings.get("runtime", BASELINE) != BASELINE,
        )

    return sorted(jobs, key=departures)


def with_baselines(jobs: Iterable[MeasureJob]) -> list[MeasureJob]:
    """Return all that runs when these jobs are measured. Each group starts with its baseline."""
    return list(chain.from_iterable(map(_with_baseline, units(jobs))))


def _with_baseline(group: list[MeasureJob]) -> list[MeasureJob]:
    others = plainest_first(job for job in group if job.baseline)
    baseline = next((job for job in group if not job.baseline), None)
    if baseline is None and (absent := others[0].baseline):
        baseline = absent.model_copy(update={"folder": others[0].folder / STAND_IN})
    assert baseline
    return [baseline, *others]
