"""The client against a server on loopback that knows its own timings."""

import asyncio
import gc
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any, cast
from urllib.parse import urlsplit

import numpy as np
import yaml

from benchmill.config import load_suite
from benchmill.machine.fingerprint import this_machine
from benchmill.planning.plan import Plan
from benchmill.results.status import TargetError
from benchmill.spec.jobs import MeasureJob
from benchmill.tasks.generation import replies, served
from benchmill.tasks.generation.load import Extent, Load, closed_loop
from benchmill.tasks.generation.served_driver import run_round

_DIALECTS = ("vllm", "sglang", "tensorrt-llm", "llama.cpp", "ollama", "transformers", "tools")
_TTFT, _TPOT = 0.2, 0.02


def accuracy() -> None:
    for dialect in _DIALECTS:
        with _server(dialect=dialect) as url, job_on(url, output_len=24) as job:
            load, truth = _load(job, url, users=4)
        ratios = (
            fmean(getattr(reply, time) for reply in load.replies)
            / 1e9
            / fmean(x[time] for x in truth)
            for time in ("ttft", "tpot")
        )
        print("{}: TTFT is {:.4f} of the truth, and TPOT {:.4f}".format(dialect, *ratios))
    with _server(fault="die", fault_from=8) as url, job_on(url, output_len=8, steps=4) as job:
        try:
            run_round(cast(Any, SimpleNamespace(job=job, number=0)))
        except TargetError as error:
            print(f"a server that dies: {error.status}: {error}")
        else:
            raise SystemExit("a server that died gave a result")


def ceiling() -> None:
    """Add streams of 50 tokens a second, until the client flags itself."""
    for users in (250, 500, 750, 1000, 2000, 4000):
        with _server() as url, job_on(url, output_len=100) as job:
            load, truth = _load(job, url, users)
        # Both processes read the same monotonic clock, and a reply's id says which it is.
        written = {each["id"]: each for each in truth}
        pairs = [(reply, written[reply.server_timings["id"]]) for reply in load.replies]
        added = [x.first / 1e6 - own["first"] * 1e3 for x, own in pairs]
        added += [x.last / 1e6 - own["last"] * 1e3 for x, own in pairs]
        rate = sum(x.tokens * w for x, w in zip(load.timed, load.weights, strict=True))
        print(
            f"{users} streams, {rate:,.0f} tokens/s: "
            f"a token is read {np.percentile(added, 99):.2f} "
            f"ms after it was written, at p99; client_lag {replies.lag_ms(load):.2f} ms",
            *replies.client_flags(load),
        )
        if replies.client_flags(load) or rate < 0.8 * users * 100 / (_TTFT + 99 * _TPOT):
            return


@contextmanager
def job_on(
    url: str, served_model: str = "tiny", reference: str = "", **keys: Any
) -> Iterator[MeasureJob]:
    """Yield a served target's job, once the server has been probed."""
    with tempfile.TemporaryDirectory(prefix="benchmill-") as folder:
        models = {"m": {"endpoint": url, "served_model": served_model}}
        if reference:
            models = {"m": models["m"] | {"reference": "r"}, "r": {"hf": reference}}
        sizes = {} if "trace" in keys else {"prompt_len": 128}
        config = {
            "results": folder,
            "models": models,
            "benchmarks": {"b": {"task": "generation", "model": "m", **sizes, **keys}},
        }
        (path := Path(folder, "served.yaml")).write_text(yaml.safe_dump(config))
        (job,) = Plan(load_suite(path, {}), this_machine(look_for_gpus=False)).selected
        job.scratch.mkdir(parents=True)
        served.prepare(job)
        yield job


@contextmanager
def _server(**habits: Any) -> Iterator[str]:
    given = json.dumps({"ttft": _TTFT, "tpot": _TPOT, "names_replies": True} | habits)
    command = [sys.executable, "-m", "tests.doubles.llm_server", given]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def _load(job: MeasureJob, url: str, users: int) -> tuple[Load, list[dict[str, float]]]:
    server = served.Server(job)
    lone_ns = round(1e9 * (_TTFT + _TPOT * server.settings.output_tokens))

    async def run() -> Load:
        async with server.client:
            return await closed_loop(server.ask, users, Extent(0, lone_ns, users))

    gc.freeze()  # As in a repeat's process, which never collects what it imported.
    _truth(url)  # That of the probes.
    return asyncio.run(run()), _truth(url)


def _truth(url: str) -> list[dict[str, float]]:
    connection = HTTPConnection(urlsplit(url).netloc)
    connection.request("GET", "/truth")
    return json.load(connection.getresponse())
