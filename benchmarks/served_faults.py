"""The check of a server's tokens, on llama.cpp's server: sound, and with each of four faults.

It takes what `real_server` does.
"""

import asyncio
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, cast

import aiohttp
from aiohttp import web

from benchmarks.real_server import MODEL, converted, llama_server
from benchmarks.served import job_on
from benchmill.results.status import Invalid
from benchmill.tasks.generation.served_check import ProbeTotals
from benchmill.tasks.generation.served_driver import run_round

_LOAD = {"prompt_len": 64, "output_len": 16, "concurrency": 2, "steps": 4, "warmup_steps": 0}


def report(runs: int = 20) -> None:
    with converted() as file:
        with llama_server(file) as url:
            check("sound", url, runs)
            with _swapping(url) as proxy:
                check("swapped streams", proxy)
                check("swapped streams, with no reference", proxy, reference="", steps=12)
        with llama_server(file, "--no-jinja", "--chat-template", "zephyr") as url:
            check("a wrong chat template", url)
        # Once 256 tokens are reached, it drops half of them and goes on.
        with llama_server(file, "--parallel", "1", "--ctx-size", "256", "--context-shift") as url:
            check("a cut context", url, prompt_len=250, steps=2)
        small = file.with_name("q4_0.gguf")
        quantize = ["llama-quantize", str(file), str(small), "q4_0", "1"]
        subprocess.run(quantize, check=True, capture_output=True)
        with llama_server(small) as url:
            check("4 bits, said to be 16", url, repeats=3)
            check("4 bits, said to be 4", url, precision="int4")


def check(what: str, url: str, runs: int = 1, **keys: Any) -> None:
    keys = {"reference": MODEL, "repeats": 1, **_LOAD, **keys}
    errors, caught, tokens = [], [], 0
    with job_on(f"{url}/v1", **keys) as job:
        for _ in range(runs):
            ProbeTotals().save(job.scratch)
            try:
                for number in range(keys["repeats"]):
                    turn = SimpleNamespace(job=job, number=number, threads=1)
                    found = run_round(cast(Any, turn))[""].findings
                errors.append(found.metrics.get("served_error", 0.0))
                tokens += found.evidence.get("probed_tokens", 0)
            except Invalid as error:
                caught.append(str(error))
    passed = f", with served_error up to {max(errors):.2g} in {tokens} tokens" if errors else ""
    print(f"{what}: {len(errors)} of {runs} pass{passed}", *caught, sep="\n  ", flush=True)


@contextmanager
def _swapping(url: str) -> Iterator[str]:
    """A proxy. While one request is in flight, the next gets the reply to that one's prompt."""
    in_flight: list[Any] = []

    async def forward(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        in_flight.append(own := body["messages"])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        sent = body | {"messages": in_flight[0]}
        async with aiohttp.request("POST", url + request.path, json=sent) as upstream:
            await response.prepare(request)
            async for data in upstream.content.iter_any():
                if b"[DONE]" in data:
                    in_flight.remove(own)
                await response.write(data)
        return response

    app, loop = web.Application(), asyncio.new_event_loop()
    app.router.add_post("/v1/chat/completions", forward)
    runner = web.AppRunner(app)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
