"""Runs by epoch: train, validate, keep a checkpoint, and go on from it after a kill."""

import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import cast

import numpy as np
import torch
from pydantic import BaseModel, Field

from benchmill.machine import ranks
from benchmill.results.files import atomic
from benchmill.results.samples import CaseSamples, Findings, Series
from benchmill.runner.deadline import pulsing
from benchmill.runner.drivers.closed_loop import Round
from benchmill.runner.drivers.workload import inspect, load
from benchmill.runner.synced import RankSyncedLoop
from benchmill.spec.settings import Effort
from benchmill.tasks.training.run import Training
from benchmill.tasks.training.spec import TrainingSettings
from benchmill.tasks.training.validation import Validation
from benchmill.timing.loop import Loop, nothing
from benchmill.timing.series import SeriesBuilder

__all__ = ["inspect", "run_round"]

_WARMUP_STEPS = 5
_BLOCK = 50
_SECONDS_BETWEEN_LINES = 10


class _EpochsDone(BaseModel):
    """All that finished epochs have measured. It is saved with the weights."""

    curve: list[dict[str, float]] = Field(default_factory=list)
    calls: Series = Series.of([])
    per_update: list[dict[str, float]] = Field(default_factory=list)
    """For each epoch, the means over its updates, such as `data_time`."""
    work: list[dict[str, float]] = Field(default_factory=list)
    first_call_ns: int = 0
    warmup_calls: int = 0
    seconds: float = 0.0
    resumed_after: list[int] = Field(default_factory=list)

    def metrics(self) -> dict[str, float]:
        last = {name: value for name, value in self.curve[-1].items() if name != "learning_rate"}
        return last | _means(self.per_update) | {"run_time": self.seconds}


def _means(epochs: list[dict[str, float]]) -> dict[str, float]:
    names = (name for name in epochs[0] if all(name in epoch for epoch in epochs))
    return {name: fmean(epoch[name] for epoch in epochs) for name in names}


def run_round(turn: Round) -> dict[str, CaseSamples]:
    job, loaded, started = turn.job, load(turn), time.time()
    settings = cast(TrainingSettings, job.target.settings)
    turn.barrier.reach(1)
    # Under a launcher, all ranks share the first one's checkpoint.
    owner = f"gpu{turn.gpu.index}" if turn.gpu and not settings.launch.launched else "run"
    saves = settings.checkpoints and settings.mode != "evaluate"
    with pulsing(job, turn.barrier.beating(loaded.loop)) as loop:
        epochs = Epochs(cast(Training, loaded.workload), loop, settings, job.target.effort)
        progress = epochs.run(job.checkpoints / f"{owner}-{turn.number + 1}.pt" if saves else None)
    turn.seconds += progress.seconds
    turn.read_sensor()
    whole = CaseSamples(
        series={"calls": progress.calls},
        findings=Findings(metrics=progress.metrics()),
        started=started,
        ended=time.time(),
        first_call_ns=progress.first_call_ns or progress.calls.values[0],
        warmup_steps=progress.warmup_calls,
        resumed_after=progress.resumed_after,
    )
    loaded.complete(whole)
    if progress.resumed_after[-1:] != [settings.epochs]:  # Or this process has trained nothing.
        loaded.measure_peak(turn, whole, epochs.one_more_call)
    whole.work = _means(progress.work)
    curve = (CaseSamples(findings=Findings(metrics=point)) for point in progress.curve)
    return {"": whole} | {f"epoch={number}": case for number, case in enumerate(curve, 1)}


