"""Send streamed requests to one endpoint, and to no other host."""

import asyncio
import json
import os
import re
import resource
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http.client import responses
from time import perf_counter_ns, time
from typing import Any, Literal, Self

import aiohttp

from benchmill.results.status import TargetError
from benchmill.spec.endpoint import LENGTH_FIELDS
from benchmill.spec.model import ModelSpec
from benchmill.spec.secrets import secrets_in
from benchmill.tasks.generation.prompts import Prompt
from benchmill.tasks.generation.redaction import safe_words, texts_in
from benchmill.tasks.generation.spec import GenerationSettings
from benchmill.tasks.generation.stream import (
    Events,
    Reply,
    RequestFailed,
    StreamError,
    TooLong,
    words_of,
)

_ROUTES = {"chat": "chat/completions", "completions": "completions"}
_CONNECT_SECONDS = 10
# Servers close an idle connection after 5 s, and a request that meets that moment would fail.
_KEEP_ALIVE_SECONDS = 2
_END_OF_BODY_SECONDS = 1
_CLOSING_SECONDS = 0.1
_MAX_BODY_BYTES = 2**20
RATE_LIMITED = 429
_FIRST_BACKOFF_SECONDS = 0.25
_PAST_THE_END = ". If the model cannot go on past its end token, set ignore_eos: false"

Forcing = Literal["ignore_eos", "min_new_tokens", ""]
"""How to get all the tokens that were asked for. The second is `transformers serve`'s."""


class Client:
    """Use it with `async with`. `fields` are added to every request.

    llama.cpp closes a connection after a stream without saying so, which breaks the next request
    on it. With `keep_alive` None, each request waits to see whether the server does that.
    """

    def __init__(
        self, model: ModelSpec, settings: GenerationSettings, keep_alive: bool | None
    ) -> None:
        assert model.endpoint
        self._endpoint, self._model, self._settings = model.endpoint, model.source, settings
        self._key = _api_key(model.endpoint.api_key_env)
        self.url = f"{model.endpoint.url}/{_ROUTES[settings.api]}"
        self.fields: dict[str, Any] = {}
        self.length_field = LENGTH_FIELDS[0]
        self.forcing: Forcing = ""
        self._recent_prompts: deque[Prompt] = deque()
        """A server that batches requests may repeat one's prompt in another's error."""
        self._secrets = secrets_in(model.endpoint.extra_body)
        self._safe_words: dict[str, str] = {}
        self.in_flight = self.peak_in_flight = 0
        self._keep_alive, self.server_closes = keep_alive, False
        self._transport: asyncio.Transport | None = None

    async def __aenter__(self) -> Self:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        # A compressing proxy would hold tokens back.
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if self._keep_alive is False:
            connector = aiohttp.TCPConnector(limit=0, force_close=True)
        else:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
        self._session = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            headers=headers | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            cookie_jar=aiohttp.DummyCookieJar(),  # A cookie could tie all users to one replica.
            trust_env=False,
            proxy=self._endpoint.proxy,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def generate(
        self, prompt: Prompt, scheduled: int | None = None, last: Mapping[str, Any] | None = None
    ) -> Reply:
        """Send one request, with the `last` word on some of its fields.

        A failure is in the reply's `error`, and raises nothing.
        """
        body, tokens, words, advice = self._body(prompt, last or {}), prompt.tokens, "", ""
        reply = Reply(scheduled or perf_counter_ns(), tokens, prompt.shared)
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        if prompt.chat:
            self._recent_prompts.append(prompt)
            while len(self._recent_prompts) > 2 * self.peak_in_flight:
                self._recent_prompts.popleft()
        try:
            async with asyncio.timeout(None) as deadline:
                with _StallWatch(deadline, self._settings.stall_timeout) as watch:
                    await self._stream(body, reply, watch, tokens)
            reply.ended = perf_counter_ns()
            reply.require_whole()
            reply.require_within(tokens)
        except RequestFailed as error:
            reply.error, words, reply.too_long = str(error), error.words, isinstance(error, TooLong)
            if (
                isinstance(error, StreamError)
                and reply.pieces
                and self.sent_with(prompt).get("ignore_eos")
            ):
                advice = _PAST_THE_END
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 1 else error
            through = f" through {self._endpoint.proxy}" if self._endpoint.proxy else ""
            reply.error = f"cannot connect to {self._endpoint.url}{through}: {cause}"
        except TimeoutError:
            awaited = "it did not end within" if reply.finished else "no token came for"
            reply.error = (
                f"the stream stalled after {len(reply.pieces)} chunks: {awaited} "
                f"{self._settings.stall_timeout:g} s (`stall_timeout`)"
            )
        except (aiohttp.ClientError, OSError) as error:
            reply.error = f"the connection broke after {len(reply.pieces)} chunks"
            words = str(error)
        self.in_flight -= 1
        reply.ended = perf_counter_ns()
        if words:
            reply.error += f": {self.safe(words, prompt)}{advice}"
        if self._keep_alive is None and not reply.error:
            await asyncio.sleep(_CLOSING_SECONDS)
            self.server_closes |= self._transport is not None and self._transport.is_closing()
        return reply

    async def generate_patiently(self, prompt: Prompt, **last: Any) -> Reply:
        """Outside a timed load, wait out a rate limit, for up to `stall_timeout` in all."""
        left, backoff = self._settings.stall_timeout, _FIRST_BACKOFF_SECONDS
        while True:
            reply = await self.generate(prompt, last=last)
            busy = reply.status == RATE_LIMITED or (reply.status == 503 and reply.retry_after)
            wait = max(reply.retry_after or 0, backoff)
            if not busy or (left := left - wait) < 0:
                return reply
            await asyncio.sleep(wait)
            backoff *= 2

    async def model_names(self) -> list[str]:
        """Return the models that the server lists, or none if it has no such list."""
        errors = (aiohttp.ClientError, TimeoutError, ValueError, TypeError, LookupError)
        with suppress(*errors):
            url = f"{self._endpoint.url}/models"
            async with (
                asyncio.timeout(_CONNECT_SECONDS),
                self._session.get(url, allow_redirects=False) as response,
            ):
                listed = json.loads(await _start_of_body(response))["data"]
                return [str(name) for x in listed for name in (x["id"], *(x.get("aliases") or ()))]
        return []

    def safe(self, words: str, prompt: Prompt | None = None) -> str:
        """Return a server's words without the key, `extra_body` and the user's prompts."""
        if words not in self._safe_words:
            prompts = texts_in([x.private for x in (prompt, *self._recent_prompts) if x])
            self._safe_words[words] = safe_words(words, self._key, (*self._secrets, *prompts))
        return self._safe_words[words]

    def sent_with(self, prompt: Prompt) -> dict[str, Any]:
        """Return the fields of a prompt's request, other than its text and its length."""
        fields = {**self.fields, **prompt.fields}
        if self.forcing == "ignore_eos":
            fields["ignore_eos"] = True
        elif self.forcing:
            fields["generation_config"] = json.dumps({self.forcing: prompt.tokens})
        return fields | self._endpoint.extra_body

    def _body(self, prompt: Prompt, last: Mapping[str, Any]) -> bytes:
        chat = self._settings.api == "chat"
        fields = {
            "model": self._model,
            **({"messages": prompt.messages} if chat else {"prompt": prompt.text}),
            self.length_field: prompt.tokens,
            "stream": True,
            **self.sent_with(prompt),
            **last,
        }
        return json.dumps({k: v for k, v in fields.items() if v is not None}).encode()

    async def _stream(self, body: bytes, reply: Reply, watch: "_StallWatch", tokens: int) -> None:
        async with self._session.post(self.url, data=body, allow_redirects=False) as response:
            reply.status = response.status
            if response.status != 200 or response.content_type in ("application/json", "text/html"):
                reply.retry_after = _retry_after(response)
                raise await self._refusal(response)
            events = Events()
            self._transport = response.connection.transport if response.connection else None
            async for read in response.content.iter_any():
                now = perf_counter_ns()
                for data in events.feed(read):
                    if reply.read(data, now):
                        watch.progress = now
                reply.require_within(tokens)
                if reply.done:
                    await _read_to_end(response)
                    return
            for data in events.feed(b"\n\n"):  # The last event may lack its blank line.
                reply.read(data, perf_counter_ns())

    async def _refusal(self, response: aiohttp.ClientResponse) -> RequestFailed:
        words = words_of(await _start_of_body(response))
        if response.status == 200:
            return RequestFailed(
                f"{self.url} answered {response.content_type}, not a stream", words
            )
        answer = (
            f"{self.url} answered {response.status} {responses.get(response.status, '')}".strip()
        )
        if target := response.headers.get("Location"):
            refusal = f"{answer}. Only the given endpoint is contacted, and it redirects to"
            return RequestFailed(refusal, re.split("[?#]", target)[0])
        return RequestFailed(answer, words)


