"""Replies are read from events with made-up times, so that every time has one right value."""

import asyncio
import json

import pytest

from benchmill.tasks.generation.load import Load, most_held
from benchmill.tasks.generation.replies import is_overloaded
from benchmill.tasks.generation.stream import Events, Reply, RequestFailed, words_of


def chunk(finish=None, usage=None, **delta):
    counts = {"usage": {"completion_tokens": usage}} if usage else {}
    return {"choices": [{"delta": delta, "finish_reason": finish}], **counts}


def reply_to(*timed_events):
    reply = Reply(sent=1000)
    for time, event in timed_events:
        reply.read(json.dumps(event).encode(), 1000 + time)
    reply.require_whole()
    return reply


def test_events_survive_any_cut():
    stream = ': ping\n\ndata: {"a": "é"}\r\n\r\nevent: x\ndata:[1,\ndata: 2]\n\ndata: [DONE]\n\n'
    data = stream.encode()
    for cut in range(len(data)):
        events = Events()
        read = events.feed(data[:cut]) + events.feed(data[cut:])
        assert read == ['{"a": "é"}'.encode(), b"[1,\n2]", b"[DONE]"]


def test_time_starts_at_the_first_text_and_ends_at_the_last():
    reply = reply_to(
        (1, chunk(role="assistant", content="")),
        (100, chunk(reasoning="a")),
        (110, chunk(reasoning_content="b")),
        (120, chunk(content="c")),
        (500, chunk("length")),
        (900, {"choices": [], "usage": {"completion_tokens": 3}}),
    )
    assert (reply.ttft, reply.tpot, reply.latency) == (100, 10, 120)
    assert reply.first_answer - reply.sent == 120


def part(kind, **fields):
    return [{"type": kind, **fields}]


@pytest.mark.parametrize(
    "thought",
    [
        {"reasoning": "hm", "reasoning_content": "hm"},
        {"reasoning_text": "hm", "content": None},
        {"thinking": "hm", "content": ""},
        {"reasoning_details": part("reasoning.text", text="hm")},
        {"thinking_blocks": part("thinking", thinking="hm")},
        {"content": part("thinking", thinking=part("text", text="hm"))},
        {"content": part("reasoning", summary=part("summary_text", text="hm"))},
        {"content": "<think></think>"},
    ],
)
@pytest.mark.parametrize(
    "answer",
    [
        {"content": part("text", text="ok")},
        {"refusal": "no"},
        {"function_call": {"arguments": "{}"}},
    ],
)
def test_every_form_of_reasoning_and_answer_is_one_token(thought, answer):
    reply = reply_to(
        (100, chunk(**thought)), (110, chunk(**answer)), (120, chunk("stop", **answer))
    )
    assert (reply.ttft, reply.tpot, reply.tokens, reply.first_answer) == (100, 10, 3, 1110)


def test_a_summary_of_reasoning_is_not_in_tpot():
    """48 tokens of reasoning come as two short chunks at their end, and 16 of answer follow."""
    summary = [(470 + n, chunk(reasoning="I think. ")) for n in range(2)]
    answer = [(490 + 10 * n, chunk(content="word ")) for n in range(16)]
    usage = {"completion_tokens": 64, "completion_tokens_details": {"reasoning_tokens": 48}}
    reply = reply_to(*summary, *answer, (900, chunk("stop") | {"x_groq": {"usage": usage}}))
    assert (reply.tpot, reply.hidden_tokens) == (10, 48)


@pytest.mark.parametrize("counted_on_each", [True, False])
def test_the_first_chunks_tokens_are_not_in_tpot(counted_on_each):
    reply = reply_to(
        (100, chunk(content="abc " * 4, usage=4 * counted_on_each)),
        (140, chunk(content="abc " * 4, usage=8 * counted_on_each)),
        (180, chunk("length", content="abc " * 4, usage=12)),
    )
    assert (reply.tokens, reply.tpot) == (12, 10)


def test_tokens_without_text_last_until_the_finish():
    texts = [(100 + 10 * n, chunk(content="a")) for n in range(8)]
    assert reply_to(*texts, (190, chunk("length", usage=10))).tpot == 10


