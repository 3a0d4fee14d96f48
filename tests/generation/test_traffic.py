"""A server under the user's chats and traces. The test server counts a word as a token."""

import json
import re
import tracemalloc

import pytest

from benchmill.config import ConfigError, load_suite
from benchmill.data.traces import facts_of, read_trace
from benchmill.results.status import TargetError
from benchmill.tasks.generation import served
from tests.doubles.llm_server import TEMPLATE_TOKENS, serving
from tests.generation.support import measure_served, served_job
from tests.support import write_config

FAST = {"ttft": 0.005, "tpot": 0.001}
OWN_SIZES = {"prompt_len": None, "output_len": None}
SYSTEM = "You answer questions about rivers, and about nothing else at all."
NOWHERE = "http://127.0.0.1:1/v1"


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path.name


def mooncake(*requests):
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    return [dict(zip(names, request, strict=False)) for request in requests]


def notes_on(folder, **keys):
    models = {"m": {"endpoint": NOWHERE, "served_model": "tiny"}}
    config = write_config(
        folder, {"b": {"task": "generation", "model": "m", **keys}}, models=models
    )
    return "\n".join(load_suite(config, {}).notes)


def test_a_later_turn_follows_the_servers_own_reply(tmp_path):
    def chat(n):
        said = [SYSTEM, f"River {n}?", "x" * 12, "Why?", "x" * 20]
        roles = ["system", "human", "gpt", "human", "gpt"]
        return {
            "conversations": [{"from": a, "value": b} for a, b in zip(roles, said, strict=True)]
        }

    name = jsonl(tmp_path / "chats.jsonl", map(chat, range(9)))
    with serving(**FAST, caches=True) as server:
        found = measure_served(tmp_path, server.url, data_file=name, steps=4, **OWN_SIZES)
    first, second = (x["messages"] for x in server.requests[-3:-1])
    own = [{"role": "assistant", "content": "café " * 3}, {"role": "user", "content": "Why?"}]
    assert (first[0]["content"], second) == (SYSTEM, first + own)
    assert sorted(found.evidence["output_tokens"]) == [3, 3, 5, 5]
    assert found.flags - {"unstreamed"} == set()


def test_chats_that_run_out_hit_the_cache_only_for_what_they_share(tmp_path):
    texts = [f"{SYSTEM} {word}" + " and so on" * 9 for word in ("Nile", "Rhine")]
    name = jsonl(tmp_path / "p.jsonl", ({"prompt": x, "max_tokens": 4} for x in texts))
    with serving(**FAST, caches=True) as server:
        found = measure_served(tmp_path, server.url, data_file=name, steps=6, **OWN_SIZES)
    sent = [x["messages"][0]["content"] for x in server.requests[-8:]]
    assert (set(sent[:2]), len(set(sent))) == (set(texts), 8)
    assert {re.sub(r"\(.*\) ", "", text) for text in sent} == set(texts)
    shared = TEMPLATE_TOKENS + len(SYSTEM.split())
    assert found.evidence["cached_share"] == pytest.approx(shared / (shared + 31), abs=0.01)
    assert (found.values["output_tokens"], found.flags - {"unstreamed"}) == (4, set())


def test_a_cache_that_another_client_filled_is_flagged(tmp_path):
    rows = [{"text": f"{n} " + "and so on " * 9} for n in range(6)]
    with serving(**FAST, caches=True) as server:
        for folder in (tmp_path / "a", tmp_path / "b"):
            folder.mkdir()
            found = measure_served(folder, server.url, data_file=jsonl(folder / "p.jsonl", rows))
    assert "prefix-cache" in found.flags


def test_no_chat_is_sent_again_while_there_is_another(tmp_path):
    texts = [f"Tell me all about the number {number}." for number in range(20)]
    (tmp_path / "prompts.csv").write_text("\n".join(["text", *texts]))
    with serving(**FAST) as server:
        for _ in range(2):
            measure_served(tmp_path, server.url, data_file="prompts.csv", repeats=2)
    sent = [text for x in server.requests if (text := x["messages"][0]["content"]) in texts]
    assert sorted(sent) == sorted(texts)


def test_the_halves_share_no_chat(tmp_path):
    name = jsonl(tmp_path / "p.jsonl", ({"text": f"Number {n}"} for n in range(9)))
    first, second = (
        {
            x.line
            for x in served_job(
                tmp_path, NOWHERE, data_file=name, scored_half=half
            ).target.settings.chats()
        }
        for half in ("first", "second")
    )
    assert (first & second, len(first | second)) == (set(), 9)