class Epochs:
    def __init__(
        self, training: Training, loop: Loop, settings: TrainingSettings, effort: Effort
    ) -> None:
        self._training, self._loop, self._settings = training, loop, settings
        self._epochs = settings.epochs or 1
        self._warmup = _WARMUP_STEPS if effort.warmup_steps is None else effort.warmup_steps
        self._progress = _EpochsDone()
        self._said = time.monotonic()

    def run(self, checkpoint: Path | None) -> _EpochsDone:
        if checkpoint and checkpoint.exists():
            state = torch.load(checkpoint, map_location="cpu", weights_only=True, mmap=True)
            self._training.restore(state)
            self._progress = _EpochsDone.model_validate_json(state["progress"])
            self._progress.resumed_after.append(len(self._progress.curve))
            self._say("is in the checkpoint; going on from there", done=True)
        progress, validation = self._progress, self._training.validation
        for epoch in range(len(progress.curve), self._epochs):
            start = time.perf_counter()
            point = self._train(epoch) if self._training.trains else {}
            if validation:
                point |= self._validate(validation)
            progress.seconds += time.perf_counter() - start
            progress.curve.append(point)
            if checkpoint:
                self._save(checkpoint)
            self._say(", ".join(f"{name} {value:.4g}" for name, value in point.items()), done=True)
        return progress

    def one_more_call(self) -> None:
        """Make a call that is in no result and no checkpoint."""
        if self._training.trains:
            self._training.start_epoch(self._epochs - 1)
            (self._training.heaviest_call or self._training.call)()
        elif validation := self._training.validation:
            validation.start()
            validation.call()

    def _save(self, checkpoint: Path) -> None:
        state = self._training.state() | {"progress": self._progress.model_dump_json()}
        if ranks.rank() == 0:
            with atomic(checkpoint) as partial, partial.open("wb") as file:
                torch.save(state, file)

    def _train(self, epoch: int) -> dict[str, float]:
        training, loop = self._training, RankSyncedLoop.over(self._loop)
        updates = training.start_epoch(epoch)
        done = self._warm_up(loop, updates)
        training.begin()
        blocks, metrics = [], {}
        while done < updates:
            blocks.append(loop.run(min(_BLOCK, updates - done)).host_ns)
            done += len(blocks[-1])
            metrics = training.check()
            if time.monotonic() - self._said > _SECONDS_BETWEEN_LINES:
                speed = training.samples_per_call * 1e9 / blocks[-1].mean()
                self._say(
                    f"step {done}/{updates}, loss {metrics['loss']:.4g}, {speed:.4g} samples/s"
                )
        loss = metrics.pop("loss")
        self._keep(np.concatenate(blocks), metrics)
        return {"loss": loss, "learning_rate": training.rate}

    def _validate(self, validation: Validation) -> dict[str, float]:
        loop = RankSyncedLoop.over(replace(self._loop, call=validation.call, after=nothing))
        validation.start()
        done = 0
        if not self._training.trains:
            done = validation.whole_steps
            timed = done - self._warm_up(loop, done)
            validation.waited_ns = 0
            # Nothing holds the ranks in step here, so the slowest over all sets the pace.
            calls = max(ranks.gather(loop.loop.run(timed).host_ns), key=np.sum)
            waited = ranks.highest(np.array([validation.waited_ns / timed / 1e6]))[0]
            self._keep(calls, {"data_time": float(waited)} if self._settings.reads_data else {})
        loop.run(validation.steps - done)
        return validation.metrics()

    def _warm_up(self, loop: RankSyncedLoop, steps: int) -> int:
        """The first steps of a process count as training, but their times are left out."""
        count, self._warmup = min(self._warmup, steps - 1), 0
        if count and len(calls := loop.run(count).host_ns):
            self._progress.first_call_ns = self._progress.first_call_ns or int(calls[0])
            self._progress.warmup_calls += count
        return count

    def _keep(self, calls_ns: np.ndarray, means: dict[str, float]) -> None:
        self._progress.calls = SeriesBuilder(self._progress.calls).add(calls_ns).series()
        self._progress.per_update.append(means)
        self._progress.work.append(self._training.work)

    def _say(self, text: str, done: bool = False) -> None:
        self._said = time.monotonic()
        if ranks.rank() == 0:
            print(f"epoch {len(self._progress.curve) + (not done)}/{self._epochs}: {text}")
