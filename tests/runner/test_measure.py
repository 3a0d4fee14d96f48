"""Targets through the guard, the worker and its forks."""

import json
import re
from collections import Counter
from statistics import fmean, median, stdev

import psutil
import pytest
from scipy import stats

from benchmill.results.outcome import read_outcome
from benchmill.results.samples import read_monitor, read_samples
from benchmill.runner import failures
from tests.support import figures, measure


def test_counts_are_obeyed_in_fresh_processes_and_figures_follow_from_the_samples(tmp_path):
    effort = {"repeats": 3, "warmup_steps": 4, "steps": 50}
    keys = {"scenario": "offline", "batch_size": 6, "threads": 1}
    log = tmp_path / "calls"
    job, rows = measure(
        tmp_path, model="nets:logs_calls", defaults=effort, env={"CALL_LOG": str(log)}, **keys
    )

    samples = json.loads((job.folder / "samples.json").read_text())
    (device,) = samples["devices"]
    calls = Counter(log.read_text().splitlines())
    assert [calls[f"{repeat['pid']} 1"] for repeat in device["repeats"]] == [
        55,
        54,
        54,
    ]  # And memory.
    assert len({repeat["pid"] for repeat in device["repeats"]}) == 3
    assert (device["stop_reason"], device["findings"]["evidence"]["threads"]) == ("repeats", 1)
    assert "torch" in samples["software"]

    by_metric = {row.metric: row for row in rows}
    means = [
        fmean(repeat["cases"][""]["series"]["calls"]["values"]) / 1e6
        for repeat in device["repeats"]
    ]
    single = sorted(
        ns / 1e6
        for repeat in device["repeats"]
        for ns in repeat["cases"][""]["series"]["calls"]["values"]
    )
    half_width = stats.t.ppf(0.975, 2) * stdev(means) / 3**0.5
    assert by_metric["latency_mean"].value == pytest.approx(fmean(means))
    assert by_metric["latency_mean"].ci_high == pytest.approx(fmean(means) + half_width)
    assert by_metric["throughput"].value == pytest.approx(6 * 150 / sum(single) * 1000)
    assert by_metric["latency_p95"].value == pytest.approx(single[142])
    assert not {"latency_p99", "energy", "temperature", "device_time"} & by_metric.keys()
    assert {"load_time", "first_call_time", "peak_memory"} <= by_metric.keys()
    assert read_monitor(job.folder)[-1].memory_mib > 0


def test_a_noisy_target_stops_with_an_interval(tmp_path):
    job, rows = measure(tmp_path, model="nets:spins", defaults={"tolerance": 1e-9, "budget": 1})
    (device,) = read_samples(job.folder).devices
    assert device.stop_reason == "budget"
    assert len(device.repeats) >= 3
    assert len(device.repeats) == 3 or sum(x.measuring_seconds for x in device.repeats[:-1]) < 1
    assert rows[0].ci_high - rows[0].value > 1e-9 * rows[0].value
    assert rows[0].ci_high > rows[0].value >= 5


def test_a_call_faults_in_no_memory_and_the_peak_leaves_out_what_loading_freed(tmp_path):
    (tmp_path / "net.py").write_text(
        "import resource, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        before = resource.getrusage(0).ru_minflt\n"
        "        torch.ones(2**24)\n"
        "        print('faults', resource.getrusage(0).ru_minflt - before)\n"
        "        return super().forward(x)\n"
        "def build(batch):\n"
        "    torch.ones(2**27)\n"
        "    return Net(8, 8), (torch.randn(batch, 8),)\n"
    )
    models = {"m": {"factory": "net.py:build"}}
    job, rows = measure(tmp_path, models=models, model="m", repeats=1, steps=20)
    faults = re.findall(r"faults (\d+)", (job.folder / "log").read_text())
    assert median(map(int, faults[-10:])) == 0  # Each call's 64 MiB would take 16,384.
    assert 64 <= figures(rows)["peak_memory"] < 80


