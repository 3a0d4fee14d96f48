"""Write and check the package of a language model, in a worker."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from benchmill.deploy.export.manifest import MANIFEST_FILE, Manifest
from benchmill.deploy.export.requirements import requirements
from benchmill.deploy.export.session import users_environment
from benchmill.deploy.export.worker import device_for, seal
from benchmill.machine.device import Device
from benchmill.models import causal
from benchmill.results.files import write_text
from benchmill.results.status import TargetError
from benchmill.runner.lifetime import die_with_parent
from benchmill.runtimes.generator import GenerationRequest
from benchmill.runtimes.registry import RUNTIMES
from benchmill.runtimes.session import RunOptions
from benchmill.spec.jobs import MeasureJob

_TEXT, _CHAT = "The river rose", [{"role": "user", "content": "Why is ice slippery?"}]
_NEW_TOKENS = 16
_EXPECTED_FILE = "replies.json"
_ASK = f"""
import json, sys
sys.modules["benchmill"] = None
sys.path.insert(0, sys.argv[1])
from predict import load
generate = load()
print(json.dumps([generate(prompt, {_NEW_TOKENS}) for prompt in json.load(sys.stdin)]))
"""


def write_package(job: MeasureJob, package: Path | str, *steps: str) -> Manifest:
    """Complete the manifest that the folder holds, and put all other files beside it."""
    folder, steps = Path(package), steps or ("pack", "check")
    manifest = Manifest.model_validate_json((folder / MANIFEST_FILE).read_bytes())
    job.scratch.mkdir(exist_ok=True)
    if "pack" in steps:
        _pack(job, manifest, folder)
    if "check" in steps:
        _check(job, manifest, folder)
        seal(manifest, folder)
    return manifest


def _pack(job: MeasureJob, manifest: Manifest, folder: Path) -> None:
    if (tokenizer := causal.read_tokenizer(job.model.instance)) is None:
        raise TargetError(f"{manifest.model} has no tokenizer, so it cannot take text")
    device = device_for(job, manifest)
    packed = RUNTIMES[manifest.runtime].part("ship_generator").pack(job, folder)
    manifest.artifact = packed.artifact
    manifest.preprocess = {"chat_template": bool(tokenizer.chat_template)}
    tokenizer.save_pretrained(folder)
    lines = requirements([*packed.packages, "transformers", "jinja2"], manifest)
    write_text(folder / "requirements.txt", "".join(f"{line}\n" for line in lines))
    write_text(folder / MANIFEST_FILE, manifest.model_dump_json())

    prompts: list[tuple[Any, list[int]]] = [(_TEXT, tokenizer.encode(_TEXT))]
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(_CHAT, add_generation_prompt=True, tokenize=False)
        prompts.append((_CHAT, tokenizer.encode(text, add_special_tokens=False)))
    expected = []
    for prompt, ids in prompts:
        reply = _greedy(job, device, manifest.settings["threads"], ids, packed.end_tokens)
        expected.append((prompt, tokenizer.decode(reply, skip_special_tokens=True)))
    write_text(job.scratch / _EXPECTED_FILE, json.dumps(expected))


def _greedy(
    job: MeasureJob, device: Device, threads: int, ids: list[int], ends: list[int]
) -> list[int]:
    """Return the reply of the generator that was measured."""
    prompts, length = torch.tensor([ids]), len(ids) + _NEW_TOKENS
    request = GenerationRequest(job, RunOptions.of(job), device, threads, prompts, length)
    backend = RUNTIMES[job.target.settings.columns()["runtime"]].part("generate")
    chosen = torch.zeros(1, _NEW_TOKENS, dtype=torch.long)
    for step, logits in enumerate(backend.open_generator(request).forced(chosen)):
        if (token := int(logits.argmax())) in ends:
            return chosen[0, :step].tolist()
        chosen[0, step] = token
    return chosen[0].tolist()


def _check(job: MeasureJob, manifest: Manifest, folder: Path) -> None:
    """Its weights are a copy, so the same replies show that the measured accuracy is its own."""
    prompts, expected = zip(*json.loads((job.scratch / _EXPECTED_FILE).read_bytes()), strict=True)
    done = subprocess.run(
        [sys.executable, "-P", "-B", "-c", _ASK, folder],
        input=json.dumps(prompts),
        env=users_environment(job),
        capture_output=True,
        text=True,
        preexec_fn=die_with_parent,
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"it ended with {done.returncode}"
        raise TargetError(f"its predict.py fails: {cause}")
    for found, wanted in zip(json.loads(done.stdout.splitlines()[-1]), expected, strict=True):
        if found.strip() != wanted.strip():
            raise TargetError(f"its predict.py replies {found!r}, and the target {wanted!r}")
    manifest.check["same_replies"] = len(expected)
