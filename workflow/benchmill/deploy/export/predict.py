"""Run the model in this folder with the settings that were measured. See manifest.json.

from predict import encode, load, load_pipeline
pipeline = load_pipeline()
outputs = pipeline(texts_images_or_arrays)      # a dict of NumPy arrays, a row for each sample
outputs = pipeline.submit(one).result()         # from any thread

predict = load()
outputs = predict(*arrays, **arrays_by_name)
outputs = predict(**encode(texts_or_images))
for outputs in load_streams()(batches): ...     # several calls in flight

python predict.py inputs.npz outputs.npz
"""

import json
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from benchmill.data.encoder import Arrays, Encoder
from benchmill.runtimes.loading import enter_stream, open_model
from benchmill.runtimes.pipeline import MAX_QUEUE, Pipeline

FOLDER = Path(__file__).resolve().parent


def load_pipeline(max_queue: int = MAX_QUEUE) -> Pipeline:
    """Load the model behind its preprocessing, batching and streams.

    `submit` raises `queue.Full` while `max_queue` requests have no answer.
    """
    manifest = _manifest()
    if not manifest["pipeline"]:
        raise ValueError(f"this package has no pipeline, so use `load`: {manifest['no_pipeline']}")
    return Pipeline(manifest, _loader(), _encoder(None), max_queue)


def load() -> Callable[..., Arrays]:
    """Load the model. Call the result from one thread at a time."""
    return _load(_manifest() | {"shared": {}})


def load_streams() -> Callable[[Iterable[Arrays]], Iterator[Arrays]]:
    """Load the model with the measured number of `streams`, each on a thread of its own.

    The result takes batches, each a dict of arrays by name, and yields their outputs in order.
    """
    manifest: dict[str, Any] = _manifest() | {"shared": {}}
    threads = [ThreadPoolExecutor(1) for _ in range(manifest["settings"]["streams"])]
    streams = [(thread, thread.submit(_load_stream, manifest).result()) for thread in threads]

    def predict_all(batches: Iterable[Arrays]) -> Iterator[Arrays]:
        queued: deque[Future[Arrays]] = deque()
        for batch, (thread, predict) in zip(batches, cycle(streams), strict=False):
            queued.append(thread.submit(predict, **batch))
            if len(queued) > 2 * len(streams):  # Each stream has its next batch waiting.
                yield queued.popleft().result()
        while queued:
            yield queued.popleft().result()

    return predict_all


def _load_stream(manifest: dict[str, Any]) -> Callable[..., Arrays]:
    settings = manifest["settings"]
    predict = _load(enter_stream(manifest, settings["streams"]))
    # The first calls compile and capture, which other threads' calls would break.
    for _ in range(4 if settings["cuda_graph"] or settings["compile"] else 0):
        predict(*(np.zeros(item["measured_shape"], item["dtype"]) for item in manifest["inputs"]))
    return predict


def _load(manifest: dict[str, Any]) -> Callable[..., Arrays]:
    run = open_model(manifest, _loader(), [manifest] if manifest["settings"]["specialised"] else [])

    def predict(*by_position: Any, **by_name: Any) -> Arrays:
        return run(_checked(manifest["inputs"], by_position, by_name))

    return predict


def _loader() -> Callable[..., Any]:
    return partial(open_runtime, FOLDER / _manifest()["artifact"])


def encode(
    texts: Sequence[Any] = (),
    pairs: Sequence[str] | None = None,
    length: int | None = None,
    images: Sequence[Any] = (),
) -> Arrays:
    """Make the model's inputs from a list of texts, or of images, as the measured target did.

    An image is a file, its bytes, a Pillow image or a `uint8` array. Texts are cut and padded to
    `length`, or padded as little as the model allows. A model of both kinds takes texts and
    `images`.
    """
    manifest = _manifest()
    if manifest["no_encode"]:
        raise ValueError(f"this package takes arrays only: {manifest['no_encode']}")
    if isinstance(texts, str | os.PathLike) or not (len(texts) or len(images)):
        raise ValueError("encode takes a list with at least one sample")
    samples = list(zip(texts, pairs, strict=True)) if pairs else list(texts)
    if len(images):
        samples = list(zip(samples, images, strict=True)) if samples else list(images)
    how = manifest["preprocess"]
    encoder = _encoder(length if length and length < how.get("max_length", 0) else None)
    prepared = encoder.prepare(samples)
    longest = max(len(sample.ids) for sample in prepared)
    return encoder.collate(prepared, max(length or how.get("min_length", 0), longest))


@lru_cache(4)
def _encoder(max_length: int | None) -> Encoder:
    how = _manifest()["preprocess"]
    how = how | {"max_length": max_length} if max_length else how
    return Encoder(_manifest()["inputs"], how, FOLDER)


@cache
def _manifest() -> dict[str, Any]:
    return json.loads((FOLDER / "manifest.json").read_bytes())


def _checked(inputs: list[dict[str, Any]], by_position: tuple[Any, ...], by_name: Arrays) -> Arrays:
    names = [item["name"] for item in inputs]
    given = dict(zip(names, by_position, strict=False)) | by_name
    if len(by_position) + len(by_name) != len(names) or given.keys() != set(names):
        raise ValueError(
            f"the model takes the inputs {names}, but got {len(by_position)} by position and "
            f"{list(by_name)} by name"
        )
    feed, sizes = {}, dict[str, int]()
    for item in inputs:
        name, array, shape = item["name"], np.asarray(given[item["name"]]), item["shape"]
        axes = zip(shape, array.shape, strict=False)
        wanted = [sizes.setdefault(axis, n) if isinstance(axis, str) else axis for axis, n in axes]
        if array.ndim != len(shape) or wanted != list(array.shape):
            known = "".join(f", with {axis}={sizes[axis]}" for axis in shape if axis in sizes)
            raise ValueError(f"{name} has the shape {list(array.shape)}, not {shape}{known}")
        if not np.can_cast(array.dtype, item["dtype"], "same_kind"):
            raise ValueError(f"{name} has the type {array.dtype}, not {item['dtype']}")
        feed[name] = np.asarray(array, item["dtype"], order="C")
    return feed


def open_runtime(artifact: Path, manifest: dict[str, Any], specialised: bool) -> Callable[..., Any]:
    raise NotImplementedError("`benchmill export` puts a runtime's loader in place of this")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        results: dict[str, Any] = load()(**np.load(sys.argv[1]))
        np.savez(sys.argv[2], **results)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
