"""A server on loopback with known timings, and the habits of the real ones.

python -m tests.doubles.llm_server JSON [--HABIT JSON]...    prints its URL, and serves until ended

A token is a word. `GET /truth` lists when each reply's tokens were really written.
"""

import asyncio
import json
import sys
import threading
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from time import perf_counter
from urllib.parse import urlsplit

TEMPLATE_TOKENS = 11
_FOR_EVER = {
    "stall": ": ping",
    "finishing": 'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}',
    "blanks": 'data: {"choices": [{"delta": {"content": ""}}]}',
}
_STANDARD = {"model", "messages", "prompt", "max_tokens", "stream", "stream_options"}


@dataclass
class Habits:
    ttft: float = 0.03
    tpot: float = 0.003
    role: str = "with-first"
    """`at-once` comes before the prefill, `apart` just before the first text."""
    usage: str = "last"
    """`last` has a chunk of its own with no choices; or `beside`, `each`, `none`."""
    done: bool = True
    knows: tuple = ("ignore_eos",)
    refuses_unknown: int = 0
    """The status for a field that it does not know, or 0 to ignore one."""
    stops_after: int | None = None
    """The model ends its text here, unless it is told not to."""
    per_chunk: int = 1
    first_chunk: int | None = None
    reasoning: str = ""
    reasoning_tokens: int = 4
    tool_call: bool = False
    timings: bool = False
    pings: bool = False
    split_bytes: bool = False
    newline: str = "\n"
    caches: bool = False
    slots: int | None = None
    """Requests beyond so many wait their turn."""
    gathers: tuple = (0, 0)
    """After so many requests, it answers none until so many more have come."""
    rejects_beyond: int | None = None
    key: str = ""
    any_model: bool = False
    context: int = 4096
    truncates: bool = False
    fault: str = ""
    """What happens in mid-stream: error, error-text, break, cut, stall, garbage, endless, die,
    filter, finishing (over and over), blanks or one-event (which never ends)."""
    fault_from: int = 0
    fault_every: int = 1
    length_field: str = "max_tokens"
    """The one that it obeys. It refuses the other if that is `max_tokens`, unless it `overruns`."""
    overruns: int = 0
    """The tokens that it generates where it was not given its `length_field`."""
    hidden_tokens: int = 0
    """So many tokens of reasoning come first, and are counted but not streamed."""
    deployment: str = ""
    """A further name that it takes, and does not list."""
    quota: tuple = (0, 0.0)
    """After each so many requests, it answers 429 for so many seconds."""
    refusal: object = None
    """It takes a prompt, and returns the body of a 422, or None to serve it."""
    redirect: str = ""
    closes: bool = False
    """Soon after a stream it closes the connection, and answers nothing more on it."""
    names_replies: bool = False
    """Each reply ends with its `id` in `GET /truth`."""
    port: int = 0
    loads_for: float = 0
    """For so many seconds it answers 503."""
    logs: bool = False
    """It prints each request."""
    speaks: object = None
    """It takes a request, and returns the text of each of its tokens."""
    swaps: bool = False
    """A reply is that of the request before, while that one is in flight."""


DIALECTS = {
    "vllm": {"role": "apart", "reasoning": "reasoning", "caches": True, "stops_after": 3},
    "sglang": {"role": "apart", "reasoning": "reasoning_content", "per_chunk": 4, "pings": True},
    "tensorrt-llm": {"usage": "each", "refuses_unknown": 400, "per_chunk": 5, "first_chunk": 1},
    "llama.cpp": {
        "usage": "beside",
        "timings": True,
        "caches": True,
        "any_model": True,
        "closes": True,
    },
    "ollama": {"knows": (), "reasoning": "reasoning", "truncates": True, "split_bytes": True},
    "transformers": {
        "role": "at-once",
        "done": False,
        "knows": ("generation_config",),
        "refuses_unknown": 422,
        "stops_after": 3,
    },
    "tools": {"tool_call": True, "newline": "\r\n", "split_bytes": True},
}


