"""Find the files that were cut short or outdated after they were made, to make them again."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

from benchmill.machine import reads
from benchmill.planning.plan import Plan
from benchmill.results.outcome import RESULT_FILE, have_sizes, is_whole
from benchmill.spec.jobs import FACTS_FILE, FetchJob, MeasureJob
from benchmill.spec.text import print_note


def repair(plan: Plan) -> None:
    """Remove what is damaged or outdated before Snakemake looks, so that it is seen as missing."""
    for subject, files in _damaged(plan):
        print_note(f"{subject} is damaged, and will be made again")
        for path in files:
            path.unlink(missing_ok=True)
    remove_outdated(plan)
    for job in plan.outdated_states():
        (job.folder / RESULT_FILE).unlink(missing_ok=True)
    if not plan.gathered.exists():
        return
    if not _gathered_is_whole(plan):
        plan.gathered.unlink()
        if plan.results_file.exists():  # Not into history/, where it would pass for a whole one.
            aside = plan.results_file.replace(plan.results_file.with_suffix(".csv.damaged"))
            print_note(f"gathering the results again; what was there is {aside}")
    elif plan.state.is_reported():  # A run that left the marker was killed with nothing left to do.
        plan.state.fresh.unlink(missing_ok=True)


def _damaged(plan: Plan) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each damaged folder or file, with the files to remove for it."""
    for job in plan.jobs.values():
        made = not isinstance(job, FetchJob) and (job.folder / job.products[0]).exists()
        if made and not is_whole(job.folder, job.products):
            yield job.folder, [job.folder / name for name in job.products]
    stored = (job.stored for job in plan.jobs.values() if isinstance(job, MeasureJob))
    for folder in {model.folder for model in stored if model}:
        for path in (*folder.glob("*.pt"), *folder.glob(FACTS_FILE)):
            if not _opens(path):
                yield path, [path, folder / FACTS_FILE]


def remove_outdated(plan: Plan) -> None:
    """Remove results whose model has changed, which the keys miss if the cache's record is lost."""
    for job in plan.measures:
        if job.stored and reads.changed(reads.load_record(job.folder / reads.READS_FILE)):
            for name in (RESULT_FILE, reads.READS_FILE):
                (job.folder / name).unlink(missing_ok=True)


def _gathered_is_whole(plan: Plan) -> bool:
    """Check results.csv and run.json against the sizes that the stamp file holds."""
    try:
        return have_sizes(plan.folder, json.loads(plan.gathered.read_bytes()))
    except ValueError:
        return False


def _opens(path: Path) -> bool:
    if path.suffix == ".pt":
        return zipfile.is_zipfile(path)  # A zip file's index is at its end.
    try:
        json.loads(path.read_bytes())
    except FileNotFoundError:
        return True
    except ValueError:
        return False
    return True
