"""Generate on ONNX Runtime, with the loop of onnxruntime-genai."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmill.results.samples import Findings
from benchmill.runtimes.generator import Footprint, GenerationRequest
from benchmill.runtimes.onnxruntime.predict_text import new_generator, open_model
from benchmill.spec.jobs import BUILD_FILE


class OrtGenerator:
    def __init__(self, request: GenerationRequest) -> None:
        job, settings, device, self._threads, prompts, self._length = request
        assert job.graph
        folder, index = job.graph.parent, device.place.index
        self._model = open_model(folder, job.device, index, self._threads, settings.cuda_graph)
        self._prompts = prompts.numpy().astype(np.int32)
        self._generator = self._new_generator(len(prompts), self._length)
        self.footprint = Footprint(*json.loads((folder / BUILD_FILE).read_bytes()))

    def reset(self) -> None:
        self._generator.rewind_to(0)  # A new generator would capture its CUDA graph anew.

    def prefill(self) -> None:
        self._generator.append_tokens(self._prompts)
        self.step()

    def step(self) -> None:
        self._generator.generate_next_token()

    def forced(self, tokens: torch.Tensor) -> Iterator[torch.Tensor]:
        self.reset()
        return _forced(self._generator, self._prompts, tokens)

    def all_logits(self, sequences: torch.Tensor, steps: int) -> torch.Tensor:
        """The graph gives only the last position's logits, so it reads one token at a time."""
        generator, prompts = self._new_generator(*sequences.shape), sequences[:, :-steps].int()
        each = _forced(generator, prompts.numpy(), sequences[:, -steps:])
        return torch.stack([logits.float() for logits in each], 1)

    def cached_tokens(self) -> int | None:
        return None

    def uncached(self, sequence: torch.Tensor) -> torch.Tensor:
        generator = self._new_generator(1, self._length)
        generator.append_tokens(sequence.numpy().astype(np.int32))
        return torch.tensor(generator.get_logits())[0, -1]

    def describe(self) -> Findings:
        provider = f"onnxruntime-genai:{self._model.device_type}"
        return Findings(evidence={"provider": provider, "threads": self._threads})

    def _new_generator(self, rows: int, length: int) -> Any:
        # `min_length` keeps the end of the text from being chosen.
        return new_generator(self._model, batch_size=rows, max_length=length, min_length=length)


def _forced(generator: Any, prompts: np.ndarray, tokens: torch.Tensor) -> Iterator[torch.Tensor]:
    generator.append_tokens(prompts)
    for column in tokens.T:
        logits = torch.tensor(generator.get_logits())
        yield logits[:, -1]
        choice = torch.zeros_like(logits).scatter_(2, column[:, None, None], 1.0).numpy()
        generator.set_logits(choice)
        generator.generate_next_token()


open_generator = OrtGenerator
