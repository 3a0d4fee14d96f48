"""Answer raw samples in batches of like length, on several streams.

A package's predict.py holds a copy of this source, and `boundary: raw` times it.
"""

import atexit
import math
import os
import queue
import threading
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np

from benchmill.data.encoder import Arrays, Encoder, Prepared
from benchmill.runtimes.loading import Loader, at_length, enter_stream, open_model

MAX_QUEUE = 1024
# So many texts of a list are sorted together, and a stream tokenizes so many at a time.
_WINDOW, _CHUNK = 2048, 256
# A batch is chosen among the oldest requests: so many, or two batches if that is more.
_CHOICE = 96
# The fixed cost of a call, in tokens. It decides how much padding a larger batch is worth.
_CALL_TOKENS = {"cpu": 24, "cuda": 2048}
# oneDNN builds and keeps kernels for each new total of tokens: 7 ms and 3 MiB for MiniLM. So a
# total is a multiple of this, and takes only so many values between two powers of two. A
# runtime whose settings have `any_length` builds none.
_TOKEN_STEP = 16


class _Arrival(NamedTuple):
    due: float
    """When it stops waiting for others to fill its batch."""
    sample: Any
    reply: Future[Arrays]


class _Ready(NamedTuple):
    order: tuple[float, int]
    """The first that is due comes first, and the longest among those that came together."""
    length: int
    sample: Prepared
    reply: Future[Arrays]


