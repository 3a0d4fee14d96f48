import numpy as np
import pytest
from scipy import stats

from benchmarks.decisions import compare_rates
from benchmill.table.uncertainty import holm
from tests.analysis.made import command, ended, figure, records, saved
from tests.report.examples import save


@pytest.fixture
def compare(tmp_path):
    def run(base, new, *flags):
        files = saved(tmp_path, base, "base.csv"), saved(tmp_path, new, "new.csv")
        result = command("compare", *files, "--csv", *flags)
        # The table for people must come to the same end.
        assert command("compare", *files, *flags).exit_code == result.exit_code
        result.verdicts = [record["verdict"] for record in records(result)]
        return result

    return run


@pytest.mark.parametrize(
    ("value", "spread", "columns", "verdict"),
    [
        (80, 0.01, {}, "slower"),
        (125, 0.01, {}, "faster"),
        (125, 0.01, {"metric": "latency_mean", "scenario": "online"}, "slower"),
        (125, 0.01, {"metric": "latency", "task": "host-memory", "case": "test=latency"}, "slower"),
        (80, 0.01, {"metric": "busbw", "task": "collective", "case": "bytes=8"}, "slower"),
        (98, 0.01, {}, "same"),
        (98, 0, {}, "same"),
        (80, 0, {}, "slower"),
        (95, 0.01, {}, "inconclusive"),
        (80, 0.3, {}, "inconclusive"),
    ],
)
def test_verdicts(compare, value, spread, columns, verdict):
    sides = [figure("t", 100, spread, **columns)], [figure("t", value, spread, **columns)]
    result = compare(*sides)
    assert (result.verdicts, result.exit_code) == ([verdict], verdict == "slower")
    strict = compare(*sides, "--fail-on", "inconclusive")
    assert strict.exit_code == (verdict in ("slower", "inconclusive"))


def test_the_interval_is_welchs_on_the_processes(compare):
    random = np.random.default_rng(0)
    base, new = random.normal(100, 1, 7), random.normal(90, 2, 4)
    sides = [[figure("t", x.mean(), x.std(ddof=1) / x.mean(), repeats=len(x))] for x in (base, new)]
    (record,) = records(compare(*sides))
    expected = stats.ttest_ind(np.log(new), np.log(base), equal_var=False).confidence_interval()
    found = [float(record["ratio_low"]), float(record["ratio_high"])]
    assert found == pytest.approx(np.exp(expected), rel=1e-3)


def test_holms_steps():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_the_correction_counts_every_case_of_a_sweep(compare):
    def sweep(first, cases):
        return [figure("t", 100 if n else first, 0.02, case=f"size={n}") for n in range(cases)]

    assert compare(sweep(100, 1), sweep(92, 1)).verdicts == ["slower"]
    many = compare(sweep(100, 100), sweep(92, 100))
    assert (many.verdicts[0], many.exit_code) == ("inconclusive", 0)
    assert "among 100 metrics" in many.stdout


@pytest.mark.parametrize(("margin", "verdict"), [("5%", "slower"), ("0.2", "same")])
def test_one_repeat_is_judged_by_the_margin_and_marked(compare, margin, verdict):
    result = compare([figure("t", 100)], [figure("t", 90, repeats=1)], "--margin", margin)
    assert result.verdicts == [verdict]
    assert "one repeat" in records(result)[0]["note"]


@pytest.mark.parametrize(
    ("base", "new", "verdict", "code"),
    [
        ([figure("t", 1)], [], "vanished", 1),
        ([figure("t", 1, metric="top1")], [], "vanished", 1),
        ([ended("t", "skipped")], [], "vanished", 0),
        ([], [figure("t", 1)], "appeared", 0),
        ([figure("t", 1)], [ended("t", "skipped")], "broken", 1),
        ([figure("t", 1)], [ended("t", "not_run", device="", node="x")], "broken", 1),
        ([figure("t", 1, case="size=1")], [ended("t", "oom", case="size=1")], "broken", 1),
        ([figure("t", 1, case=f"size={n}") for n in (1, 2)], [ended("t", "timeout")], "broken", 1),
        ([figure("t", 1, case=f"size={n}") for n in (1, 2)], [], "vanished", 1),
        ([ended("t", "failed", device="")], [figure("t", 1)], "fixed", 0),
        ([ended("t", "failed", device="")], [ended("t", "failed", device="")], "unmeasured", 0),
        ([figure("t", 1)], [figure("t", 1, metric="loss")], "inconclusive", 0),
    ],
)
def test_targets_that_come_and_go(compare, base, new, verdict, code):
    result = compare([figure("kept", 1), *base], [figure("kept", 1), *new])
    assert (result.verdicts, result.exit_code) == (["same", verdict], code)


def test_devices_are_paired_whatever_their_nodes_are_called(compare):
    def gpus(nodes, slow=None, count=2):
        places = [(node, f"cuda:{index}") for node in nodes for index in range(count)]
        speeds = {p: (100 if p[1] == "cuda:0" else 200) * (0.7 if p == slow else 1) for p in places}
        return [figure("t", speed, node=n, device=d) for (n, d), speed in speeds.items()]

    result = compare(gpus(["a1", "a2"]), gpus(["b9", "b10"], slow=("b10", "cuda:1"))[::-1])
    slower = [(r["node"], r["device"]) for r in records(result) if r["verdict"] != "same"]
    assert slower == [("b10", "cuda:1")]
    assert "other UUIDs" in result.stderr
    assert compare(gpus(["a"]), gpus(["b"], count=1)).verdicts == ["same", "vanished"]


