"""Match names as people type them: in any letter case, and as other tools spell them."""

import unicodedata
from collections.abc import Collection, Mapping
from functools import cache

from benchmill.config.document import Node, nearest
from benchmill.runtimes.registry import RUNTIMES

_SYNONYMS = (
    ("fp64", "float64", "double"),
    ("fp32", "float32", "float", "single"),
    ("fp16", "float16", "half"),
    ("bf16", "bfloat16"),
    ("amp-fp16", "amp", "amp-float16"),
    ("amp-bf16", "amp-bfloat16"),
    ("cuda", "gpu"),
    ("training", "train"),
    ("channels-last", "nhwc"),
    ("contiguous", "nchw"),
    ("synthetic", "syntetic"),  # As ConvNets' own flag spells it.
    ("all-reduce", "allreduce"),
    ("all-gather", "allgather"),
    ("reduce-scatter", "reducescatter"),
    ("all-to-all", "alltoall"),
    ("htod", "h2d"),
    ("dtoh", "d2h"),
    ("dtod", "d2d"),
)


@cache
def _usual_spellings() -> dict[str, str]:
    runtimes = ((name, *runtime.aliases) for name, runtime in RUNTIMES.usable.items())
    return {word: words[0] for words in (*runtimes, *_SYNONYMS) for word in words}


def spelled(word: str, names: Collection[str]) -> str | None:
    """Return the name that `word` is a spelling of, or None unless exactly one fits."""
    if (word := word.strip()) in names:
        return word
    # Case alone comes first: efficientnet-b0 and efficientnet_b0 are two models.
    for fold in (str.lower, _canonical):
        wanted = fold(word)
        if matches := {name for name in names if fold(name) == wanted}:
            return matches.pop() if len(matches) == 1 else None
    return None


def _canonical(word: str) -> str:
    word = unicodedata.normalize("NFKC", word).lower().replace("_", "-")
    return _usual_spellings().get(word, word)


def choice(node: Node, names: Collection[str], what: str) -> str:
    word = node.name(what)
    if (name := spelled(word, names)) is None:
        listed = " For several, write a list: [a, b]." if "," in word else ""
        raise node.error(f"unknown {what} {word!r}. {nearest(word, names)}{listed}")
    return name


def respelled(entries: Mapping[str, Node], known: Collection[str]) -> dict[str, Node]:
    """Return `entries`, with each spelling of a known key replaced by that key."""
    renamed: dict[str, Node] = {}
    for key, node in entries.items():
        if (name := spelled(key, known) or key) in renamed:
            raise node.error(f"duplicate key {name!r}; it is also at {renamed[name].where}")
        renamed[name] = node
    return renamed


def known_entries(
    entries: Mapping[str, Node], known: Collection[str], what: str
) -> dict[str, Node]:
    """Return `entries` under their known keys, and raise for any other key."""
    renamed = respelled(entries, known)
    for key, node in renamed.items():
        if key not in known:
            raise node.error(f"unknown key {key!r} in {what}. {nearest(key, known)}")
    return renamed
