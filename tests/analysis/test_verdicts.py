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
        """Return the kinds of finding against each node that fails. `untested` has the others."""
        save(tmp_path, rows, config={"pass_marks": marks}, nodes=True)
        result = command("fleet", tmp_path, "--verdicts", *flags)
        failed, run.untested = (
            {r["node"]: r["categories"] for r in records(result) if r["verdict"] == word}
            for word in ("fail", "untested")
        )
        assert result.exit_code == bool(failed or run.untested), result.stderr
        run.warnings = result.stderr
        return failed

    return run


def test_the_output_ends_with_the_verdicts_and_the_report_opens_with_them(fleet, tmp_path):
    rows = [*gpus(["n1", "n3"]), *gpus(["n10"], 500), ended("matmul", "not_run", node="n2")]
    assert fleet(rows) == {"n10": "slow"}
    assert command("fleet", tmp_path).stdout.splitlines()[-8:] == [
        "pass: n1",
        "untested: n2 (not-measured)",
        "pass: n3",
        "fail: n10 (slow)",
        "1 of 4 nodes is untested: n2",
        "1 of 4 nodes fails: n10",
        "To test the untested nodes:",
        "  benchmill run CONFIG --profile profiles/slurm --set 'only_nodes=[n2]'",
    ]
    assert command("fleet", tmp_path, "--hostlist").stdout == "n10\n"
    command("report", tmp_path)
    text = (tmp_path / "report.md").read_text()
    assert (
        "## Findings\n\n- **1 of 4 nodes fails:** n10\n- **1 of 4 nodes is untested:** n2\n" in text
    )
    assert "| n1 | pass |" in text
    assert 'href="#verdicts">1 of 4 nodes fails:' in (tmp_path / "report.html").read_text()


def test_a_shortfall_has_its_interval(tmp_path):
    """Seven processes that spread by 1% give a mean within 0.925%, and the peers are exact."""
    path = saved(tmp_path, gpus("ab", 700) + gpus("c", 560, count=2))
    record = records(command("fleet", path, "--csv"))[0]
    ends = [float(record[f"shortfall{end}"]) for end in ("_low", "", "_high")]
    assert ends == pytest.approx([0.2 - 0.8 * 0.00925, 0.2, 0.2 + 0.8 * 0.00925], abs=1e-4)
    assert "20.0% slower than its peers (95% interval 19.3% to 20.7%)" in record["detail"]
    path = saved(tmp_path, gpus("ab", 700, repeats=1) + gpus("c", 560, repeats=1))
    assert "(no interval)" in command("fleet", path).stdout


def test_a_node_that_was_not_measured_is_untested(fleet, tmp_path):
    sound = gpus("abc") + gpus("abc", target="other")
    skipped = ended("other", "skipped", node="d", device="cpu", device_name="EPYC")
    for rows in (gpus("d"), [ended("lone", "skipped", node="d")], [*gpus("d"), skipped]):
        assert (fleet(sound + rows), fleet.untested) == ({}, {"d": "not-measured"})
    assert (fleet(sound + gpus("d", device_name="Tesla T4")), fleet.untested) == ({}, {})
    assert "no speed was judged on d" in fleet.warnings
    saved(tmp_path, sound)  # Its run.json still lists d.
    result = command("fleet", tmp_path, "--hostlist")
    assert (result.exit_code, result.stdout) == (1, "\n") and "only_nodes=[d]" in result.stderr


def test_a_job_that_never_ran_or_was_interrupted_fails_no_node(fleet):
    rows = [*gpus("abcd"), ended("all", "not_run", node="a;b;c;d", device="")]
    assert (fleet(rows), fleet.untested) == ({}, dict.fromkeys("abcd", "not-measured"))
    rows[:2] = gpus("a", 500)
    assert (fleet(rows), list(fleet.untested)) == ({"a": "slow"}, ["b", "c", "d"])
    rows = [*gpus("abc"), ended("matmul", "failed", node="d", flags="interrupted")]
    assert (fleet(rows, {"gpus": 2}), fleet.untested) == ({}, {"d": "not-measured"})
    rows[-1].flags = ""
    assert fleet(rows) == {"d": "failing"}


