"""Profile one target: `python -m benchmill.runner.profile job.json`."""

import sys
import traceback
from functools import partial
from pathlib import Path
from typing import cast

from benchmill.results.files import write_text
from benchmill.results.outcome import Outcome
from benchmill.results.profile import PROFILE_FILE
from benchmill.runner import failures, repeat
from benchmill.runner.children import Children
from benchmill.runner.lifetime import die_with_starter
from benchmill.runner.measure import gpus_of
from benchmill.spec.jobs import MeasureJob, read_job
from benchmill.tasks.running import preload


def main(job_file: str) -> int:
    die_with_starter()
    job = cast(MeasureJob, read_job(Path(job_file)))
    job.scratch.mkdir()
    try:
        preload(job)
        children = Children()
        gpu = gpus_of(job, children).usable[0] if job.device == "cuda" else None
        (result,) = children.run([partial(repeat.profile, job, gpu)])
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        result = failures.from_exception(error)
    if isinstance(result, Outcome):
        result.save(job.folder)
        return 1
    write_text(job.folder / PROFILE_FILE, result.model_dump_json(indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
