"""Files of chats and prompts, as other tools write them."""

import json

import pyarrow
import pytest
from pyarrow import parquet

from benchmill.data.chats import read_chats
from benchmill.results.status import TargetError

SYSTEM, ASKED, SAID = "Be brief.", "Name a river, please.", "The Nile."
MESSAGES = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": ASKED},
    {"role": "assistant", "content": SAID},
]
TURNS = [{"from": "human", "value": ASKED}, {"from": "gpt", "value": SAID}]
PARTS = [{"role": "user", "content": [{"type": "text", "text": ASKED}]}]
ROWS = [
    {"messages": MESSAGES, "max_tokens": 7},
    {"conversations": TURNS, "system": SYSTEM, "output_len": 7},
    {"Prompt": ASKED, "System Prompt": SYSTEM, "completion": SAID, "output_tokens": "7"},
    {"prompt": MESSAGES[:2], "completion": MESSAGES[2:], "output_length": 7.0},
    {"instruction": ASKED, "input": "", "output": SAID, "system": SYSTEM, "max_new_tokens": 7},
    {"messages": PARTS, "system": SYSTEM, "response": SAID, "max_completion_tokens": 7},
    {"custom_id": "1", "body": {"messages": MESSAGES, "max_tokens": 7}},
]


def write(path, rows):
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1), "utf-8-sig")
    else:
        path.write_text("".join(json.dumps(row) + "\r\n" for row in rows))
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])
@pytest.mark.parametrize("row", ROWS, ids=lambda row: "-".join(row))
def test_every_form_gives_the_same_chat(tmp_path, row, suffix):
    (chat,), unused = read_chats(write(tmp_path / f"chats{suffix}", [row]))
    assert (chat.messages, chat.output_len, chat.turns(), unused) == (MESSAGES, 7, [2], [])


def test_a_spreadsheet_keeps_its_system_prompt_and_names_what_is_unused(tmp_path):
    path = tmp_path / "chats.csv"
    path.write_text(f"system;text;max_tokens;timestamp\n{SYSTEM};{ASKED};7;1\n;{ASKED};;2\n")
    (first, second), unused = read_chats(path)
    assert (first.messages, first.output_len, first.bare) == (MESSAGES[:2], 7, False)
    assert (second.messages, second.output_len, second.bare) == (MESSAGES[1:2], None, True)
    assert unused == ["timestamp"]


@pytest.mark.parametrize(
    ("row", "passed_over"),
    [
        ({"prompt": ASKED, "input": SAID}, "input"),
        ({"prompt": ASKED, "instruction": SAID}, "instruction"),
        ({"messages": PARTS, "context": SAID}, "context"),
        ({"messages": PARTS, "conversations": TURNS}, "conversations"),
    ],
)
def test_a_text_that_is_not_sent_is_named(tmp_path, row, passed_over):
    (chat,), unused = read_chats(write(tmp_path / "chats.jsonl", [row]))
    assert (chat.messages, unused) == (MESSAGES[1:2], [passed_over])


def test_each_reply_that_is_asked_for_is_a_turn(tmp_path):
    rows = [{"conversations": x} for x in ([TURNS[1], *TURNS, TURNS[0], TURNS[0]], [], TURNS[1:])]
    chats, _ = read_chats(write(tmp_path / "share.json", rows))
    assert [chat.turns() for chat in chats] == [[2, 5], []]
    (chat,), _ = read_chats(write(tmp_path / "mt.jsonl", [{"turns": ["a", "b"], "tools": "[1]"}]))
    assert (chat.turns(), chat.fields) == ([1, 3], {"tools": [1]})


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"messages": [{"role": "king", "content": "x"}]}, "needs a `role`"),
        ({"messages": [{"role": "user"}]}, "no `content`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "an image"),
        ({"messages": MESSAGES, "max_tokens": 0}, "whole number"),
        ({"messages": MESSAGES, "max_tokens": "many"}, "whole number"),
        ({"messages": "[{"}, "not valid JSON"),
        ({"id": 2}, "no text"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, words):
    with pytest.raises(TargetError, match=f"chats.jsonl:2: .*{words}"):
        read_chats(write(tmp_path / "chats.jsonl", [ROWS[0], row]))
