"""Inference with `boundary: raw`: a package's pipeline, from the raw sample to the answer."""

import pickle
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from typing import cast

import numpy as np

from benchmill.data.encoder import Arrays
from benchmill.machine.device import Device
from benchmill.results.files import atomic
from benchmill.results.samples import Findings
from benchmill.results.status import Invalid, Skipped, TargetError
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.inference.packing import NoPipeline
from benchmill.tasks.inference.replies import mismatch
from benchmill.tasks.inference.run import Inference, preload, prepare, profile
from benchmill.tasks.inference.serving import PipelineSession
from benchmill.tasks.inference.spec import InferenceSettings
from benchmill.tasks.inference.traffic import long_list
from benchmill.tasks.running import model_work
from benchmill.timing.loop import Calls, Loop

__all__ = ["load", "preload", "prepare", "profile"]


@dataclass(frozen=True)
class PassLoop(Loop):
    """A step is a pass over all samples, so that any two steps do the same work."""

    latencies: list[int] = field(default_factory=list)
    """The steps add to it the time of each of their calls."""

    def run(self, count: int) -> Calls:
        self.latencies.clear()
        return replace(super().run(count), latency_ns=np.array(self.latencies, np.int64))


class RawInference(Inference):
    def __init__(self, job: MeasureJob, device: Device, threads: int) -> None:
        settings = cast(InferenceSettings, job.target.settings)
        if reason := settings.too_many_streams(job.device, threads):
            raise Skipped(reason)
        super().__init__(job, device, threads, lambda x: PipelineSession(x, self.reference))
        self._served = served = cast(PipelineSession, self._session)
        self.samples, self._pipeline = served.samples, served.pipeline
        self._listed = self.samples
        self._replies: list[Arrays | None] = [None] * len(self.samples)
        self._outputs: Arrays = {}
        self._answered, self._order, self._latencies = 0, count(), list[int]()
        self.begin()
        if settings.scenario == "offline":
            self._listed = long_list(self.samples, served.plan)
            loop: Loop = PassLoop(self._all_at_once, latencies=served.calls_ns)
        elif settings.scenario == "online":
            loop = PassLoop(self._one_by_one, latencies=self._latencies)
        else:
            loop = Loop(lambda: self.submit(next(self._order)).result())
        self.streams_loop = replace(loop, after=self.after)
        # The FLOPs that are known are those of a text of full length.
        flops = 0 if settings.real_lengths else self._facts.flops
        step = 1 if settings.scenario == "server" else len(self._listed)
        self.work = model_work("latency_mean", step, flops)

    def begin(self) -> None:
        self._served.encoder.spent_ns.clear()
        self._answered = 0

    def submit(self, number: int) -> Future[Arrays]:
        """Queue one of the samples, and keep its reply to be checked."""
        number %= len(self.samples)
        future = self._pipeline.submit(self.samples[number])
        future.add_done_callback(partial(self._keep, number))
        self._answered += 1
        return future

    def heaviest_call(self) -> None:
        """Give each stream a full batch of the longest sample, as a long queue can."""
        plan, spent = self._served.plan, self._served.encoder.spent_ns
        timed = spent.copy()
        longest = self.samples[np.argmax(list(self._lengths()))]
        deque(self._pipeline.replies([longest] * plan.batch_size * plan.streams), 0)
        spent[:] = timed

    def after(self, stream: int = 0) -> None:
        spent = self._served.encoder.spent_ns
        spent[:] = [sum(spent)]
        if self._settings.scenario != "offline":
            self._served.calls_ns.clear()
        if self._burn_in:
            self._check_replies()

    def check(self) -> dict[str, float]:
        """The replies must be those of the first process, which was checked against fp32."""
        spent, answered = sum(self._served.encoder.spent_ns), self._answered
        self._check_replies()
        return {"preprocess_time": spent / max(answered, 1) / 1e6}

    def inspect(self) -> Findings:
        self._all_at_once()
        self._check_replies()
        for future in [self.submit(number) for number in range(len(self.samples))]:
            future.result()
        self._check_replies()
        plan, lengths = self._served.plan, list(self._lengths())
        findings = super().inspect()
        findings.evidence |= {"streams": plan.streams, "timed_samples": len(self.samples)}
        if any(lengths):
            tokens = {"timed_mean": float(np.mean(lengths)), "buckets": plan.buckets}
            findings.evidence["tokens"] = findings.evidence.get("tokens", {}) | tokens
        if self._settings.real_lengths and len(plan.buckets) == 1 != self._settings.buckets:
            findings.notes.append(
                f"every text is padded to {plan.buckets[0]} tokens, since the model or its "
                "precision takes one length, or its answers depend on the padding"
            )
        return findings

    def _lengths(self) -> Iterator[int]:
        return (len(sample.ids) for sample in self._served.encoder.prepare(self.samples))

    def _all_at_once(self) -> None:
        self._outputs = self._pipeline(self._listed)
        self._answered += len(self._listed)

    def _one_by_one(self) -> None:
        submit, clock = self._pipeline.submit, time.perf_counter_ns
        for number, sample in enumerate(self.samples):
            start = clock()
            self._replies[number] = submit(sample).result()
            self._latencies.append(clock() - start)
        self._answered += len(self.samples)

    def _keep(self, number: int, future: Future[Arrays]) -> None:
        self._replies[number] = None if future.exception() else future.result()

    def _check_replies(self) -> None:
        """Check the latest reply to each sample. A random model has no one answer."""
        alone, outputs, self._outputs = self._alone, self._outputs, {}
        rows = [
            {
                name: outputs[name][row][tuple(map(slice, own.shape))]
                for name, own in alone[row % len(alone)].items()
            }
            for row in range(len(self._listed) if outputs else 0)
        ]
        if not self.reference.reruns and (
            fault := mismatch(rows or self._replies, alone, self.limit)
        ):
            raise Invalid(fault)

    @cached_property
    def _alone(self) -> list[Arrays]:
        """Each sample's reply on an idle pipeline, as the target's first process found it."""
        file = self._served.folder / "alone.pickle"
        if not file.exists():
            replies = [next(self._pipeline.replies([sample])) for sample in self.samples]
            with atomic(file) as unfinished:
                unfinished.write_bytes(pickle.dumps(replies))
        return pickle.loads(file.read_bytes())


class WholeBatches(Inference):
    """A model that can have no pipeline is timed from its arrays, and its row says so."""

    def __init__(self, job: MeasureJob, device: Device, threads: int, reason: str) -> None:
        host = {"boundary": "host"}
        super().__init__(
            job.model_copy(update={"target": job.target.applying(host)}), device, threads
        )
        note = f"it is timed from padded arrays, with no preprocessing, since {reason}"
        self._applied |= Findings(applied=host, notes=[note])


def load(job: MeasureJob, device: Device, threads: int) -> Inference:
    try:
        return RawInference(job, device, threads)
    except NoPipeline as error:
        reason = str(error)
    settings = cast(InferenceSettings, job.target.settings)
    if settings.scenario == "server" and settings.batch_size * settings.streams > 1:
        raise TargetError(f"its requests cannot be batched, or run on streams, since {reason}")
    return WholeBatches(job, device, threads, reason)
