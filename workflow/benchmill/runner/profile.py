"""Profile one target, in a worker or on its ranks."""

from functools import partial

from benchmill.results.outcome import Outcome
from benchmill.results.status import TargetError
from benchmill.runner import repeat
from benchmill.runner.children import Children
from benchmill.runner.launch import launch
from benchmill.runner.measure import first_gpu
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.running import preload


def profile(job: MeasureJob) -> None:
    preload(job)
    if not job.profiles:
        repeat.profile(job, first_gpu(job))
        return
    (prepared,) = Children().run([partial(repeat.prepare, job)])  # Once, for all ranks.
    if isinstance(ended := prepared or launch(job, 0), Outcome):
        raise TargetError(ended.reason)
