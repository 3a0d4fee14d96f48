"""Do one job: `python -m benchmill.runner.worker job.json`. Needs no Snakemake."""

import os
import sys
import traceback
from pathlib import Path

from benchmill.machine import reads
from benchmill.models.tracing import record_imports
from benchmill.results.csvfile import write_rows
from benchmill.results.outcome import RESULT_FILE, Outcome, read_outcome
from benchmill.results.status import Status, TargetError
from benchmill.runner import failures
from benchmill.runner.lifetime import adopt_orphans, kill_descendants
from benchmill.runner.startup import importing
from benchmill.spec.jobs import (
    EngineJob,
    ExportJob,
    FetchJob,
    Job,
    MeasureJob,
    QuantizeJob,
    read_job,
)
from benchmill.summary.saved import rows_from_samples


def work(job: Job) -> None:
    match job:
        case FetchJob() if job.model.instance.generates:
            from benchmill.models import causal

            causal.fetch(job.model)
        case FetchJob():
            from benchmill.models import store

            store.preload(job.model.instance)
            store.ensure(job.model)
        case ExportJob():
            from benchmill.graphs.export import export

            export(job)
            for folder in (job.model.folder, job.folder):  # Several lengths may share the graph.
                record_imports(folder)
        case QuantizeJob():
            from benchmill.graphs.int8 import quantize

            quantize(job)
        case EngineJob():
            _build_engine(job)
        case MeasureJob():
            from benchmill.runner.measure import measure

            measure(job).save(job.folder)
            if job.stored:
                reads.copy_record(reads.record_of(job.stored.folder), job.folder)


def _build_engine(job: EngineJob) -> None:
    from benchmill.machine.cuda_probe import list_gpus
    from benchmill.machine.device import Cuda
    from benchmill.runtimes.tensor_rt_engine import build_engine

    gpus = list_gpus()
    if (gpu := next((gpu for gpu in gpus.usable if gpu.name == job.gpu), None)) is None:
        raise TargetError(gpus.problem or f"the engine is for a {job.gpu}, and there is none here")
    Cuda(gpu)  # TensorRT builds on the current device.
    build_engine(job)


def main(job_file: str) -> int:
    job = read_job(Path(job_file))
    job.scratch.mkdir(parents=True, exist_ok=True)
    node = status.node if (status := read_outcome(job.folder)) else ""
    try:
        with importing():
            import torch  # noqa: F401  Every job needs it.
        work(job)
        if isinstance(job, MeasureJob):  # Here SciPy is loaded already, and in the guard it is not.
            write_rows(job.scratch / RESULT_FILE, rows_from_samples(job, job.folder, node))
        outcome = Outcome(status=Status.OK)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        outcome = failures.from_exception(error)
    outcome.save(job.scratch)
    return int(outcome.status.fails)


if __name__ == "__main__":
    adopt_orphans()
    code = main(sys.argv[1])
    kill_descendants(os.getpid())
    sys.stdout.flush()
    os._exit(code)  # Unloading torch takes a second, and everything has been written.
