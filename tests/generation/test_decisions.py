"""`recommend`, `compare`, `ab`, `trend` and the report, on made-up rows of language models."""

import json

import pytest

from benchmill.regress.verdicts import judge_series
from benchmill.report.charts import generation
from benchmill.report.charts.drawing import Machines
from benchmill.results.samples import CaseSamples, DeviceSamples, Repeat, Samples, Series
from benchmill.table.measurements import group
from benchmill.tasks.generation.metrics import GENERATION_METRICS
from tests.analysis.made import command, figure, records, saved

SERVER = {"task": "generation", "model": "m", "runtime": "endpoint", "device": "endpoint"}


def target(users, rate, ttft, tpot, prompt_len=512, **columns):
    sizes = {"concurrency": users, "prompt_len": prompt_len, "output_len": 128}
    values = {"token_throughput": rate, "ttft_mean": ttft, "tpot_mean": tpot}
    values |= {"ttft_p50": ttft, "ttft_p90": 2 * ttft, "tpot_p50": tpot, "latency_mean": 1e3}
    values |= {"ttft_max": 3 * ttft, "tpot_max": 1.2 * tpot}
    shared = SERVER | {"params": json.dumps(sizes)} | columns
    return [
        figure(f"c{users}-in{prompt_len}", value, **shared).model_copy(
            update={"metric": metric, "unit": GENERATION_METRICS[metric].unit}
        )
        for metric, value in values.items()
    ]


SWEEP = [*target(1, 95, 50, 10), *target(8, 380, 150, 20), *target(64, 1000, 900, 50)]


@pytest.mark.parametrize(
    ("bounds", "best"),
    [([], "c64"), (["--max-tpot", 25], "c8"), (["--max-ttft", 200], "c1"), (["--max-ttft", 9], "")],
)
def test_recommend_takes_the_most_tokens_within_the_bounds(tmp_path, bounds, best):
    result = command("recommend", saved(tmp_path, SWEEP), "--csv", *bounds)
    (record,) = records(result)
    assert (record["target"].partition("-")[0], result.exit_code) == (best, int(not best))


def test_a_bound_on_p99_falls_back_on_the_slowest_request_and_never_on_less(tmp_path):
    text = command("recommend", saved(tmp_path, SWEEP), "--max-ttft", 400).stdout
    assert "1 user" in text and "slowest TTFT 150 ms, slowest TPOT 12 ms" in text
    medians = [row for row in SWEEP if not row.metric.endswith("_max")]
    for bound in ("--max-ttft", "--max-tpot"):
        result = command("recommend", saved(tmp_path, medians), bound, 400)
        assert result.exit_code == 1 and "it was not measured" in result.stdout
    tails = [x.model_copy(update={"metric": "ttft_p99"}) for x in SWEEP if x.metric == "ttft_p90"]
    text = command("recommend", saved(tmp_path, SWEEP + tails), "--max-ttft", 400).stdout
    assert "8 users" in text and "p99 TTFT 300 ms" in text


def test_compare_finds_a_slower_first_token_behind_an_equal_throughput(tmp_path):
    base = saved(tmp_path, target(1, 95, 50, 10), "base.csv")
    result = command("compare", base, saved(tmp_path, target(1, 94, 80, 10)), "--csv")
    verdicts = {record["metric"]: record["verdict"] for record in records(result)}
    assert verdicts == {"token_throughput": "same", "ttft_mean": "slower", "tpot_mean": "same"}
    assert result.exit_code == 1


def test_at_a_set_rate_the_latency_is_the_headline():
    (measurement,) = group(target(None, 95, 50, 10, scenario="server"))
    assert [row.metric for row in measurement.judged] == ["latency_mean", "ttft_mean", "tpot_mean"]


def test_trend_follows_each_judged_metric(tmp_path):
    files = []
    for day in range(1, 21):
        wobble, when = 1 + day % 3 / 200, f"2026-01-{day:02}T03:00:00Z"
        rows = target(1, 95 * wobble, (50 if day < 11 else 80) * wobble, 10, measured_at=when)
        files.append(saved(tmp_path, rows, f"{day}.csv"))
    steps = [x for x in records(command("trend", *files, "--csv")) if x["change"]]
    assert [(x["metric"], x["change"]) for x in steps] == [("ttft_mean", "slower")]


def test_ab_pairs_each_rounds_first_tokens():
    def side(factor):
        drift = [1000, 3000, 1500, 900, 2200, 1100]
        series = (
            {"ttft": Series.of([int(x * factor) + x % 7]), "tpot": Series.of([x])} for x in drift
        )
        repeats = [
            Repeat(pid=0, measuring_seconds=0, cases={"": CaseSamples(series=x)}) for x in series
        ]
        device = DeviceSamples(device="endpoint", device_name="", repeats=repeats)
        return Samples(node="", measured_at="", start_method="", software={}, devices=[device])

    found = judge_series(side(1), side(1.3), ("ttft_mean", "tpot_mean"), margin=0.05, tests=3)
    verdicts = {key: judgement.verdict for key, judgement in found.items()}
    assert verdicts == {"endpoint|ttft_mean": "slower", "endpoint|tpot_mean": "same"}


def test_the_report_plots_each_user_against_the_total_and_ttft_over_the_prompt(tmp_path):
    rows = [*SWEEP, *target(1, 80, 400, 11, prompt_len=4096)]
    measurements = group(rows)
    (section,) = generation.sections(measurements, Machines(measurements))
    lines = {chart.title.rpartition(": ")[2]: chart.data[0] for chart in section.charts}
    users, first = lines["each user against the total"], lines["TTFT over the prompt"]
    loads = next(chart for chart in section.charts if chart.title.endswith("time to first token"))
    bars = dict(zip(loads.layout["yaxis"]["ticktext"], loads.data[0]["x"], strict=True))
    assert bars == {"endpoint, 1 user": 50, "endpoint, 8 users": 150, "endpoint, 64 users": 900}
    assert (users["x"], users["y"]) == ([100, 50, 20], [95, 380, 1000])
    assert (first["x"], first["y"]) == ([512, 4096], [50, 400])
    command("report", saved(tmp_path, rows))
    assert (
        "64 users**\n  - 1,000 ±0.9% tokens/s, slowest TTFT 2,700 ms"
        in (tmp_path / "report.md").read_text()
    )
