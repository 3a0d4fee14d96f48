"""`compare`, `ab`, `trend` and `fleet` fit 100 columns, with long names and many targets."""

import json
from itertools import product

import pytest

from benchmill.regress.compare import Comparison
from benchmill.regress.verdicts import Judgement, Verdict, changes_of
from benchmill.report.comparison import show_comparison, summary_of
from benchmill.results.samples import Blocks
from benchmill.table.measurements import group
from tests.analysis.made import command, figure, saved

MODEL = "hf:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2-with-a-long-suffix"


def targets(speed, **columns):
    ways = product(("onnxruntime", "pytorch"), ("fp32", "int8"), range(1, 26), (1, 2))
    return [
        figure(
            f"inference-{MODEL[25:65]}-{runtime}-{precision}-offline-b{batch}-{threads:010}",
            speed(batch),
            **{"model": MODEL, "runtime": runtime, "precision": precision, "batch_size": batch},
            **{"scenario": "offline", "params": json.dumps({"threads": threads})} | columns,
        )
        for runtime, precision, batch, threads in ways
    ]


def widest(text):
    return max(map(len, text.splitlines()))


def test_compare(tmp_path):
    base = saved(tmp_path, targets(lambda _: 123456), "base.csv")
    new = saved(tmp_path, targets(lambda b: 123456 / {1: 2.3, 2: 1.05}.get(b, 1), flags="emulated"))
    text = command("compare", base, new).stdout
    assert widest(text) <= 100 and text.count(MODEL) == text.count("emulated") == 1
    slower = [line for line in text.splitlines() if line.startswith("  slower")]
    assert len(set(slower)) == 8 and all("2.3 times slower" in line for line in slower)
    assert "at most 6.2% slower" in text and not any("offline" in line for line in slower)


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (Judgement(Verdict.SLOWER, 0.833, 0.09, 0.001), "2.3 times slower"),
        (Judgement(Verdict.SLOWER, 0.833, 0.714, 0.001), "13% slower to 4.7 times slower"),
        (Judgement(Verdict.INCONCLUSIVE, 0.065, 0.1, 1), "at most 18% slower"),
        (Judgement(Verdict.INCONCLUSIVE, 0.065, float("inf"), 1), "too few repeats"),
    ],
)
def test_ab(capsys, found, words):
    rows = targets(lambda _: 123456)
    judgements = {Blocks.key("cuda:0", ""): found}
    comparison = Comparison(list(changes_of(group(rows), group(rows), judgements)), [], [])
    show_comparison(comparison, 0.05, csv=False)
    text = capsys.readouterr().out
    assert widest(text) <= 100 and words in text and f"200 {found.verdict}" in text
    assert words in summary_of(comparison, 0.05)


def test_trend(tmp_path):
    for day in range(1, 9):
        rows = targets(lambda _: 100 + 60 * (day > 4), measured_at=f"2026-01-0{day}")  # noqa: B023
        saved(tmp_path / ("long" * 5), rows[:3], f"results-{day}.csv")
    text = command("trend", tmp_path / ("long" * 5)).stdout
    paths = [line for line in text.splitlines() if len(line.split()) == 1]  # Those stay whole.
    assert all(len(line) <= 100 or line in paths for line in text.splitlines())
    assert "1.6 times faster" in text


def test_fleet(tmp_path):
    speeds = {f"gpu-node-{n:03}.rack-17.example.org": 70 if n < 4 else 100 for n in range(10)}
    rows = [row for node, x in speeds.items() for row in targets(lambda _: x, node=node)]  # noqa: B023
    text = command("fleet", saved(tmp_path, rows)).stdout
    assert widest(text) <= 100 and text.endswith("4 of 10 nodes fail: --hostlist names them\n")
