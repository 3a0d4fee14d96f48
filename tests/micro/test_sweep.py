"""What the runner does with cases, whatever they measure."""

import itertools

import pytest
import torch

from benchmill import ConfigError, plan
from benchmill.results.outcome import read_outcome
from benchmill.results.samples import Headline, read_samples
from benchmill.runner.drivers import sweep
from benchmill.spec.settings import Effort
from benchmill.tasks.sweep import Case, Operation, Sweep
from benchmill.tasks.vector import run as vector
from benchmill.timing.stopping import CaseRules, Cost
from tests.doubles import cuda
from tests.doubles.nvml import Card
from tests.micro.support import rows_of
from tests.support import job_for, measure, write_config


def run(folder, monkeypatch, operation, **keys):
    cases = [
        Case("own", lambda cleanup: operation()),
        Case("next", lambda _: Operation(int, {})),
    ]
    monkeypatch.setattr(vector, "sweep", lambda settings, bench: Sweep(cases))
    rows = rows_of(folder, task="vector", **keys)
    assert [row.status for row in rows if row.case == "next"] == ["ok"]
    return [row for row in rows if row.case == "own"]


def test_a_size_that_does_not_fit_is_oom_alone_and_fails_nothing(tmp_path):
    shapes = [{"m": side, "n": side, "k": side} for side in (8, 10**6, 16)]
    job, rows = measure(tmp_path, task="gemm-shapes", shapes=shapes)
    assert read_outcome(job.folder).status == "ok"
    (oom,) = [row for row in rows if row.status != "ok"]
    assert (oom.status, oom.fails, oom.value) == ("oom", False, None)
    assert oom.case.startswith("m=1000000 ") and "GiB" in oom.reason

    # Every figure follows from the saved steps.
    repeats = read_samples(job.folder).devices[0].repeats
    for row in (row for row in rows if row.metric == "flops"):
        runs = [repeat.cases[row.case] for repeat in repeats]
        assert [(r.series["calls"].count, r.calls_per_step, r.warmup_steps) for r in runs] == [
            (3, 1, 1)
        ] * 2
        mean_ns = sum(sum(r.series["calls"].values) for r in runs) / 6
        assert row.value == pytest.approx(runs[0].work["flops"] / mean_ns / 1e3)
    assert len({row.case for row in rows}) == 3


@pytest.mark.parametrize(
    "error, status",
    [(torch.OutOfMemoryError("CUDA out of memory"), "oom"), (OSError("x"), "failed")],
)
def test_an_error_in_a_call_ends_its_case_alone(tmp_path, monkeypatch, error, status):
    def call():
        raise error

    (row,) = run(tmp_path, monkeypatch, lambda: Operation(call, {}))
    assert (row.status, row.fails) == (status, status == "failed")


@pytest.mark.parametrize("errors", [[1.0], [float("nan")], [0.0, 1.0]])
def test_a_wrong_result_has_no_timing(tmp_path, monkeypatch, errors):
    def operation():
        return Operation(int, {"flops": 1}, iter(errors).__next__, limit=0.5)

    (row,) = run(tmp_path, monkeypatch, operation)
    assert (row.status, row.metric, row.fails) == ("invalid", "", True)


def test_a_burn_in_sees_one_wrong_result_between_the_checks(tmp_path, monkeypatch):
    def operation():
        out, numbers = torch.ones(4), itertools.count()
        return Operation(
            lambda: out.fill_(2 if next(numbers) == 3 else 1), {}, float, 0.1, lambda: out
        )

    (row,) = run(tmp_path, monkeypatch, operation, duration=0.1)
    assert row.status == "invalid"
    assert row.reason.startswith("1 of ")


def test_short_calls_are_timed_in_a_row_and_counted(tmp_path, monkeypatch):
    now = [0]

    def call():
        now[0] += 10_000

    real = sweep.Loop

    def clock():
        now[0] += 50
        return now[0]

    monkeypatch.setattr(sweep, "Loop", lambda *parts: real(*parts, clock=clock))
    cases = [Case("own", lambda cleanup: Operation(call, {}))]
    monkeypatch.setattr(vector, "sweep", lambda settings, bench: Sweep(cases))
    (row,) = rows_of(tmp_path, task="vector", defaults={"budget": 1})
    assert row.value == pytest.approx((10_000 + 50 / 128) / 1e6)


def test_processes_are_added_until_every_case_has_its_answer():
    rules = CaseRules(Effort())
    for number in range(9):
        assert rules.reason() is None
        rules.add({"steady": Headline(1.0), "noisy": Headline(1.0 + number % 2)}, Cost(0.1))
    rules.add({"steady": Headline(1.0)}, Cost(0.1))
    assert rules.reason() == "tolerance"
    rules.add({}, Cost(0.1))
    assert rules.reason() == "no-case"


def test_each_gpu_has_its_own_rows_and_a_broken_one_holds_up_none(tmp_path):
    cards = [Card("GPU-a", bus=1, reasons=0x20), Card("GPU-b", bus=2, error="CUDA error: Xid")]
    shapes = [{"m": side, "n": 8, "k": 8} for side in (8, 16)]
    env = cuda.environment(tmp_path, [*cards, Card("GPU-c", bus=3)])
    _, rows = measure(
        tmp_path, device="cuda", task="gemm-shapes", shapes=shapes, gpus="all", env=env, timeout=200
    )
    assert {(row.device_id, row.status, "throttled" in row.flags) for row in rows if row.case} == {
        ("GPU-a", "ok", True),
        ("GPU-b", "failed", False),
        ("GPU-c", "ok", False),
    }


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"task": "collective", "ranks": 1}, "nobody to exchange"),
        ({"task": "overlap", "ranks": [2, 1]}, "nobody to exchange"),
        ({"task": "collective", "min_bytes": "1M", "max_bytes": "1KiB"}, "above max_bytes"),
        ({"task": "collective", "max_bytes": "8GB"}, "such as 64K"),
        ({"task": "matmul", "m": 8}, "go together"),
        ({"task": "matmul", "size": 8, "m": 8, "n": 8, "k": 8}, "either size"),
        ({"task": "matmul", "model": "resnet50"}, "not of matmul"),
        ({"task": "gemm-shapes", "shapes": [{"m": 8, "n": 8}]}, "needs m, n, k"),
        ({"task": "gemm-shapes", "shapes": []}, "empty"),
        ({"task": "conv-shapes", "shapes": [{"input": [1, 4, 2], "filter": [4, 4, 3]}]}, "larger"),
        ({"task": "copy", "method": "kernel", "size": 1000}, "multiple of 16"),
    ],
)
def test_bad_input_names_its_line_and_cause(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=rf"test\.yaml:\d+: .*{message}"):
        plan(write_config(tmp_path, {"b": keys}))


@pytest.mark.parametrize(
    "keys, reason",
    [
        ({"task": "collective"}, "two ranks or more"),
        ({"task": "copy"}, "needs a GPU"),
        ({"task": "matmul", "precision": "int4"}, "no int4"),
        ({"task": "matmul", "precision": "tf32"}, "only on NVIDIA"),
    ],
)
def test_what_cannot_exist_on_a_cpu_is_skipped(tmp_path, keys, reason):
    assert reason in job_for(tmp_path, **keys)[1].skip


def test_the_hardware_configs_cover_every_task():
    assert len(set(plan("acceptance")["task"])) == 12
    assert len(plan("workstation")) == 5 + 1 + 12 + 2
