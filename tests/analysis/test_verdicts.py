"""Each node's verdict, and the pass marks."""

import json

import pytest
import yaml

from benchmill.config import ConfigError, load_mapping
from benchmill.config.pass_marks import builtin_floors
from benchmill.results.peaks import vendor_peak
from tests.analysis.made import command, ended, figure, records, saved
from tests.report.examples import save

H100 = "NVIDIA H100 80GB HBM3"
MATMUL = {"task": "matmul", "precision": "fp16", "metric": "flops", "case": "size=8192"}
COPY = {"task": "copy", "metric": "bandwidth"}
BUS = {"task": "collective", "metric": "busbw", "case": f"bytes={2**33}"}


def gpus(nodes, value=700, count=2, target="matmul", **columns):
    columns = MATMUL | {"device_name": H100} | columns
    return [
        figure(target, value, node=node, device=f"cuda:{index}", **columns)
        for node in nodes
        for index in range(count)
    ]


def links(groups, value, target="pairs"):
    return [figure(target, value, node=";".join(nodes), device="", **BUS) for nodes in groups]


@pytest.fixture
def fleet(tmp_path):
    def run(rows, marks=None, *flags):
        """Return the kinds of finding against each node that fails."""
        save(tmp_path, rows, config={"pass_marks": marks}, nodes=True)
        result = command("fleet", tmp_path, "--verdicts", *flags)
        failed = {r["node"]: r["categories"] for r in records(result) if r["verdict"] == "fail"}
        assert result.exit_code == bool(failed), result.stderr
        run.warnings = result.stderr
        return failed

    return run


def test_the_output_ends_with_the_verdicts_and_the_report_opens_with_them(fleet, tmp_path):
    rows = [*gpus(["n1", "n3"]), *gpus(["n10"], 500), ended("matmul", "not_run", node="n2")]
    assert fleet(rows) == {"n2": "failing", "n10": "slow"}
    assert command("fleet", tmp_path).stdout.splitlines()[-5:] == [
        "pass: n1",
        "fail: n2 (failing)",
        "pass: n3",
        "fail: n10 (slow)",
        "2 of 4 nodes fail: n2,n10",
    ]
    assert command("fleet", tmp_path, "--hostlist").stdout == "n2,n10\n"
    command("report", tmp_path)
    text = (tmp_path / "report.md").read_text()
    assert "## Findings\n\n- **2 of 4 nodes fail:** n2,n10\n" in text
    assert "| n1 | pass |" in text
    assert 'href="#verdicts">2 of 4 nodes fail:' in (tmp_path / "report.html").read_text()


def test_a_shortfall_has_its_interval(tmp_path):
    """Seven processes that spread by 1% give a mean within 0.925%, and the peers are exact."""
    path = saved(tmp_path, gpus("ab", 700) + gpus("c", 560, count=2))
    record = records(command("fleet", path, "--csv"))[0]
    ends = [float(record[f"shortfall{end}"]) for end in ("_low", "", "_high")]
    assert ends == pytest.approx([0.2 - 0.8 * 0.00925, 0.2, 0.2 + 0.8 * 0.00925], abs=1e-4)
    assert "20.0% slower than its peers (95% interval 19.3% to 20.7%)" in record["detail"]
    path = saved(tmp_path, gpus("ab", 700, repeats=1) + gpus("c", 560, repeats=1))
    assert "(no interval)" in command("fleet", path).stdout


def test_a_node_that_was_not_measured_does_not_pass(fleet, tmp_path):
    sound = gpus("abc") + gpus("abc", target="other")
    assert fleet(sound + gpus("d")) == {"d": "not-measured"}
    assert fleet([*sound, ended("lone", "skipped", node="d")]) == {"d": "not-measured"}
    assert fleet(sound + gpus("d", device_name="Tesla T4")) == {}
    assert "no speed was judged on d" in fleet.warnings
    saved(tmp_path, sound)  # Its run.json still lists d.
    assert command("fleet", tmp_path, "--hostlist").stdout == "d\n"


def test_a_target_that_fails_everywhere_fails_every_node(fleet):
    rows = gpus("abc") + [ended("other", "failed", node=node) for node in "abc"]
    assert fleet(rows) == dict.fromkeys("abc", "failing")


def test_a_bad_link_fails_both_ends_and_no_larger_group(fleet):
    rows = gpus("abcde") + links(["bc", "cd", "de", "ae"], 100) + links(["ab"], 50)
    rows.append(ended("all", "timeout", node="a;b;c;d;e", device=""))
    assert fleet(rows) == dict.fromkeys("ab", "slow")
    assert "all has no sound result for c, d, e, since a partner failed" in fleet.warnings
    rows[-1:] = links(["abcde"], 10, "all")
    floor = {"task": "collective", "metric": "busbw", "min": 20}
    assert fleet(rows, {"floors": [floor]}) == dict.fromkeys("ab", "slow")
    assert "all has no sound result for c, d, e" in fleet.warnings


def test_a_node_that_none_can_reach_fails_alone(fleet):
    group = {"node": "a;b;c;d", "device": "cpu;cpu;cpu;cpu"}
    rows = [ended("tcp", "ok", case=f"from={x} to={y}", **group) for x in "abcd" for y in "abcd"]
    rows += [ended("tcp", "failed", case=f"from={x} to=c check=x", **group) for x in "abd"]
    assert fleet(gpus("abcd") + rows) == {"c": "failing"}


@pytest.mark.parametrize(
    ("flag", "marks", "fails"),
    [
        ("plain-sockets", None, True),
        ("plain-sockets", {"transport": "sockets"}, False),
        ("no-gpudirect", None, False),
        ("no-gpudirect", {"transport": "gpudirect"}, True),
    ],
)
def test_a_slow_transport_fails_the_node_that_always_has_it(fleet, flag, marks, fails):
    rows = links(["ab", "bc", "cd", "ad"], 100)
    rows[0].flags = rows[1].flags = flag
    assert fleet(gpus("abcd") + rows, marks) == ({"b": "slow-transport"} if fails else {})


