"""Check a package from the raw samples to the answer, and time it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from benchmill.deploy.export.manifest import Figure, Manifest
from benchmill.deploy.export.session import PackageSession
from benchmill.models.labelled import RealData
from benchmill.models.reference import BATCHES, Reference
from benchmill.results.status import TargetError
from benchmill.runtimes.package import PipelinePlan
from benchmill.tasks.inference.fidelity import describe_error
from benchmill.tasks.inference.replies import mismatch, rebatched, unbatched
from benchmill.tasks.inference.run import Inference
from benchmill.tasks.inference.traffic import long_list, timed_samples

_CHECKED = ("output_error", "top1", "agreement", "cosine", "neighbor_recall")
# The seconds and the fewest calls, to warm up and then to time.
_WARM_UP, _TIMED = (0.3, 2), (1.0, 5)

Batches = Sequence[dict[str, Any]]
"""The arguments of `encode` for each batch of the reference."""


def check_package(
    manifest: Manifest, workload: Inference, session: PackageSession, real: RealData | None
) -> None:
    """Put the package's errors and its speed in the manifest, or raise `TargetError`."""
    how, reference = manifest.preprocess or {}, workload.reference
    real = None if manifest.no_encode else real
    raw = _raw_batches(real, reference) if real else []
    batches = [session.arrays(reference.inputs(number)) for number in range(BATCHES)]
    ids = [name for name, field in how.get("fields", {}).items() if field == "input_ids"]
    length = batches[0][ids[0]].shape[1] if ids else None
    for number, arguments in enumerate(raw):
        measured = session.arrays(reference.inputs(number))
        for name, array in session.call("encode", **arguments, length=length).items():
            given = measured[name]
            if array.shape != given.shape or not np.allclose(array, given, rtol=0, atol=1e-4):
                raise TargetError(f"its `encode` makes another {name} than the target was given")
    # The package takes the place of the runtime, and so gets the very check that it got.
    metrics = workload.inspect().metrics
    manifest.check |= {name: metrics[name] for name in _CHECKED if name in metrics}
    latency = _milliseconds(session, "predict", batches)
    manifest.figures["package_latency"] = Figure(value=latency, unit="ms")
    throughput = 1000 * workload.samples_per_call / latency
    if (streams := manifest.settings["streams"]) > 1:
        throughput = _streamed(workload, session, batches, streams, latency)
    if manifest.pipeline:
        samples = _check_pipeline(manifest, manifest.pipeline, workload, session, real)
        if samples and manifest.settings["boundary"] == "raw":
            listed = long_list(samples, manifest.pipeline)
            for seconds, _ in (_WARM_UP, _TIMED):
                throughput = session.call("listed", samples=listed, seconds=seconds)
    manifest.figures["package_throughput"] = Figure(value=throughput, unit="samples/s")
    if raw:
        encoding = _milliseconds(session, "encode", [x | {"length": length} for x in raw])
        manifest.figures["package_encode_time"] = Figure(value=encoding, unit="ms")


def _raw_batches(real: RealData, reference: Reference) -> Batches:
    def arguments(raw: list[Any]) -> dict[str, Any]:
        if isinstance(raw[0], tuple) and not isinstance(raw[0][-1], str):
            return {"texts": [text for text, _ in raw], "images": [image for _, image in raw]}
        return {"texts": raw}

    batches = ([real.held_out[row] for row in reference.rows(n)] for n in range(reference.batches))
    return [arguments(raw) for raw in map(real.raw, batches) if raw]


def _check_pipeline(
    manifest: Manifest,
    plan: PipelinePlan,
    workload: Inference,
    session: PackageSession,
    real: RealData | None,
) -> list[Any]:
    """Check its replies against fp32, and against each request alone. Return those requests."""
    how, reference = None if manifest.no_encode else manifest.preprocess, workload.reference
    samples = timed_samples(workload.request, reference, real, how)
    alone, together = (session.call("replies", samples=samples, how=x) for x in ("alone", "queued"))
    if not reference.reruns and (fault := mismatch(together, alone, workload.limit)):
        if manifest.settings["boundary"] == "raw":
            raise TargetError(f"its `load_pipeline` is wrong: {fault}")
        manifest.pipeline, manifest.no_pipeline = None, fault  # Its target kept whole batches.
        return []
    sums = []
    for number in range(reference.batches):
        prepared = unbatched(session.arrays(reference.inputs(number)), how, plan)
        replies = session.call("replies", samples=list(map(tuple, prepared)), how="prepared")
        sums.append(workload.sums(rebatched(replies, reference.outputs(number), how), number))
    error = workload.pooled(sums).error
    if not error <= workload.limit:
        described = describe_error(error, workload.limit, manifest.settings["precision"])
        raise TargetError(f"its `load_pipeline` is wrong where `load` is right: {described}")
    manifest.check["output_error"] = max(manifest.check["output_error"], error)
    return samples


def _streamed(
    workload: Inference, session: PackageSession, batches: Batches, streams: int, latency: float
) -> float:
    """Check the outputs of `load_streams`, and return its samples a second."""
    # Each stream meets several batches, while those beside it have others.
    numbers = [(n + n // streams) % BATCHES for n in range(BATCHES * streams)]
    given = [batches[number] for number in numbers]
    _, outputs = session.call("streamed", batches=given, count=len(given), keep=True)
    alone = [workload.error(session.predict(batch), number) for number, batch in enumerate(batches)]
    for number, found in zip(numbers, outputs, strict=True):
        if not workload.answers(tuple(map(torch.tensor, found.values())), number, alone[number]):
            raise TargetError("its `load_streams` gives a wrong output where `load` is right")
    for seconds, least in (_WARM_UP, _TIMED):
        count = max(round(1000 * seconds / latency), least * streams)
        count += -count % streams
        nanoseconds, _ = session.call("streamed", batches=batches, count=count, keep=False)
    return 1e9 * count * workload.samples_per_call / nanoseconds


def _milliseconds(session: PackageSession, name: str, batches: Batches) -> float:
    for seconds, least in (_WARM_UP, _TIMED):
        times = session.call("timed", name=name, batches=batches, seconds=seconds, least=least)
    return float(np.mean(times)) / 1e6
