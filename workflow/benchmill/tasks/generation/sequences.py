"""The tokens that an in-process target is given: its prompts, and the text that it is scored on."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmill.data import english
from benchmill.data.chats import Chat
from benchmill.results.status import TargetError
from benchmill.tasks.generation.prompts import WORDS

_MAX_PASSAGE_IN_PROMPT = 128
_ROW_STRIDE = 53
CONTEXT_TOKENS = 8
"""A window of text starts with so many tokens, which are read and not scored."""
_WINDOW, _MAX_WINDOWS, _MIN_WINDOWS = CONTEXT_TOKENS + 128, 16, 2
# fp32's logits for all windows are kept, so a large vocabulary has fewer of them.
_MAX_LOGITS = 2**27


def make_sequences(
    tokenizer: Any, vocabulary: int, rows: int, prompt_len: int, steps: int, seed: int
) -> tuple[torch.Tensor, str]:
    """Return `rows` sequences of `prompt_len + steps` tokens, and what they are made of.

    A prompt ends inside a passage of English, which goes on after it. A long one starts with random
    words, since a model that had seen the passage before would only have to copy it.
    """
    lead = min(prompt_len, _MAX_PASSAGE_IN_PROMPT)
    text = Path(__file__).with_name("passage.txt").read_text(encoding="utf-8")
    passage = tokenizer.encode(text, add_special_tokens=False) if tokenizer else []
    if len(passage) <= lead + steps or max(passage) >= vocabulary:
        chance = torch.Generator().manual_seed(seed)
        # The lowest ids are special tokens, and one of them may stand for padding.
        ids = torch.randint(
            vocabulary // 8, vocabulary, (rows, prompt_len + steps), generator=chance
        )
        return ids, "random"
    words = tokenizer.encode(" " + " ".join(WORDS), add_special_tokens=False)
    start = [x for x in tokenizer.encode(text)[:1] if x == tokenizer.bos_token_id]
    filler, sequences = random.Random(seed), []
    for row in range(rows):
        offset = (seed + row) * _ROW_STRIDE % (len(passage) - lead - steps)
        tokens = filler.choices(words, k=prompt_len - lead) + passage[offset:][: lead + steps]
        sequences.append(start + tokens[len(start) :])
    return torch.tensor(sequences), "text"


def texts_to_score(chats: Sequence[Chat], half: str | None) -> list[str]:
    """Return the contents of the user's chats in a fixed random order, or else built-in English."""
    if not chats:
        texts = list(map(str, english.texts("check", pairs=False)))
        return texts[half == "second" :: 2] if half else texts
    shuffled = random.Random(0).sample(chats, len(chats))
    # A system prompt that every chat repeats would be most of the text.
    contents = (message["content"] for chat in shuffled for message in chat.messages)
    return list(filter(None, dict.fromkeys(contents)))


def make_windows(
    tokenizer: Any, texts: Sequence[str], vocabulary: int, context: int | None, smoke: bool
) -> torch.Tensor:
    """Join texts by line breaks, and cut them into rows of equal length."""
    length = min(_WINDOW, context or _WINDOW)
    most = min(_MAX_LOGITS // (vocabulary * length), _MIN_WINDOWS if smoke else _MAX_WINDOWS)
    most = max(most, _MIN_WINDOWS)
    start = [x for x in tokenizer.encode("a")[:1] if x == tokenizer.bos_token_id]
    # A runtime ends a row at some special tokens, and takes others for padding.
    special = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special}
    step, tokens = length - len(start), list[int]()
    for text in texts:
        ids = tokenizer.encode(f"{text}\n", add_special_tokens=False, verbose=False)
        tokens += [x for x in ids if x not in special]
        if len(tokens) >= most * step:
            break
    if (count := min(len(tokens) // step, most)) < _MIN_WINDOWS:
        raise TargetError(
            f"the text to score has {len(tokens)} tokens, and needs {_MIN_WINDOWS * step}, in each "
            "half for `tune`; add rows to `data_file`, or leave it out to score built-in text"
        )
    return torch.tensor([start + tokens[n * step : (n + 1) * step] for n in range(count)])
