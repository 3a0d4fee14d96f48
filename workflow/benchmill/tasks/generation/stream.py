"""Read one streamed reply of an OpenAI-compatible server, in any of its dialects."""

import json
from dataclasses import dataclass, field
from typing import Any

_MAX_EVENT_BYTES = 2**24
_MAX_WORDS_LENGTH = 10_000
# From this many tokens to a chunk on, the first chunk is taken to hold several too.
_BUNDLED = 1.5
# A server that does not obey the length may never stop. Some split a token into several chunks.
_MAX_CHUNKS_PER_TOKEN, _SPARE_CHUNKS = 8, 64
_MAX_TOKEN_LENGTH = 1024
_FAILED_ENDINGS = ("error", "abort", "content_filter", "insufficient_system_resource")
# Where providers put reasoning. Some send the same text in two of these.
_REASONING = (
    "reasoning", "reasoning_content", "reasoning_text", "thinking", "reasoning_details",
    "thinking_blocks",
)  # fmt: skip
_IN_PARTS = ("text", "thinking", "summary", "refusal")


class RequestFailed(Exception):
    """The message says why. The server's `words` are apart, since they may repeat a secret."""

    def __init__(self, message: str, words: str = "") -> None:
        super().__init__(message)
        self.words = words


class StreamError(RequestFailed):
    def __init__(self, words: str) -> None:
        super().__init__("the stream carried an error", words)


class TooLong(RequestFailed):
    def __init__(self, asked: int, amount: str) -> None:
        super().__init__(
            f"the server does not stop at the {asked} tokens asked for: it sent {amount}"
        )


class Events:
    """Cuts server-sent events out of reads, which may end anywhere, even inside a character."""

    def __init__(self) -> None:
        self._rest = b""
        self._data = bytearray()

    def feed(self, read: bytes) -> list[bytes]:
        """Return the data of each event that this read completes."""
        *lines, self._rest = (self._rest + read).split(b"\n")
        if len(self._rest) + len(self._data) > _MAX_EVENT_BYTES:
            raise RequestFailed(f"an event of the stream is over {_MAX_EVENT_BYTES >> 20} MiB long")
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data += line[5:].strip() + b"\n"
            elif line.startswith(b"error:"):  # Older versions of llama.cpp.
                raise StreamError(words_of(line[6:]))
            elif not line.strip() and self._data:
                events.append(bytes(self._data[:-1]))
                self._data.clear()
        return events


