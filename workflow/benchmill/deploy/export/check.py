"""Check a package from the raw samples to the answer, and time it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from benchmill.deploy.export.manifest import Figure, Manifest
from benchmill.deploy.export.session import PackageSession
from benchmill.models.reference import BATCHES
from benchmill.results.status import TargetError
from benchmill.tasks.inference.run import Inference

_CHECKED = ("output_error", "top1", "agreement", "cosine", "neighbor_recall")
# The seconds and the fewest calls, to warm up and then to time.
_WARM_UP, _TIMED = (0.3, 2), (1.0, 5)

Batches = Sequence[dict[str, Any]]
"""The arguments of `encode` for each batch of the reference."""


def check_package(
    manifest: Manifest, workload: Inference, session: PackageSession, raw: Batches
) -> None:
    """Put the package's errors and its speed in the manifest, or raise `TargetError`."""
    how, reference = manifest.preprocess or {}, workload.reference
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
    if length and how["min_length"] < length:
        error = _error_with_less_padding(
            workload, session, raw, ids[0], how["padding"]["direction"]
        )
        if error <= workload.limit:
            manifest.check["output_error"] = max(manifest.check["output_error"], error)
        else:
            how["min_length"] = length
    latency = _milliseconds(session, "predict", batches)
    manifest.figures["package_latency"] = Figure(value=latency, unit="ms")
    throughput = 1000 * workload.samples_per_call / latency
    if (streams := manifest.settings["streams"]) > 1:
        throughput = _streamed(workload, session, batches, streams, latency)
    manifest.figures["package_throughput"] = Figure(value=throughput, unit="samples/s")
    if raw:
        encoding = _milliseconds(session, "encode", [x | {"length": length} for x in raw])
        manifest.figures["package_encode_time"] = Figure(value=encoding, unit="ms")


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


def _error_with_less_padding(
    workload: Inference, session: PackageSession, raw: Batches, ids: str, side: str
) -> float:
    """Return the error of `predict(**encode(texts))`, with texts cut as the target's were."""
    sums = []
    for number, arguments in enumerate(raw):
        given = session.arrays(workload.reference.inputs(number))
        try:
            short = session.call("encode", **arguments)
            fits = short[ids].shape[1] < given[ids].shape[1]
            found = session.predict(given | short if fits else given)
        except TargetError:  # A graph may name an axis, and still work at one size only.
            return np.inf
        pairs = zip(found, workload.reference.outputs(number), strict=True)
        sums.append(workload.sums(tuple(_widened(x, y, side) for x, y in pairs), number))
    return workload.pooled(sums).error


def _widened(output: torch.Tensor, expected: torch.Tensor, side: str) -> torch.Tensor:
    """Give an output for each token the padding's places back, with the expected values."""
    sizes = list(zip(output.shape, expected.shape, strict=True))
    if any(own > full for own, full in sizes):
        return output
    whole = expected.clone()
    places = (slice(full - own, full) if side == "left" else slice(own) for own, full in sizes)
    whole[tuple(places)] = output
    return whole


def _milliseconds(session: PackageSession, name: str, batches: Batches) -> float:
    for seconds, least in (_WARM_UP, _TIMED):
        times = session.call("timed", name=name, batches=batches, seconds=seconds, least=least)
    return float(np.mean(times)) / 1e6
