import json

import pytest

from tests.analysis.made import command, ended, figure, records, saved


def option(target, throughput, spread=0.01, columns=(), **figures):
    runtime, precision, batch = target.split("-")[:3]
    shared = {"model": "m", "runtime": runtime, "precision": precision, "batch_size": batch}
    shared |= {"scenario": "online" if batch == "1" else "offline"} | dict(columns)
    every = {"throughput": throughput} | figures
    return [figure(target, v, spread, metric, **shared) for metric, v in every.items()]


ROWS = [
    *option("pytorch-fp32-1", 100, latency_p99=12, output_error=0, top1=80, peak_memory=300),
    *option("tensorrt-fp16-1", 400, latency_max=4, output_error=0.001, top1=79.9, peak_memory=200),
    *option("tensorrt-fp16-32", 3000, latency_p99=15, output_error=0.001, top1=79.9),
    *option("tensorrt-int8-32", 5000, latency_p99=9, latency_max=40, output_error=0.05, top1=78),
    *option("tensorrt-int8-64", 9000, columns={"flags": "smoke"}, latency_p99=1),
    *option("tensorrt-int8-128", 9000, columns={"status": "invalid"}, latency_p99=1),
]


@pytest.fixture
def recommend(tmp_path):
    def run(rows, *flags):
        result = command("recommend", saved(tmp_path, rows), "--csv", *flags)
        found = records(result)
        assert result.exit_code == (not all(record["target"] for record in found))
        assert command("recommend", tmp_path, *flags).exit_code == result.exit_code
        return found

    return run


@pytest.mark.parametrize(
    ("flags", "target"),
    [
        ([], "tensorrt-int8-32"),
        (["--max-latency", 9], "tensorrt-int8-32"),
        (["--max-latency", 5], "tensorrt-fp16-1"),
        (["--max-error", 0.01], "tensorrt-fp16-32"),
        (["--max-error", 0], "pytorch-fp32-1"),
        (["--max-top1-loss", 0.1], "tensorrt-fp16-32"),
        (["--max-memory", 1000], "tensorrt-fp16-1"),
    ],
)
def test_the_fastest_within_the_bounds(recommend, flags, target):
    assert [record["target"] for record in recommend(ROWS, *flags)] == [target]


def test_when_nothing_fits_it_names_the_bound_and_how_far_it_must_give(recommend):
    (record,) = recommend(ROWS, "--max-latency", 3, "--max-error", 1)
    assert record["note"] == (
        "the bound on latency, 3 ms, rules out 4 of 4 options; 4 ms would let one in. "
        "left out as invalid: (tensorrt int8, batch 128)"
    )
    (record,) = recommend(ROWS[5:15], "--max-top1-loss", 5)
    assert "not measured beside fp32" in record["note"]
    (record,) = recommend(ROWS[-4:])
    assert "smoke, invalid" in record["note"]


@pytest.mark.parametrize(
    ("rate", "spread", "tied", "note"),
    [
        (105, 0.01, "", ""),
        (101, 0.01, "onnxruntime-fp32-1", "tied with (onnxruntime fp32, batch 1)"),
        (105, 0.1, "", "too few repeats to tell it from (onnxruntime fp32, batch 1)"),
    ],
)
def test_too_few_repeats_is_no_tie(recommend, rate, spread, tied, note):
    rows = option("pytorch-fp32-1", rate, spread) + option("onnxruntime-fp32-1", 100, spread)
    (record,) = recommend(rows)
    assert (record["tied_with"], record["note"].partition("copies")[0].strip(". ")) == (tied, note)


def test_other_workloads_are_no_rivals_and_untimed_copies_are_said(recommend):
    rows = option("pytorch-fp32-1", 100)
    rows += option("pytorch-fp32-1-host", 50, columns={"params": '{"boundary": "host"}'})
    rows += option("pytorch-fp32-1-short", 900, columns={"params": '{"seq_len": 8}'})
    found = {r["workload"]: "not timed" in r["note"] for r in recommend(rows)}
    assert found == {"": True, "boundary=host": False, "seq_len=8": True}


def test_several_devices_give_their_median_unless_one_was_wrong(recommend):
    rows = [
        row
        for index, speed in enumerate((10, 900, 100))
        for row in option("pytorch-fp32-1", speed, columns={"device": f"cuda:{index}"})
    ]
    rows += [
        *option("tensorrt-fp16-1", 999),
        ended("tensorrt-fp16-1", "invalid", model="m", device="cuda:1"),
    ]
    (record,) = recommend(rows)
    assert (record["target"], record["throughput"]) == ("pytorch-fp32-1", "100.0")


def test_bad_input(tmp_path):
    path = saved(tmp_path, [figure("t", 1, task="matmul")])
    assert "no inference results" in command("recommend", path).stderr
    for flags in ([], ["--max-latency", "nan"], ["--max-memory", "-1"]):
        assert command("recommend", path, *flags).exit_code == 2


@pytest.mark.parametrize("key", ["layers", "hidden_size", "num_classes", "bidirectional"])
def test_another_workload_is_no_way_to_deploy_this_one(tmp_path, key):
    shared = {"model": "m", "runtime": "pytorch", "precision": "fp32", "scenario": "online"}
    rows = [
        figure("whole", 10, **shared),
        figure("cut", 60, params=json.dumps({key: 2}), **shared),
        figure("tuned", 20, params=json.dumps({"threads": 2}), **shared),
    ]
    found = records(command("recommend", saved(tmp_path, rows), "--csv"))
    assert {(x["workload"], x["target"]) for x in found} == {("", "tuned"), (f"{key}=2", "cut")}
