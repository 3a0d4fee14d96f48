from itertools import permutations

import pytest

from benchmarks.decisions import Fleet, fleet_rates
from benchmarks.invented import Inventor
from tests.analysis.made import command, ended, figure, records, saved
from tests.report.examples import troubled_fleet


def node(name, speeds, target="t", **columns):
    return [
        figure(target, speed, node=name, device=f"cuda:{index}", **columns)
        for index, speed in enumerate(speeds)
    ]


@pytest.fixture
def fleet(tmp_path):
    def run(rows, *flags, baseline=None):
        flags += ("--baseline", saved(tmp_path, baseline, "base.csv")) if baseline else ()
        result = command("fleet", saved(tmp_path, rows), "--csv", *flags)
        assert result.exit_code == bool(records(result)), result.stderr
        assert command("fleet", tmp_path, *flags).exit_code == result.exit_code
        return [(r["kind"], r["node"], r["device"]) for r in records(result)]

    return run


def test_it_names_the_uuid_the_metric_and_the_shortfall(tmp_path):
    path = saved(tmp_path, node("a", [100, 101, 90]))
    (record,) = records(command("fleet", path, "--csv"))
    assert (record["device_id"], record["metric"]) == ("GPU-a-cuda:2", "throughput")
    assert float(record["shortfall"]) == pytest.approx(1 - 90 / 100.5, abs=1e-3)
    assert "a cuda:2 (GPU-a-cuda:2) is 10.4% slower" in command("fleet", path).stdout


@pytest.mark.parametrize(
    ("speeds", "columns", "slow"),
    [
        ([100, 101, 99], {}, []),
        ([100, 100, 100, 96], {"spread": 0}, []),
        ([100, 101, 150], {}, []),
        ([100, 101, 150], {"metric": "latency_mean"}, [2]),
        ([100, 70, 101, 99, 100, 88, 101, 99], {}, [1, 5]),
        ([100, 140, 101, 99, 100, 88, 101, 99], {}, [5]),
    ],
)
def test_peers(fleet, speeds, columns, slow):
    assert fleet(node("a", speeds, **columns)) == [("slow", "a", f"cuda:{i}") for i in slow]


def test_one_stalled_process_is_no_slow_gpu(fleet):
    rows = [*node("a", [100, 101, 99, 100]), figure("t", 88, 0.3, node="a", device="cuda:4")]
    assert fleet(rows) == []


def test_a_whole_slow_node_of_two_does_not_hide_itself(fleet):
    found = fleet(node("a", [100, 101] * 4) + node("b", [88, 89] * 4))
    assert [place for _, place, _ in found] == ["b"] * 8


def test_models_are_judged_apart(fleet):
    rows = node("a", [100, 101, 99]) + node("b", [300, 301, 250], device_name="NVIDIA H200")
    assert fleet(rows) == [("slow", "b", "cuda:2")]


