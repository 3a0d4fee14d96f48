"""Run the model in this folder with the settings that were measured. See manifest.json.

from predict import encode, load
predict = load()
outputs = predict(*arrays, **arrays_by_name)    # a dict of NumPy arrays
outputs = predict(**encode(texts_or_images))
for outputs in load_streams()(batches): ...     # several calls in flight, as measured

python predict.py inputs.npz outputs.npz
"""

import json
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from benchmill.data.encoding import image_input, token_inputs

FOLDER = Path(__file__).resolve().parent
Arrays = dict[str, np.ndarray]
_TOKENIZING = threading.Lock()


def load() -> Callable[..., Arrays]:
    """Load the model. Call the result from one thread at a time."""
    return _load(_manifest())


def load_streams() -> Callable[[Iterable[Arrays]], Iterator[Arrays]]:
    """Load the model once for each of the measured `streams`, each on a thread of its own.

    The result takes batches, each a dict of arrays by name, and yields their outputs in order.
    """
    threads = [ThreadPoolExecutor(1) for _ in range(_manifest()["settings"]["streams"])]
    streams = [(thread, thread.submit(_load_stream).result()) for thread in threads]

    def predict_all(batches: Iterable[Arrays]) -> Iterator[Arrays]:
        queued: deque[Future[Arrays]] = deque()
        for batch, (thread, predict) in zip(batches, cycle(streams), strict=False):
            queued.append(thread.submit(predict, **batch))
            if len(queued) > 2 * len(streams):  # Each stream has its next batch waiting.
                yield queued.popleft().result()
        while queued:
            yield queued.popleft().result()

    return predict_all


def _load_stream() -> Callable[..., Arrays]:
    manifest = _manifest()
    settings = manifest["settings"]
    if manifest["device"]["kind"] == "cuda":
        import torch

        torch.cuda.set_stream(torch.cuda.Stream())
    share = max(settings["threads"] // settings["streams"], 1)
    predict = _load(manifest | {"settings": settings | {"threads": share}})
    # The first calls compile and capture, which other threads' calls would break.
    for _ in range(4 if settings["cuda_graph"] or settings["compile"] else 0):
        predict(*(np.zeros(item["measured_shape"], item["dtype"]) for item in manifest["inputs"]))
    return predict


def _load(manifest: dict[str, Any]) -> Callable[..., Arrays]:
    inputs, outputs = manifest["inputs"], manifest["outputs"]
    opened = cache(partial(open_runtime, FOLDER / manifest["artifact"], manifest))
    # Such a runtime is fastest on the measured shapes, and gets a second session for any other.
    specialised = manifest["settings"]["specialised"]
    measured = [tuple(item["measured_shape"]) for item in inputs]
    opened(specialised)

    def predict(*by_position: Any, **by_name: Any) -> Arrays:
        feed = _checked(inputs, by_position, by_name)
        run = opened(specialised and [array.shape for array in feed.values()] == measured)
        results = zip(outputs, run(feed), strict=True)
        return {item["name"]: np.asarray(array, item["dtype"]) for item, array in results}

    return predict


def encode(
    texts: Sequence[Any] = (),
    pairs: Sequence[str] | None = None,
    length: int | None = None,
    images: Sequence[Any] = (),
) -> Arrays:
    """Make the model's inputs from a list of texts, or of images, as the measured target did.

    An image is a file, a Pillow image or an array of bytes. Texts are cut and padded to `length`,
    or padded as little as the model allows. A model of both kinds takes texts and `images`.
    """
    manifest = _manifest()
    how, inputs = manifest["preprocess"] or {}, {x["name"]: x for x in manifest["inputs"]}
    if "constants" not in how:
        raise ValueError(f"this package takes arrays only: {manifest['no_encode']}")
    if isinstance(texts, str | os.PathLike) or not (len(texts) or len(images)):
        raise ValueError("encode takes a list with at least one sample")
    made: Arrays = {}
    if "tokenizer" in how:
        made = _tokenized(list(zip(texts, pairs, strict=True)) if pairs else texts, length, how)
    elif len(texts):
        images = texts
    if name := how.get("image_input"):
        pixels = np.stack([image_input(x, inputs[name]["measured_shape"][1:], how) for x in images])
        # A model of bytes scales and normalises them by itself.
        made[name] = (pixels * 255).round() if inputs[name]["dtype"] == "uint8" else pixels
    sizes = {a: n for x in made for a, n in zip(inputs[x]["shape"], made[x].shape, strict=True)}
    for name, value in how["constants"].items():
        axes = zip(inputs[name]["shape"], inputs[name]["measured_shape"], strict=True)
        shape = [sizes.get(axis, n) if isinstance(axis, str) else n for axis, n in axes]
        made[name] = np.full(shape, value)
    return {name: np.asarray(made[name], x["dtype"]) for name, x in inputs.items() if name in made}


def _tokenized(texts: Sequence[Any], length: int | None, how: dict[str, Any]) -> Arrays:
    most = min(length or how["max_length"], how["max_length"])
    if how["pairs"] and any(isinstance(text, str) for text in texts):
        raise ValueError("this model is a cross-encoder, and takes pairs of texts")
    prompt = how["prompt"]
    texts = [prompt + x if isinstance(x, str) else (prompt + x[0], *x[1:]) for x in texts]
    with _TOKENIZING:
        tokenizer = _tokenizer()
        tokenizer.enable_truncation(most, direction=how["truncation_side"])
        rows = tokenizer.encode_batch(list(texts))
    ids = [row.ids for row in rows]
    types = [row.type_ids if how["token_types"] else [0] * len(row) for row in rows]
    return token_inputs(ids, types, max(length or how["min_length"], *map(len, ids)), how)


@cache
def _tokenizer() -> Any:
    from tokenizers import Tokenizer

    how = _manifest()["preprocess"]
    tokenizer = Tokenizer.from_file(str(FOLDER / how["tokenizer"]))
    tokenizer.encode_special_tokens = how["split_special_tokens"]
    tokenizer.no_padding()
    return tokenizer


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