def test_other_devices_are_compared_with_a_warning(compare):
    result = compare([figure("t", 1, device="cpu", device_name="EPYC")], [figure("t", 9)])
    assert result.verdicts == ["faster"]
    assert "EPYC against NVIDIA L4" in result.stderr


def test_what_cannot_be_compared_is_an_error(compare):
    real, smoke = [figure("t", 1)], [figure("t", 1, flags="smoke")]
    for result, words in (
        (compare(real, smoke), "new.csv is a smoke run"),
        (compare(smoke, real), "base.csv is a smoke run"),
        (compare(real, [figure("other", 1)]), "no target in common"),
        (compare(real, [*real, figure("t", 2)]), "two values"),
        (compare(real, real, "--margin", "5"), "5%"),
    ):
        assert result.exit_code == 2
        assert words in result.stderr
    assert "smoke" in compare(smoke, smoke).stderr


def test_software_is_listed_where_there_is_a_run_json(tmp_path):
    for name, version in (("a", {"torch": "2.13", "cudnn": "9"}), ("b", {"torch": "2.14"})):
        save(tmp_path / name, [figure("t", 1)], software=version | {"onnx": "1"})
    printed = command("compare", tmp_path / "a", tmp_path / "b" / "results.csv").stdout
    assert "torch: 2.13 -> 2.14" in printed
    assert "onnx" not in printed and "cudnn" not in printed


@pytest.mark.parametrize("spread", [0.02, 0.08])
def test_identical_runs_seldom_fail(spread):
    assert compare_rates(spread, trials=40)[0] <= 0.05


def test_a_slowdown_of_15_percent_among_200_targets_is_caught():
    assert compare_rates(0.02, trials=60, slowdown=0.15)[1] >= 0.95


@pytest.mark.parametrize(
    ("value", "flags", "verdict", "drift"),
    [
        (80, "", "slower", True),
        (117, "", "faster", True),
        (95, "", "inconclusive", True),
        (45, "noisy", "slower", True),
        (45, "emulated", "slower", False),
        (98, "noisy", "same", False),
    ],
)
def test_flags_and_possible_drift_are_named(compare, value, flags, verdict, drift):
    result = compare([figure("t", 100)], [figure("t", value, flags=flags)])
    (record,) = records(result)
    assert (record["verdict"], result.exit_code) == (verdict, verdict == "slower")
    assert flags in record["note"]
    assert ("could be drift" in record["note"], "benchmill ab" in result.stderr) == (drift, drift)


@pytest.mark.parametrize(
    ("metric", "old", "new", "note"),
    [
        ("parameters", 795648, 861952, "parameters 795,648 -> 861,952 (+8.3%)"),
        ("flops_per_sample", 0.001573, 0.001704, "flops_per_sample 0.001573 -> 0.001704 (+8.3%)"),
        ("int8_share", 0, 0.9, "int8_share 0 -> 0.9"),
        ("output_error", 0.02, 0.08, "output_error 0.02 -> 0.08 (+300.0%)"),
        ("output_error", 0, 3e-6, ""),
        ("output_error", 0.02, 0.021, ""),
        ("parameters", 10, 10, ""),
    ],
)
def test_noise_free_changes_are_listed(compare, metric, old, new, note):
    sides = ([figure("t", 100), figure("t", value, metric=metric)] for value in (old, new))
    assert [record["note"] for record in records(compare(*sides))] == [note]


def test_a_reused_result_is_refused(compare):
    def measured(target, value, day):
        return figure(target, value, measured_at=f"2026-01-0{day}T00:00:00Z")

    base = [measured("a", 100.123456, 1), measured("b", 100, 1)]
    result = compare(base, [measured("a", 100.1235, 1), measured("b", 100, 2)])
    assert (result.exit_code, result.stdout) == (2, "")
    assert "for a, so" in result.stderr and "fresh=true" in result.stderr
    assert compare(base, [measured("a", 100.123456, 2), measured("b", 100, 2)]).exit_code == 0


@pytest.mark.parametrize(
    ("task", "params", "case", "verdict"),
    [
        ("vector", "{}", "size={}", "unmeasured"),
        ("matmul", "{}", "size={}", "unmeasured"),
        ("collective", "{}", "bytes={}", "unmeasured"),
        ("host-memory", "{}", "test=latency bytes={}", "unmeasured"),
        ("collective", '{"max_bytes": 64}', "bytes={}", "vanished"),
        ("host-memory", "{}", "cpus={} bytes=8", "vanished"),
    ],
)
def test_a_size_that_benchmill_chose_does_not_vanish(compare, task, params, case, verdict):
    def sweep(*sizes):
        return [figure("t", 9, task=task, params=params, case=case.format(n)) for n in sizes]

    result = compare(sweep(8, 16), sweep(8, 32))
    assert [line["verdict"] for line in records(result)] == ["same", verdict, "appeared"]
    assert result.exit_code == (verdict == "vanished")
