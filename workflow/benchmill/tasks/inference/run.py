"""Inference: one call of a model on a runtime, checked against fp32."""

import json
import math
import os
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count, product, takewhile
from typing import Any, cast

import torch

from benchmill.machine.device import Device, open_device
from benchmill.machine.gpus import Gpu
from benchmill.models import store
from benchmill.models.built_in import real_data, samples_of
from benchmill.models.catalog import built_in, is_fake_int8
from benchmill.models.decoders import config_on_disk, is_causal
from benchmill.models.padding import Masks, answer_masks
from benchmill.models.reference import BATCHES, Reference, ensure_reference
from benchmill.models.tensors import Tensors
from benchmill.results.files import write_text
from benchmill.results.profile import LayerTime, Profile, by_operator
from benchmill.results.samples import Findings
from benchmill.results.status import Invalid, Skipped, TargetError
from benchmill.runtimes.registry import RUNTIMES
from benchmill.runtimes.session import Request, RunOptions, Session, open_at_best
from benchmill.runtimes.shares import require_share
from benchmill.spec.jobs import MeasureJob
from benchmill.spec.quantization import EIGHT_BIT
from benchmill.tasks.inference.boundary import Feeder
from benchmill.tasks.inference.fidelity import OutputCheck, Sums, Worst, limit_of
from benchmill.tasks.inference.parts import Part
from benchmill.tasks.inference.profiling import profile_of
from benchmill.tasks.inference.scoring import Scores
from benchmill.tasks.inference.spec import InferenceSettings
from benchmill.tasks.inference.verdict import reason_for
from benchmill.tasks.inference.whole_model import caveats, facts_of, require_whole_export
from benchmill.tasks.running import Workload, model_work
from benchmill.timing.loop import Loop, nothing
from benchmill.timing.streams import StreamsLoop, StreamThreads

_PARTIAL_SHARE = 0.8
# References closer to each other than this come from a model that ignores its input.
_MIN_REACTION = 1e-3


def _settings(job: MeasureJob) -> InferenceSettings:
    return cast(InferenceSettings, job.target.settings)


def _backend(job: MeasureJob) -> Any:
    return RUNTIMES[_settings(job).runtime].part()


def preload(job: MeasureJob) -> None:
    if hasattr(backend := _backend(job), "preload"):
        backend.preload(job)


def prepare(job: MeasureJob) -> None:
    settings = _settings(job)
    require_whole_export(job)
    if settings.precision in EIGHT_BIT and job.graph:
        from benchmill.graphs.qdq import quantized_share  # PyTorch targets need no onnx.

        shapes = store.ensure(job.model).input_shapes
        if (share := quantized_share(job.graph, settings.batch_size, shapes)) is not None:
            require_share(settings.precision, share, "its ONNX graph")
    if hasattr(backend := _backend(job), "prepare"):
        backend.prepare(job)
    _ensure_reference(job)


def _ensure_reference(job: MeasureJob) -> None:
    store.ensure(job.model)  # Its facts say whether it takes the built-in samples.
    ensure_reference(job.model, _settings(job).batch_size, samples_of(job))