def test_a_far_numa_node_is_no_fault_but_a_bad_link_is(fleet):
    def copies(name, bad=None):
        speeds = [[(25 if gpu // 4 == numa else 15) for gpu in range(8)] for numa in (0, 1)]
        halved = [
            [speed / 2 if gpu == bad else speed for gpu, speed in enumerate(s)] for s in speeds
        ]
        return [
            row
            for numa in (0, 1)
            for row in node(name, halved[numa], task="copy", case=f"numa={numa} bytes=8")
        ]

    assert fleet(copies("a")) == []
    assert fleet(copies("a", bad=6)) == [("slow", "a", "cuda:6")]
    assert fleet(copies("a") + copies("b", bad=1) + copies("c")) == [("slow", "b", "cuda:1")]


@pytest.mark.parametrize("nodes", ["b", "abc"])
def test_a_gpu_with_bad_links_does_not_drag_its_peers_in(fleet, nodes):
    rows = [
        figure("t", 100 if name == "b" and 2 in (gpu, peer) else 200, node=name, **where)
        for name in nodes
        for gpu, peer in permutations(range(4), 2)
        for where in [{"device": f"cuda:{gpu}", "case": f"peer={peer} op=read bytes=8"}]
    ]
    assert fleet(rows) == [("slow", "b", "cuda:2")]


@pytest.mark.parametrize("count", [4, 8])
@pytest.mark.parametrize("fault", ["n1", "n1;n2"])
def test_two_rounds_of_pairs_place_a_node_or_a_link(fleet, count, fault):
    inventor = Inventor()
    pairs = [f"n{number};n{(number + 1) % count}" for number in range(count)]
    rows = [row for p in pairs for row in inventor.collective(p, 0.6 if fault in p else 1)]
    assert [place for _, place, _ in fleet(rows)] == [fault]


def test_a_down_node_a_missing_gpu_and_a_slow_one_are_one_finding_each(tmp_path, fleet):
    rows = troubled_fleet(tmp_path, nodes=6)
    rows += [ended("pair", "not_run", node=f"node6;node{n}", device="") for n in (1, 5)]
    rows.append(ended("pair", "ok", node="node1;node5", device=""))
    assert fleet(rows) == [
        ("missing-gpu", "node3", "cuda:7"),
        ("slow", "node2", "cuda:5"),
        ("not-measured", "node6", ""),
    ]


def test_a_hole_in_the_numbering_is_a_missing_gpu_but_an_early_failure_is_none(fleet):
    rows = node("a", [100] * 5)
    assert fleet(rows[:2] + rows[3:]) == [("missing-gpu", "a", "cuda:2")]
    assert fleet([*rows, ended("t", "timeout", node="b")]) == [("failing", "b", "cuda:0")]


def test_a_node_of_the_baseline_is_missed_unless_most_are(fleet):
    rows = [row for name in "abcde" for row in node(name, [100])]
    assert fleet(rows[:4], baseline=rows) == [("not-measured", "e", "")]
    assert fleet(rows[:2], baseline=rows) == []


def test_ecc_errors_throttling_and_a_lone_oom(fleet):
    rows = [row for size in (1, 2) for row in node("a", [100] * 4, case=f"size={size}")]
    rows[1].flags = "noisy;throttled"
    rows[7] = ended("t", "oom", node="a", device="cuda:3", case="size=2")
    rows += node("a", [0, 0, 3], metric="ecc_errors", repeats=1)
    rows += [ended("t", "oom", node="a", device=f"cuda:{n}", case="size=3") for n in range(4)]
    assert fleet(rows) == [
        ("failing", "a", "cuda:3"),
        ("ecc-errors", "a", "cuda:2"),
        ("throttled", "a", "cuda:1"),
    ]


def test_a_baseline_finds_what_all_peers_share_and_the_uuid_that_is_gone(tmp_path, fleet):
    before = node("a", [100, 101, 99])
    assert fleet(node("a", [99, 100, 100]), baseline=before) == []
    for name in ("a", "other"):
        found = fleet(node(name, [90, 91, 89]), baseline=before)
        assert [kind for kind, _, _ in found] == ["below-baseline"] * 3
    shifted = [before[0], before[2].model_copy(update={"device": "cuda:1"})]
    assert fleet(shifted, baseline=before) == [("missing-gpu", "a", "cuda:1")]
    assert "GPU-a-cuda:1" in command("fleet", tmp_path, "--baseline", tmp_path / "base.csv").stdout


def test_several_runs_are_one_fleet_and_the_latest_counts(tmp_path):
    def run(name, host, speed, day):
        return saved(tmp_path / name, node(host, [speed], measured_at=f"2026-01-0{day}"))

    first = [run("x", "a", 100, 1), run("y", "b", 101, 1), run("z", "c", 70, 1)]
    assert command("fleet", *first).exit_code == 1
    assert command("fleet", run("mended", "c", 99, 2), *first).exit_code == 0


@pytest.mark.parametrize(
    ("rows", "flags", "words"),
    [
        (node("a", [100, 50]), [], "3 devices"),
        (node("a", [100, 100, 50], flags="smoke"), [], "smoke"),
    ],
)
def test_it_never_passes_a_fleet_that_it_could_not_judge(tmp_path, rows, flags, words):
    result = command("fleet", saved(tmp_path, rows), *flags)
    assert result.exit_code == 2
    assert words in result.stderr


@pytest.mark.parametrize(
    ("healthy", "trials"),
    [
        (Fleet(512, 0.01), 10),
        (Fleet(512, 0.04, mixed=True), 40),
        (Fleet(8, 0.04, figures=20), 40),
        (Fleet(3, 0.04, figures=20, lasting=True), 60),
        (Fleet(3, 0.04), 600),
    ],
)
def test_healthy_fleets_seldom_raise_a_finding(healthy, trials):
    assert fleet_rates(healthy, trials)[0] <= 0.05


@pytest.mark.parametrize("simulated", [Fleet(512, 0.01), Fleet(8, 0.01, figures=20)])
def test_a_gpu_that_is_a_tenth_slow_is_named(simulated):
    assert fleet_rates(simulated, 20, {1: 0.1}, everywhere=True)[1] >= 0.95
