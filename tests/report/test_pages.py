import json
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from benchmarks.invented import Inventor
from benchmill.report import write_reports
from benchmill.report.charts.inference import frontier
from benchmill.report.charts.roofline import intensity
from benchmill.results.run import read_run
from benchmill.table.measurements import group
from tests.analysis.made import command, ended, figure, saved
from tests.report.examples import NASTY, demo, nasty_rows, save, troubled_fleet, workstation


class Page(HTMLParser):
    """Its tags, its visible text, and the charts or tables of each section."""

    def __init__(self, folder):
        super().__init__()
        self.tags, self.text, self.data = [], "", {}
        self.markdown = (folder / "report.md").read_text()
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "section":
            self.section = self.data[dict(attributes)["id"]] = []

    def handle_data(self, data):
        if self.cdata_elem is None:
            self.text += data
        elif self.tags[-1][1].get("type") == "application/json":
            found = json.loads(data)
            self.section += found if isinstance(found, list) else [found]


def report(folder):
    write_reports(folder)
    return Page(folder)


def test_text_stays_text(tmp_path):
    save(tmp_path, nasty_rows(), name=NASTY, config={"x-": NASTY}, software={NASTY: NASTY})
    page = report(tmp_path)
    assert [a for tag, a in page.tags if tag == "img" or "src" in a] == []
    assert NASTY in page.text
    drawn = json.dumps([[c["data"], c["layout"]] for c in page.data["inference"]])
    assert "<" not in drawn.replace("<br>", "")
    assert not re.search(r"<|(?<!\\)\[|@team", page.markdown)
    (failure,) = [line for line in page.markdown.splitlines() if line.startswith("| bad ")]
    assert len(re.findall(r"(?<!\\)\|", failure)) == 6


def test_the_findings_and_their_evidence(tmp_path):
    shared = {"model": "m", "scenario": "online", "batch_size": 1, "precision": "fp32"}
    rows = [
        figure(runtime, value, metric=metric, runtime=runtime, **shared)
        for runtime, time in (("pytorch", 8), ("tensorrt", 2))
        for metric, value in (("latency_mean", time), ("throughput", 1000 / time))
    ]
    page = report(saved(tmp_path, rows).parent)
    for text in (page.text, page.markdown):
        assert "2 targets: 2 ok" in text
        assert "tensorrt fp32, batch 1" in text
        assert "4.00 times as fast as pytorch fp32, batch 1 (95% interval 3.95 to 4.05" in text
        assert "Copies were not timed" in text
    assert list(page.data) == ["inference", "figures"]
    bars = page.data["inference"][0]["data"][0]
    assert bars["x"] == [2, 8]
    assert bars["error_x"]["array"] == pytest.approx(
        [rows[2].ci_high - 2, rows[0].ci_high - 8], 1e-3
    )


def test_the_first_screen_has_every_setting_the_accuracy_and_the_weights(tmp_path):
    demo(tmp_path)
    page = report(tmp_path)
    assert "operators" in page.data
    first = page.text.partition("All metrics")[0]
    assert "onnxruntime int8, batch 8, memory_format=channels_last" in first
    assert first.count("times as fast as pytorch fp32, batch 8") == 2
    assert first.count("output error against fp32") == 2
    assert first.count("Its weights are random") == 3
    assert "`" not in first


def test_a_training_choice_names_the_setting_that_made_it_fastest(tmp_path):
    shared = {"task": "training", "model": "m", "precision": "amp-bf16", "batch_size": 8}
    rows = [figure("a", 1301, **shared), figure("b", 2349, params='{"compile": true}', **shared)]
    page = report(saved(tmp_path, rows).parent)
    assert "**m training: amp-bf16, batch 8, compile=true**\n  - 2,349" in page.markdown


def test_no_kernel_lies_above_a_measured_roof(tmp_path):
    kernels = [
        ("matmul", "size=600", {"flops": 0.2}),
        ("gemm-shapes", "m=900 n=900 k=900 batch=1 trans=NN", {"flops": 0.4}),
        ("vector", "size=9", {"flops": 0.003, "bandwidth": 24}),
    ]
    shared = {"precision": "fp32", "device": "cpu", "device_name": "EPYC"}
    rows = [
        figure(task, value, metric=metric, task=task, case=case, **shared)
        for task, case, values in kernels
        for metric, value in (values | {"latency_mean": 1}).items()
    ]
    roof, points, _ = report(saved(tmp_path, rows).parent).data["roofline"][0]["data"]
    assert roof["y"][0] == max(points["y"]) == 0.4


def test_a_rehearsal_recommends_nothing(tmp_path):
    rows = [row.model_copy(update={"flags": "smoke"}) for row in Inventor().inference(6)]
    page = report(saved(tmp_path, rows).parent)
    assert "This is a smoke run" in page.text
    assert "times as fast" not in page.text


def test_a_failure_has_the_end_of_its_log_and_an_oom_case_is_none(tmp_path):
    rows = [ended("bad", "failed", reason="why"), ended("mm", "oom", case="size=9", reason="big")]
    save(tmp_path, rows)
    page = report(tmp_path)
    assert "1 target failed" in page.text
    assert "line 199 of the log" in page.text
    assert "line 100 of the log" not in page.text
    assert ("a", {"href": "./t/0/log"}) in page.tags
    assert page.data["unmeasured"][0]["cells"] == [["oom", "big", "1", "mm size=9"]]

    run = read_run(tmp_path)
    run.targets["bad"].log = "results.csv"
    run.save(tmp_path)
    assert "ci_low" not in report(tmp_path).text