@pytest.mark.parametrize("with_text", [1, 3, 64])
def test_an_empty_chunk_is_a_step(with_text):
    steps = [(100 + 5 * n, chunk(content="a" * (n < with_text))) for n in range(64)]
    assert reply_to(*steps, (415, chunk("length", usage=64))).tpot == 5


@pytest.mark.parametrize(
    "counted", ["in the end", "on each chunk", "on each and in the end", "apart"]
)
def test_hidden_reasoning_is_not_in_tpot(counted):
    steps = [(500 * n, chunk(content="a", usage=n * ("each" in counted))) for n in range(49, 65)]
    usage = {"prompt_tokens": 9, "completion_tokens": 16 if counted == "apart" else 64}
    if counted != "on each chunk":
        usage |= {"total_tokens": 73, "completion_tokens_details": {"reasoning_tokens": 48}}
    reply = reply_to(*steps, (32_900, chunk("length") | {"usage": usage}))
    assert reply.tpot == pytest.approx(500, abs=60 * (counted == "on each chunk"))
    assert reply.ttft == 500 * 49


@pytest.mark.parametrize("blanks", [0, 1])
def test_a_reply_in_one_piece_has_no_tpot_but_a_bound_on_it(blanks):
    events = [(99, chunk(content="a b c d e")), *[(99, chunk(content=""))] * blanks]
    reply = reply_to(*events, (100, chunk("stop", usage=5)))
    assert (reply.tpot, reply.tpot_at_most) == (None, 25)


@pytest.mark.parametrize(
    ("events", "words"),
    [
        ([chunk(content="a")], "no finish_reason"),
        ([chunk("stop")], "no text"),
        ([chunk("abort", content="a")], "'abort'"),
        ([{"object": "error", "message": "full"}], "full"),
        ([[1]], "not in OpenAI's format"),
        ([chunk(content=[{"type": "text", "text": 7}])], "not in OpenAI's format"),
    ],
)
def test_what_is_no_success(events, words):
    with pytest.raises(RequestFailed) as failure:
        reply_to(*enumerate(events, 1))
    assert words in f"{failure.value}: {failure.value.words}"


@pytest.mark.parametrize(
    "body", [b'{"error": {"message": "no"}}', b'{"error": "no"}', b'{"detail": "no"}', b" no\n"]
)
def test_a_servers_words_are_found(body):
    assert words_of(body) == "no"


@pytest.mark.parametrize("most", [0, 1, 2, 3, 13, 40, 700, 5000])
def test_the_search_ends_within_five_percent_below_the_truth(most):
    async def holds(users):
        return users <= most

    truth = min(most, 1000)
    for first, factor in ((1, 2), (32, 2), (1, 1.1), (45, 1.1), (1000, 1.1)):
        assert truth / 1.05 <= asyncio.run(most_held(holds, 1000, first, factor=factor)) <= truth


@pytest.mark.parametrize("first", [190, 200, 210])
def test_a_search_that_starts_near_the_truth_takes_few_trials(first):
    tried = []

    async def holds(load):
        tried.append(load)
        return load <= 200

    assert 200 / 1.05 <= asyncio.run(most_held(holds, 1000, first, factor=1.1)) <= 200
    assert len(tried) <= 4


def one_slot(arrivals, service):
    """Return the load of a server that takes `service` seconds a request, one after another."""
    replies, free = [], 0
    for sent in (round(1e9 * each) for each in arrivals):
        free = max(free, sent) + round(1e9 * service)
        times = {"first": free, "last_text": free, "ended": free}
        replies.append(Reply(sent, **times, pieces=["a"], counted_tokens=1))
    count = len(replies)
    return Load(replies, replies, [1 / count] * count, (0, count * 10**9))


def test_a_last_burst_does_not_end_a_search_and_a_growing_queue_does():
    """One request a second arrives. The first server could do 1.5, and the second 0.8."""
    burst = one_slot([*range(26), *[31] * 6], service=2 / 3)
    assert is_overloaded(burst)
    assert not is_overloaded(burst, beyond_chance=True)
    assert is_overloaded(one_slot(range(100), service=1.25), beyond_chance=True)
