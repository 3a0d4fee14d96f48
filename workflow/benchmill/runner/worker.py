"""Do one job: `python -m benchmill.runner.worker job.json`. Needs no Snakemake."""

import importlib
import os
import pkgutil
import sys
import traceback
from functools import partial
from pathlib import Path

from benchmill.machine import host, reads
from benchmill.models.tracing import record_imports
from benchmill.results.csvfile import write_rows
from benchmill.results.outcome import RESULT_FILE, Outcome, read_outcome
from benchmill.results.status import Cause, Status
from benchmill.runner import environment, failures, forkserver
from benchmill.runner.lifetime import adopt_orphans, kill_descendants
from benchmill.runner.processes import exit_with
from benchmill.runner.startup import importing
from benchmill.runtimes.registry import RUNTIMES
from benchmill.spec.jobs import (
    EngineJob,
    ExportJob,
    FetchJob,
    Job,
    MeasureJob,
    QuantizeJob,
    model_of,
    read_job,
)
from benchmill.spec.registry import plugin_source
from benchmill.summary.saved import rows_from_samples

_BUILDERS = {"export": "benchmill.graphs.export", "quantize": "benchmill.graphs.int8"}


def work(job: Job) -> None:
    match job:
        case FetchJob() if job.model.instance.generates:
            from benchmill.models import causal

            causal.fetch(job.model)
        case FetchJob():
            from benchmill.models import store

            store.preload(job.model.instance)
            store.ensure(job.model)
        case ExportJob() | EngineJob() if job.runtime:
            RUNTIMES[job.runtime].part("build").build(job)
        case ExportJob():
            from benchmill.graphs.export import export

            export(job)
            for folder in (job.model.folder, job.folder):  # Several lengths may share the graph.
                record_imports(folder)
        case QuantizeJob():
            from benchmill.graphs.int8 import quantize

            quantize(job)


def _measure(job: MeasureJob, node: str) -> Cause | None:
    """Save the samples and the rows: SciPy is loaded here, and not in the guard."""
    from benchmill.runner.measure import measure

    (samples := measure(job)).save(job.folder)
    if job.stored:
        reads.copy_record(reads.record_of(job.stored.folder), job.folder)
    write_rows(job.scratch / RESULT_FILE, rows_from_samples(job, job.folder, node))
    return next((device.cause for device in samples.devices if device.cause), None)


def preload(job: Job) -> None:
    """Import what the job's forks should find. A plugin's imports and a GPU's stay in its job."""
    if forkserver.python_for(job):
        return
    if isinstance(job, MeasureJob):
        importlib.import_module("scipy.special")
        code = job.target.settings.code()
        if job.device == "cpu" and not (job.skip or any(map(plugin_source, code))):
            importlib.import_module("benchmill.runner.measure").import_for(job)
        return
    if (model := model_of(job)) and not model.instance.generates:
        importlib.import_module("benchmill.models.store").preload(model.instance)
    if job.kind in _BUILDERS:
        forkserver.preload_module(_BUILDERS[job.kind], ())


def main(job_file: str, *call: str) -> int:
    """`call` is a `module:function` to run in place of the job's work, and its arguments."""
    adopt_orphans()
    job = read_job(Path(job_file))
    job.scratch.mkdir(parents=True, exist_ok=True)
    node = status.node if (status := read_outcome(job.folder)) else ""
    try:
        with importing():
            import torch  # Every job needs it.
        if not isinstance(job, MeasureJob) and not forkserver.python_for(job):
            environment.leave_measuring_settings()
            torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS") or host.usable_cpus()))
        outcome = Outcome(status=Status.OK)
        if call:
            pkgutil.resolve_name(call[0])(job, *call[1:])
        elif isinstance(job, MeasureJob):
            outcome.cause = _measure(job, node)
        else:
            work(job)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        outcome = failures.from_exception(error)
    outcome.save(job.scratch)
    kill_descendants(os.getpid())
    return int(outcome.status.fails)


if __name__ == "__main__":
    exit_with(partial(main, *sys.argv[1:]))
