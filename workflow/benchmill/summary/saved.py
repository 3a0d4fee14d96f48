"""Keep a finished target's rows in step with the formulas, without measuring it again."""

import json
import os
from pathlib import Path
from typing import cast

from benchmill.machine.fingerprint import code_digest
from benchmill.results.csvfile import read_rows, write_rows
from benchmill.results.outcome import RESULT_FILE, read_outcome
from benchmill.results.rows import Row, status_row
from benchmill.results.samples import FORMAT, SAMPLES_FILE, read_monitor, read_samples
from benchmill.results.status import Status
from benchmill.spec.jobs import JOB_FILE, MeasureJob, read_job

SUMMARY_CODE = ("results", "spec/metrics.py", "summary")


def rows_from_samples(job: MeasureJob, folder: Path, node: str) -> list[Row]:
    """A fault in the samples or in a formula fails this target alone, and is named."""
    from benchmill.summary.rows import summarise  # SciPy is slow to import.

    try:
        rows = summarise(job.target, read_samples(folder), read_monitor(folder))
    except Exception as error:
        reason = f"its samples could not be summarised: {type(error).__name__}: {error}"
        return [status_row(job.target, Status.FAILED, reason, node=node)]
    if job.node_count > 1:  # Ranks that failed did not report their nodes.
        return [row if row.nodes[1:] else row.model_copy(update={"node": node}) for row in rows]
    return rows


def current_rows(folder: Path) -> list[Row]:
    """Return a finished target's rows, and compute them again if other code made them.

    Those of an earlier format keep the values that their release reported.
    """
    outcome, result, code = read_outcome(folder), folder / RESULT_FILE, code_digest(*SUMMARY_CODE)
    if outcome is None or outcome.summarised_by == code or not (folder / SAMPLES_FILE).exists():
        return read_rows(result)
    if json.loads((folder / SAMPLES_FILE).read_bytes())["format"] < FORMAT:
        return read_rows(result)
    rows = rows_from_samples(cast(MeasureJob, read_job(folder / JOB_FILE)), folder, outcome.node)
    if not any(row.fails for row in rows):
        before = result.stat()
        write_rows(result, rows)
        os.utime(result, ns=(before.st_atime_ns, before.st_mtime_ns))  # It dates the measuring.
        outcome.summarised_by, outcome.sizes[RESULT_FILE] = code, result.stat().st_size
        outcome.save(folder)
    return rows