def test_another_numa_layout_does_not_escape(fleet):
    def memory(node, domains):
        columns = {"task": "host-memory", "metric": "bandwidth", "device": "cpu"}
        return [figure("m", 90, node=node, case=f"cpus={n}", **columns) for n in range(domains)]

    assert fleet(memory("a", 2) + memory("b", 2) + memory("c", 4)) == {"c": "not-compared"}


def test_pass_marks_show_what_all_nodes_share(fleet, tmp_path):
    slow = gpus("abc", 400, count=7)
    assert fleet(slow) == {}
    assert fleet(slow, {"gpus": 7, "builtin_floors": False}) == {}
    assert fleet(slow, {"gpus": 8}) == dict.fromkeys("abc", "below-floor,missing-gpu")
    assert "against 552 (75% of a short run" in command("fleet", tmp_path).stdout
    assert fleet(gpus("a", 736, count=8), {"gpus": 8}) == {}


def test_a_site_replaces_a_floor(fleet, tmp_path):
    floor = {"task": "matmul", "metric": "flops", "when": {"precision": "fp16"}, "min": 350}
    rows = gpus("a", 400) + gpus("a", 400, target="other", precision="bf16")
    assert fleet(rows[:2], {"floors": [floor]}) == {}
    assert fleet(rows, {"floors": [floor]}) == {"a": "below-floor"}
    site = tmp_path / "site.yaml"
    site.write_text(yaml.safe_dump({"pass_marks": {"floors": floor | {"min": 450, "gpu": H100}}}))
    assert fleet(rows[:2], {"floors": [floor]}, "--pass-marks", site) == {"a": "below-floor"}
    assert fleet(rows[2:] + gpus("bc"), {"floors": [floor | {"when": {"precission": "fp16"}}]})
    assert "the floor of 350 on matmul applies to no result" in fleet.warnings


def test_floors_take_the_best_size_and_numa_node_but_every_peer(fleet):
    def copies(direction, **speeds):
        params = json.dumps({"direction": direction})
        return [
            row
            for place, speed in speeds.items()
            for size, share in ((1024, 0.01), (2**28, 1))
            for case in [f"{place.replace('_', '=')} bytes={size}"]
            for row in gpus("a", speed * share, 1, direction, **COPY, case=case, params=params)
        ]

    rows = gpus("a", count=8) + gpus("a", 5, count=8, case="size=128")
    assert fleet(rows + copies("htod", numa_0=55, numa_1=30), {}) == {}
    assert fleet(rows + copies("htod", numa_0=27, numa_1=27), {}) == {"a": "below-floor"}
    assert fleet(rows + copies("peer", peer_1=370, peer_2=375), {}) == {}
    assert fleet(rows + copies("peer", peer_1=370, peer_2=200), {}) == {"a": "below-floor"}


def test_a_floor_between_nodes_and_one_whose_target_was_skipped(fleet):
    floor = {"task": "collective", "metric": "busbw", "at_least": {"nodes": 2, "bytes": "1G"}}
    marks = {"floors": [floor | {"min": 200, "gpu": "H100 SXM"}]}
    pairs = ["ab", "bc", "ac"]
    assert fleet(gpus("abc") + links(pairs, 300), marks) == {}
    assert fleet(gpus("abc") + links(pairs, 10), marks) == dict.fromkeys("abc", "below-floor")
    skipped = [ended("pairs", "skipped", task="collective", node="a;b", device="")]
    assert fleet(gpus("ab") + skipped, marks) == dict.fromkeys("ab", "below-floor")


@pytest.mark.parametrize(
    ("floor", "words"),
    [
        ({"task": "matmull"}, "Did you mean 'matmul'?"),
        ({"metric": "latency_mean"}, "matmul has no rate 'latency_mean'"),
        ({"min": "fast"}, "min should be a number"),
        ({"minimum": 1}, "unknown key 'minimum'"),
    ],
)
def test_a_bad_floor_is_refused_before_the_run(tmp_path, floor, words):
    floor = {"task": "matmul", "metric": "flops", "min": 1} | floor
    config = {"pass_marks": {"floors": [floor]}, "benchmarks": {"m": {"task": "matmul"}}}
    with pytest.raises(ConfigError) as raised:
        load_mapping(config, tmp_path, {})
    assert words in str(raised.value)


@pytest.mark.parametrize("name", [H100, "NVIDIA H200", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB"])
def test_each_precision_has_a_floor_well_under_the_peak(name):
    peak = vendor_peak(name)
    floors = [f for f in builtin_floors() if f.task == "matmul" and peak.gpu in f.gpu]
    shares = {f.when["precision"]: f.min / peak.tflops[f.when["precision"]] for f in floors}
    assert shares.keys() == peak.tflops.keys()
    assert all(0.24 < share < 0.7 for share in shares.values())


@pytest.mark.parametrize(
    ("value", "warned"), [(510, True), (490, True), (700, False), (300, False)]
)
def test_noise_is_named_only_where_it_reaches_across_a_floor(tmp_path, value, warned):
    marks = {"builtin_floors": False, "floors": [{"task": "matmul", "metric": "flops", "min": 500}]}
    (config := tmp_path / "marks.yaml").write_text(yaml.safe_dump({"pass_marks": marks}))
    done = command("fleet", saved(tmp_path, gpus("a", value, spread=0.1)), "--pass-marks", config)
    assert (done.exit_code, "noise could put" in done.stderr) == (value < 500, warned)