@pytest.mark.parametrize(("mapped", "mib"), [("weights.bin", 96), ("libkernels.so.1", 0)])
def test_the_peak_counts_mapped_weights_and_no_library_code(tmp_path, mapped, mib):
    (tmp_path / mapped).write_bytes(bytes(96 * 2**20))
    (tmp_path / "net.py").write_text(
        "import numpy, torch\n"
        "held = []\n"
        "def build(batch):\n"
        f"    held.append(numpy.memmap({str(tmp_path / mapped)!r}, mode='r'))\n"
        "    held[-1].max()\n"
        "    return torch.nn.Linear(8, 8), (torch.randn(batch, 8),)\n"
    )
    models = {"m": {"factory": "net.py:build"}}
    _, rows = measure(tmp_path, models=models, model="m", repeats=1, steps=20)
    assert mib <= figures(rows)["peak_memory"] < mib + 32


def test_fresh_interpreters_work_too(tmp_path):
    job, rows = measure(
        tmp_path, model="nets:mlp", repeats=1, env={"BENCHMILL_START_METHOD": "spawn"}
    )
    assert (read_samples(job.folder).start_method, rows[0].status) == ("spawn", "ok")
    assert rows[0].ci_low is None


@pytest.mark.parametrize(
    ("keys", "status", "reason"),
    [
        ({"model": "nets:overflows", "precision": "fp16"}, "invalid", "overflow"),
        (
            {"model": "nets:misexports", "runtime": "onnxruntime"},
            "invalid",
            "differs from the fp32",
        ),
        ({"model": "nets:glitches", "duration": 2}, "invalid", "differs from the fp32"),
        ({"model": "nets:crashes"}, "failed", "SIGSEGV"),
        ({"model": "nets:exhausts", "scenario": "offline"}, "oom", "smaller batch_size"),
    ],
)
def test_a_failure_is_one_row_with_a_reason_and_no_figure(tmp_path, keys, status, reason):
    job, (row,) = measure(tmp_path, **keys)
    assert (row.status, row.value) == (status, None)
    assert row.batch_size == job.target.settings.batch_size
    assert reason in row.reason
    assert read_outcome(job.folder).status == status
    assert not (job.folder / "result.csv").exists()


def test_a_hang_times_out_and_leaves_no_process(tmp_path):
    log = tmp_path / "calls"
    log.touch()
    _, (row,) = measure(tmp_path, model="nets:hangs", timeout=20, env={"CALL_LOG": str(log)})
    assert row.status == "timeout"
    pids = [int(line.split()[0]) for line in log.read_text().splitlines()]
    _, alive = psutil.wait_procs([psutil.Process(p) for p in pids if psutil.pid_exists(p)], 10)
    assert [process for process in alive if process.status() != "zombie"] == []


def test_only_a_kill_by_the_kernel_is_oom():
    assert failures.from_exit_code(-9, new_oom_kills=1).status == "oom"
    assert failures.from_exit_code(-9, new_oom_kills=0).status == "failed"


def test_the_server_scenario_counts_the_wait_and_reports_a_rate_that_held(tmp_path):
    effort = {"repeats": 1, "steps": 150, "budget": 3}
    job, rows = measure(
        tmp_path, model="nets:spins", scenario="server", max_latency=200, defaults=effort
    )
    (repeat,) = read_samples(job.folder).devices[0].repeats
    assert repeat.whole.rate == max(trial.rate for trial in repeat.whole.trials if trial.held)
    assert repeat.whole.series["calls"].count >= 150
    found = figures(rows)
    assert found["throughput"] < 200
    assert found["latency_p95"] > 6  # Queries queue behind each other.


def test_a_tail_that_misses_the_bound_alone_ends_the_search_before_its_slowest_trials(tmp_path):
    (tmp_path / "net.py").write_text(
        "import itertools, time, torch\n"
        "calls = itertools.count(1)\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        time.sleep(0.002 if next(calls) % 10 else 0.06)\n"
        "        return super().forward(x)\n"
        "def build(batch):\n"
        "    return Net(8, 8), (torch.randn(batch, 8),)\n"
    )
    keys = {"scenario": "server", "max_latency": 50, "repeats": 1, "steps": 100}
    models = {"m": {"factory": "net.py:build"}}
    _, (row, tail) = measure(tmp_path, models=models, model="m", **keys)
    assert row.status == "failed" and "even one query at a time" in row.reason
    assert tail.value >= 60


def test_a_bound_below_one_call_has_no_rate(tmp_path):
    job, (row, tail) = measure(tmp_path, model="nets:spins", scenario="server", max_latency=1)
    assert tail.metric == "latency_p99" and tail.value >= 5  # It says how near it came.
    assert row.status == "failed"
    assert "no rate holds" in row.reason
    assert not (job.folder / "result.csv").exists()
