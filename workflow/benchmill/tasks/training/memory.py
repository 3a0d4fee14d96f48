"""Predict a rank's peak memory, by running the measured step without its arithmetic."""

import gc
import traceback
from contextlib import nullcontext
from functools import cache
from typing import cast

import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from benchmill.machine.device import Cpu
from benchmill.models.weightless import Weightless
from benchmill.results.files import write_text
from benchmill.results.memory import MEMORY_FILE, MemoryPrediction, Part
from benchmill.results.status import Skipped
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.training import run, trial
from benchmill.tasks.training.facts import StepFacts
from benchmill.tasks.training.feeds import Feed
from benchmill.tasks.training.memory_feed import LargestBatch, Replay
from benchmill.tasks.training.memory_gpu import gpu_kernels
from benchmill.tasks.training.memory_ledger import Ledger
from benchmill.tasks.training.memory_search import largest_batch
from benchmill.tasks.training.own import described
from benchmill.tasks.training.spec import TrainingSettings

# The first update makes the optimizer's state, and a second part finds gradients in place.
_UPDATES = _PARTS = 2


def predict(job: MeasureJob, limit: str) -> None:
    """Save the prediction in the job's folder. `limit` is the bytes that tensors may take."""
    settings = cast(TrainingSettings, job.target.settings)
    if settings.mode == "evaluate":
        raise Skipped("it only evaluates, and the memory of that is not predicted")
    run.preload(job)
    with Weightless():
        run.prepare(_traced(job, settings.batch_size))
    tracer = _Tracer(job, trial.read(_traced(job, settings.batch_size)))
    if settings.world > 1:
        dist.init_process_group("fake", rank=0, world_size=settings.world)
    peak_at = cache(tracer.peak)
    found = MemoryPrediction(parts=peak_at(settings.batch_size), upper_bound=settings.compile)
    if settings.compile:
        found.notes.append("predicted without `compile`, which keeps fewer activations")
    if tracer.sample and (count := tracer.sample.largest_of) > 1:
        found.notes.append(
            f"its batches vary in size; this is for the largest of the first {count}"
        )
    try:
        largest = largest_batch(
            lambda batch: sum(peak_at(batch).values()), settings.batch_size, int(limit)
        )
        found.largest_batch = largest or (None if found.upper_bound else 0)
    except Exception as error:
        traceback.print_exc()
        found.notes.append(f"it cannot be tried at another batch size: {described(error)}")
    write_text(job.folder / MEMORY_FILE, found.model_dump_json())


def _traced(job: MeasureJob, batch: int) -> MeasureJob:
    settings = cast(TrainingSettings, job.target.settings)
    values = {
        "batch_size": batch,
        "optimizer_batch_size": min(settings.accumulation, _PARTS) * batch * settings.world,
        "compile": False,
        "deterministic": False,  # It would write to all memory that is handed out.
        "epochs": None,
        "workers": 0,
    }
    return job.model_copy(update={"target": job.target.applying(values)})


class _Tracer:
    def __init__(self, job: MeasureJob, facts: StepFacts) -> None:
        self._job, self._facts = job, facts
        self.sample: LargestBatch | None = None

    def peak(self, batch: int) -> dict[Part, int]:
        job, ledger, tracer = _traced(self._job, batch), Ledger(), self
        settings = cast(TrainingSettings, job.target.settings)

        class Replaying(run.Training):
            def open_feed(self, training: bool) -> Feed:
                if not settings.reads_data:
                    return super().open_feed(training)
                with _disable_current_modes():  # A loader runs on the host, and on real values.
                    tracer.sample = tracer.sample or LargestBatch.of(
                        super().open_feed(training), batch
                    )
                ledger.assign(tracer.sample.batch, None)
                return Replay(tracer.sample, batch)

        def note_gradients(*_: object) -> None:
            ledger.assign([x.grad for x in training.module.parameters()], "gradients")

        with gpu_kernels() if job.device == "cuda" else nullcontext(), ledger.recording():
            training = Replaying(job, Cpu(), 1, self._facts)
            module = training.module
            ledger.assign([*module.parameters(), *module.buffers()], "weights")
            training.optimizer.register_step_pre_hook(note_gradients)
            gc.collect()
            ledger.start()
            for _ in range(_UPDATES):
                training.call()
                training.after()
            ledger.assign(list(training.optimizer.state.values()), "optimizer")
            return ledger.peak()
