"""Generate on ONNX Runtime, with the loop of onnxruntime-genai."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmill.results.samples import Findings
from benchmill.results.status import TargetError
from benchmill.runtimes.generator import Footprint, GenerationRequest
from benchmill.spec.jobs import BUILD_FILE


class OrtGenerator:
    def __init__(self, request: GenerationRequest) -> None:
        import onnxruntime_genai as genai  # Here, so that no fork inherits its threads.

        job, settings, device, self._threads, prompts, self._length = request
        assert job.graph
        folder = job.graph.parent
        config = genai.Config(str(folder))
        session = {"session_options": {"intra_op_num_threads": self._threads}}
        config.overlay(json.dumps({"model": {"decoder": session}}))
        if job.device == "cuda":
            config.set_provider_option("cuda", "device_id", str(device.place.index))
            config.set_provider_option("cuda", "use_tf32", "0")
            config.set_provider_option("cuda", "enable_cuda_graph", f"{settings.cuda_graph:d}")
        self._genai, self._model = genai, genai.Model(config)
        if self._model.device_type.lower() != job.device:
            raise TargetError(f"onnxruntime-genai put the model on {self._model.device_type}")
        self._prompts = prompts.numpy().astype(np.int32)
        self._generator = self._new_generator(len(prompts))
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


open_generator = OrtGenerator
