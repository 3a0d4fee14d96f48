"""Before any load is put on a server: find out its dialect, and that it can take the workload."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import BaseModel

from benchmill.results.status import TargetError
from benchmill.spec.endpoint import LENGTH_FIELDS
from benchmill.tasks.generation.client import Client
from benchmill.tasks.generation.prompts import MIN_WORDS, MadeUpPrompts
from benchmill.tasks.generation.spec import GenerationSettings
from benchmill.tasks.generation.stream import Reply

# What servers answer to a field that they do not know.
_BAD_REQUEST = (400, 422)
_NO_SUCH_MODEL = (400, 404)
# vLLM and SGLang can count the tokens in each chunk.
_USAGE_OPTIONS: tuple[dict[str, Any], ...] = (
    {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    {"stream_options": {"include_usage": True}},
    {},
)
_PROBE_TOKENS = 8
_MAX_SLOPE_WORDS = 64
# A server that counts less than this share of a prompt's tokens has cut it.
_MIN_COUNTED_SHARE = 0.75

CountTokens = Callable[[str], int]


class Dialect(BaseModel):
    """What the probes found, for all the repeats."""

    length_field: str
    fields: dict[str, Any]
    """What to add to each request: the fields that ask for `usage` and fix the length."""
    words: int
    """Words in a made-up prompt."""
    template_tokens: int
    """The tokens that all prompts share, which a prefix cache may rightly hold."""
    answers_as: str
    keep_alive: bool
    """Whether the server leaves a connection open after a stream."""


async def probe(
    client: Client,
    settings: GenerationSettings,
    served_model: str,
    count_tokens: CountTokens | None,
    texts: Sequence[str] = (),
) -> Dialect:
    """`texts` are the user's own prompts, if there are any."""
    prompts = MadeUpPrompts(0 if texts else settings.prompt_tokens)
    tokens = min(_PROBE_TOKENS, settings.output_tokens)

    async def length_of(words: int, tokens: int = tokens) -> int:
        reply = _accepted(await client.generate_patiently(prompt := prompts.of(words), tokens))
        return reply.prompt_tokens or (count_tokens(prompt) if count_tokens else words)

    async def negotiate(options: Sequence[dict[str, Any]]) -> tuple[int, Reply]:
        """Keep the first of the options that the server takes, and return its index."""
        known = client.fields
        for fields in options:
            client.fields = known | fields
            reply = await client.generate_patiently(prompts.of(MIN_WORDS), tokens)
            if reply.status not in _BAD_REQUEST:
                break
        return options.index(fields), reply

    refusals = []
    for name in LENGTH_FIELDS:
        client.length_field, client.fields = name, {}
        _, reply = await negotiate(_USAGE_OPTIONS)
        if not (reply.status in _BAD_REQUEST or reply.too_long):
            break
        refusals.append(reply.error)
    else:  # The first refusal says what is wrong, unless it only asks for the second field.
        raise TargetError(refusals[LENGTH_FIELDS[1] in refusals[0]])
    await _require_model(
        client, served_model, _accepted(reply).model, prompts.of(MIN_WORDS), tokens
    )
    answers_as = client.safe(reply.model)
    asking_for_usage, lengthening = client.fields, {}
    if settings.ignore_eos:
        chosen, lengthened = await negotiate(_fixed_lengths(tokens))
        _accepted(lengthened)
        lengthening = _fixed_lengths(settings.output_tokens)[chosen]

    shortest = await length_of(MIN_WORDS)
    more = min(max(settings.prompt_tokens - shortest, 1), _MAX_SLOPE_WORDS)
    per_word = max((await length_of(MIN_WORDS + more) - shortest) / more, 1.0)
    words = max(MIN_WORDS + round((settings.prompt_tokens - shortest) / per_word), MIN_WORDS)

    client.fields = asking_for_usage | lengthening
    if texts:
        # The words in front keep the prompt itself out of the server's cache.
        longest = f"{prompts.of(2)}\n{max(texts, key=len)}"
        client.prompts_are_private = True
        _accepted(await client.generate_patiently(longest, settings.output_tokens))
    else:
        counted = await length_of(words, settings.output_tokens)
        if counted < _MIN_COUNTED_SHARE * settings.prompt_tokens:
            raise TargetError(
                f"the server kept {counted:,} tokens of a prompt of {settings.prompt_tokens:,}, so "
                "its context is too short; raise that, or lower prompt_len"
            )
        words = max(words + round((settings.prompt_tokens - counted) / per_word), MIN_WORDS)
    return Dialect(
        length_field=client.length_field,
        fields=client.fields,
        words=words,
        template_tokens=max(round(shortest - MIN_WORDS * per_word), 0),
        answers_as=answers_as,
        keep_alive=not client.server_closes,
    )


def _fixed_lengths(tokens: int) -> list[dict[str, Any]]:
    """The ways to get all the tokens that were asked for. The second is `transformers serve`'s."""
    return [{"ignore_eos": True}, {"generation_config": json.dumps({"min_new_tokens": tokens})}, {}]


def _accepted(reply: Reply) -> Reply:
    """A model may end a made-up prompt at once, which says nothing against the server."""
    if reply.error and not (reply.finished and not (reply.pieces or reply.too_long)):
        raise TargetError(reply.error)
    return reply


async def _require_model(
    client: Client, wanted: str, answered: str, prompt: str, tokens: int
) -> None:
    """A server of one model, such as llama-server, answers to any name."""
    ours, theirs = wanted.casefold(), answered.casefold()
    if not theirs or ours in theirs or theirs in ours or wanted in await client.model_names():
        return
    # Azure takes a deployment's name, lists none, and answers with the model's.
    other = await client.generate_patiently(prompt, tokens, model="benchmill-no-such-model")
    if other.status not in _NO_SUCH_MODEL:
        raise TargetError(
            f"the server does not list the model {wanted!r}, and answered as "
            f"'{client.safe(answered)}'; set served_model to the model that it runs"
        )