def test_a_fleets_report_names_what_is_bad_and_maps_it(tmp_path):
    troubled_fleet(tmp_path, nodes=5)
    page = report(tmp_path)
    for words in (
        "node2 cuda:5",
        "node3 cuda:7 is missing",
        "1 of 5 nodes is untested: node5",
        "4 of 5 nodes",
    ):
        assert words in page.text
    heat, crosses, rings = page.data["devices"][0]["data"]
    assert heat["z"][1][5] < -8
    assert (rings["x"], rings["y"]) == ([7], [2])
    assert set(crosses["y"]) == {4}


def test_several_machines_side_by_side(tmp_path, monkeypatch):
    for name, speed in (("old", 1), ("new", 2)):
        save(tmp_path / name, list(Inventor(speed=speed).inference(6)), name="same")
    monkeypatch.chdir(tmp_path)
    assert command("report", "old", "new/results.csv").exit_code == 0
    page = Page(tmp_path)
    assert "new is 2.00 times as fast as old" in page.text
    assert [trace.get("name") for trace in page.data["inference"][0]["data"]] == [
        "old",
        "new",
        None,
    ]

    monkeypatch.chdir(tmp_path / "old")
    for arguments in ([".", "../new"], [".", "results.csv", "-o", "x"], ["nowhere"]):
        assert command("report", *arguments).exit_code == 2
    assert not (tmp_path / "old" / "report.html").exists()


def test_damaged_evidence_costs_only_itself(tmp_path):
    workstation(tmp_path, models=["m"])
    for path in (*tmp_path.rglob("samples.json"), *tmp_path.rglob("monitor.jsonl")):
        path.write_text("{\n")
    assert "distributions" in report(tmp_path).data
    (tmp_path / "run.json").write_text("{")
    assert "run.json cannot be read" in report(tmp_path).text


def test_a_large_report_in_markdown_fits_a_pull_request(tmp_path):
    rows = [ended(f"t{n}", "failed", reason=f"{n} " + "x" * 2000) for n in range(200)]
    rows += [ended(f"s{n}", "skipped", reason=f"{n} " + "x" * 2000) for n in range(200)]
    page = report(saved(tmp_path, [*rows, *Inventor().inference(200)]).parent)
    assert len(page.markdown) < 65_536
    assert len(page.data["failures"][0]["cells"]) == 201


def test_past_hundreds_of_models_only_the_tables_go_on(tmp_path):
    shared = {"scenario": "online", "metric": "latency_mean"}
    page = report(
        saved(tmp_path, [figure(f"t{n}", 1, model=f"m{n}", **shared) for n in range(310)]).parent
    )
    assert (len(page.data["inference"]), len(page.data["figures"][0]["cells"])) == (300, 310)
    assert "10 more models are only in the tables" in page.text


def test_hardware_is_named_and_set_against_its_peak(tmp_path):
    product = {"task": "matmul", "precision": "fp16", "metric": "flops", "case": "size=8192"}
    rows = [figure("mm", 121 / 2, **product)]
    rows += [
        figure(params, size, metric="busbw", task="collective", case=f"bytes={size}", params=params)
        for params in ("{}", '{"operation": "broadcast"}')
        for size in (8, 16)
    ]
    products, collectives = report(saved(tmp_path, rows).parent).data["hardware"]
    assert products["data"][1]["text"] == ["  60.5, 50% ±0.5% of peak"]
    assert [line["name"] for line in collectives["data"]] == ["all-reduce", "broadcast"]


def test_the_best_trade_offs():
    points = {"a": (1, 10), "beaten": (2, 9), "b": (3, 30), "slower": (4, 30), "c": (9, 31)}
    rows = [
        figure(name, value, metric=metric)
        for name, values in points.items()
        for metric, value in zip(("latency_mean", "throughput"), values, strict=True)
    ]
    assert [m.row.target for m in frontier(group(rows))] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("task", "case", "flops", "expected"),
    [
        ("matmul", "size=600", 1, 600 / 6),
        ("gemm-shapes", "m=1 n=1 k=50 batch=9 trans=NN", 1, 100 / (4 * 101)),
        ("vector", "size=9", 1, 1 / 8),
        ("conv-shapes", "input=1x2x5 filter=3x2x3", 2 * 9 * 6, 2 * 9 * 6 / (4 * (10 + 18 + 9))),
    ],
)
def test_flops_for_each_byte(task, case, flops, expected):
    shared = {"task": task, "case": case, "precision": "fp32"}
    rows = [figure("t", flops / 1e9, metric="flops", **shared)]
    rows += [figure("t", 1, metric="latency_mean", **shared)]
    assert intensity(group(rows)[0]) == pytest.approx(expected)


def test_what_every_job_imports_stays_light():
    code = (
        "import sys, benchmill.commands.results, benchmill.table.wide;"
        "print([name for name in ('pandas', 'plotly', 'scipy', 'jinja2') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
