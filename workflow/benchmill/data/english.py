"""Built-in English texts, which a language model wrote for benchmill.

Each line of their files is a sample. A tab separates the two texts of a pair.
"""

import random
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Literal

Purpose = Literal["calibration", "check"]


def texts(purpose: Purpose, pairs: bool) -> list[str | tuple[str, str]]:
    """Return them in a fixed random order. Without `pairs`, the two texts of a pair are joined."""
    lines = Path(__file__).with_name(f"english_{purpose}.txt").read_text("utf-8").splitlines()
    random.Random(0).shuffle(lines)
    parts = (line.partition("\t") for line in lines)
    return [(x, y) if y and pairs else f"{x} {y}".strip() for x, _, y in parts]


def passages(source: list[str | tuple[str, str]], count: int, words: int) -> list[str]:
    """Join single texts into `count` passages of so many words, each from another start."""
    single = [text.split() for text in source if isinstance(text, str)]
    starts = (number * len(single) // count for number in range(count))
    endless = (chain.from_iterable(islice(cycle(single), start, None)) for start in starts)
    return [" ".join(islice(each, words)) for each in endless]
