"""Read chats and prompts: OpenAI's `messages`, ShareGPT, or a column of text. Needs no torch."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from benchmill.data.columns import KNOWN, NO_LABEL, choose, plain
from benchmill.data.tables import READERS, read_records
from benchmill.results.status import TargetError
from benchmill.spec.model import Columns

FORMATS = "CSV, TSV, JSON, JSON Lines or Parquet"
MAX_TOKENS = 10_000_000

Message = dict[str, Any]
"""As OpenAI: `role`, `content` as a string, and any `name`, `tool_calls` or `tool_call_id`."""

_CHATS = ("messages", "conversations", "conversation", "turns")
_SYSTEM = ("system", "system_prompt", "system_message")
_CONTEXT = ("input", "context")
_REPLY = ("completion", "response", "output", "answer")
OUTPUT_LENGTHS = (
    *("output_length", "output_len", "output_tokens", "output_tokens_count", "expected_output_len"),
    *("max_completion_tokens", "max_tokens", "max_new_tokens", "max_output_tokens"),
)
_JSON_FIELDS = ("tools", "response_format", "chat_template_kwargs")
_NUMBER_FIELDS = ("temperature", "top_p")
_FIELDS = (*_JSON_FIELDS, *_NUMBER_FIELDS, "tool_choice", "reasoning_effort", "stop")
# Other load generators obey these, so the user is told that they are not.
_UNUSED = (
    *("timestamp", "delay", "session_id", "hash_ids", "input_length", "history", "prefix", "n"),
    *("image", "images", "audio", "audios", "video", "videos", "model", "functions", "extra"),
)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    "observation": "tool",
}
_KEPT = ("name", "tool_calls", "tool_call_id")
_WANTED = {*_CHATS, *_SYSTEM, *_CONTEXT, *_REPLY, *OUTPUT_LENGTHS, *_FIELDS, "instruction", "body"}


@dataclass(frozen=True)
class Chat:
    """One row of a file."""

    line: int
    messages: Sequence[Message]
    """All of them: the system prompt, each turn, and the recorded replies."""
    output_len: int | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    """What else the row puts in its request, such as `tools`."""
    bare: bool = False
    """Whether the row was a text with no roles. It is then one user's message."""

    def turns(self) -> list[int]:
        """Return, for each reply that the chat asks for, how many messages come before it."""
        roles = [*(message["role"] for message in self.messages), "assistant"]
        asking = ("user", "tool")
        return [
            n for n in range(1, len(roles)) if roles[n - 1] in asking and roles[n] == "assistant"
        ]


class ChatFile(NamedTuple):
    chats: Sequence[Chat]
    unused: Sequence[str]
    """Its columns that would change a load and are not obeyed, which the user must be told."""


def holds_chats(path: Path) -> bool:
    return path.suffix.lower() in (*READERS, ".json")


def read_chats(path: Path, text_column: str | None = None) -> ChatFile:
    """Return the file's chats, which are shared and must not be changed."""
    stat = path.stat()
    return _read(path, text_column, stat.st_size, stat.st_ctime_ns)


@lru_cache(maxsize=4)
def _read(path: Path, text_column: str | None, _size: int, _changed: int) -> ChatFile:
    columns = Columns(text=text_column, label=NO_LABEL)
    wanted = _WANTED | KNOWN | {plain(text_column or "text")}
    names, rows = read_records(path, columns, wanted)
    if rows and all(isinstance(row.get("body"), dict) for _, row in rows):  # OpenAI's batch files.
        rows = [(line, row["body"]) for line, row in rows]
        names = list(dict.fromkeys(name for _, row in rows for name in row))
    if not rows:
        raise TargetError(f"{path} holds no texts")
    keys = _text_keys(path, names, columns)
    # ShareGPT has conversations with nothing in them.
    chats = [x for n, row in rows if (x := chat_of(f"{path}:{n}", n, row, keys)).messages]
    if not any(chat.turns() for chat in chats):
        raise TargetError(f"{path} holds no message from a user")
    ignored = {*_UNUSED, *_CHATS, *_CONTEXT, "instruction"} - set(keys)
    unused = [name for name in names if name in ignored]
    return ChatFile(chats, unused)