@dataclass(slots=True)
class Reply:
    """What came back for one request. Times are in ns, by `time.perf_counter_ns`."""

    sent: int
    """Under arrivals, when it was scheduled to be sent."""
    asked: int = 0
    """The tokens that the request asked for."""
    shared: float = 0.0
    """The share of its prompt that a cache may rightly hold."""
    ended: int = 0
    error: str = ""
    too_long: bool = False
    status: int = 0
    retry_after: float | None = None
    """The seconds that a refusal asks us to wait."""
    model: str = ""
    first: int = 0
    first_answer: int = 0
    """The first chunk that was no reasoning."""
    last_text: int = 0
    finished: int = 0
    hit_limit: bool = False
    """The server ended it for its length."""
    done: bool = False
    thoughts: int = 0
    """How many of the `pieces` were reasoning."""
    thinking: bool = False
    """It is inside `<think>`, which a server with no parser for reasoning leaves in the text."""
    calls_tool: bool = False
    pieces: list[str] = field(default_factory=list)
    """The text of each chunk that had any."""
    characters: int = 0
    blanks: int = 0
    """Chunks with no text, after the first with some. vLLM sends one for each special token."""
    counted_tokens: int | None = None
    """The output tokens by the server's `usage`, like the next four."""
    reasoning_tokens: int = 0
    first_chunk_tokens: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    retokenized: int | None = None
    server_timings: dict[str, Any] = field(default_factory=dict)

    def read(self, data: bytes, now: int) -> bool:
        """Take in one event, and return whether it brought the reply any further."""
        if data == b"[DONE]":
            self.done = True
            return True
        try:
            return bool(data) and self._read(json.loads(data), now)
        except (
            ValueError,
            TypeError,
            AttributeError,
            LookupError,
            ArithmeticError,
            RecursionError,
        ):
            raise RequestFailed("an event is not in OpenAI's format", words_of(data)) from None

    def _read(self, event: dict[str, Any], now: int) -> bool:
        if event.get("error") or event.get("object") == "error":
            raise StreamError(_message(event)[:_MAX_WORDS_LENGTH])
        self.model = self.model or str(event.get("model") or "")
        choice = (event.get("choices") or [{}])[0]
        delta = choice.get("delta") or {}
        answer = delta.get("content") or choice.get("text") or ""
        reasoning = ""
        if not (isinstance(answer, str) and answer and len(delta) <= 1):  # Most chunks are.
            reasoning, answer = self._parts(delta, answer)
        if self.thinking or (not self.pieces and answer.lstrip().startswith("<think>")):
            self.thinking = "</think>" not in "".join([*self.pieces[-3:], answer])
            reasoning, answer = reasoning + answer, ""
        reason, before = choice.get("finish_reason"), (self.finished, self.counted_tokens)
        if text := reasoning + answer:
            self.pieces.append(text)
            self.characters += len(text)
            self.first, self.last_text = self.first or now, now
            self.thoughts += bool(reasoning)
            self.first_answer = self.first_answer or (now if answer else 0)
        elif choice and self.pieces and not (reason or self.finished):
            self.blanks += 1
        if reason:
            if reason in _FAILED_ENDINGS:
                raise RequestFailed(f"the server ended the stream with finish_reason {reason!r}")
            self.finished, self.hit_limit = self.finished or now, reason == "length"
        # Groq and Moonshot have places of their own for it.
        if usage := event.get("usage") or choice.get("usage") or _groq_usage(event):
            self._read_usage(usage, is_first_chunk=bool(text) and len(self.pieces) == 1)
        if isinstance(timings := event.get("timings"), dict):
            self.server_timings = timings
            if self.cached_tokens is None and "cache_n" in timings:
                self.cached_tokens = int(timings["cache_n"])
        return bool(text) or (self.finished, self.counted_tokens) != before

    def _parts(self, delta: dict[str, Any], content: Any) -> tuple[str, str]:
        """Return a chunk's reasoning and its answer."""
        reasoning = next(filter(None, (_text_in(delta.get(key)) for key in _REASONING)), "")
        answer = ""
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, dict) and part.get("type") in _REASONING:
                reasoning += _text_in(part)
            else:
                answer += _text_in(part)
        call = _tool_text(delta)
        self.calls_tool |= bool(call)
        return reasoning, answer + call + (delta.get("refusal") or "")

    def _read_usage(self, usage: dict[str, Any], is_first_chunk: bool) -> None:
        if count := usage.get("completion_tokens"):
            self.counted_tokens = max(int(count), self.counted_tokens or 0)
            if is_first_chunk:
                self.first_chunk_tokens = int(count)
        if count := usage.get("prompt_tokens"):
            self.prompt_tokens = int(count)
        if (count := (usage.get("prompt_tokens_details") or {}).get("cached_tokens")) is not None:
            self.cached_tokens = int(count)
        if count := (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"):
            # OpenAI counts them among the completion's tokens, and some others beside those.
            apart = (self.prompt_tokens or 0) + self.tokens + int(count)
            self.reasoning_tokens = 0 if usage.get("total_tokens") == apart else int(count)

    def require_within(self, asked: int) -> None:
        """A longer reply is other work than was asked for. An end token may be counted on top."""
        if (self.counted_tokens or 0) > asked + 1:
            raise TooLong(asked, f"{self.counted_tokens:,}")
        most = _MAX_CHUNKS_PER_TOKEN * asked + _SPARE_CHUNKS
        uncounted = self.ended and self.counted_tokens is None
        if len(self.pieces) > (_BUNDLED * asked + 1 if uncounted else most):
            raise TooLong(asked, f"{len(self.pieces):,} chunks")
        if self.characters > _MAX_TOKEN_LENGTH * asked:
            raise TooLong(asked, f"{self.characters:,} characters")

    def require_whole(self) -> None:
        if not self.finished:
            raise RequestFailed(
                f"the stream ended after {len(self.pieces)} chunks, with no finish_reason"
            )
        if not self.pieces:
            thought = ", but only hidden reasoning; raise output_len" if self.hidden_tokens else ""
            raise RequestFailed(f"the reply held no text{thought}")

    @property
    def tokens(self) -> int:
        return self.counted_tokens or self.retokenized or len(self.pieces)

    @property
    def hidden_tokens(self) -> int:
        """The reasoning that was counted, and was not streamed or only summarised."""
        if not (self.thoughts and self.reasoning_tokens):
            return min(self.reasoning_tokens, max(self.tokens - len(self.pieces), 0))
        shown = sum(map(len, self.pieces[: self.thoughts]))
        per_token = (self.characters - shown) / max(self.tokens - self.reasoning_tokens, 1)
        summarised = self.thoughts < self.reasoning_tokens > _BUNDLED * shown / max(per_token, 1)
        return self.reasoning_tokens if summarised else 0

    @property
    def _timed_pieces(self) -> list[str]:
        """Those that stand for the tokens of TPOT, which a summary of reasoning does not."""
        return self.pieces[self.thoughts :] if self.thoughts and self.hidden_tokens else self.pieces

    @property
    def last(self) -> int:
        """When the last token came. One that has no text shows only in the chunk that finishes."""
        every_token_seen = len(self._timed_pieces) >= self.tokens - self.hidden_tokens
        return self.last_text if every_token_seen else max(self.last_text, self.finished)

    @property
    def ttft(self) -> int:
        return self.first - self.sent

    @property
    def latency(self) -> int:
        return self.last - self.sent

    @property
    def tpot(self) -> int | None:
        """None where all of the text came in one chunk, or in one read."""
        if not (pieces := self._timed_pieces):
            return None
        first = self.first if pieces is self.pieces else self.first_answer
        at_first = self._tokens_in_first_chunk(pieces)
        later = self.tokens - max(self.hidden_tokens + at_first, self.first_chunk_tokens or 0)
        streamed = self.last_text > first or (self.blanks and at_first == 1)
        timed = streamed and later > 0 and self.last > first
        return round((self.last - first) / later) if timed else None

    @property
    def tpot_at_most(self) -> int:
        """Its TPOT, or where that is unknown, the most that it can have been."""
        if (tpot := self.tpot) is not None:
            return tpot
        return self.latency // (self.tokens - 1) if self.tokens > 1 else 0

    def _tokens_in_first_chunk(self, pieces: list[str]) -> int:
        shown = self.tokens - self.hidden_tokens
        if self.first_chunk_tokens or shown < _BUNDLED * (len(pieces) + self.blanks):
            return 1  # `tpot` prefers the server's own count.
        in_text = shown - self.blanks
        by_length = round(in_text * len(pieces[0]) / sum(map(len, pieces)))
        return min(max(by_length, 1), in_text - len(pieces) + 1)


def words_of(body: bytes) -> str:
    """Return a server's message, out of any of the shapes that servers give an error."""
    text = body.decode(errors="replace")
    try:
        text = _message(json.loads(text))
    except (ValueError, RecursionError):
        return text.strip()[:_MAX_WORDS_LENGTH]
    return text[:_MAX_WORDS_LENGTH]


def _message(value: Any) -> str:
    if isinstance(value, list):
        return "; ".join(map(_message, value))
    if isinstance(value, dict) and isinstance(value.get("loc"), list) and "msg" in value:
        # FastAPI's form, whose `input` repeats the request.
        return f"{' '.join(map(str, value['loc']))}: {value['msg']}"
    for key in ("error", "message", "detail") if isinstance(value, dict) else ():
        if value.get(key):
            return _message(value[key])
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _text_in(value: Any) -> str:
    """Mistral, OpenRouter and others send a list of parts in place of a string."""
    if isinstance(value, list):
        return "".join(map(_text_in, value))
    if isinstance(value, dict):
        return "".join(_text_in(value.get(key)) for key in _IN_PARTS)
    return "" + (value or "")


def _groq_usage(event: dict[str, Any]) -> dict[str, Any] | None:
    return event["x_groq"].get("usage") if "x_groq" in event else None


def _tool_text(delta: dict[str, Any]) -> str:
    calls = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
    calls.append(delta.get("function_call") or {})
    return "".join((call.get("name") or "") + (call.get("arguments") or "") for call in calls)
