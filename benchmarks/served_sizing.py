"""Tune a real server's flags on chats that share a system prompt, and test the advised rate.

It takes `transformers serve`, or what `real_server` does.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

from benchmarks.real_server import converted
from benchmill.results.csvfile import read_rows

_EXAMPLE = Path(__file__).parents[1] / "examples" / "server" / "tune.yaml"
_MAX_TTFT = 5000
_SYSTEM = """
You are the support assistant of Northwind Outfitters, a shop for hiking and camping gear. Answer in
plain English. Orders ship within two working days, and returns are free for thirty days. Tents and
sleeping bags have a warranty of five years. Never promise a delivery date, never ask for a card
number, and send complaints about staff to the store manager. Boots must be tried indoors before a
return. Stoves and fuel cannot go by air, so they take five more days. Members get ten percent off,
except on maps and gift cards. The repair shop mends zips, poles and seams, and charges by the hour.
Rentals need a deposit, and are paid by the night. If a customer is hurt or lost outdoors, tell them
to call the emergency number first. Do not give medical advice. Do not compare our prices with those
of other shops. If you do not know an answer, say so, and offer to pass the question to a person.
Keep every answer under three sentences. The shop in Bergen is open from nine to six on weekdays,
and from ten to four on Saturdays. Parcels can be picked up there for free. Gift cards never expire.
Used gear in good shape can be traded in for credit, which is a third of its first price. Children's
sizes can be swapped for a year.
"""
_THINGS = "tent stove backpack jacket filter lamp boot compass chair fleece map mattress"
_QUESTIONS = (
    "How do I clean my {}?", "Can I return a {} that I used once?", "Which {} is best for winter?",
    "My {} broke on the first trip. What now?", "Tell me how to store a {}.",
    "Why is my {} so heavy?", "Is a cheap {} worth buying?", "What should a good {} cost?",
    "Explain how a {} works.", "I lost the manual of my {}.", "Do you repair an old {}?",
    "Give me three tips for a new {}.", "When will my {} arrive?", "Where is your {} made?",
)  # fmt: skip


def transformers() -> None:
    _size(yaml.safe_load(_EXAMPLE.read_bytes()))


def llama() -> None:
    """conda-forge's build is five times as fast in fp32."""
    config = yaml.safe_load(_EXAMPLE.read_bytes())
    command = "llama-server --offline --no-ui --host 127.0.0.1 --port {port} --parallel {slots}"
    command += " --alias smol --model"
    config["benchmarks"]["chat"]["serve_args"] = {"slots": [None, 1]}
    with converted() as half:
        file = half.with_name("f32.gguf")
        subprocess.run(["llama-quantize", half, file, "f32"], check=True, capture_output=True)
        config["models"]["local"] |= {
            "serve": [*command.split(), str(file)],
            "served_model": "smol",
        }
        _size(config)


def _size(config: dict[str, Any]) -> None:
    chance, system = random.Random(0), " ".join(_SYSTEM.split())
    rows = [
        {"system": system, "prompt": question.format(thing), "max_tokens": chance.randint(2, 4)}
        for question in _QUESTIONS
        for thing in _THINGS.split()
    ]
    chance.shuffle(rows)
    with tempfile.TemporaryDirectory(prefix="benchmill-") as name:
        (Path(name) / "support.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (Path(name) / "tune.yaml").write_text(yaml.safe_dump(config))
        _run(name, f"tune tune.yaml --rate 20 --max-ttft {_MAX_TTFT} --output tuned")
        try_advice(Path(name))


def try_advice(folder: Path, requests: int = 100) -> None:
    """Send the advised rate, and 1.5 times it, from the chats that the screening did not see."""
    manifest = json.loads((folder / "tuned" / "manifest.json").read_bytes())
    advised = manifest["tuning"]["sizing"]["replica_rate"]
    config = yaml.safe_load((folder / "tuned" / "config.yaml").read_bytes()) | {"name": "advice"}
    keys = config["benchmarks"]["tuned"]
    keys |= {"request_rate": [advised, 1.5 * advised], "concurrency": None, "max_ttft": _MAX_TTFT}
    keys |= {"scored_half": "second", "seed": 100, "steps": requests, "repeats": 1}
    (folder / "advice.yaml").write_text(yaml.safe_dump(config))
    _run(folder, "run advice.yaml")
    for row in read_rows(folder / "results" / "advice"):
        if row.metric in ("ttft_max", "goodput", "throughput"):
            rate = json.loads(row.params)["request_rate"]
            print(f"at {rate:.3g} requests/s: {row.metric} {row.value:.4g} {row.flags}")


def _run(folder: Path | str, words: str) -> None:
    subprocess.run([sys.executable, "-m", "benchmill", *words.split()], cwd=folder, check=True)