@dataclass
class Server:
    habits: Habits
    url: str = ""
    requests: list = field(default_factory=list)
    truth: list = field(default_factory=list)
    seen: set = field(default_factory=set)
    active: int = 0
    dead: bool = False
    paths: list = field(default_factory=list)
    admitted: int = 0
    closed_until: float = 0

    async def start(self):
        self._slots = asyncio.Semaphore(self.habits.slots) if self.habits.slots else nullcontext()
        port, self._ready = self.habits.port, perf_counter() + self.habits.loads_for
        self.listener = await asyncio.start_server(self._serve, "127.0.0.1", port, backlog=4096)
        self.url = f"http://127.0.0.1:{self.listener.sockets[0].getsockname()[1]}/v1"

    async def _serve(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while not self.dead:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")
                headers = {k.lower(): v for k, _, v in (x.partition(": ") for x in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                await self._answer(first.split()[1], headers, body, writer, perf_counter())
        writer.close()

    async def _answer(self, path, headers, body, writer, arrived):
        habits = self.habits
        if self.dead:
            raise ConnectionError
        self.paths.append(path)
        path = urlsplit(path).path  # As a proxy, it is sent the whole URL.
        if path == "/truth":
            truth, self.truth = self.truth, []
            return _send(writer, 200, truth)
        if arrived < self._ready:
            return _send(writer, 503, {"error": "Loading"})
        if habits.redirect:
            return _send(writer, 307, {}, f"Location: {habits.redirect}\r\n")
        if habits.key and (given := headers.get("authorization")) != f"Bearer {habits.key}":
            return _send(writer, 401, {"error": {"message": f"Incorrect API key: {given}"}})
        if path == "/v1/models":
            return _send(writer, 200, {"data": [{"id": "tiny"}]})
        if path not in ("/v1/chat/completions", "/v1/completions"):
            return _send(writer, 404, {"detail": "Not Found"})
        self.requests.append(request := json.loads(body))
        if habits.logs:
            print("received", request, flush=True)
        if habits.refuses_unknown and (unknown := request.keys() - _STANDARD - {*habits.knows}):
            return _send(writer, habits.refuses_unknown, {"detail": f"Unexpected: {unknown}"})
        if habits.length_field not in request and not habits.overruns:
            message = f"Use '{habits.length_field}' with this model."
            return _send(writer, 400, {"error": {"message": message}})
        request = request | {"max_tokens": request.get(habits.length_field, habits.overruns)}
        if (wait := self.closed_until - arrived) > 0:
            return _send(writer, 429, {"error": "Quota"}, f"retry-after-ms: {1e3 * wait + 1}\r\n")
        self.admitted += 1
        if habits.quota[0] and self.admitted % habits.quota[0] == 0:
            self.closed_until = arrived + habits.quota[1]
        if request["model"] not in ("tiny", habits.deployment) and not habits.any_model:
            message = f"The model `{request['model']}` does not exist."
            return _send(writer, 404, {"object": "error", "message": message})
        text = request.get("prompt") or " ".join(x["content"] for x in request["messages"])
        if habits.refusal and (refusal := habits.refusal(text)):
            return _send(writer, 422, refusal)
        length = len(text.split()) + TEMPLATE_TOKENS * ("messages" in request)
        if length + request["max_tokens"] > habits.context and not habits.truncates:
            message = f"This model's maximum context length is {habits.context} tokens."
            return _send(writer, 400, {"error": {"message": message}})
        if habits.rejects_beyond is not None and self.active >= habits.rejects_beyond:
            return _send(writer, 429, {"error": "Too many requests"})
        starts = {*accumulate(text.split(), lambda *x: hash(x))} if habits.caches else set()
        cached = min(
            len(starts & self.seen) + TEMPLATE_TOKENS * ("messages" in request), length - 1
        )
        self.seen |= starts
        while 0 < len(self.requests) - habits.gathers[0] < habits.gathers[1]:
            await asyncio.sleep(0.01)
        self.active += 1
        try:
            await self._stream(request, min(length, habits.context), cached, writer, arrived)
        finally:
            self.active -= 1

    async def _stream(self, request, length, cached, writer, arrived):
        habits, chat, number = self.habits, "messages" in request, len(self.requests)
        spoken = self.requests[-2] if habits.swaps and self.active > 1 else request
        said = habits.speaks and habits.speaks(spoken | {"max_tokens": request["max_tokens"]})
        faulty = number > habits.fault_from and number % habits.fault_every == 0
        fault = habits.fault if faulty else ""
        wants_usage = "stream_options" in request and habits.usage != "none"

        async def write(text, end="\n\n"):
            data = f"{text}{end}".replace("\n", habits.newline).encode()
            cut = data.find("é".encode()) + 1 if habits.split_bytes else 0
            for part in filter(None, (data[:cut], data[cut:])):
                writer.write(b"%x\r\n%s\r\n" % (len(part), part))
            await writer.drain()

        async def event(choices, **more):
            body = {"model": "tiny", "choices": choices, **more}
            await write(f"data: {json.dumps(body, ensure_ascii=False)}")

        def choice(delta, finish=None):
            content = {"delta": delta} if chat else {"text": delta.get("content", "")}
            return [{"index": 0, **content, "finish_reason": finish}]

        def usage(count):
            details = {"cached_tokens": cached} if habits.caches and not habits.timings else None
            counts = {"prompt_tokens": length, "completion_tokens": count}
            counts["completion_tokens_details"] = {
                "reasoning_tokens": min(habits.hidden_tokens, count)
            }
            return {"usage": counts | {"prompt_tokens_details": details}} if wants_usage else {}

        writer.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
            b"Transfer-Encoding: chunked\r\n\r\n"
        )
        if habits.role == "at-once":
            await event(choice({"role": "assistant"}))
        count, sent, times = self._output_length(request), 0, []
        async with self._slots:
            start = perf_counter() if habits.slots else arrived
            first_size = habits.first_chunk or habits.per_chunk
            while sent < count or fault == "endless":
                size = min(habits.per_chunk if sent else first_size, max(count - sent, 1))
                if habits.pings:
                    await write(": ping")
                due = start + habits.ttft + (sent + size - first_size) * habits.tpot
                await asyncio.sleep(due - perf_counter())
                if sent >= count // 2 and fault not in ("", "endless"):
                    return await self._fail(fault, write, writer)
                if not sent and habits.role == "apart":
                    await event(choice({"role": "assistant", "content": ""}))
                delta = self._delta(
                    "".join(said[sent : sent + size]) if said else "café " * size, sent, chat
                )
                sent += size
                if sent <= habits.hidden_tokens and sent < count:
                    continue
                times.append(perf_counter())
                await event(choice(delta), **(usage(sent) if habits.usage == "each" else {}))
        tpot = (times[-1] - times[0]) / max(count - first_size, 1)
        ends = {"id": number, "first": times[0], "last": times[-1]}
        self.truth.append({"ttft": times[0] - arrived, "tpot": tpot, **ends})
        timings = {"timings": {"cache_n": cached, "prompt_ms": 1e3 * habits.ttft}}
        beside = (usage(count) if habits.usage == "beside" else {}) | (
            timings if habits.timings else {}
        )
        await event(choice({}, "length" if count == request["max_tokens"] else "stop"), **beside)
        if wants_usage and habits.usage != "beside":
            await event([], **usage(count))
        if habits.names_replies:
            await event([], timings={"id": number})
        if habits.done:
            await write("data: [DONE]")
        writer.write(b"0\r\n\r\n")
        if habits.closes:
            await asyncio.sleep(0.002)
            raise ConnectionError

    def _output_length(self, request):
        known = {key: value for key, value in request.items() if key in self.habits.knows}
        least = json.loads(known.get("generation_config", "{}")).get("min_new_tokens", 0)
        if known.get("ignore_eos") or self.habits.stops_after is None:
            return request["max_tokens"]
        return min(max(self.habits.stops_after, least), request["max_tokens"])

    def _delta(self, text, sent, chat):
        if chat and self.habits.reasoning and sent < self.habits.reasoning_tokens:
            return {self.habits.reasoning: text, "content": None}
        if chat and self.habits.tool_call:
            return {"tool_calls": [{"index": 0, "function": {"arguments": text}}]}
        return {"content": text}

    async def _fail(self, fault, write, writer):
        if fault in ("error", "error-text"):
            words = "<b>The engine</b> fell over"
            await write(
                f"data: {json.dumps({'error': {'message': words} if fault == 'error' else words})}"
            )
            await write("data: [DONE]")
        elif fault == "garbage":
            await write("data: {not json")
        elif fault == "filter":
            await write('data: {"choices": [{"delta": {}, "finish_reason": "content_filter"}]}')
        elif fault == "one-event":
            while True:
                await write(f"data: {'x' * 2**16}", end="\n")
        elif fault in _FOR_EVER:
            while True:
                await write(_FOR_EVER[fault])
                await asyncio.sleep(0.02)
        elif fault in ("break", "die"):
            if fault == "die":
                self.dead = True
                self.listener.close()
            raise ConnectionError
        writer.write(b"0\r\n\r\n")


def _send(writer, status, body, headers=""):
    data = json.dumps(body).encode()
    head = f"HTTP/1.1 {status} Status\r\nContent-Type: application/json\r\n{headers}"
    writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)


def _server(dialect="", **habits):
    return Server(Habits(**DIALECTS.get(dialect, {}) | habits))


@contextmanager
def serving(**habits):
    """Serve in a thread of this process."""
    server, started, state = _server(**habits), threading.Event(), {}

    async def main():
        await server.start()
        state.update(loop=asyncio.get_running_loop(), stop=asyncio.Event())
        started.set()
        await state["stop"].wait()
        server.listener.close()

    thread = threading.Thread(target=asyncio.run, args=(main(),), daemon=True)
    thread.start()
    started.wait()
    try:
        yield server
    finally:
        state["loop"].call_soon_threadsafe(state["stop"].set)
        thread.join()


async def _serve_for_ever(server):
    await server.start()
    print(server.url, flush=True)
    while not server.dead:
        await asyncio.sleep(0.1)
    sys.exit("out of memory")


if __name__ == "__main__":
    flags = zip(sys.argv[2::2], sys.argv[3::2], strict=True)
    given = json.loads(sys.argv[1]) | {flag[2:]: json.loads(value) for flag, value in flags}
    asyncio.run(_serve_for_ever(_server(**given)))
