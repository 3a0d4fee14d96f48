"""A server's prompts: made up, the user's chats, or a trace's. None is ever sent twice."""

import json
import os
import random
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmill.data.chats import Chat, Message
from benchmill.data.traces import BLOCK_TOKENS, TraceRow
from benchmill.results.files import write_text

# Common English words, which after a space are one token each in the usual vocabularies.
_WORDS = """
    time year people way day man thing woman life child world school state family student group
    country problem hand part place case week company system program question work government
    number night point home water room mother area money story fact month lot right study book eye
    job word business issue side kind head house service friend father power hour game line end
    member law car city community name president team minute idea kid body information back parent
    face others level office door health person art war history party result change morning reason
    research girl guy moment air teacher force education foot boy age policy process music market
    sense nation plan college interest death experience effect use class control care field role
    effort rate heart show leader light voice wife police mind price report decision son view town
    road arm difference value building action model season society tax director position player
    record paper space ground form event official matter center couple site project activity star
    table need court oil situation cost industry figure street image phone data picture practice
    piece land product doctor wall patient worker news test movie north love support technology
    step baby computer type attention film tree source red green blue white black small large old
    young long short high low good new first last great little own early strong free open clear
    river garden window winter summer island forest bridge letter machine animal village stone fire
"""
WORDS = _WORDS.split()
# So many words give 64 bits of chance, and so no prompt is made twice.
MIN_WORDS = 8
# It keeps a model talking where the server cannot be told to ignore the end of the text.
_INSTRUCTION = "\nWrite a very long story with all of these words."
_MIN_TOKENS_FOR_INSTRUCTION = 64
_MARK_WORDS, _POOL_WORDS = 3, 2**14


@dataclass(slots=True)
class Prompt:
    """What one request asks for."""

    messages: Sequence[Message]
    tokens: int
    """The length of the reply."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    shared: float = 0.0
    """The share of it that the traffic itself repeats, and so a cache may rightly hold."""
    chat: Chat | None = None
    turn: int = 0

    @classmethod
    def of(cls, text: str, tokens: int) -> "Prompt":
        return cls([{"role": "user", "content": text}], tokens)

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)

    @property
    def private(self) -> list[Mapping[str, Any]]:
        """Return the user's own part and the replies to it, without any made-up words."""
        if not self.chat:
            return []
        replies = (message for message in self.messages if message["role"] == "assistant")
        return [*self.chat.messages[: len(self.messages)], *replies, self.fields]


class MadeUpPrompts:
    """Random words, from the first on. No seed decides them, or a rerun would hit a cache."""

    def __init__(self, prompt_len: int) -> None:
        self._random = random.Random()
        self._ending = _INSTRUCTION if prompt_len >= _MIN_TOKENS_FOR_INSTRUCTION else ""

    def of(self, words: int) -> str:
        return " ".join(self._random.choices(WORDS, k=words)) + self._ending


class TracePrompts:
    """Random words, in which a block's text follows from its id. Each instance has its own."""

    def __init__(self, scale: float, words_for: Callable[[int], int], per_word: float) -> None:
        """`words_for` gives the words of a prompt that the server counts as so many tokens."""
        self._scale, self._words_for, self._random = scale, words_for, random.Random()
        self._block = max(round(BLOCK_TOKENS * scale / per_word), 1)
        self._salt = self._random.getrandbits(64)
        # Drawing each word of a long prompt would hold the event loop up for milliseconds.
        self._pool = self._random.choices(WORDS, k=_POOL_WORDS + self._block)
        self._seen: set[int] = set()

    def of(self, arrival: TraceRow) -> Prompt:
        prompt_tokens, output_tokens = scaled(arrival, self._scale)
        count, words = self._words_for(prompt_tokens), list[str]()
        ids, known, prefix = iter(arrival.blocks), 0, self._salt
        while len(words) < count:
            block = next(ids, None)
            prefix = self._random.getrandbits(64) if block is None else hash((prefix, block))
            known += self._block * (prefix in self._seen)
            if block is not None:
                self._seen.add(prefix)
            chance = random.Random(prefix)
            start = chance.randrange(_POOL_WORDS)
            head = chance.choices(WORDS, k=MIN_WORDS)
            words += [*head, *self._pool[start : start + self._block]][: self._block]
        prompt = Prompt.of(" ".join(words[:count]), output_tokens)
        prompt.shared = min(known / count, 1.0)
        return prompt


def scaled(arrival: TraceRow, scale: float) -> tuple[int, int]:
    """Return the tokens of a request's prompt and of its reply."""
    return max(round(arrival.prompt_tokens * scale), 1), max(
        round(arrival.output_tokens * scale), 1
    )


class OwnPrompts:
    """The user's chats in a random order. A later turn follows the server's own reply.

    When they run out they start again, with a few random words after the start that they share
    with other chats. So the server's cache holds what it would of fresh chats, and no more.
    """

    def __init__(
        self,
        chats: Sequence[Chat],
        length_of: Callable[[Chat, int], int],
        seed: int,
        bookmark: Path | None,
    ) -> None:
        """Repeats, targets and reruns that share a server's cache go on from the `bookmark`."""
        self._chats, self._length_of, self._bookmark = list(chats), length_of, bookmark
        saved = json.loads(bookmark.read_bytes()) if bookmark and bookmark.exists() else (seed, 0)
        self._seed, self._started = map(int, saved)
        random.Random(self._seed).shuffle(self._chats)
        self._openings = sorted(map(_opening, chats))
        self._waiting: deque[Prompt] = deque()

    def next(self) -> Prompt:
        if self._waiting:
            return self._waiting.popleft()
        laps, place = divmod(self._started, len(self._chats))
        self._started += 1
        chat = self._chats[place]
        *before, last = chat.messages[: chat.turns()[0]]
        opening, text = _opening(chat), last["content"]
        place = bisect_left(self._openings, opening)
        others = (self._openings[n] for n in (place - 1, place + 1) if 0 <= n < len(self._chats))
        common = max((common_start(opening, x) for x in others), default=0)
        if laps:
            cut = text.rfind(" ", 0, max(common - len(opening) + len(text), 0)) + 1
            mark = MadeUpPrompts(0).of(_MARK_WORDS)
            last = last | {"content": f"{text[:cut]}({mark}) {text[cut:]}"}
        shared = max(common, len(opening) - len(text)) / max(len(opening), 1)
        return Prompt([*before, last], self._length_of(chat, 0), chat.fields, shared, chat)

    def answered(self, prompt: Prompt, reply: str) -> None:
        """Queue the chat's next turn, if it has one."""
        if not (chat := prompt.chat) or (turn := prompt.turn + 1) == len(ends := chat.turns()):
            return
        recorded, *asked = chat.messages[ends[turn - 1] : ends[turn]]
        # A tool's result answers the call that was recorded.
        said = recorded if "tool_calls" in recorded else {"role": "assistant", "content": reply}
        messages, tokens = [*prompt.messages, said, *asked], self._length_of(chat, turn)
        self._waiting.append(Prompt(messages, tokens, chat.fields, 1.0, chat, turn))

    def save(self) -> None:
        if self._bookmark:
            write_text(self._bookmark, json.dumps([self._seed, self._started]))


def common_start(one: str, other: str) -> int:
    """Return how many characters two texts share at their start."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  These are no paths.


def _opening(chat: Chat) -> str:
    """Return the text of a chat's first request."""
    texts = (message["content"] for message in chat.messages[: chat.turns()[0]])
    return "\n".join([*map(str, filter(None, [chat.fields.get("tools")])), *texts])
