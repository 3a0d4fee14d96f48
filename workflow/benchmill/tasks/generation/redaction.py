"""Make a server's words safe to save. It may repeat the key or a prompt, in any encoding."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from benchmill.spec.secrets import masked
from benchmill.spec.text import printable

_MAX_LENGTH = 500
_KEY_START = 12
_CUT = "[...]"
_PLAIN_WORD = re.compile(r"""[(\["'`]*([A-Za-z][A-Za-z_.'-]{0,23}?|\d{1,7})[)\]"'`.,:;!?]*""")
# Between two words that are the server's own, one of these is taken for its own too.
_FILLERS = frozenset(
    ("a", "an", "and", "are", "be", "for", "in", "is", "it", "not", "of", "or", "the", "this", "to")
)
_NUMBER_LIST = re.compile(r"\d+(,? +\d+){2,}")


def safe_words(words: str, key: str, private: Iterable[str]) -> str:
    """Return the start of a message, without the key or anything of the `private` texts."""
    words = masked(words, [key])
    if len(key) > _KEY_START:  # It may have been cut short.
        words = re.sub(rf"{re.escape(key[:_KEY_START])}[\w%+/=.-]*", "*" * _KEY_START, words)
    words = " ".join(words[:_MAX_LENGTH].split())
    if texts := "".join(private).casefold().replace("\n", ""):
        words = _without(texts, words)
    return printable(words)


def texts_in(value: object) -> Iterator[str]:
    """Yield the user's own strings in messages or fields, which leaves out keys and roles."""
    if isinstance(value, Mapping):
        yield from texts_in([item for key, item in value.items() if key != "role"])
    elif isinstance(value, list | tuple):
        yield from (text for item in value for text in texts_in(item))
    elif isinstance(value, str):
        yield value


def _parts(word: str) -> list[str]:
    """A word of a prompt may be joined to the server's own, as in `input.word`."""
    return [word, *re.findall(r"[a-z]{3,}", word)]


def _without(texts: str, words: str) -> str:
    """Keep only plain words that are nowhere in `texts`. So what is escaped or encoded goes too."""
    tokens = _NUMBER_LIST.sub(_CUT, words).split()
    plain = [found and found[1].casefold() for found in map(_PLAIN_WORD.fullmatch, tokens)]
    own = [word is not None and not any(x in texts for x in _parts(word)) for word in plain]
    kept = [
        own[n] or (word in _FILLERS and 0 < n < len(own) - 1 and own[n - 1] and own[n + 1])
        for n, word in enumerate(plain)
    ]
    runs = groupby(zip(tokens, kept, strict=True), lambda pair: pair[1])
    return " ".join(" ".join(token for token, _ in run) if keep else _CUT for keep, run in runs)
