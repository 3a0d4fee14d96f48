"""Real sentences, and a client that sends them at random times. It imports nothing of benchmill."""

import csv
import math
import random
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import accumulate, count, cycle, takewhile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal


def topics_by_sentence() -> dict[str, str]:
    """Return the sentences of Python's documentation, each with the topic that it is from."""
    return {
        sentence: topic
        for topic, text in topics.items()
        for sentence in re.split(r"(?<=[.?])\s+", " ".join(text.split()))
        if re.fullmatch(r"[A-Z][^*=|>]{20,300}\.", sentence)
    }


def sentences(half: Literal["seen", "unseen"]) -> list[str]:
    """One half is for tuning and calibration, and the other for judging."""
    found = sorted(topics_by_sentence())
    random.Random(0).shuffle(found)
    return found[half == "unseen" :: 2]


def write_seen(path: Path) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([text] for text in ["text", *sentences("seen")])
    return path


def p99(
    submit: Callable[[Any], Future[Any]],
    requests: Sequence[Any],
    rate: float,
    seconds: float,
    seed: int = 0,
) -> float:
    """Return the ms from when a request was due until its reply. A refused one never ends."""
    generator = random.Random(seed)
    arrivals = accumulate(generator.expovariate(rate) for _ in count())
    due = list(takewhile(lambda arrival: arrival < seconds, arrivals))
    latencies, futures, start = [math.inf] * len(due), [], time.perf_counter()

    def note(number: int, future: Future[Any]) -> None:
        if future.exception() is None:
            latencies[number] = time.perf_counter() - start - due[number]

    for number, request in zip(range(len(due)), cycle(requests), strict=False):
        if (early := start + due[number] - time.perf_counter()) > 0:
            time.sleep(early)
        try:
            futures.append(submit(request))
        except Exception:
            continue
        futures[-1].add_done_callback(partial(note, number))
    wait(futures)
    time.sleep(0.05)  # A future's callbacks run after its waiters are woken.
    return 1000 * sorted(latencies)[math.ceil(0.99 * len(latencies)) - 1]
