"""Generate on ONNX Runtime, with the model builder and the loop of onnxruntime-genai."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from benchmill.machine.device import Device
from benchmill.models.decoders import folder_on_disk
from benchmill.results.samples import Findings
from benchmill.results.status import TargetError
from benchmill.spec.hashing import digest
from benchmill.spec.jobs import GRAPH_FILE, MeasureJob
from benchmill.tasks.generation.engine import Footprint
from benchmill.tasks.generation.spec import GenerationSettings

# Without the second, the prefill would make logits for every position of the prompt.
_BUILDER_OPTIONS = ("hf_token=false", "prune_lm_head=true")
_FOOTPRINT_FILE = "footprint.json"
_LOOKUPS = {"Gather", "GatherBlockQuantized", "RotaryEmbedding", "GroupQueryAttention"}


def preload(job: MeasureJob) -> None:
    importlib.import_module("onnx_ir")


def prepare(job: MeasureJob, settings: GenerationSettings) -> None:
    """Build the model's folder, unless the cache has it whole."""
    folder = _folder(job, settings)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if (folder / "model" / _FOOTPRINT_FILE).exists():
            return
        shutil.rmtree(built := folder / "building", ignore_errors=True)
        _build(job, settings, built)
        (built / _FOOTPRINT_FILE).write_text(json.dumps(_footprint(built / GRAPH_FILE)))
        shutil.rmtree(folder / "model", ignore_errors=True)
        built.rename(folder / "model")


class OnnxEngine:
    def __init__(
        self,
        job: MeasureJob,
        settings: GenerationSettings,
        device: Device,
        threads: int,
        prompts: torch.Tensor,
    ) -> None:
        import onnxruntime_genai as genai  # Here, so that no fork inherits its threads.

        folder = _folder(job, settings) / "model"
        config = genai.Config(str(folder))
        session = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": session}}))
        if job.device == "cuda":
            config.set_provider_option("cuda", "device_id", str(device.place.index))
            config.set_provider_option("cuda", "use_tf32", "0")
            config.set_provider_option("cuda", "enable_cuda_graph", f"{settings.cuda_graph:d}")
        self._genai, self._model = genai, genai.Model(config)
        if self._model.device_type.lower() != job.device:
            raise TargetError(f"onnxruntime-genai put the model on {self._model.device_type}")
        self._prompts = prompts.numpy().astype(np.int32)
        self._length, self._threads = settings.prompt_tokens + settings.output_tokens, threads
        self._generator = self._new_generator(len(prompts))
        self.footprint = Footprint(*json.loads((folder / _FOOTPRINT_FILE).read_bytes()))

    def reset(self) -> None:
        self._generator.rewind_to(0)  # A new generator would capture its CUDA graph anew.

    def prefill(self) -> None:
        self._generator.append_tokens(self._prompts)
        self.step()

    def step(self) -> None:
        self._generator.generate_next_token()

    def forced(self, tokens: torch.Tensor) -> Iterator[torch.Tensor]:
        self.reset()
        self._generator.append_tokens(self._prompts)
        for column in tokens.T:
            logits = torch.tensor(self._generator.get_logits())
            yield logits[:, -1]
            choice = torch.zeros_like(logits).scatter_(2, column[:, None, None], 1.0).numpy()
            self._generator.set_logits(choice)
            self.step()

    def cached_tokens(self) -> int | None:
        return None

    def uncached(self, sequence: torch.Tensor) -> torch.Tensor:
        generator = self._new_generator(1)
        generator.append_tokens(sequence.numpy().astype(np.int32))
        return torch.tensor(generator.get_logits())[0, -1]

    def describe(self) -> Findings:
        provider = f"onnxruntime-genai:{self._model.device_type}"
        return Findings(evidence={"provider": provider, "threads": self._threads})

    def _new_generator(self, rows: int) -> Any:
        options = self._genai.GeneratorParams(self._model)
        # `min_length` keeps the end of the text from being chosen.
        lengths = {"max_length": self._length, "min_length": self._length}
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
        options.set_search_options(batch_size=rows, **lengths, **greedy)
        return self._genai.Generator(self._model, options)


open_engine = OnnxEngine


def _folder(job: MeasureJob, settings: GenerationSettings) -> Path:
    source = folder_on_disk(job.model.instance.spec)  # In the hub's cache, it names the revision.
    key = digest([job.software, _BUILDER_OPTIONS, source and source.name])
    stored = job.model.folder
    return stored.with_name(f"{stored.name}-genai-{settings.precision}-{job.device}-{key}")


def _build(job: MeasureJob, settings: GenerationSettings, folder: Path) -> None:
    spec = job.model.instance.spec
    command = [
        *(sys.executable, "-m", "onnxruntime_genai.models.builder"),
        *("-i", str(folder_on_disk(spec)), "-o", str(folder), "-c", str(job.scratch / "builder")),
        *("-p", settings.precision, "-e", job.device, "--extra_options", *_BUILDER_OPTIONS),
    ]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, cwd=job.scratch, stderr=subprocess.PIPE)
    if done.returncode:
        print(errors := done.stderr.decode(errors="replace").strip(), file=sys.stderr)
        cause = errors.rpartition("\n")[2] or f"its builder exited with code {done.returncode}"
        if cause.startswith("NotImplementedError"):
            cause = "it lacks this architecture; use runtime: pytorch"
        raise TargetError(f"onnxruntime-genai cannot build {spec.name}: {cause}")


def _footprint(file: Path) -> Footprint:
    """Read the graph. Of an embedding table, or the rotary angles, a step reads only one row."""
    import onnx_ir

    graph = onnx_ir.load(file).graph
    if any(node.op_type.endswith("MoE") for node in graph):
        raise TargetError("a mixture of experts needs runtime: pytorch")
    packed = [node.attributes for node in graph if node.op_type == "MatMulNBits"]
    quantized = sum(each["K"].as_int() * each["N"].as_int() for each in packed)
    read = plain = 0
    for weight in graph.initializers.values():
        users = {use.node.op_type for use in weight.uses()}
        if weight.const_value is not None and users - _LOOKUPS:
            read += weight.const_value.nbytes
            plain += 0 if "MatMulNBits" in users else weight.const_value.size
    decoder = json.loads(file.with_name("genai_config.json").read_bytes())["model"]["decoder"]
    caches = [x.dtype.itemsize for x in graph.inputs if x.dtype and "past_key" in str(x.name)]
    per_token = sum(caches) * decoder["num_key_value_heads"] * decoder["head_size"]
    return Footprint(read, per_token, quantized / (quantized + plain))
