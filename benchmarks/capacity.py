"""Does a package keep its manifest's promises? It needs only the package's own requirements.

python -m benchmarks.capacity held PACKAGE       the advised rate, and 1.5 times that
python -m benchmarks.capacity threads PACKAGE    100,000 requests from 32 threads
"""

import json
import resource
import runpy
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import poisson


def held(package: str, seconds: float = 8, rounds: int = 3) -> None:
    """The package is from `tune --rate` on the other half of the sentences."""
    manifest, texts = json.loads(Path(package, "manifest.json").read_bytes()), _texts()
    rate, bound = manifest["tuning"]["sizing"]["replica_rate"], manifest["settings"]["max_latency"]
    with _pipeline(package) as pipeline:
        pipeline(texts)
        for factor in (1, 1.5):
            tails = [
                poisson.p99(pipeline.submit, texts, factor * rate, seconds, n)
                for n in range(rounds)
            ]
            found = ", ".join(f"{tail:.0f}" for tail in tails)
            print(f"at {factor * rate:.0f} a second, p99 is {found} ms; the bound is {bound:g}")
        rates = []
        for _ in range(2 * rounds):
            start = time.perf_counter()
            pipeline(texts)
            rates.append(len(texts) / (time.perf_counter() - start))
    said = manifest["figures"]["package_throughput"]["value"]
    print(f"a list goes at {statistics.median(rates):.0f} a second; the manifest says {said:.0f}")


def threads(package: str, requests: int = 100_000, clients: int = 32, parts: int = 5) -> None:
    """A reply is right if no other text's answer, when run alone, is nearer than its own."""
    texts = _texts()
    with _pipeline(package) as pipeline, ThreadPoolExecutor(clients) as pool:

        def answer(number: int) -> np.ndarray:
            return next(iter(pipeline.submit(texts[number]).result().values()))

        alone = np.array([answer(number) for number in range(len(texts))])

        def is_own(number: int) -> bool:
            reply = answer(number)
            nearest = (alone @ reply - halves).argmax()
            return bool((alone[nearest] == alone[number]).all())

        def client(seed: int) -> list[bool]:
            count = requests // clients // parts
            return list(map(is_own, np.random.default_rng(seed).integers(len(texts), size=count)))

        halves = (alone**2).sum(1) / 2
        for part in range(parts):
            seeds = range(part * clients, (part + 1) * clients)
            own = np.concatenate(list(pool.map(client, seeds)))
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
            print(f"{own.sum()} of {len(own)} replies match; {resident / 2**20:.1f} MiB resident")


def _texts() -> list[str]:
    return poisson.sentences("unseen")


def _pipeline(package: str) -> Any:
    return runpy.run_path(f"{package}/predict.py")["load_pipeline"]()


if __name__ == "__main__":
    (held if sys.argv[1] == "held" else threads)(sys.argv[2])