def _text_keys(path: Path, names: Sequence[str], columns: Columns) -> list[str]:
    """Return the column of the chats, or the columns whose texts make the user's message."""
    if not columns.text:
        if chats := [name for name in _CHATS if name in names]:
            return chats[:1]
        if "instruction" in names and "prompt" not in names:  # Alpaca and Dolly.
            return ["instruction", *_CONTEXT]
    places = choose(str(path), names, columns)[:2]
    return [*(names[place] for place in places if place is not None), "context"]


def chat_of(where: str, line: int, row: Mapping[str, Any], keys: Sequence[str]) -> Chat:
    """Make a chat of a row. The first of `keys` names its messages or its text."""
    row = {key: value for key, value in row.items() if value is not None and value != ""}
    first = row.get(keys[0])
    if keys[0] in _CHATS and isinstance(first, str):
        first = _parsed(where, keys[0], first)
    if keys[0] == "turns" and isinstance(first, list) and all(isinstance(x, str) for x in first):
        # MT-Bench records no replies.
        pairs = (
            [{"role": "user", "content": x}, {"role": "assistant", "content": ""}] for x in first
        )
        messages = [message for pair in pairs for message in pair][:-1]
    elif isinstance(first, list):
        messages = [_message(where, item) for item in first]
    elif first is None or not _text(where, keys[0], first).strip():
        raise TargetError(f"{where}: this row has no text; fill or remove it")
    else:
        texts = (_text(where, key, row.get(key, "")).strip() for key in dict.fromkeys(keys))
        messages = [{"role": "user", "content": "\n\n".join(filter(None, texts))}]
    roles = [message["role"] for message in messages]
    for key in _present(row, _SYSTEM, keys)[:1] if roles and "system" not in roles else ():
        messages.insert(0, {"role": "system", "content": _text(where, key, row[key])})
    for key in _present(row, _REPLY, keys)[:1] if roles[-1:] == ["user"] else ():
        if isinstance(reply := row[key], str):
            messages.append({"role": "assistant", "content": reply})
        elif isinstance(reply, list) and all(isinstance(item, dict) for item in reply):
            messages += [_message(where, item) for item in reply]
    lengths = [count_of(where, key, row[key]) for key in _present(row, OUTPUT_LENGTHS, keys)]
    bare = len(messages) == 1 and not isinstance(first, list)
    return Chat(line, messages, lengths[0] if lengths else None, dict(_fields(where, row)), bare)


def count_of(where: str, key: str, value: Any, least: int = 1) -> int:
    """Return a cell's number of tokens."""
    try:
        number = -1.0 if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = -1.0
    if not (number.is_integer() and least <= number <= MAX_TOKENS):
        raise TargetError(f"{where}: `{key}` must be a whole number from {least} to {MAX_TOKENS:,}")
    return int(number)


def _present(row: Mapping[str, Any], names: Sequence[str], taken: Sequence[str]) -> list[str]:
    return [name for name in names if name in row and name not in taken]


def _fields(where: str, row: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key in _present(row, _FIELDS, ()):
        as_text = isinstance(row[key], str) and key in (*_JSON_FIELDS, *_NUMBER_FIELDS)
        yield key, _parsed(where, key, row[key]) if as_text else row[key]


def _parsed(where: str, key: str, text: str) -> Any:
    """CSV holds a list, an object or a number as text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise TargetError(f"{where}: `{key}` is not valid JSON") from None


def _text(where: str, key: str, value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise TargetError(f"{where}: `{key}` must be one string or number")
    return str(value)


def _message(where: str, item: Any) -> Message:
    named = item.get("role") or item.get("from") if isinstance(item, dict) else None
    if not (role := _ROLES.get(str(named).casefold())):
        raise TargetError(
            f"{where}: each message needs a `role` or a `from`, which is one of {', '.join(_ROLES)}"
        )
    kept = {key: item[key] for key in _KEPT if item.get(key)}
    content = next((item[key] for key in ("content", "value") if item.get(key) is not None), None)
    if isinstance(content, list):
        if not all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
            raise TargetError(f"{where}: a message holds an image or a sound; only text is read")
        content = "\n".join(part["text"] for part in content)
    if content is None and "tool_calls" not in kept:
        raise TargetError(f"{where}: a message has no `content` or `value`")
    return {"role": role, "content": _text(where, "content", content or ""), **kept}
