"""A served model, against a server on loopback. A sleep is never short, so times have a floor."""

import time

import pytest

from benchmill.config import ConfigError, load_suite
from benchmill.results.csvfile import read_rows
from benchmill.results.status import TargetError
from benchmill.tasks.generation import served, stream
from tests.doubles.llm_server import DIALECTS, serving
from tests.generation.support import SIZES, measure_served, served_job
from tests.support import benchmill, figures, write_config

FAST = {"ttft": 0.005, "tpot": 0.001}
# The probes, and the lone request that starts a round.
BEFORE_THE_LOAD = 7


@pytest.mark.parametrize(
    ("dialect", "api"), [*((name, "chat") for name in DIALECTS), ("llama.cpp", "completions")]
)
def test_each_dialect_gives_the_lengths_that_were_asked_for(tmp_path, dialect, api):
    with serving(dialect=dialect, ttft=0.02, tpot=0.002) as server:
        found = measure_served(tmp_path, server.url, api=api, steps=2)
    assert (found.row.status, found.flags - {"unstreamed"}) == ("ok", set())
    assert (found.values["prompt_tokens"], found.values["output_tokens"]) == (80, 12)
    assert found.values["ttft_mean"] >= 20
    assert ("first_answer_mean" in found.values) == ("reasoning" in DIALECTS[dialect])
    assert (found.row.node, found.row.device_name) == ("127.0.0.1", server.url)


def test_no_made_up_prompt_is_sent_twice(tmp_path):
    with serving(**FAST) as server:
        for _ in range(2):
            measure_served(tmp_path, server.url, repeats=2, concurrency=4)
    sampled = (x for x in server.requests if "temperature" not in x)  # Probes are asked again.
    starts = [tuple(x["messages"][0]["content"].split()[:5]) for x in sampled]
    assert len(set(starts)) == len(starts) > 30


def test_there_is_no_limit_on_connections(tmp_path):
    with serving(**FAST, gathers=(BEFORE_THE_LOAD, 150)) as server:
        found = measure_served(tmp_path, server.url, concurrency=150, warmup_steps=0, steps=150)
    assert found.values["peak_concurrency"] == len(found.case.series["calls"].values) == 150


def test_throughput_obeys_littles_law(tmp_path):
    with serving(ttft=0.05, tpot=0.005) as server:
        found = measure_served(tmp_path, server.url, concurrency=4, max_ttft=10).values
    assert found["token_throughput"] == pytest.approx(4 * 12e3 / found["latency_mean"], rel=0.25)
    assert (found["goodput"], found["error_rate"]) == (0, 0)


def test_arrivals_count_their_wait_from_the_schedule(tmp_path):
    """Each takes 16 ms alone, and all 30 arrive in 0.1 s: the last waits for 29 others."""
    with serving(**FAST, slots=1) as server:
        found = measure_served(tmp_path, server.url, request_rate=300, steps=30, warmup_steps=0)
    assert found.values["latency_max"] >= 30 * 16 - 100
    assert found.values["token_throughput"] <= 12 / 0.016 * 1.1
    assert "overloaded" in found.flags


def test_the_search_finds_the_users_that_the_server_admits(tmp_path):
    with serving(ttft=0.04, tpot=0, rejects_beyond=3) as server:
        found = measure_served(tmp_path, server.url, concurrency="search", max_ttft=5000)
        none = measure_served(tmp_path, server.url, concurrency="search", max_ttft=1)
    trials = found.case.findings.evidence["trials"]
    assert [(x["users"], x["held"]) for x in trials] == [(1, 1), (2, 1), (4, 0), (3, 1)]
    assert found.values["users"] == 3
    assert "rate-limited" in found.flags
    assert "429 Too Many Requests" in trials[2]["error"]
    assert (none.row.status, none.row.reason[:25]) == ("failed", "not even one user is held")


@pytest.mark.parametrize(
    ("habits", "keys", "flag"),
    [
        ({"knows": (), "stops_after": 5}, {}, "short-output"),
        ({"stops_after": 5}, {"ignore_eos": False}, "short-output"),
        ({"usage": "none"}, {}, "no-usage"),
        ({"per_chunk": 12}, {}, "unstreamed"),
        ({}, {"prompt_len": 10}, "prompt-length"),
        (
            {"fault": "error", "fault_from": 7, "fault_every": 4},
            {"max_error_rate": 0.5},
            "failed-requests",
        ),
    ],
)
def test_a_doubt_is_flagged(tmp_path, habits, keys, flag):
    with serving(**FAST, **habits) as server:
        found = measure_served(tmp_path, server.url, **keys)
    assert (found.row.status, found.flags - ({"unstreamed"} - {flag})) == ("ok", {flag})


def test_a_client_that_falls_behind_flags_itself(tmp_path, monkeypatch):
    feed = stream.Events.feed
    monkeypatch.setattr(stream.Events, "feed", lambda *x: time.sleep(0.01) or feed(*x))
    with serving(**FAST) as server:
        assert "slow-client" in measure_served(tmp_path, server.url).row.flags


