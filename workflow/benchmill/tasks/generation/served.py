"""The run module of a served model: what all the repeats share, and a user's view of the server."""

import asyncio
import importlib
import math
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import cast

from benchmill.data.chats import Chat
from benchmill.data.traces import TraceRow, facts_of, read_trace
from benchmill.results.files import write_text
from benchmill.results.status import TargetError
from benchmill.spec.hashing import digest
from benchmill.spec.jobs import MeasureJob
from benchmill.spec.model import ModelSpec
from benchmill.tasks.generation.client import Client
from benchmill.tasks.generation.load import Ask
from benchmill.tasks.generation.probe import CountTokens, Dialect, Longest, probe
from benchmill.tasks.generation.prompts import (
    MadeUpPrompts,
    OwnPrompts,
    Prompt,
    TracePrompts,
    scaled,
)
from benchmill.tasks.generation.redaction import safe_words, texts_in
from benchmill.tasks.generation.served_check import Probe
from benchmill.tasks.generation.spec import GenerationSettings
from benchmill.tasks.generation.stream import Reply
from benchmill.tasks.generation.traffic import MAX_REPLAYED

_DIALECT_FILE = "dialect.json"
_BYTES_PER_TOKEN = 4
# Each probe comes this many times later than the last: 6 in 8 requests, and 27 in 1,000.
_PROBE_SPACING = 1.25
_PULSE_SECONDS = 10


