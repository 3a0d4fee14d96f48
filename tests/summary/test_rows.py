"""Rows come from saved samples, by one summariser, outside the hash that decides reuse."""

import itertools
import shutil

import numpy as np
import pytest

from benchmill.machine import fingerprint
from benchmill.results.csvfile import write_rows
from benchmill.results.outcome import Outcome, read_outcome
from benchmill.results.samples import (
    CaseSamples,
    DeviceSamples,
    Findings,
    Repeat,
    Samples,
    Series,
    read_samples,
)
from benchmill.results.status import Status
from benchmill.runner import rounds
from benchmill.spec.settings import Effort
from benchmill.summary import cases, saved
from benchmill.timing.loop import Loop
from benchmill.timing.sampling import Sampler
from benchmill.timing.series import MAX_KEPT, SeriesBuilder
from tests.support import ROOT, figures, job_for, measure

MS = 10**6
WORK = {"latency_mean": 1, "throughput": 1}


def timed(**fields):
    return CaseSamples(**{"series": {"calls": Series.of([MS] * 5)}, "work": WORK} | fields)


def rows_of(folder, rounds, name="", **keys):
    _, job = job_for(folder, **keys or {"model": "nets:mlp"})
    repeats = [Repeat(pid=1, measuring_seconds=1, cases={name: case}) for case in rounds]
    device = DeviceSamples(device="cpu", device_name="", repeats=repeats)
    Samples(node="n", measured_at="", start_method="", software={}, devices=[device]).save(folder)
    return saved.rows_from_samples(job, folder, "n")


def test_a_burn_in_keeps_its_one_stall(tmp_path):
    now, calls = [0], itertools.count()

    def call():
        now[0] += 500 * MS if next(calls) == 70_001 else MS

    sampler = Sampler(Loop(call, clock=lambda: now[0]), Effort(duration=110, repeats=1), 0.5)
    series = sampler.measure(sampler.warm_up()).series
    assert len(series["calls"].values) == MAX_KEPT < 100_000 < series["calls"].count
    found = figures(rows_of(tmp_path, [timed(series=series)]))
    assert (found["latency_max"], found["latency_p50"]) == (500, 1)
    assert found["latency_mean"] == pytest.approx(1 + 499 / series["calls"].count)


def test_a_mean_is_the_time_over_the_calls_and_the_rates_agree(tmp_path):
    calls = [[38] * 13] * 9 + [[389, 91, 144, 35]]
    series = [Series.of([ms * MS for ms in each]) for each in calls]
    work = {"latency_mean": 1, "throughput": 4, "flops": 8e9}
    rounds = [timed(series={"calls": each, "device": each}, work=work) for each in series]
    found, mean = figures(rows_of(tmp_path, rounds)), np.concatenate(calls).mean()
    assert [found["latency_mean"], found["device_time"]] == pytest.approx([mean, mean])
    assert [found["throughput"], found["flops"]] == pytest.approx([4000 / mean, 8 / mean])


def test_rounds_measured_again_are_counted_and_disturbed_ones_flagged(tmp_path):
    rows = rows_of(tmp_path, [timed(remeasured=2, disturbance=0.9), timed(remeasured=1)])
    assert figures(rows)["remeasured"] == 3 and {row.flags for row in rows} == {""}
    rows = rows_of(tmp_path, [timed(disturbance=5), timed()])
    assert "remeasured" not in figures(rows) and {row.flags for row in rows} == {"shared-device"}


def test_rows_of_an_earlier_format_are_not_computed_again(tmp_path):
    rows = rows_of(tmp_path, [timed(), timed(series={"calls": Series.of([9 * MS])})])
    rows[0].value = 5  # The mean of the two processes' means.
    write_rows(tmp_path / "result.csv", rows)
    Outcome(status=Status.OK, summarised_by="an earlier release").save(tmp_path)
    read_samples(tmp_path).model_copy(update={"format": 2}).save(tmp_path)
    assert figures(saved.current_rows(tmp_path))["latency_mean"] == 5


def test_thinning_is_blind_to_a_rhythm_and_fair_to_each_part():
    series = None
    for level in (10, 20, 30, 40):  # As epochs, each of which goes on from a checkpoint.
        series = SeriesBuilder(series).add(np.tile([level, 1], MAX_KEPT)).series()
    assert (series.count, series.mean, series.longest) == (8 * MAX_KEPT, 13, 40)
    shares = [series.values.count(level) / MAX_KEPT for level in (10, 20, 30, 40)]
    assert shares == pytest.approx([1 / 8] * 4, abs=0.01)