class Inference(Workload):
    def __init__(
        self,
        job: MeasureJob,
        device: Device,
        threads: int,
        open_session: Callable[[Request], Session] | None = None,
    ) -> None:
        """`open_session` replaces the runtime's own, to give something else the same check."""
        self._job, self._device = job, device
        self._settings = settings = _settings(job)
        # A model that rounds to int8 by itself turns any last bit into a whole step.
        coarsest = "int8" if is_fake_int8(job.model.instance.spec) else settings.precision
        self.limit = job.target.effort.max_error or limit_of(coarsest)
        self.reference = reference = Reference(job.model, settings.batch_size, samples_of(job))
        self.comparison = OutputCheck(
            reference.distinct_outputs(), reference.computed_at, settings.precision == "fp32"
        )
        if (shapes_vary := self.comparison.shapes_vary) and settings.cuda_graph is True:
            raise Skipped("a CUDA graph cannot hold an output whose shape depends on the input")
        self._facts = facts_of(job)
        batches = [reference.inputs(number) for number in range(BATCHES)]
        first = batches[0], reference.outputs(0)
        streams = 1 if open_session else settings.streams
        if streams > 1:
            if reason := settings.too_many_streams(job.device, threads):
                raise Skipped(reason)
            device, threads = device.own_stream(), max(threads // streams, 1)
        options = RunOptions.of(job)._replace(streams=streams)
        request = Request(job, options, device, threads, *first, self._facts, shapes_vary)
        open_session = open_session or _backend(job).open_session
        self.request, self._session, self._applied = open_at_best(request, open_session)
        self.mode = getattr(self._session, "mode", nullcontext)
        self._feeders: list[Feeder] = []
        self._threads = StreamThreads(streams)
        add = partial(self._add_stream, batches, getattr(self._session, "another", open_session))
        loops = [self._threads.on(stream, add) for stream in range(streams)]
        self._feeder = self._feeders[0]
        wait = self._device.synchronize
        together = StreamsLoop(nothing, synchronize=wait, streams=loops, threads=self._threads)
        self._stream_loops = loops
        self.streams_loop: Loop | None = together if streams > 1 else None
        self._expected: dict[int, tuple[Tensors, Masks]] = {}
        self._errors: dict[tuple[int, int], torch.Tensor] = {}
        """By stream and batch."""
        self._errors_file = job.scratch / f"errors-{device.place.index}.json"
        self._shapes_differed = False
        self._burn_in = job.target.effort.duration > 0
        self.samples_per_call = settings.batch_size
        self.work = model_work("latency_mean", streams * self.samples_per_call, self._facts.flops)
        self.call, self.stopwatch = self._feeder.call, self._feeder.stopwatch

    def _add_stream(
        self, batches: Sequence[Tensors], open_another: Callable[[Request], Session]
    ) -> Loop:
        settings, stream = self._settings, len(self._feeders)
        device, session = self.request.device, self._session
        if stream:
            self._device.synchronize()  # The first stream may still be copying the weights.
            device = self._device.own_stream()
            torch.set_num_threads(self.request.threads)
            session = open_another(replace(self.request, device=device))
        feeder = Feeder(
            session,
            batches,
            settings.boundary,
            device,
            pinned=settings.pin_memory,
            model_clock=settings.device_clock == "model",
            shapes_vary=self.request.shapes_vary,
        )
        feeder.number += stream
        self._feeders.append(feeder)
        stopwatch = feeder.stopwatch or device.stopwatch()
        after = partial(self.after, stream)
        return Loop(feeder.call, feeder.stage, after, device.synchronize, stopwatch, mode=self.mode)

    def stage(self) -> None:
        self._feeder.stage()

    def after(self, stream: int = 0) -> None:
        if self._burn_in:
            self._compare(stream)

    def check(self) -> dict[str, float]:
        """One batch may be past the limit that all kept together, but not far past its own."""
        self._threads.at_once(self._compare)
        self._device.synchronize()
        file = self._errors_file
        inspected = json.loads(file.read_bytes()) if file.exists() else [0.0] * BATCHES
        for (stream, number), error in self._errors.items():
            if not float(error) <= max(self.limit, 2 * inspected[number]):
                if len(self._feeders) > 1:
                    raise self._wrong_stream(stream, float(error))
                raise self._invalid(Worst(float(error), Part(0)))
        return {}

    def describe(self) -> Findings:
        shapes = [list(x.shape) for x in self._session.inputs]
        inputs = "your data" if self._job.dataset else self._facts.known_inputs.title
        findings = Findings(
            metrics={"parameters": self._facts.parameters},
            evidence={"inputs": inputs, "input_shapes": shapes, "error_limit": self.limit},
        )
        if is_causal(config_on_disk(self._job.model.instance.spec)):
            findings.flags.append("forward-pass")
        if self._facts.flops:
            findings.metrics["flops_per_sample"] = self._facts.flops / 1e9
            findings.metrics["min_flops_per_sample"] = self._facts.min_flops / 1e9
        return findings | caveats(self._facts) | self._applied

    def inspect(self) -> Findings:
        job, settings, reference = self._job, self._settings, self.reference
        findings = self._judge_reference() | self.describe()
        real = real_data(job)
        scores = real and Scores(real, job.dataset, self._facts, reference)
        errors: list[float] = []
        to_others: list[float] = []

        def look(number: int, outputs: Tensors) -> None:
            if number < BATCHES:
                errors.append(self.error(outputs, number))
                to_others.extend(self._errors_to_nearer_answers(outputs, number, errors[-1]))
            if scores:
                scores.add(number, outputs)

        worst = self.pooled(self.check_every_batch(look))
        # An output that is far from every answer is only wrong, though one of them is nearest.
        if not worst.error <= self.limit and min(to_others, default=math.inf) > self.limit:
            raise self._invalid(worst, self._facts.output_names)
        if to_others:
            stale = "the output is the answer to another input than the one it was given"
            hint = "; a CUDA graph replays no work of the CPU's, so try `cuda_graph: false`"
            raise Invalid(stale + hint * self.request.settings.cuda_graph)
        usual = [max(errors)] * BATCHES if reference.reruns else errors
        if len(self._feeders) > 1:
            self._check_streams(self._stream_loops, usual)
            findings.evidence["streams"] = len(self._feeders)
        write_text(self._errors_file, json.dumps(usual))
        findings.metrics["output_error"] = worst.error
        findings.evidence["checked_samples"] = reference.samples
        if scores:
            findings |= scores.finish(self._call_on)
        findings.evidence |= {} if job.target.smoke else self._operator_times()
        findings |= self._session.inspect()
        if settings.precision in EIGHT_BIT:
            share = findings.metrics.get(f"{settings.precision}_share")
            if share is None:
                findings.flags.append("unverified-precision")
            elif share < _PARTIAL_SHARE:
                findings.flags.append("partly-quantized")
            static = job.graph and settings.quantization == "static"
            if getattr(self._session, "calibrated", static) and real is None:
                findings.flags.append("random-calibration")
                findings.notes += filter(None, [self._facts.known_inputs.obstacle])
        if self._facts.attention_layers:
            findings.evidence["attention_layers"] = self._facts.attention_layers
            if not (fused := findings.evidence.get("fused_attention")):
                findings.flags.append("unfused-attention" if fused == 0 else "unverified-attention")
        return findings

    def check_every_batch(self, look: Callable[[int, Tensors], None] | None = None) -> list[Sums]:
        """Run all of the reference's inputs, and show each batch's outputs to `look`."""
        sums = []
        for number in range(self.reference.batches):
            # The first few are the feeder's own, which the timed calls will be given.
            outputs = self._call_on(None if number < BATCHES else self.reference.inputs(number))
            self._note_shapes(outputs, self.reference.outputs(number))
            sums.append(self.sums(outputs, number))
            if look:
                look(number, outputs)
        return sums

    def sums(self, outputs: Tensors, number: int) -> Sums:
        expected, masks = self._expected_for(number)
        return self.comparison.sums(outputs, expected, self.samples_per_call, masks)

    def pooled(self, sums: Sequence[Sums]) -> Worst:
        """Return the error over all samples. `sums` are those of every batch."""
        samples = [row for number in range(len(sums)) for row in self.reference.rows(number)]
        return self.comparison.worst(sums, samples)

    def answers(self, outputs: Tensors, number: int, usual: float) -> bool:
        """Tell whether these are a batch's outputs. `usual` is its error in a call on its own."""
        error = self.error(outputs, number)
        within = error <= max(self.limit, 2 * usual)
        return within and not self._errors_to_nearer_answers(outputs, number, error)

    def layer_times(self, calls: int) -> list[LayerTime]:
        return self._session.profile(calls) if hasattr(self._session, "profile") else []

    def _call_on(self, inputs: Tensors | None) -> Tensors:
        self._feeder.stage(None if inputs is None else self._feeder.convert(inputs))
        self.call()
        self._device.synchronize()
        return self._feeder.outputs()

    def _check_streams(self, loops: Sequence[Loop], usual: Sequence[float]) -> None:
        """Run all streams at once, until each two of them have had different inputs.

        All inputs are in place before any call, and no output is read until all calls have ended.
        """

        def stage(step: int, shift: int, stream: int) -> None:
            feeder = self._feeders[stream]
            feeder.number = stream // step + shift - 1
            feeder.stage()

        steps = takewhile(lambda step: step < len(loops), (BATCHES**n for n in count()))
        for step, shift in product(steps, range(BATCHES)):
            for work in (partial(stage, step, shift), lambda stream: loops[stream].call()):
                self._threads.at_once(work)
                self._device.synchronize()
            for stream, feeder in enumerate(self._feeders):
                outputs, number = feeder.outputs(), feeder.number
                if not self.answers(outputs, number, usual[number]):
                    raise self._wrong_stream(stream, self.error(outputs, number))

    def _wrong_stream(self, stream: int, error: float) -> Invalid:
        return Invalid(
            f"with {len(self._feeders)} calls in flight, the output of stream {stream + 1} differs "
            f"from the answer to its own input by {error:.3g} (relative L2); if `streams: 1` is "
            "right, the streams share a buffer, or the model keeps state between calls"
        )

    def _expected_for(self, number: int) -> tuple[Tensors, Masks]:
        expected = self.reference.outputs(number)
        return expected, answer_masks(self._facts, self.reference.inputs(number), expected)

    def error(self, outputs: Tensors, number: int) -> float:
        return float(self.comparison.of_one_batch(outputs, *self._expected_for(number)))

    def _compare(self, stream: int) -> None:
        """Note the error of a stream's latest call, without waiting for the device."""
        number, outputs = self._feeders[stream].number, self._feeders[stream].outputs()
        if number not in self._expected:
            place = outputs[0].device if outputs else "cpu"
            expected, masks = self._expected_for(number)
            placed = [None if mask is None else mask.to(place) for mask in masks]
            self._expected[number] = tuple(x.to(place) for x in expected), placed
        self._note_shapes(outputs, self._expected[number][0])
        error = self.comparison.of_one_batch(outputs, *self._expected[number])
        key = stream, number
        self._errors[key] = torch.maximum(error, self._errors.get(key, error))

    def _invalid(self, worst: Worst, names: Sequence[str] = ()) -> Invalid:
        noise, shifted = self._noise(), self._shapes_differed
        return Invalid(reason_for(self._job, worst, self.limit, names, noise, shifted))

    def _note_shapes(self, outputs: Tensors, expected: Tensors) -> None:
        self._shapes_differed |= [x.shape for x in outputs] != [x.shape for x in expected]

    def _noise(self) -> float:
        """Return the error between two fp32 runs of a random model."""
        size, reruns = self.reference.computed_at, self.reference.reruns
        sums = [self.comparison.sums(again, first, size) for again, first in reruns]
        return self.comparison.worst(sums).error if sums else 0.0

    def _judge_reference(self) -> Findings:
        """A check is worth only as much as the reference reacts to its input."""
        spec, reference = self._job.model.instance.spec, self.reference
        if not all(x.isfinite().all() for each in reference.distinct_outputs() for x in each):
            raise Invalid(f"{spec.name} gives NaN or infinity in fp32, so nothing can be checked")
        if reference.reruns:
            note = f"two fp32 runs of {spec.name} on one input differ by {self._noise():.3g}"
            return Findings(flags=["weak-check"], notes=[note])
        first = reference.outputs(0)
        if any(self.error(first, number) >= _MIN_REACTION for number in range(1, BATCHES)):
            return Findings()
        all_ours = built_in(spec.family, spec.source) and spec.weights == "random"
        if all_ours and not self._job.dataset:
            raise TargetError(f"{spec.name} hardly reacts to its input, so it cannot be checked")
        return Findings(flags=["weak-check"])

    def _errors_to_nearer_answers(self, outputs: Tensors, number: int, own: float) -> list[float]:
        """Catch a stale input even where the answers to two inputs are within the limit."""
        if self.reference.reruns or sum(output.numel() for output in outputs) < 16:
            return []  # A random answer, or so few values, could land nearer to another by chance.
        others = set(range(BATCHES)) - {number} if own > _MIN_REACTION else ()
        return [error for other in others if (error := self.error(outputs, other)) < own / 2]

    def _operator_times(self) -> dict[str, object]:
        """A profiler that cannot run, as in a container without the right, spoils no timing."""
        try:
            return {"operator_ms": by_operator(self.layer_times(1))}
        except RuntimeError as error:
            traceback.print_exc()
            return {"profiler_error": str(error)}


load = Inference


def profile(job: MeasureJob, gpu: Gpu | None, threads: int) -> Profile:
    os.environ.update(getattr(_backend(job), "PROFILE_ENV", {}))
    _ensure_reference(job)
    return profile_of(Inference(job, open_device(gpu), threads))
