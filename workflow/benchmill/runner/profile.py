"""Profile one target, in a worker."""

from benchmill.results.files import write_text
from benchmill.results.profile import PROFILE_FILE
from benchmill.runner import repeat
from benchmill.runner.measure import first_gpu
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.running import preload


def profile(job: MeasureJob) -> None:
    preload(job)
    gpu = first_gpu(job)
    write_text(job.folder / PROFILE_FILE, repeat.profile(job, gpu).model_dump_json(indent=1))
