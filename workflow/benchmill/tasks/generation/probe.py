"""Before any load is put on a server: find out its dialect, and that it can take the workload."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import BaseModel

from benchmill.results.status import TargetError
from benchmill.spec.endpoint import LENGTH_FIELDS
from benchmill.tasks.generation.client import Client, Forcing
from benchmill.tasks.generation.prompts import MIN_WORDS, MadeUpPrompts, Prompt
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
# A server may have penalties of its own by default, under either name.
_GREEDY_OPTIONS: tuple[dict[str, Any], ...] = (
    {"temperature": 0, "presence_penalty": 0, "repetition_penalty": 1, "repeat_penalty": 1},
    {"temperature": 0, "repetition_penalty": 1},
    {"temperature": 0, "frequency_penalty": 0},
    {"temperature": 0},
)
_FORCINGS: tuple[Forcing, ...] = ("ignore_eos", "min_new_tokens", "")
_PROBE_TOKENS = 8
_MAX_SLOPE_WORDS = 64
# A server that counts less than this share of a prompt's tokens has cut it.
_MIN_COUNTED_SHARE = 0.75

CountTokens = Callable[[str], int]


class Dialect(BaseModel):
    """What the probes found, for all the repeats."""

    length_field: str
    fields: dict[str, Any]
    """What to add to each request, to ask for `usage`."""
    forcing: Forcing
    greedy: dict[str, Any]
    """The fields that make it choose the top-1 token, if it takes any."""
    per_word: float
    """The tokens of a made-up word."""
    template_tokens: int
    """The tokens that all prompts share, which a prefix cache may rightly hold."""
    words: int
    """Words in a made-up prompt of `prompt_len`."""
    answers_as: str
    keep_alive: bool
    """Whether the server leaves a connection open after a stream."""

    def words_for(self, tokens: int) -> int:
        return max(round((tokens - self.template_tokens) / self.per_word), 1)


class Longest(NamedTuple):
    """The longest request of the user's file: a chat, or a made-up prompt of so many tokens."""

    where: str
    prompt: Prompt | int
    output_tokens: int


async def probe(
    client: Client,
    settings: GenerationSettings,
    served_model: str,
    count_tokens: CountTokens | None,
    longest: Longest | None = None,
) -> Dialect:
    prompts = MadeUpPrompts(0 if longest else settings.prompt_tokens)
    tokens = min(_PROBE_TOKENS, settings.output_tokens)

    async def ask(**fields: Any) -> Reply:
        return await client.generate_patiently(Prompt.of(prompts.of(MIN_WORDS), tokens), **fields)

    async def length_of(words: int, tokens: int = tokens) -> int:
        reply = await client.generate_patiently(Prompt.of(text := prompts.of(words), tokens))
        _require_room(_accepted(reply))
        return reply.prompt_tokens or (count_tokens(text) if count_tokens else words)

    async def first_taken(options: Sequence[dict[str, Any]]) -> tuple[dict[str, Any], Reply]:
        for fields in options:
            if (reply := await ask(**fields)).status not in _BAD_REQUEST:
                return fields, reply
        return {}, reply

    refusals = []
    for name in LENGTH_FIELDS:
        client.length_field = name
        usage, reply = await first_taken(_USAGE_OPTIONS)
        if not (reply.status in _BAD_REQUEST or reply.too_long):
            break
        refusals.append(reply.error)
    else:  # The first refusal says what is wrong, unless it only asks for the second field.
        raise TargetError(refusals[LENGTH_FIELDS[1] in refusals[0]])
    client.fields = usage
    await _require_model(client, served_model, _accepted(reply).model, ask)
    answers_as = client.safe(reply.model)
    for client.forcing in _FORCINGS if settings.ignore_eos else ():
        if (reply := await ask()).status not in _BAD_REQUEST:
            break
    _accepted(reply)
    greedy, reply = await first_taken(_GREEDY_OPTIONS)

    shortest = await length_of(MIN_WORDS)
    more = min(max(settings.prompt_tokens - shortest, 1), _MAX_SLOPE_WORDS)
    per_word = max((await length_of(MIN_WORDS + more) - shortest) / more, 1.0)

    async def words_for(wanted: int, output_tokens: int) -> int:
        """Send a request of full size, and correct its words by the server's count."""
        words = max(MIN_WORDS + round((wanted - shortest) / per_word), MIN_WORDS)
        if (counted := await length_of(words, output_tokens)) < _MIN_COUNTED_SHARE * wanted:
            raise TargetError(
                f"the server kept {counted:,} tokens of a prompt of {wanted:,}, so its context is "
                "too short; raise that, or shorten the prompts"
            )
        return max(words + round((wanted - counted) / per_word), MIN_WORDS)

    words = 0
    try:
        if longest is None:
            words = await words_for(settings.prompt_tokens, settings.output_tokens)
        elif isinstance(longest.prompt, int):
            await words_for(longest.prompt, longest.output_tokens)
        else:
            await _require_chat(client, longest.prompt, prompts.of(2), count_tokens)
    except TargetError as error:
        where = f"{longest.where}, the longest request: " if longest else ""
        raise TargetError(f"{where}{error}") from None
    return Dialect(
        length_field=client.length_field,
        fields=client.fields,
        forcing=client.forcing,
        greedy=greedy if reply.finished else {},
        per_word=per_word,
        template_tokens=max(round(shortest - MIN_WORDS * per_word), 0),
        words=words,
        answers_as=answers_as,
        keep_alive=not client.server_closes,
    )


async def _require_chat(
    client: Client, prompt: Prompt, mark: str, count_tokens: CountTokens | None
) -> None:
    """The `mark` in front keeps the chat itself out of the server's cache.

    A space follows it: if a server dropped a line break, the joined word would not be redacted.
    """
    first, *rest = prompt.messages
    marked = replace(prompt, messages=[{**first, "content": f"{mark} {first['content']}"}, *rest])
    _require_room(reply := _accepted(await client.generate_patiently(marked)))
    # No tokenizer in use makes fewer tokens than a text has words.
    least = count_tokens(prompt.text) if count_tokens else len(prompt.text.split())
    if reply.prompt_tokens and reply.prompt_tokens < _MIN_COUNTED_SHARE * least:
        raise TargetError(
            f"the server kept {reply.prompt_tokens:,} tokens of at least {least:,}, so its context "
            "is too short"
        )


def _require_room(reply: Reply) -> None:
    """llama.cpp takes a prompt that fits, and ends the reply when the context is full."""
    if reply.hit_limit and (reply.counted_tokens or reply.asked) < reply.asked - 1:
        raise TargetError(
            f"the server stopped after {reply.counted_tokens:,} of {reply.asked:,} tokens, so its "
            "context or its limit on a reply is too short"
        )


def _accepted(reply: Reply) -> Reply:
    """A model may end a made-up prompt at once, which says nothing against the server."""
    if reply.error and not (reply.finished and not (reply.pieces or reply.too_long)):
        raise TargetError(reply.error)
    return reply


async def _require_model(
    client: Client, wanted: str, answered: str, ask: Callable[..., Awaitable[Reply]]
) -> None:
    """A server of one model, such as llama-server, answers to any name."""
    ours, theirs = wanted.casefold(), answered.casefold()
    if not theirs or ours in theirs or theirs in ours or wanted in await client.model_names():
        return
    # Azure takes a deployment's name, lists none, and answers with the model's.
    other = await ask(model="benchmill-no-such-model")
    if other.status not in _NO_SUCH_MODEL:
        raise TargetError(
            f"the server does not list the model {wanted!r}, and answered as "
            f"'{client.safe(answered)}'; set served_model to the model that it runs"
        )