class Pipeline:
    """Call it with a list of samples, or `submit` one. Any number of threads may do either.

    The streams also prepare the samples, so all work stays within the manifest's `threads`.
    """

    def __init__(
        self, manifest: dict[str, Any], load: Loader, encoder: Encoder, max_queue: int = MAX_QUEUE
    ) -> None:
        # Or the tokenizer would start a thread on every core.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        self._manifest: dict[str, Any] = manifest | {"shared": {}}
        self._load, self._encoder = load, encoder
        self._plan = plan = manifest["pipeline"]
        self._size, self._max_queue = plan["batch_size"], max_queue
        self._call_tokens = _CALL_TOKENS[manifest["device"]["kind"]]
        # Images are large, so only a batch of them is prepared ahead.
        light = encoder.takes_text and not encoder.blank().arrays
        self._ahead: int = _WINDOW if light else self._size
        self._chunk: int = _CHUNK if light else self._size
        self._least = _CHUNK // 8 if light else 1  # For fewer, a helper is not worth waking.
        # A runtime prepares its kernels for each batch size, so images and arrays take only these.
        powers = {min(2**n, self._size) for n in range(self._size.bit_length() + 1)}
        self._counts = set() if encoder.takes_text or plan["full_batches"] else powers
        self._changed, self._process = threading.Condition(), os.getpid()
        self._arrived, self._ready = deque[_Arrival](), list[_Ready]()
        self._unanswered, self._closed = 0, False
        self._streams: list[threading.Thread] = []
        atexit.register(self._abandon)
        try:
            for _ in range(plan["streams"]):  # In turn, since other calls would break a capture.
                opened = Future[None]()
                self._streams.append(
                    threading.Thread(None, self._serve, None, [opened], daemon=True)
                )
                self._streams[-1].start()
                opened.result()
        except BaseException:
            self.close()
            raise

    def __call__(self, samples: Iterable[Any]) -> Arrays:
        """Return each output with a row for each sample, in order.

        Rows of unequal size, as for each token, are filled up with zeros at the end.
        """
        replies, outputs = list(self.replies(samples)), self._manifest["outputs"]
        return {
            item["name"]: _stacked([x[item["name"]] for x in replies], item) for item in outputs
        }

    def replies(self, samples: Iterable[Any]) -> Iterator[Arrays]:
        """Yield each sample's outputs in order. It reads at most two windows ahead."""
        if isinstance(samples, str | bytes | os.PathLike | Mapping):
            raise ValueError("the pipeline takes a list of samples; `submit` takes one")
        source, waiting, number = iter(samples), deque[Future[Arrays]](), 0
        try:
            while True:
                while len(waiting) <= _WINDOW and (window := list(islice(source, _WINDOW))):
                    waiting.extend(self._enqueue(window, 0.0))
                if not waiting:
                    return
                try:
                    reply = waiting.popleft().result()
                except ValueError as error:
                    raise ValueError(f"sample {number}: {error}") from error
                number += 1
                yield reply
        finally:
            for future in waiting:
                future.cancel()

    def submit(self, sample: Any) -> Future[Arrays]:
        """Queue one sample, or raise `queue.Full`. The future has its outputs, or its own error."""
        with self._changed:
            if self._unanswered >= self._max_queue:
                raise queue.Full(f"{self._unanswered} requests are waiting already")
            return self._enqueue([sample], self._plan["max_delay"] / 1000)[0]

    def close(self) -> None:
        """Answer what is queued, and end the streams."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for stream in self._streams:
            stream.join()
        atexit.unregister(self._abandon)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _abandon(self) -> None:
        """Drop the queue as Python exits. A stream still inside its runtime would abort it."""
        if os.getpid() != self._process:
            return
        with self._changed:
            arrived, ready = list(self._arrived), self._ready.copy()
            self._arrived.clear()
            self._ready.clear()
        for arrival in arrived:
            arrival.reply.cancel()
        for request in ready:
            request.reply.set_exception(RuntimeError("Python is exiting"))
        self.close()

    def _enqueue(self, samples: Sequence[Any], delay: float) -> list[Future[Arrays]]:
        if os.getpid() != self._process:
            raise RuntimeError("a fork has none of the pipeline's threads; load it after the fork")
        due = time.monotonic() + delay
        arrivals = [_Arrival(due, sample, Future()) for sample in samples]
        with self._changed:
            if self._closed:
                raise RuntimeError("the pipeline is closed")
            self._arrived += arrivals
            self._unanswered += len(arrivals)
            self._changed.notify(len(arrivals))
        return [arrival.reply for arrival in arrivals]

    def _serve(self, opened: Future[None]) -> None:
        try:
            manifest = enter_stream(self._manifest, self._plan["streams"])
            predict = self._open(manifest)
        except BaseException as error:
            opened.set_exception(error)
            return
        opened.set_result(None)
        threads = manifest["settings"]["threads"]
        with ThreadPoolExecutor(threads) as helpers:
            while any(work := self._next()):
                arrivals, batch = work
                if batch:
                    self._answer(batch, predict)
                    continue
                step = max(math.ceil(len(arrivals) / threads), self._least)
                first, *rest = (arrivals[n : n + step] for n in range(0, len(arrivals), step))
                others = [self._prepare_beside(helpers, part) for part in rest]
                ready = [*self._prepare(first), *(x for result in others for x in result())]
                with self._changed:
                    self._ready += ready
                    self._ready.sort(key=attrgetter("order"))
                    self._changed.notify((len(self._ready) - 1) // self._size)

    def _open(self, manifest: dict[str, Any]) -> Callable[[Arrays], Arrays]:
        """Open this stream's sessions, and make the first calls, which compile and allocate."""
        plan, settings, blank = self._plan, manifest["settings"], self._encoder.blank()
        views = [at_length(manifest, length) for length in plan["buckets"]]
        if (
            not self._encoder.takes_text
            and manifest["inputs"][0]["measured_shape"][0] == self._size
        ):
            views = [manifest]
        views = views if settings["specialised"] or len(views) > 1 else []
        partial_batches = self._size > 1 and not plan["full_batches"]
        predict = open_model(manifest, self._load, views, general=partial_batches)
        slow_start = settings["cuda_graph"] or settings["compile"]
        # Zeros may be no valid input of a model that takes arrays.
        for _ in range(4 if slow_start else int(not self._encoder.takes_arrays)):
            for length in plan["buckets"] or [len(blank.ids)]:
                for count in self._counts or {1, self._size}:
                    self._run([blank] * count, length, predict)
        return predict

    def _next(self) -> tuple[list[_Arrival], list[_Ready]]:
        """Wait for samples to prepare, or for a batch to run. Neither means that it is closed."""
        arrived, ready = self._arrived, self._ready
        with self._changed:
            while True:
                if arrived and len(ready) < self._ahead:
                    count = min(len(arrived), self._chunk)
                    return [arrived.popleft() for _ in range(count)], []
                left = ready[0].order[0] - time.monotonic() if ready else math.inf
                if left <= 0 or len(ready) >= self._size or self._closed:
                    batch = self._take_batch() if ready else []
                    self._changed.notify(bool(arrived or ready))
                    return [], batch
                self._changed.wait(left if ready else None)

    def _take_batch(self) -> list[_Ready]:
        """Take the first request, and those that give the call most real tokens for its cost."""
        ready = self._ready
        if self._size == 1 or len(ready) == 1:
            return [ready.pop(0)]
        own, shapes = ready[0].length, ready[0].sample.shapes
        places: Iterable[int] = range(min(len(ready), max(_CHOICE, 2 * self._size)))
        if shapes:
            places = (n for n in places if ready[n].sample.shapes == shapes)
        nearest = sorted(places, key=lambda n: abs(ready[n].length - own))[: self._size]
        count, best, tokens, longest = 0, 0.0, 0, 0
        for taken, place in enumerate(nearest, 1):
            tokens, longest = tokens + ready[place].length, max(longest, ready[place].length)
            if self._counts and taken not in self._counts:
                continue
            rows = self._size if self._plan["full_batches"] else taken
            if (gain := tokens / (self._call_tokens + rows * self._padded(rows, longest))) >= best:
                count, best = taken, gain
        return [ready.pop(place) for place in sorted(nearest[:count], reverse=True)]

    def _padded(self, rows: int, length: int) -> int:
        """Return the length of a batch whose longest text has so many tokens."""
        if buckets := self._plan["buckets"]:
            return buckets[n] if (n := bisect_left(buckets, length)) < len(buckets) else length
        if self._size == 1 or self._manifest["settings"].get("any_length"):
            return length
        step = max(_TOKEN_STEP, 2 ** (rows * length).bit_length() // (2 * _TOKEN_STEP))
        multiple = step // math.gcd(rows, step)
        return max(min(length + -length % multiple, self._encoder.max_length), length)

    def _prepare(self, arrivals: Sequence[_Arrival]) -> list[_Ready]:
        wanted = [x for x in arrivals if x.reply.set_running_or_notify_cancel()]
        self._release(len(arrivals) - len(wanted))
        found = self._each(wanted, self._encoder.prepare)
        return [_Ready((x.due, -len(y.ids)), len(y.ids), y, x.reply) for x, y in found]

    def _prepare_beside(
        self, helpers: ThreadPoolExecutor, arrivals: Sequence[_Arrival]
    ) -> Callable[[], list[_Ready]]:
        try:
            return helpers.submit(self._prepare, arrivals).result
        except RuntimeError:  # No pool takes work once the main thread has ended.
            return partial(self._prepare, arrivals)

    def _answer(self, batch: Sequence[_Ready], predict: Callable[[Arrays], Arrays]) -> None:
        def run(samples: list[Prepared]) -> list[Arrays]:
            return self._run(samples, max(len(x.ids) for x in samples), predict)

        answered = self._each(batch, run)
        self._release(len(answered))
        for request, reply in answered:
            request.reply.set_result(reply)

    def _run(
        self, samples: list[Prepared], length: int, predict: Callable[[Arrays], Arrays]
    ) -> list[Arrays]:
        spare = self._size - len(samples) if self._plan["full_batches"] else 0
        rows = samples + samples[-1:] * spare
        outputs = predict(self._encoder.collate(rows, self._padded(len(rows), length)))
        return self._encoder.replies(outputs, samples, self._plan["per_token"]["outputs"])

    def _each(
        self, requests: Sequence[Any], work: Callable[[list[Any]], list[Any]]
    ) -> list[tuple[Any, Any]]:
        """Return the requests with their results. After an error, each is tried alone."""
        try:
            results = work([x.sample for x in requests]) if requests else []
            return list(zip(requests, results, strict=True))
        except BaseException as error:  # A panic in the tokenizer is no Exception.
            if len(requests) == 1:
                self._release(1)
                requests[0].reply.set_exception(error)
                return []
        return [pair for request in requests for pair in self._each([request], work)]

    def _release(self, count: int) -> None:
        if count:
            with self._changed:
                self._unanswered -= count


def _stacked(rows: Sequence[np.ndarray], item: Mapping[str, Any]) -> np.ndarray:
    if len(shapes := {row.shape for row in rows}) == 1:
        return np.array(rows)
    shape = np.max(list(shapes), 0) if rows else item["measured_shape"][1:]
    stacked = np.zeros((len(rows), *shape), item["dtype"])
    for into, row in zip(stacked, rows, strict=True):
        into[tuple(map(slice, row.shape))] = row
    return stacked