class Server:
    """The endpoint as a driver sees it: `ask` sends the next prompt."""

    def __init__(self, job: MeasureJob, url: str = "", number: int = 0) -> None:
        """`url` is that of a server that was started for the repeat with this `number`."""
        self._job, self._number, self._pulse = job, number, time.monotonic()
        model, self.settings = parts(job, url)
        if not (job.scratch / _DIALECT_FILE).exists():
            _find_dialect(job, url)
        self.dialect = Dialect.model_validate_json((job.scratch / _DIALECT_FILE).read_bytes())
        self.count_tokens = _token_counter(job.model.instance.spec)
        self.client = client = Client(model, self.settings, self.dialect.keep_alive)
        client.length_field, client.fields = self.dialect.length_field, self.dialect.fields
        client.forcing = self.dialect.forcing
        self._made_up = MadeUpPrompts(self.settings.prompt_tokens)
        self.own_prompts: OwnPrompts | None = None
        if chats := self.settings.chats():
            key = digest([job.target.server_columns, [chat.messages for chat in chats]])
            bookmark = None if url else job.model.folder.parents[1] / "prompts" / f"{key}.json"
            seed = self.settings.seed + number if url else random.getrandbits(32)
            length_of = partial(_output_length, self.settings, self.count_tokens)
            self.own_prompts = OwnPrompts(chats, length_of, seed, bookmark)
        self.begin_load()

    def begin_load(self) -> None:
        self.probes: list[Probe] = []
        """The timed requests of this load that were greedy."""
        self._timed = self._next_probe = self.client.peak_in_flight = 0

    async def ask(self, scheduled: int | None = None, timed: bool = False) -> Reply:
        return await self._send(self._next(), scheduled, timed)

    async def ask_patiently(self) -> Reply:
        """Send the next prompt, and wait out a rate limit."""
        return await self.client.generate_patiently(self._next())

    def traced(self, count: int | None, rate: float | None) -> Iterator[tuple[float, Ask]]:
        """Yield the trace's requests with their seconds, at its `time_scale` or at a mean `rate`.

        Each call has prefixes of its own. At a rate, each repeat has the next `count` requests.
        """
        settings, (skipped, total) = self.settings, _replayed(self._job)
        count = min(count or total, total)
        skipped += self._number % (total // count) * count if rate else 0
        assert settings.trace
        rows = partial(_slice, settings.trace, skipped, count)
        start, scale = next(rows()).seconds, settings.time_scale
        if rate:
            span = max(row.seconds for row in rows()) - start
            if not span:
                raise TargetError(f"the {count:,} requests of the trace all have one timestamp")
            scale = (count - 1) / rate / span
        prompts = TracePrompts(settings.length_scale, self.dialect.words_for, self.dialect.per_word)
        return (((x.seconds - start) * scale, partial(self._send, prompts.of(x))) for x in rows())

    def _next(self) -> Prompt:
        if self.own_prompts:
            return self.own_prompts.next()
        if self.settings.trace:  # Outside a replay, a request like its median one.
            sizes = [
                scaled(x, self.settings.length_scale) for x in _slice(self.settings.trace, 0, 99)
            ]
            prompt, output = (sorted(each)[len(sizes) // 2] for each in zip(*sizes, strict=True))
            return Prompt.of(MadeUpPrompts(0).of(self.dialect.words_for(prompt)), output)
        return Prompt.of(self._made_up.of(self.dialect.words), self.settings.output_tokens)

    async def _send(self, prompt: Prompt, scheduled: int | None, timed: bool) -> Reply:
        """A probe is a timed request like any other, so checking does not change the load."""
        self._timed += timed
        if is_probe := timed and self.dialect.greedy and self._timed >= self._next_probe:
            self._next_probe = math.floor(self._timed * _PROBE_SPACING) + 1
        reply = await self.client.generate(
            prompt, scheduled, self.dialect.greedy if is_probe else {}
        )
        if is_probe and not reply.error:
            self.probes.append(Probe(prompt, reply, self.client.sent_with(prompt)))
        if self.own_prompts and not reply.error:
            self.own_prompts.answered(prompt, "".join(reply.pieces[reply.thoughts :]))
        if time.monotonic() - self._pulse > _PULSE_SECONDS:  # A long replay has not hung.
            self._pulse = time.monotonic()
            os.utime(self._job.scratch)
        return reply


def preload(job: MeasureJob) -> None:
    if (endpoint := (model := parts(job)[0]).endpoint) and endpoint.tokenizer:
        importlib.import_module("tokenizers")
    if model.reference:
        importlib.import_module("benchmill.models.causal").preload()


def prepare(job: MeasureJob) -> None:
    """Refuse what cannot be measured. A server that benchmill starts is probed in its first run."""
    model, settings = parts(job)
    _longest(job)
    if model.reference:
        from benchmill.tasks.generation.served_reference import require_usable

        require_usable(model.reference, settings.api)
    if settings.remote:
        _find_dialect(job, "")


def parts(job: MeasureJob, url: str = "") -> tuple[ModelSpec, GenerationSettings]:
    model = job.model.instance.spec
    if url and model.endpoint:
        model = model.model_copy(
            update={"endpoint": model.endpoint.model_copy(update={"url": url})}
        )
    return model, cast(GenerationSettings, job.target.settings)


def log_filter(job: MeasureJob) -> Callable[[str], str]:
    """Return what takes the user's prompts out of a line of the server's log."""
    if not (chats := parts(job)[1].chats()):
        return str

    @cache
    def vocabulary() -> str:
        texts = texts_in([[chat.messages, chat.fields] for chat in chats])
        return " ".join({word for text in texts for word in text.split()})

    return lambda line: safe_words(line, "", [vocabulary()])


def _find_dialect(job: MeasureJob, url: str) -> None:
    model, settings = parts(job, url)

    async def find() -> Dialect:
        count_tokens, longest = _token_counter(job.model.instance.spec), _longest(job)
        async with Client(model, settings, keep_alive=None) as client:
            return await probe(client, settings, model.source, count_tokens, longest)

    write_text(job.scratch / _DIALECT_FILE, asyncio.run(find()).model_dump_json())


def _slice(trace: Path, skipped: int, count: int) -> Iterator[TraceRow]:
    return islice(read_trace(trace), skipped, skipped + count)


def _replayed(job: MeasureJob) -> tuple[int, int]:
    """Return how many of the trace's requests to pass over, and how many may then be replayed."""
    settings, steps = parts(job)[1], job.target.effort.steps
    assert settings.trace
    whole = not (steps or settings.request_rate == "search")
    most = steps if steps and not (settings.request_rate or settings.scored_half) else MAX_REPLAYED
    total = facts_of(settings.trace, min(most, MAX_REPLAYED) + whole).requests
    if max(total if whole else 0, steps or 0) > MAX_REPLAYED:
        raise TargetError(f"a replay has at most {MAX_REPLAYED:,} requests; set `steps` to fewer")
    if settings.scored_half and total > 1:
        return (0, total // 2) if settings.scored_half == "first" else (total // 2, total // 2)
    return 0, total


def _longest(job: MeasureJob) -> Longest | None:
    """Also check all of a trace that will be replayed."""
    settings = parts(job)[1]
    if settings.trace:
        row = facts_of(settings.trace, sum(_replayed(job))).longest
        return Longest(f"{settings.trace}:{row.line}", *scaled(row, settings.length_scale))
    if not (chats := settings.chats()):
        return None

    def last_turn(chat: Chat) -> Prompt:
        """The replies before it are as long as the server's will be."""
        ends, messages = chat.turns(), list(chat.messages)
        lengths = [_output_length(settings, None, chat, turn) for turn in range(len(ends))]
        for end, length in zip(ends[:-1], lengths, strict=False):
            messages[end] = messages[end] | {"content": " ".join(["word"] * length)}
        return Prompt(messages[: ends[-1]], lengths[-1], chat.fields, chat=chat)

    prompt = max(map(last_turn, chats), key=lambda x: _estimate(x.text) + x.tokens)
    assert prompt.chat
    return Longest(f"{settings.data_file}:{prompt.chat.line}", prompt, prompt.tokens)


def _output_length(
    settings: GenerationSettings, count_tokens: CountTokens | None, chat: Chat, turn: int
) -> int:
    if settings.output_len != "file":
        return settings.output_tokens
    recorded: Sequence[str] = [x["content"] for x in chat.messages[chat.turns()[turn] :][:1]]
    own = chat.output_len or sum(map(count_tokens or _estimate, recorded))
    return own or settings.output_tokens


def _estimate(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / _BYTES_PER_TOKEN)


def _token_counter(model: ModelSpec) -> CountTokens | None:
    if not (name := model.endpoint and model.endpoint.tokenizer):
        return None
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    try:
        file = name
        if not Path(name).is_absolute():
            file = hf_hub_download(name, "tokenizer.json", revision=model.tokenizer_commit)
        tokenizer = Tokenizer.from_file(file)
    except Exception as error:  # The library raises no narrower class.
        raise TargetError(f"the tokenizer {name} cannot be loaded: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))