@pytest.mark.parametrize("broken", ["d", "abcd"])
def test_gpus_that_the_probe_could_not_use_fail_a_node_unless_all_have_that(tmp_path, broken):
    rows = [ended("matmul", "not_run", node=node) for node in broken]
    run = save(tmp_path, rows + gpus(sorted(set("abcd") - set(broken))), nodes=True)
    problems = dict.fromkeys(broken, "torch finds 7 of the 8 that Slurm lists")
    run.machines = [{"node": node, "gpus": {"problem": problems.get(node)}} for node in "abcd"]
    run.save(tmp_path)
    result = command("fleet", tmp_path, "--hostlist")
    assert (result.exit_code, result.stdout) == (1, "d\n" if broken == "d" else "\n")


@pytest.mark.parametrize("places", ["a", "ab", "abc", ["a;b", "a;c"]])
def test_a_target_that_fails_everywhere_fails_no_node(fleet, places):
    nodes = sorted(set("".join(places)) - {";"})
    rows = gpus(nodes) + [ended("other", "failed", node=place) for place in places]
    assert (fleet(rows), list(fleet.untested)) == ({}, nodes)


def test_a_case_that_fails_everywhere_fails_no_node_but_wrong_bits_on_a_lone_node_do(fleet):
    rows = gpus("abc") + [ended("matmul", "failed", node=node, case="size=9") for node in "abc"]
    assert (fleet(rows), fleet.untested) == ({}, dict.fromkeys("abc", "failing"))
    rows.append(ended("matmul", "failed", node="b", case="size=7"))
    assert (fleet(rows), list(fleet.untested)) == ({"b": "failing"}, ["a", "c"])
    assert fleet([ended("burn-in", "invalid", node="a")]) == {"a": "failing"}


def test_a_bad_link_leaves_its_ends_untested_and_no_larger_group(fleet):
    rows = gpus("abcde") + links(["bc", "cd", "de", "ae"], 100) + links(["ab"], 50)
    rows.append(ended("all", "timeout", node="a;b;c;d;e", device=""))
    assert (fleet(rows), fleet.untested) == ({}, dict.fromkeys("ab", "slow"))
    assert "all has no sound result for c, d, e, since a partner failed" in fleet.warnings
    rows[-1:] = links(["abcde"], 10, "all")
    floor = {"task": "collective", "metric": "busbw", "min": 20}
    assert (fleet(rows, {"floors": [floor]}), fleet.untested) == ({}, dict.fromkeys("ab", "slow"))
    assert "all has no sound result for c, d, e" in fleet.warnings
    del rows[-2]
    assert (fleet(rows, {"floors": [floor]}), len(fleet.untested)) == ({}, 5)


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
    assert fleet(rows + copies("htod", numa_0=27, numa_1=27), {}) == {}
    assert "no rate for the PCIe link to the CPU, so only peers judge copy" in fleet.warnings
    rows.append(ended("health", "ok", task="health", node="a", metric="host_link_rate", value=63))
    rows[-1].device_name = H100
    assert fleet(rows + copies("htod", numa_0=55, numa_1=30), {}) == {}
    assert fleet(rows + copies("htod", numa_0=27, numa_1=27), {}) == {"a": "below-floor"}
    assert fleet(rows + copies("peer", peer_1=370, peer_2=375), {}) == {}
    assert fleet(rows + copies("peer", peer_1=370, peer_2=200), {}) == {"a": "below-floor"}


def test_a_floor_between_nodes_and_one_whose_target_was_skipped(fleet):
    floor = {"task": "collective", "metric": "busbw", "at_least": {"nodes": 2, "bytes": "1G"}}
    marks = {"floors": [floor | {"min": 200, "gpu": "H100 SXM"}]}
    pairs = ["ab", "bc", "ac"]
    assert fleet(gpus("abc") + links(pairs, 300), marks) == {}
    assert fleet(gpus("abc") + links(["ab", "bc"], 10) + links(["ac"], 300), marks) == {
        "b": "below-floor"
    }
    assert fleet(gpus("abc") + links(pairs, 10), marks) == {}  # It may be the switch.
    assert fleet.untested == dict.fromkeys("abc", "below-floor")
    skipped = [ended("pairs", "skipped", task="collective", node="a;b", device="")]
    assert fleet(gpus("ab") + skipped, marks) == {}
    assert fleet.untested == dict.fromkeys("ab", "below-floor")
    marks = {"floors": [{"task": "matmul", "metric": "flops", "min": 1}]}
    skipped = [ended("matmul", "skipped", task="matmul", node="c")]
    assert fleet(gpus("ab") + skipped, marks) == {"c": "below-floor"}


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
