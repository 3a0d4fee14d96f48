"""The client against llama.cpp's server, in turns with GuideLLM, all on loopback.

It takes llama.cpp's programs and `guidellm` on PATH, and the package gguf.
"""

import asyncio
import json
import os
import random
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.generation import ratio_text
from benchmarks.served import job_on
from benchmill.tasks.generation import served
from benchmill.tasks.generation.served_driver import run_round
from benchmill.tasks.generation.stream import Reply

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT_LEN, _OUTPUT_LEN, _REQUESTS = 256, 32, 10
_TEMPLATE_TOKENS = 30
# With no cache, each prompt is read whole.
_NO_CACHE = ("--no-cache-prompt", "--cache-ram", "0")
_TIME_SCALE, _LENGTH_SCALE = 0.5, 0.1


def report(rounds: int = 4) -> None:
    ours, own, theirs = [], [], []
    sizes = f"prompt_tokens={_PROMPT_LEN - _TEMPLATE_TOKENS},output_tokens={_OUTPUT_LEN}"
    with converted() as file, llama_server(file, "--parallel", "1", *_NO_CACHE) as url:
        for seed in range(rounds):
            replies = _ask(url)
            ours.append([fmean(getattr(x, key) for x in replies) / 1e6 for key in ("ttft", "tpot")])
            times = [x.server_timings for x in replies]
            steps = (x["predicted_ms"] / (x["predicted_n"] - 1) for x in times)
            own.append([fmean(x["prompt_ms"] for x in times), fmean(steps)])
            theirs.append(
                _guidellm(url, file.parent, seed, "synchronous", f"synthetic_text,{sizes}")
            )
    for column, metric in enumerate(("TTFT", "TPOT")):
        mine, server, peer = (np.array(each)[:, column] for each in (ours, own, theirs))
        print(
            f"{metric}: {mine.mean():.2f} ms, {ratio_text(mine, server)} times the server's "
            f"{server.mean():.2f}, {ratio_text(mine, peer)} times GuideLLM's {peer.mean():.2f}"
        )


def replay(rounds: int = 3) -> None:
    """Both replay one trace, some of whose requests overlap. GuideLLM is given it scaled."""
    chance, now, rows = random.Random(0), 0.0, []
    for _ in range(_REQUESTS):
        rows.append((round(now), 10 * chance.randint(64, 128), 10 * chance.randint(6, 16)))
        now += chance.expovariate(1 / 3000)
    names, ours, theirs = ("timestamp", "input_length", "output_length"), [], []
    with converted() as file, llama_server(file, "--parallel", "2", *_NO_CACHE) as url:
        scaled = [
            (
                ms * _TIME_SCALE / 1e3,
                round(a * _LENGTH_SCALE) - _TEMPLATE_TOKENS,
                round(b * _LENGTH_SCALE),
            )
            for ms, a, b in rows
        ]
        for name, each in (("trace.jsonl", rows), ("scaled.jsonl", scaled)):
            lines = (json.dumps(dict(zip(names, row, strict=True))) for row in each)
            file.with_name(name).write_text("\n".join(lines))
        keys: dict[str, Any] = {"time_scale": _TIME_SCALE, "length_scale": _LENGTH_SCALE}
        data = "trace_synthetic,source.kind=json_file,source.path=scaled.jsonl"
        with job_on(f"{url}/v1", trace=str(file.with_name("trace.jsonl")), **keys) as job:
            for seed in range(rounds):
                (case,) = run_round(cast(Any, SimpleNamespace(job=job, number=seed))).values()
                ours.append([case.series[name].mean / 1e6 for name in ("ttft", "tpot")])
                theirs.append(_guidellm(url, file.parent, seed, "replay", data))
    for column, metric in enumerate(("TTFT", "TPOT")):
        mine, peer = (np.array(each)[:, column] for each in (ours, theirs))
        print(f"{metric}: {mine.mean():.1f} ms, {ratio_text(mine, peer)} times GuideLLM's")


def _source() -> Path:
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))


@contextmanager
def converted() -> Iterator[Path]:
    """Yield the model's GGUF in 16 bits, in a folder of its own."""
    from benchmarks.gguf_file import write_gguf

    with tempfile.TemporaryDirectory(prefix="benchmill-") as folder:
        write_gguf(_source(), file := Path(folder, "f16.gguf"))
        yield file


@contextmanager
def llama_server(file: Path, *flags: str) -> Iterator[str]:
    """Its one thread leaves the client a core."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = f"llama-server --offline --no-ui --host 127.0.0.1 --port {port} --alias tiny"
    command += " --threads 1 --log-disable"
    with subprocess.Popen([*command.split(), *flags, "--model", file]) as process:
        try:
            while not _is_up(port):
                if process.poll() is not None:
                    raise SystemExit("llama-server did not start")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def _is_up(port: int) -> bool:
    with suppress(OSError):
        (connection := HTTPConnection("127.0.0.1", port)).request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _ask(url: str) -> list[Reply]:
    async def run(server: served.Server) -> list[Reply]:
        async with server.client:
            return [await server.ask() for _ in range(_REQUESTS)]

    with job_on(f"{url}/v1", prompt_len=_PROMPT_LEN, output_len=_OUTPUT_LEN) as job:
        return asyncio.run(run(served.Server(job)))


def _guidellm(url: str, folder: Path, seed: int, profile: str, data: str) -> list[float]:
    """Its prompt's length leaves out the chat template, and our TPOT is its ITL."""
    options = {
        "backend": f"openai_http,target={url},model=tiny",
        "profile": profile,
        "tokenizer": f"hf_auto,model={_source()}",
        "data": data,
        "seed": f"static,value={seed}",
        "output": f"json,path={folder / 'peer.json'}",
    }
    options |= {} if profile == "replay" else {"constraint": f"max_requests,count={_REQUESTS}"}
    flags = [f"--{name}=kind={value}" for name, value in options.items()]
    # Its usual ten workers would take the server's core.
    variables = os.environ | {"GUIDELLM__MAX_WORKER_PROCESSES": "1"}
    command = ["guidellm", "run", "--disable-console", *flags]
    subprocess.run(command, cwd=folder, env=variables, check=True, capture_output=True)
    # Its own mean of ITL is weighted by tokens, and ours is over requests.
    (run,) = json.loads((folder / "peer.json").read_bytes())["benchmarks"]
    if len(requests := run["requests"]["successful"]) != _REQUESTS:
        raise SystemExit(f"GuideLLM completed {len(requests)} of {_REQUESTS} requests")
    names = ("time_to_first_token_ms", "inter_token_latency_ms")
    return [fmean(request[name] for request in requests) for name in names]
