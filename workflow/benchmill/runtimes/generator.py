"""What a runtime provides to generate text in this process.

Its `generate` has `open_generator(request)`, and may have `preload(job)`.
"""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch

from benchmill.machine.device import Device
from benchmill.results.samples import Findings
from benchmill.runtimes.session import RunOptions
from benchmill.spec.jobs import MeasureJob


class GenerationRequest(NamedTuple):
    job: MeasureJob
    settings: RunOptions
    device: Device
    threads: int
    prompts: torch.Tensor
    length: int
    """The tokens of each row, with those that will be generated."""


class Footprint(NamedTuple):
    weight_bytes: float
    """Of the weights that one decoding step reads, scales included."""
    cache_bytes: float
    """Of the cache, for each token of each sequence."""
    quantized_share: float
    """Of those weights, by their size before quantization."""


class PackedGenerator(NamedTuple):
    """What a runtime's `ship_generator` returns, once it has written a model and predict.py."""

    artifact: str
    packages: list[str]
    end_tokens: list[int]


class TextGenerator(Protocol):
    """A loaded model with its cache, for one batch of prompts."""

    footprint: Footprint

    def reset(self) -> None:
        """Empty the cache. This is not timed."""

    def prefill(self) -> None:
        """Read the prompts, and choose each one's first token."""

    def step(self) -> object:
        """Read the last tokens, and choose the next."""

    def forced(self, tokens: torch.Tensor) -> Iterator[torch.Tensor]:
        """Go the same way, but choose `tokens`. Yield the logits from before each choice.

        A token is read only after its logits were taken, so the caller may choose it from them.
        """

    def all_logits(self, sequences: torch.Tensor, steps: int) -> torch.Tensor:
        """Return the logits from before each of the last tokens of any sequences, on the CPU."""

    def cached_tokens(self) -> int | None:
        """Return how many tokens of each row the cache holds, where the runtime shows that."""

    def uncached(self, sequence: torch.Tensor) -> torch.Tensor:
        """Return the logits of one sequence's last position, from a single pass."""

    def describe(self) -> Findings: ...


def uncached_logits(module: Any, sequence: torch.Tensor, steps: int) -> torch.Tensor:
    ids = sequence[None].to(module.device)
    return (
        module(input_ids=ids, use_cache=False, **last_logits(module, steps))
        .logits[0, -steps:]
        .float()
    )


def all_logits_of(module: Any, sequences: torch.Tensor, steps: int) -> torch.Tensor:
    return torch.stack([uncached_logits(module, row[:-1], steps).cpu() for row in sequences])


def last_logits(module: Any, positions: int) -> dict[str, int]:
    """Without this argument, a model makes logits for every position of the prompt."""
    takes = "logits_to_keep" in inspect.signature(module.forward).parameters
    return {"logits_to_keep": positions} if takes else {}