def test_a_metric_that_nobody_declared_is_an_error(tmp_path):
    (row,) = rows_of(tmp_path, [timed(findings=Findings(metrics={"ttft": 3}))])
    assert row.status == "failed" and "does not declare the metric 'ttft'" in row.reason


def test_a_fault_in_a_formula_fails_its_target_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "student", lambda _: 1 / 0)
    (row,) = rows_of(tmp_path, [timed()])
    assert row.status == "failed" and "ZeroDivisionError" in row.reason


def test_one_repeat_in_which_no_rate_held_counts_as_zero(tmp_path):
    server = {"model": "nets:mlp", "scenario": "server", "max_latency": 5}
    bad = timed(series={}, rate=0, reason="no rate holds")
    rows = rows_of(tmp_path, [bad, *[timed(rate=100)] * 3], **server)
    assert {(row.status, row.flags) for row in rows} == {("ok", "")}
    assert (figures(rows)["throughput"], figures(rows)["latency_mean"]) == (75, 1)
    (row,) = rows_of(tmp_path, [bad] * 3, **server)
    assert (row.status, row.reason) == ("failed", "no rate holds")


@pytest.mark.parametrize("status", [Status.SKIPPED, Status.OOM])
def test_a_case_that_ran_in_other_repeats_gets_no_final_answer(tmp_path, status):
    good, bad = timed(work={"latency_mean": 1}), CaseSamples(status=status, reason="why")
    (row,) = rows_of(tmp_path, [good, bad, good], "size=1", task="vector")
    assert (row.status, row.reason) == ("failed", "in 1 of 3 processes: why")


def test_a_target_that_has_run_cannot_become_skipped():
    record = DeviceSamples(device="cpu", device_name="")
    record.repeats.append(Repeat(pid=1, measuring_seconds=1, cases={"": timed()}))
    rounds.fail(record, Outcome(status=Status.SKIPPED, reason="why"))
    assert (record.status, record.reason) == ("failed", "in repeat 2: why")


def test_a_mended_formula_is_applied_to_the_saved_samples(tmp_path, monkeypatch):
    job, rows = measure(tmp_path, task="matmul", size=8)
    result = job.folder / "result.csv"
    measured_at = result.stat().st_mtime_ns
    speeds = cases._speeds
    monkeypatch.setattr(cases, "_speeds", lambda *x: {"flops": speeds(*x)["flops"].times(2)})
    assert saved.current_rows(job.folder) == rows
    monkeypatch.setattr(saved, "code_digest", lambda *_: "mended")
    (before,), (after,) = (
        [row.value for row in each if row.metric == "flops"]
        for each in (rows, saved.current_rows(job.folder))
    )
    assert after == pytest.approx(2 * before)
    assert result.stat().st_mtime_ns == measured_at
    assert read_outcome(job.folder).sizes["result.csv"] == result.stat().st_size


@pytest.mark.parametrize(
    ("file", "measures"),
    [
        ("results/gpu_peaks.csv", False),
        ("results/csvfile.py", False),
        ("summary/cases.py", False),
        ("spec/metrics.py", False),
        ("machine/slurm.py", False),
        ("timing/loop.py", True),
        ("tasks/matmul/run.py", True),
    ],
)
def test_only_measuring_code_decides_reuse(tmp_path, monkeypatch, file, measures):
    ignore = shutil.ignore_patterns("__pycache__")
    library = shutil.copytree(ROOT / "workflow/benchmill", tmp_path / "library", ignore=ignore)
    monkeypatch.setattr(fingerprint, "_LIBRARY", library)
    keys = []
    for _ in range(2):
        fingerprint.code_digest.cache_clear()
        plan, job = job_for(tmp_path, task="matmul")
        keys.append((job.folder, plan.stamp))
        (library / file).write_text(f"{(library / file).read_text()}\n")
    fingerprint.code_digest.cache_clear()
    assert (keys[0][0] != keys[1][0]) == measures
    assert keys[0][1] != keys[1][1] or file == "machine/slurm.py"  # They are gathered again.


def test_each_round_is_saved_as_it_ends(tmp_path):
    env = {"MARKS": str(tmp_path)}
    job, (row,) = measure(tmp_path, model="nets:stops_the_job", env=env, repeats=5)
    assert row.status == "failed"
    assert len(read_samples(job.folder).devices[0].repeats) == 2