def test_a_tokenizer_counts_where_the_server_does_not(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with serving(**FAST, usage="none", per_chunk=3) as server:
        found = measure_served(tmp_path, server.url, {"tokenizer": "."})
    assert (found.values["output_tokens"], found.flags - {"unstreamed"}) == (12, {"no-usage"})


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("error", "The engine</b> fell over. If the model cannot go on past its end token"),
        ("error-text", "The engine</b> fell over"),
        ("break", "the connection broke"),
        ("cut", "no finish_reason"),
        ("stall", "stalled after 6 chunks"),
        ("garbage", "not in OpenAI's format"),
        ("endless", "does not stop at the 12 tokens"),
        ("filter", "'content_filter'"),
        ("finishing", "it did not end within 1 s"),
        ("blanks", "no token came for 1 s"),
        ("one-event", "an event of the stream is over 16 MiB"),
    ],
)
def test_too_many_failed_requests_fail_the_target(tmp_path, fault, words):
    with serving(**FAST, fault=fault, fault_from=BEFORE_THE_LOAD, fault_every=9) as server:
        stalls = fault in ("stall", "finishing", "blanks")
        found = measure_served(tmp_path, server.url, stall_timeout=1 if stalls else 60)
    assert (found.row.status, len(found.rows)) == ("failed", 1)
    assert words in found.row.reason


@pytest.mark.parametrize("keys", [{}, {"concurrency": "search", "max_ttft": 5000}])
def test_a_server_that_dies_is_no_result(tmp_path, keys):
    with (
        serving(**FAST, fault="die", fault_from=BEFORE_THE_LOAD + (6 if keys else 2)) as server,
        pytest.raises(TargetError, match=r"stopped answering.*connection broke.*cannot connect"),
    ):
        measure_served(tmp_path, server.url, max_error_rate=0.99, **keys)


@pytest.mark.parametrize(
    ("habits", "model", "words"),
    [
        ({}, {"served_model": "huge"}, "404 Not Found: The model `huge` does not exist"),
        ({"any_model": True}, {"served_model": "huge"}, "answered as 'tiny'"),
        ({"key": "k"}, {}, "401 Unauthorized: Incorrect API key"),
        ({"key": "k"}, {"api_key_env": "WRONG_KEY"}, r"API key: Bearer \*+$"),
        ({}, {"api_key_env": "UNSET_KEY"}, "UNSET_KEY, but that variable is not set"),
        ({"length_field": "length", "overruns": 32}, {}, "not stop at the 8 tokens.*sent 32"),
        ({"length_field": "length", "overruns": 32, "usage": "none"}, {}, "sent 32 chunks"),
        ({"context": 90}, {}, "maximum context length is 90"),
        ({"context": 50, "truncates": True}, {}, "kept 50 tokens of a prompt of 80"),
    ],
)
def test_an_endpoint_that_cannot_serve_fails_at_once(tmp_path, monkeypatch, habits, model, words):
    monkeypatch.setenv("WRONG_KEY", "sk-wrong")
    with serving(**FAST, **habits) as server, pytest.raises(TargetError, match=words):
        served.prepare(served_job(tmp_path, server.url, model))
    assert len(server.requests) < BEFORE_THE_LOAD


