"""The client against llama.cpp's server, in turns with GuideLLM, all on loopback.

It takes `llama-server` and `guidellm` on PATH, and the package gguf.
"""

import asyncio
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from statistics import fmean

import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.generation import ratio_text
from benchmarks.served import job_on
from benchmill.tasks.generation import served
from benchmill.tasks.generation.stream import Reply

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT_LEN, _OUTPUT_LEN, _REQUESTS = 256, 32, 10
_TEMPLATE_TOKENS = 30


def report(rounds: int = 4) -> None:
    source = Path(snapshot_download(_MODEL, allow_patterns=["*.json", "model.safetensors"]))
    ours, own, theirs = [], [], []
    with tempfile.TemporaryDirectory(prefix="benchmill-") as name, _server(source, name) as url:
        for seed in range(rounds):
            replies = _ask(url)
            ours.append([fmean(getattr(x, key) for x in replies) / 1e6 for key in ("ttft", "tpot")])
            times = [x.server_timings for x in replies]
            steps = (x["predicted_ms"] / (x["predicted_n"] - 1) for x in times)
            own.append([fmean(x["prompt_ms"] for x in times), fmean(steps)])
            theirs.append(_guidellm(url, source, Path(name), seed))
    for column, metric in enumerate(("TTFT", "TPOT")):
        mine, server, peer = (np.array(each)[:, column] for each in (ours, own, theirs))
        print(
            f"{metric}: {mine.mean():.2f} ms, {ratio_text(mine, server)} times the server's "
            f"{server.mean():.2f}, {ratio_text(mine, peer)} times GuideLLM's {peer.mean():.2f}"
        )


@contextmanager
def _server(source: Path, folder: str) -> Iterator[str]:
    """Its one thread leaves the client a core. With no cache, each prompt is read whole."""
    from benchmarks.gguf_file import write_gguf

    write_gguf(source, file := Path(folder, "f16.gguf"))
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = f"llama-server --offline --no-ui --host 127.0.0.1 --port {port} --alias tiny"
    command += " --threads 1 --parallel 1 --no-cache-prompt --cache-ram 0 --log-disable"
    with subprocess.Popen([*command.split(), "--model", file]) as process:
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


def _guidellm(url: str, tokenizer: Path, folder: Path, seed: int) -> list[float]:
    """Its prompt's length leaves out the chat template, and our TPOT is its ITL."""
    sizes = f"prompt_tokens={_PROMPT_LEN - _TEMPLATE_TOKENS},output_tokens={_OUTPUT_LEN}"
    options = {
        "backend": f"openai_http,target={url},model=tiny",
        "profile": "synchronous",
        "constraint": f"max_requests,count={_REQUESTS}",
        "tokenizer": f"hf_auto,model={tokenizer}",
        "data": f"synthetic_text,{sizes}",
        "seed": f"static,value={seed}",
        "output": f"json,path={folder / 'peer.json'}",
    }
    flags = [f"--{name}=kind={value}" for name, value in options.items()]
    subprocess.run(["guidellm", "run", "--disable-console", *flags], cwd=folder, check=True)
    metrics = json.loads((folder / "peer.json").read_bytes())["benchmarks"][0]["metrics"]
    names = ("time_to_first_token_ms", "inter_token_latency_ms")
    return [metrics[name]["successful"]["mean"] for name in names]
