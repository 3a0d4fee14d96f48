"""What a speed-up is measured against, and what may be compared or chosen at all."""

import json
import re

import pytest

from benchmill.table.choices import speedup_over_plain
from benchmill.table.derived import with_derived
from benchmill.table.measurements import group
from tests.analysis.made import command, figure, records, saved


def target(name, rate, params=(), flags="", **metrics):
    runtime, precision, batch = name.split("-")[:3]
    shared = {"model": "m", "runtime": runtime, "precision": precision, "batch_size": batch}
    shared |= {"scenario": "online" if batch == "1" else "offline", "flags": flags}
    shared["params"] = json.dumps(dict(params))
    values = {"throughput": rate, "latency_mean": 1e3 * int(batch) / rate} | metrics
    values["latency_max"] = values["latency_mean"]
    return [figure(name, value, 0.001, metric, **shared) for metric, value in values.items()]


ROWS = [
    *target("pytorch-fp32-1", 100),
    *target("pytorch-fp32-1-one", 200, {"threads": 1}),
    *target("pytorch-fp32-1-compiled", 350, {"compile": True}),
    *target("pytorch-fp32-4", 50),
    *target("pytorch-fp32-64", 250),
    *target("onnxruntime-fp32-4", 400),
    *target("onnxruntime-int8-1", 800),
    *target("onnxruntime-int8-4", 1000),
]


def test_the_baseline_is_the_fastest_plain_fp32_that_does_the_job(tmp_path):
    file = saved(tmp_path, ROWS)
    assert "4.00 times as fast as pytorch fp32, batch 64 (" in command("recommend", file).stdout
    bounded = command("recommend", file, "--max-latency", 20).stdout
    assert "5.00 times as fast as pytorch fp32, batch 1, threads=1 (" in bounded
    command("report", tmp_path)
    page = (tmp_path / "report.md").read_text()
    assert "4.00 times as fast as pytorch fp32, batch 64 (" in page
    assert re.search(r"4.00 \(.*\| pytorch fp32, batch 1, threads=1 \|", page)


def test_without_pytorch_it_is_another_fp32_and_without_fp32_there_is_no_ratio():
    *_, fp32, _, int8 = group(ROWS)
    name, ratio = speedup_over_plain(int8, [fp32, int8])
    assert (name, ratio.value) == ("onnxruntime fp32, batch 4", 2.5)
    assert speedup_over_plain(int8, group([*target("pytorch-fp16-4", 9), *ROWS[-3:]])) is None


def test_a_groups_speedups_are_set_against_its_fastest_plain_fp32():
    rows, first = [], "pytorch-fp32-1"
    gains = {first: 1, "pytorch-fp32-4": 2, "onnxruntime-int8-4": 8, "onnxruntime-int8-1": 3}
    for name, gain in gains.items():
        rows += (own := target(name, 100 * gain))
        ends = {"ci_low": gain / 1.01, "ci_high": gain * 1.01}
        paired = {"metric": "speedup", "value": gain, "reason": f"against {first}"}
        rows.append(own[0].model_copy(update=paired | ends))
    found = [row for row in with_derived(rows) if row.metric == "speedup"]
    assert [row.value for row in found] == [1, 1, 4, 3]
    # A batch does not answer one request, so the online rows keep an online baseline.
    batches = [row.reason.removeprefix("against pytorch-fp32-") for row in found]
    assert batches == ["1", "4", "4", "1"]
    assert found[1].ci_high is None and found[2].ci_high == pytest.approx(4 * 1.01**2)


@pytest.mark.parametrize("key", ["data_file", "data_dir", "scored_half"])
def test_top1_is_held_against_fp32_on_the_same_samples(tmp_path, key):
    first, second = {key: "first"}, {key: "second"}
    rows = [
        *target("pytorch-fp32-1-a", 100, first, top1=90),
        *target("onnxruntime-int8-1-a", 400, first, top1=75),
        *target("pytorch-fp32-1-b", 50, second, top1=75),
    ]
    found = records(command("recommend", saved(tmp_path, rows), "--csv", "--max-top1-loss", 1))
    unequal_work = ["pytorch-fp32-1-b"] if key == "data_file" else []
    assert [record["target"] for record in found] == ["pytorch-fp32-1-a", *unequal_work]


@pytest.mark.parametrize(("weights", "best"), [({}, "fp32"), ({"weights": "random"}, "int8")])
def test_a_trained_model_that_was_calibrated_on_noise_is_never_chosen(tmp_path, weights, best):
    rows = target("onnxruntime-fp32-1", 100, weights)
    rows += target("onnxruntime-int8-1", 400, weights, "random-calibration", output_error=0.001)
    text = command("recommend", saved(tmp_path, rows)).stdout
    command("report", tmp_path)
    page = (tmp_path / "report.md").read_text().replace("\\", "")
    assert text.startswith(f"m on NVIDIA L4: onnxruntime {best}, batch 1\n")
    assert f"**m: onnxruntime {best}, batch 1**" in page
    assert ("run --data" in text) == ("Run it with --data" in page) == (best == "fp32")


def test_a_name_leaves_out_the_values_that_go_without_saying(tmp_path):
    applied = {"memory_format": "contiguous", "cuda_graph": False, "float_layers": [], "seed": 0}
    applied |= {"pin_memory": True, "boundary": "device", "weights": "pretrained", "threads": 2}
    text = command("recommend", saved(tmp_path, target("pytorch-fp32-1", 1, applied))).stdout
    assert text.startswith("m on NVIDIA L4: pytorch fp32, batch 1, threads=2\n")
