"""Replicas and cost, and the bounds on embeddings, language models and gradients."""

import json

import pytest

from tests.analysis.made import command, figure, records, saved


def rows(target, metrics, settings=(), low=None, **columns):
    """`low` is the low end of the interval of the first metric."""
    shared = {"model": "m", "runtime": target, "precision": "fp32", "batch_size": 1} | columns
    shared["params"] = json.dumps(dict(settings))
    made = [figure(target, value, 0.001, metric, **shared) for metric, value in metrics.items()]
    if low is not None:
        made[0] = made[0].model_copy(update={"ci_low": low, "ci_high": 2 * made[0].value - low})
    return made


@pytest.fixture
def ask(tmp_path):
    def ask(made, *flags, code=0):
        result = command("recommend", saved(tmp_path, made), "--csv", *flags)
        text = command("recommend", tmp_path, *flags)
        assert (result.exit_code, text.exit_code) == (code, code), result.output
        assert max(map(len, text.stdout.splitlines())) <= 100
        return *records(result), " ".join(text.stdout.split())

    return ask


BATCHES = rows("batches", {"throughput": 900, "latency_p99": 20}, low=800, scenario="offline")
SERVER = rows(
    "queue", {"throughput": 105, "latency_max": 61}, {"max_latency": 50}, 90, scenario="server"
)


def test_replicas_come_from_the_safe_end_of_what_held_under_arrivals(ask):
    record, text = ask([*BATCHES, *SERVER], "--rate", 200, "--price", 1.2, "--max-latency", 50)
    # The estimate, 105, would ask for two. 3 x 1.2 an hour buys 720,000 requests.
    assert (record["target"], record["replicas"]) == ("queue", "3")
    assert float(record["cost_per_million"]) == pytest.approx(5.0)
    assert "200 requests/s need 3 replicas" in text and "a million requests cost 5," in text
    assert ask(SERVER, "--rate", 168)[0]["replicas"] == "2"
    assert not ask(SERVER, "--rate", 200, "--max-latency", 40, code=1)[0]["target"]


@pytest.mark.parametrize(("low", "rate", "headroom"), [(99, 80, 20), (None, 80, 20), (70, 70, 30)])
def test_a_rate_under_arrivals_keeps_headroom_however_narrow_its_interval(ask, low, rate, headroom):
    made = rows("queue", {"throughput": 100}, {"max_latency": 50}, low, scenario="server")
    record, text = ask(made, "--rate", 10 * rate + 1)
    assert (float(record["replica_rate"]), record["replicas"]) == (pytest.approx(rate), "11")
    assert f"with {headroom}% headroom" in text


def test_a_latency_with_no_queue_sizes_nothing_for_a_bound_on_time(ask):
    record, text = ask(BATCHES, "--rate", 2000, "--max-latency", 50, code=1)
    assert record["replicas"] == "" and "tune --rate" in record["note"] and "tune --rate" in text
    record, text = ask(BATCHES, "--rate", 2000)
    assert record["replicas"] == "3" and "at full load" in text


def test_an_interval_that_reaches_zero_sizes_nothing(ask):
    made = rows("a", {"throughput": 10}, low=0, scenario="offline")
    assert "more repeats" in ask(made, "--rate", 5, code=1)[0]["note"]


def test_generation_is_priced_by_its_output_tokens(ask):
    metrics = {"throughput": 2.2, "token_throughput": 220, "output_tokens": 100}
    made = rows("llm", metrics | {"prompt_tokens": 900}, low=2, task="generation")
    record, text = ask(made, "--price", 3.6)
    assert (record["cost_unit"], record["replicas"]) == ("output tokens", "")
    assert float(record["cost_per_million"]) == pytest.approx(5.0)  # 720,000 tokens an hour.
    assert "prompt tokens are not counted" in text


def test_a_replica_holds_no_rate_that_overloaded_it_or_that_was_never_sent(ask):
    def load(rate, served, **columns):
        metrics = {"throughput": served, "token_throughput": 3 * served, "ttft_max": 400}
        kind = {"task": "generation", "scenario": "server"}
        return rows(f"r{rate}", metrics, {"request_rate": rate}, served, **kind, **columns)

    overloaded = load(8, 5, flags="overloaded")
    record, text = ask([*load(3, 3.4), *overloaded], "--rate", 10, "--max-ttft", 500)
    assert (record["target"], record["replicas"]) == ("r3", "5")
    assert "left out as overloaded: (8 requests/s)" in text
    assert not ask(overloaded, "--rate", 10, code=1)[0]["target"]


@pytest.mark.parametrize("flag", ["--rate=0", "--rate=inf", "--price=nan", "--min-cosine=99"])
def test_a_senseless_number_is_refused(tmp_path, flag):
    assert command("recommend", saved(tmp_path, SERVER), flag).exit_code == 2


EMBEDDERS = [
    *rows("fast", {"throughput": 300, "cosine": 0.9876, "neighbor_recall": 86}),
    *rows("middle", {"throughput": 200, "cosine": 0.9991, "neighbor_recall": 97}),
]


def test_cosine_and_neighbor_recall_are_minimums(ask):
    assert ask(EMBEDDERS, "--min-cosine", 0.9876)[0]["target"] == "fast"
    record, text = ask(EMBEDDERS, "--min-cosine", 0.99)
    assert record["target"] == "middle" and "a cosine of 0.9991" in text
    assert ask(EMBEDDERS, "--min-neighbor-recall", 90)[0]["target"] == "middle"
    assert "0.9991 would let one in" in ask(EMBEDDERS, "--min-cosine", 0.9999, code=1)[1]
    assert "it was not measured" in ask(BATCHES, "--min-cosine", 0.5, code=1)[1]


def language_model(precision, speed, perplexity, kl):
    metrics = {"token_throughput": speed, "perplexity": perplexity, "fp32_perplexity": 20}
    return rows(precision, metrics | {"kl_divergence": kl}, task="generation", precision=precision)


@pytest.mark.parametrize(
    ("flags", "target"),
    [
        ([], "int8"),
        (["--max-kl", 0.4], "int4"),
        (["--max-kl", 0.001], "fp32"),
    ],
)
def test_perplexity_may_rise_by_5_percent_unless_accuracy_has_a_bound(ask, flags, target):
    models = [("int4", 190, 21.1, 0.3), ("int8", 120, 21, 0.005), ("fp32", 50, 20, 0)]
    made = [row for model in models for row in language_model(*model)]
    assert ask(made, *flags)[0]["target"] == target


def test_a_lone_model_past_that_rise_is_not_recommended(ask):
    record, text = ask(language_model("int4", 190, 30, 0.3), code=1)
    assert not record["target"] and "--max-kl" in text and "benchmill export" not in text


def test_training_is_chosen_within_one_global_batch_and_the_bound_on_gradients(ask):
    def step(target, speed, error, **columns):
        metrics = {"throughput": speed, "gradient_error": error}
        return rows(target, metrics, task="training", runtime="pytorch", **columns)

    made = [
        *step("exact", 10, 1e-6, batch_size=8),
        *step("mixed", 30, 0.05, batch_size=8, precision="amp-bf16"),
        *step("larger", 50, 1e-6, batch_size=64),
    ]
    *found, text = ask(made)
    assert {x["workload"]: x["target"] for x in found} == {
        "optimizer_batch_size=8": "mixed",
        "optimizer_batch_size=64": "larger",
    }
    assert "3.00 times as fast" in text and "benchmill export" not in text
    assert "proves little" in ask(step("wild", 5, 1.2))[1] and "proves little" not in text
    assert ask(made, "--max-gradient-error", 0.01)[0]["target"] == "exact"