class _StallWatch:
    """Ends a request that makes no progress. Moving a timer for each token would cost more."""

    def __init__(self, deadline: asyncio.Timeout, seconds: float) -> None:
        self._deadline, self._seconds = deadline, seconds
        self.progress = perf_counter_ns()

    def __enter__(self) -> Self:
        self._look()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        left = self._seconds - (perf_counter_ns() - self.progress) / 1e9
        self._timer = asyncio.get_running_loop().call_later(max(left, 0), self._look)
        if left <= 0:
            self._timer.cancel()
            self._deadline.reschedule(0)


async def _start_of_body(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(_MAX_BODY_BYTES)
    except asyncio.IncompleteReadError as ended:
        return ended.partial


def _retry_after(response: aiohttp.ClientResponse) -> float | None:
    """Return the seconds to wait, which HTTP gives as a number or a date, and OpenAI also in ms."""
    with suppress(KeyError, ValueError):
        return max(0.0, float(response.headers["retry-after-ms"]) / 1000)
    text = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(text))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(text).timestamp() - time())
    return None


async def _read_to_end(response: aiohttp.ClientResponse) -> None:
    """Only a connection whose body was read to its end is used again."""
    with suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(_END_OF_BODY_SECONDS):
            await _start_of_body(response)


def _api_key(variable: str | None) -> str:
    if variable is None:
        return ""
    if not (key := os.environ.get(variable, "").strip()):
        raise TargetError(f"api_key_env names {variable}, but that variable is not set")
    if not (key.isascii() and key.isprintable()):
        raise TargetError(f"{variable} holds characters that no API key has")
    return key