def test_what_the_load_does_not_follow_is_noted(tmp_path):
    name = jsonl(tmp_path / "p.jsonl", [{"text": "Hi", "max_tokens": 4, "delay": 5, "id": 1}])
    notes = notes_on(tmp_path, data_file=name, output_len=9)
    assert "has `delay`, which the load" in notes and "output_len: 9 replaces" in notes
    rows = [x | {"session_id": 1} for x in mooncake((0, 9, 9), (9, 9, 0), (600_000, 9, 9))]
    notes = notes_on(tmp_path, trace=jsonl(tmp_path / "t.jsonl", rows), time_scale=2)
    assert re.search(r"2 requests .* 20 min.*\n.*`session_id`.*\n.*1 rows with 0 tokens", notes)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\n".join(map(json.dumps, mooncake((500, 30, 7), (2000, 40, 9)))), "utf-8-sig"),
        (
            "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\r\n"
            "5,GPT-4,30,7,37,API log\r\n6,GPT-4,99,0,99,API log\r\n6.5,GPT-4,40,9,49,API log\r\n",
            "utf-16",
        ),
        (
            "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.6805900,30,7\n\n"
            "2023-11-17 00:00:01.1805900+00:00,40,9\n",
            "utf-8",
        ),
    ],
)
def test_each_form_of_trace_gives_the_same_requests(tmp_path, text, encoding):
    (path := tmp_path / "trace").write_text(text, encoding, newline="")
    assert [x[1:4] for x in read_trace(path)] == [(0, 30, 7), (pytest.approx(1.5), 40, 9)]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([{"t": 1, "in": 2, "out": 3}], "t.jsonl:1: this is no timed request"),
        (mooncake((5, 9, 9), (9, 9, 9), (7, 9, 9)), "t.jsonl:3: this row is earlier"),
        (mooncake((5, 9, 9), ("noon", 9, 9)), "t.jsonl:2: its timestamp"),
        (mooncake((5, -9, 9)), "t.jsonl:1: `input_length` must be"),
        (mooncake((5, 64, 9, [1, 2, 3, 4])), "t.jsonl:1: it has 4 `hash_ids` for 64 tokens"),
        ([], "holds no request"),
    ],
)
def test_a_bad_trace_is_named_by_line(tmp_path, rows, words):
    with pytest.raises(ConfigError, match=words):
        notes_on(tmp_path, trace=jsonl(tmp_path / "t.jsonl", rows))


def test_a_trace_is_streamed(tmp_path):
    rows = (f"{n},100,10" for n in range(5_000))
    (path := tmp_path / "t.csv").write_text(
        "\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows])
    )
    tracemalloc.start()
    facts, (_, peak) = facts_of(path, 10**6), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert facts.requests == 5_000 and peak < 5_000 * 40


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize("key", ["trace", "data_file"])
def test_a_request_past_the_context_is_named_before_any_load(tmp_path, key, truncates):
    sizes = (20, 400, 20)
    rows = [{"text": "word " * n} for n in sizes]
    rows = mooncake(*((0, n, 5) for n in sizes)) if key == "trace" else rows
    keys = OWN_SIZES | {key: jsonl(tmp_path / "t.jsonl", rows)}
    with (
        serving(**FAST, context=200, truncates=truncates) as server,
        pytest.raises(TargetError, match=r"t\.jsonl:2, the longest request: .*context"),
    ):
        served.prepare(served_job(tmp_path, server.url, **keys))


def test_a_replay_keeps_its_schedule_and_its_prefixes_to_itself(tmp_path):
    """At a tenth of its lengths a block has 51 tokens. The second request shares two of them."""
    rows = mooncake((0, 1500, 40, [1, 2, 3]), (400, 1500, 60, [1, 2, 4]), (800, 1000, 80, [5, 2]))
    keys = {"trace": jsonl(tmp_path / "t.jsonl", rows), "time_scale": 0.5, "length_scale": 0.1}
    with serving(**FAST, caches=True) as server:
        for _ in range(2):
            found = measure_served(tmp_path, server.url, **keys, **OWN_SIZES)
            cached = found.evidence["cached_share"] * 400
            assert cached == pytest.approx(2 * 51 + 3 * TEMPLATE_TOKENS, abs=3)
    assert found.values["prompt_tokens"] == pytest.approx(400 / 3)
    assert (found.evidence["output_tokens"], found.flags - {"unstreamed"}) == ([4, 6, 8], set())
    assert 3 / found.values["throughput"] >= 0.4 + 0.012


@pytest.mark.parametrize("traced", [False, True])
def test_the_search_for_a_rate_stays_under_the_capacity(tmp_path, traced):
    """One slot takes 20 ms a request, and no bound on TTFT stops the search."""
    name = jsonl(tmp_path / "t.jsonl", mooncake(*((n, 30, 2) for n in range(12))))
    keys = {"trace": name, **OWN_SIZES} if traced else {"output_len": 2}
    with serving(ttft=0.02, tpot=0, slots=1) as server:
        found = measure_served(
            tmp_path, server.url, request_rate="search", max_ttft=60_000, steps=12, **keys
        )
    held = [x["throughput"] for x in found.evidence["trials"] if x["held"]]
    assert 0 < found.values["throughput"] <= min(max(held) + 1e-6, 50)
    assert found.values["token_throughput"] == pytest.approx(2 * found.values["throughput"])


def test_a_trial_of_a_rate_lasts_eight_latencies_however_few_the_steps(tmp_path):
    with serving(ttft=0.03, tpot=0, slots=2) as server:
        keys = {"request_rate": "search", "max_ttft": 60_000, "output_len": 2, "steps": 2}
        trials = measure_served(tmp_path, server.url, **keys).evidence["trials"]
    assert min(x["requests"] / x["throughput"] for x in trials if x["held"]) >= 8 * 0.03


def test_a_server_that_misses_when_idle_gets_no_trial_of_a_low_rate(tmp_path):
    """At the search's lowest rate, one request would come every 32 latencies."""
    with serving(ttft=0.05, tpot=0) as server:
        keys = {"request_rate": "search", "max_ttft": 10, "output_len": 2, "steps": 100}
        found = measure_served(tmp_path, server.url, **keys)
    assert (found.row.status, found.case.rate) == ("failed", 0)
    assert "0 of 2 requests met the bounds" in found.row.reason
    assert found.evidence["requests"] == 2
