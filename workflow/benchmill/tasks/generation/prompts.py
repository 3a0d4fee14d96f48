"""A server's prompts, made up or the user's. None is repeated while there is another."""

import json
import random
from collections.abc import Sequence
from pathlib import Path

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


class MadeUpPrompts:
    """Random words, from the first on. No seed decides them, or a rerun would hit a cache."""

    def __init__(self, prompt_len: int) -> None:
        self._random = random.Random()
        self._ending = _INSTRUCTION if prompt_len >= _MIN_TOKENS_FOR_INSTRUCTION else ""

    def of(self, words: int) -> str:
        return " ".join(self._random.choices(WORDS, k=words)) + self._ending


class OwnPrompts:
    """The user's texts in a random order, going on from where `bookmark` says they were left.

    Repeats, targets and reruns share the bookmark, since they share the server's cache.
    """

    def __init__(self, texts: Sequence[str], bookmark: Path) -> None:
        self._texts, self._bookmark = list(texts), bookmark
        new = random.getrandbits(32), 0
        saved: Sequence[int] = json.loads(bookmark.read_bytes()) if bookmark.exists() else new
        self._seed, self._sent = saved
        random.Random(self._seed).shuffle(self._texts)

    def __iter__(self) -> "OwnPrompts":
        return self

    def __next__(self) -> str:
        self._sent += 1
        return self._texts[(self._sent - 1) % len(self._texts)]

    @property
    def repeated(self) -> bool:
        return len(set(self._texts[: self._sent])) < self._sent

    def save(self) -> None:
        write_text(self._bookmark, json.dumps([self._seed, self._sent]))
