"""Tokenise a `data_file` once for training: texts or chats, or a classifier's labelled texts."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmill.data.chats import Chat, read_chats
from benchmill.data.texts import read_labels, read_texts
from benchmill.models.classes import classes_of
from benchmill.models.store import read_facts
from benchmill.models.tokens import Tokens, load_tokenizer, padding_id, read_tokens, tokenize
from benchmill.results.status import TargetError
from benchmill.spec.hashing import digest
from benchmill.spec.jobs import MeasureJob
from benchmill.spec.model import Columns

# A tokenizer's results take a hundred times the memory of its ids.
_AT_ONCE = 512
COUNTED = "counted"
"""The field of a language model's batch that is 1 for the tokens to predict."""

Spans = list[tuple[int, int]]


def tokens_of(job: MeasureJob, columns: Columns, language: bool) -> Tokens:
    assert job.data_file
    name = f"training-{digest([job.data_file.key, columns.model_dump(), language])}.npz"
    if not (job.model.folder / name).exists():
        make = _for_language_model if language else _for_classifier
        make(job, job.data_file.path, columns).save(job.model.folder / name)
    return read_tokens(job.model.folder, name)


def _for_classifier(job: MeasureJob, path: Path, columns: Columns) -> Tokens:
    model, facts = job.model.instance, read_facts(job.model)
    texts = [(x.text, x.text_pair) if x.text_pair else x.text for x in read_texts(path, columns)]
    named = model.model_copy(update={"texts": path})
    tokens = tokenize(named, facts.input_names, facts.input_shapes, texts)
    labels = read_labels(path, columns, classes_of(model.spec, facts.classes))
    return replace(tokens, labels=np.array(labels) if labels else None)


def _for_language_model(job: MeasureJob, path: Path, columns: Columns) -> Tokens:
    """`types` marks the tokens to predict. A row with none keeps its length, and loses its ids."""
    model, facts = job.model.instance, read_facts(job.model)
    tokenizer, most = load_tokenizer(model), model.seq_len or facts.input_shapes[0][-1]
    rows = list(_encoded(tokenizer, path, read_chats(path, columns.text).chats))
    cut = [(ids[:most], counted[:most]) for ids, counted in rows]
    ids, counted = zip(*((x, y) if y[1:].any() else (x[:0], y[:0]) for x, y in cut), strict=True)
    if not any(map(len, ids)):
        raise TargetError(
            f"{path} has nothing to predict in the first {most} tokens of any row; a text needs "
            "two tokens, and a chat an assistant's reply"
        )
    if (highest := max(row.max(initial=0) for row in ids)) >= facts.classes:
        raise TargetError(
            f"its tokenizer gives the token {highest}, but {model.spec.name} has {facts.classes}"
        )
    padding = {"direction": "right", "pad_id": padding_id(model.spec, tokenizer), "pad_type_id": 0}
    fields = {name: name for name in ("input_ids", "attention_mask")} | {COUNTED: "token_type_ids"}
    return Tokens(
        np.concatenate(ids),
        np.concatenate(counted),
        np.cumsum([0, *map(len, ids)]),
        np.array([len(row) for row, _ in rows]),
        {"fields": fields, "length": most, "max_length": most, "padding": padding},
    )


def _encoded(
    tokenizer: Any, path: Path, chats: Sequence[Chat]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the ids of each row, and which are to be predicted: a whole text, or the replies."""
    texts = all(chat.bare for chat in chats)
    for start in range(0, len(chats), _AT_ONCE):
        some = chats[start : start + _AT_ONCE]
        if texts:
            for ids in tokenizer([x.messages[0]["content"] for x in some], verbose=False).input_ids:
                yield np.array(ids, np.int32), np.ones(len(ids), np.uint8)
            continue
        rendered, replies = zip(*(_rendered(tokenizer, path, chat) for chat in some), strict=True)
        encoded = tokenizer(
            list(rendered),
            add_special_tokens=not tokenizer.chat_template,
            return_offsets_mapping=True,
            verbose=False,
        )
        for ids, offsets, spans in zip(
            encoded.input_ids, encoded.offset_mapping, replies, strict=True
        ):
            ends, counted = np.array([end for _, end in offsets]), np.zeros(len(ids), np.uint8)
            for first, last in spans:
                counted[(ends > first) & (ends <= last)] = 1
            yield np.array(ids, np.int32), counted


def _rendered(tokenizer: Any, path: Path, chat: Chat) -> tuple[str, Spans]:
    """Return a chat as the model reads it, and where its replies lie, with their end marks."""
    messages = list(chat.messages)

    def render(count: int, asking: bool = False) -> str:
        if not tokenizer.chat_template:
            ends = {"assistant": tokenizer.eos_token or "\n"}
            return "".join(x["content"] + ends.get(x["role"], "\n") for x in messages[:count])
        try:
            return tokenizer.apply_chat_template(
                messages[:count],
                tools=chat.fields.get("tools"),
                add_generation_prompt=asking,
                tokenize=False,
            )
        except Exception as error:  # A template can raise anything.
            raise TargetError(
                f"{path}:{chat.line}: the chat template refuses it: {error}"
            ) from None

    whole, spans = render(len(messages)), []
    for number in (n for n, x in enumerate(messages) if n and x["role"] == "assistant"):
        first, last = (
            len(os.path.commonprefix([whole, text]))  # noqa: RUF071
            for text in (render(number, asking=True), render(number + 1))
        )
        # Some templates write a reply in another way while it is the last message.
        reply = messages[number]["content"].strip()
        found = whole.find(reply, first)
        spans.append((first, max(last, found + len(reply) if found >= 0 else 0)))
    return whole, spans