def test_only_the_given_endpoint_is_contacted(tmp_path, monkeypatch):
    with serving() as other, serving(redirect=f"{other.url}/chat/completions") as server:
        monkeypatch.setenv("http_proxy", other.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(TargetError, match="it redirects to"):
            served.prepare(served_job(tmp_path, server.url))
    assert other.requests == []


def test_a_proxy_is_used_when_it_is_named(tmp_path):
    with serving(**FAST) as server, serving(**FAST) as proxy:
        found = measure_served(tmp_path, server.url, {"proxy": proxy.url.removesuffix("/v1")})
    assert (found.row.status, server.paths) == ("ok", [])
    assert set(proxy.paths) == {f"{server.url}/chat/completions"}


@pytest.mark.parametrize(
    ("url", "noted"),
    [("http://llm.invalid/v1", True), ("https://llm.invalid/v1", False), ("http://[::1]", False)],
)
def test_a_key_that_would_travel_in_clear_is_noted(tmp_path, url, noted):
    models = {"m": {"endpoint": url, "served_model": "tiny", "api_key_env": "KEY"}}
    suite = load_suite(write_config(tmp_path, {"b": SIZES | {"model": "m"}}, models=models), {})
    assert any("unencrypted" in note for note in suite.notes) == noted


@pytest.mark.parametrize("overruns", [0, 32])
def test_the_field_that_limits_the_length_is_found(tmp_path, overruns):
    with serving(**FAST, length_field="max_completion_tokens", overruns=overruns) as server:
        found = measure_served(tmp_path, server.url)
    assert (found.row.status, found.values["output_tokens"]) == ("ok", 12)
    assert "max_tokens" not in server.requests[-1]


def test_a_deployment_may_answer_as_its_model(tmp_path):
    with serving(**FAST, deployment="prod-chat") as server:
        found = measure_served(tmp_path, server.url, {"served_model": "prod-chat"})
    assert found.case.findings.evidence["dialect"]["answers_as"] == "tiny"


def test_hidden_reasoning_is_in_ttft_and_not_in_tpot(tmp_path):
    with serving(ttft=0.005, tpot=0.02, hidden_tokens=6) as server:
        found = measure_served(tmp_path, server.url, steps=2)
    assert found.flags == {"hidden-reasoning"}
    assert found.values["ttft_mean"] >= 5 + 6 * 20
    assert found.values["latency_mean"] == pytest.approx(
        found.values["ttft_mean"] + 5 * found.values["tpot_mean"], rel=0.01
    )


def test_a_rate_limit_is_waited_out_before_the_load(tmp_path):
    with serving(**FAST, quota=(2, 0.6)) as server:
        served.prepare(served_job(tmp_path, server.url))
    assert len(server.requests) <= 2 * server.admitted == 2 * (BEFORE_THE_LOAD - 1)


def test_a_rate_limit_that_lasts_is_not_taken_for_a_dead_server(tmp_path):
    with (
        serving(**FAST, quota=(BEFORE_THE_LOAD + 2, 1000)) as server,
        pytest.raises(TargetError, match=r"^the server's rate limit outlasts"),
    ):
        measure_served(tmp_path, server.url)


def test_extra_body_adds_and_removes_fields(tmp_path):
    extra = {"temperature": 0, "chat_template_kwargs": {"think": False}, "ignore_eos": None}
    with serving(**FAST) as server:
        measure_served(tmp_path, server.url, {"extra_body": extra})
    assert {key: server.requests[-1].get(key) for key in extra} == extra
    assert "ignore_eos" not in server.requests[-1]


@pytest.mark.parametrize(
    ("model", "keys", "words"),
    [
        ({"endpoint": "localhost:8000"}, {}, "must be a URL"),
        ({"endpoint": "http://me:secret@localhost/v1"}, {}, "no password"),
        ({"endpoint": "http://localhost/v1/chat/completions"}, {}, "leave out /chat/completions"),
        ({"served_model": None}, {}, "needs a `served_model`"),
        ({"api_key_env": "sk-secret"}, {}, "not the key itself"),
        ({"extra_body": {"n": 2}}, {}, "may not set 'n'"),
        ({"extra_body": {"max_tokens": 2}}, {}, "`output_len` gives the length"),
        ({"endpoint": "http://localhost/openai?api-version=1"}, {}, "/openai/v1"),
        ({"proxy": "http://me:secret@localhost"}, {}, "no password"),
        ({}, {"concurrency": 2, "request_rate": 1}, "not both"),
        ({}, {"concurrency": "search"}, "needs max_ttft or max_tpot"),
    ],
)
def test_a_bad_config_is_named(tmp_path, model, keys, words):
    with pytest.raises(ConfigError, match=words) as error:
        served_job(tmp_path, "http://127.0.0.1:1/v1", model, **keys)
    assert "secret" not in str(error.value)


def test_another_task_refuses_an_endpoint(tmp_path):
    models = {"m": {"endpoint": "http://127.0.0.1:1/v1", "served_model": "tiny"}}
    config = write_config(tmp_path, {"b": {"task": "inference", "model": "m"}}, models=models)
    with pytest.raises(ConfigError, match="only be measured by task: generation"):
        load_suite(config, {})


def test_a_result_is_never_reused_and_its_name_has_no_address(tmp_path):
    first, again, moved = (served_job(tmp_path, f"http://127.0.0.1:{n}/v1") for n in (1, 1, 2))
    assert first.folder != again.folder
    assert first.target.name == moved.target.name


def test_a_run_keeps_the_key_out_and_a_servers_words_as_text(tmp_path, monkeypatch):
    monkeypatch.setenv("THE_KEY", key := "sk-0123456789abcdef")
    with serving(**FAST, key=key) as good, serving(**FAST, fault="error") as bad:
        models = {
            name: {"endpoint": server.url, "served_model": "tiny", "api_key_env": "THE_KEY"}
            for name, server in (("good", good), ("bad", bad))
        }
        benchmarks = {"b": SIZES | {"model": list(models)}}
        done = benchmill("run", write_config(tmp_path, benchmarks, "cuda", models), cwd=tmp_path)
    folder = tmp_path / "results" / "test"
    rows = read_rows(folder)
    assert done.returncode == 1, done.stderr
    assert {(x.model, x.status, x.device_name) for x in rows} == {
        ("good", "ok", good.url),
        ("bad", "failed", bad.url),
    }
    assert figures(rows)["output_tokens"] == 12
    assert "&lt;b&gt;The engine" in (folder / "report.html").read_text()
    written = (x.read_bytes() for x in tmp_path.rglob("*") if x.is_file())
    assert not any(key.encode() in data for data in written)
    assert key not in done.stdout + done.stderr
