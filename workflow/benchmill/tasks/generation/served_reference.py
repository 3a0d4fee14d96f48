"""Score a server's greedy replies by one fp32 pass of the reference over each."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch

from benchmill.models import causal
from benchmill.results.status import TargetError
from benchmill.runtimes.generator import uncached_logits
from benchmill.runtimes.torch_modes import set_switches
from benchmill.spec.model import ModelInstance, ModelSpec
from benchmill.tasks.generation.served_check import Probe, ScoredReply, spread

_MAX_PROBES, _MAX_REPLY_TOKENS = 16, 64
# Once a repeat has read so many tokens, its further probes are left out.
_MAX_READ = 16_384
# Within this many nats of the best, a server may have chosen to end the text.
_NEAR = 1.0


def require_usable(reference: ModelSpec, api: str) -> None:
    causal.download(model := ModelInstance(spec=reference, generates=True))
    tokenizer = causal.read_tokenizer(model)
    if tokenizer is None or (api == "chat" and not tokenizer.chat_template):
        lacking = "tokenizer" if tokenizer is None else "chat template; use api: completions"
        raise TargetError(f"the reference {reference.name} has no {lacking}")


@torch.no_grad()
def score(
    reference: ModelSpec, probes: Sequence[Probe], api: str, gpu: int | None, threads: int
) -> Iterator[ScoredReply]:
    set_switches("fp32", threads)
    model = ModelInstance(spec=reference, generates=True)
    place = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
    tokenizer, module, read = causal.read_tokenizer(model), causal.load(model, place), 0
    listed = module.generation_config.eos_token_id
    ends = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}

    def margins(prompt: list[int], reply: list[int]) -> list[float]:
        """They stop where the text may have ended, since servers go on from there differently."""
        if not reply:
            return []
        logits = uncached_logits(module, torch.tensor([*prompt, *reply[:-1]]), len(reply)).cpu()
        behind = logits.amax(dim=-1, keepdim=True) - logits
        going_on = ~(behind[:, sorted(ends)] < _NEAR).any(dim=-1).cumsum(0).bool()
        return behind[range(len(reply)), reply][going_on].tolist()

    with causal.computing_in_fp32(module):
        for probe in spread(probes, _MAX_PROBES):
            if read > _MAX_READ:
                return
            text = _rendered(tokenizer, probe) if api == "chat" else probe.prompt.text
            prompt = tokenizer.encode(text, add_special_tokens=api != "chat")
            read += len(prompt)
            # Some tokenizers put a space in front of a text, and some servers drop that space.
            readings = {_tokens(tokenizer, x, probe.reply.pieces) for x in ("", text[-64:])}
            best = min((margins(prompt, list(x)) for x in readings if x), key=sum, default=[])
            yield ScoredReply(best, len(prompt), probe.reply.prompt_tokens)


def _rendered(tokenizer: Any, probe: Probe) -> str:
    options = {"tools": probe.fields.get("tools"), **probe.fields.get("chat_template_kwargs", {})}
    return tokenizer.apply_chat_template(
        list(probe.prompt.messages), add_generation_prompt=True, tokenize=False, **options
    )


def _tokens(tokenizer: Any, before: str, pieces: Sequence[str]) -> tuple[int, ...]:
    """Return the reply's tokens, for as long as they end where its chunks did.

    A text does not always encode to the tokens that made it, and those that it does would then
    look wrong.
    """
    text = before + "".join(pieces)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    edges = list(accumulate(map(len, pieces), initial=len(before)))
    ends = {0, *(end for _, end in encoded["offset_mapping"])}
    lost = next((n for n, edge in enumerate(edges) if edge not in ends), len(edges))
    # The last chunk may stop within a character.
    last = min(edges[max(lost - 1, 0)], text.find("\N{REPLACEMENT CHARACTER}", len(before)) % 2**62)
    pairs = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    return tuple(token for token, (_, end) in pairs if len(before) < end <= last)[
        :_MAX_REPLY_TOKENS
    ]
