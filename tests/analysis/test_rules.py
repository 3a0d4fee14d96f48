"""`diagnose`, `summarize` and `baseline`, on SuperBench's rule files."""

import json

import numpy as np
import pytest
import yaml

from benchmill.accept.rules.criteria import CriterionError, parse_criterion
from tests.analysis.made import command, ended, figure, records, saved
from tests.config.foreign import sample

SLOW = {"function": "variance", "criteria": "lambda x:x<-0.05", "metrics": r"mem-bw/h2d_bw:\d+"}
CODES = {"function": "failure_check", "criteria": "lambda x:x>0", "metrics": "mem-bw/return_code"}
BASELINE = {"mem-bw/h2d_bw": 20}


def copies(*speeds, code=0):
    values = {f"mem-bw/h2d_bw:{rank}": speed for rank, speed in enumerate(speeds)}
    return values | {"mem-bw/return_code": code}


@pytest.fixture
def files(tmp_path):
    def write(nodes, rules, baseline=BASELINE):
        lines = (json.dumps(values | {"node": node}) + "\n" for node, values in nodes.items())
        (tmp_path / "results-summary.jsonl").write_text("".join(lines))
        rules = {name: {"categories": name.title()} | rule for name, rule in rules.items()}
        text = yaml.safe_dump({"superbench": {"rules": rules}}, sort_keys=False)
        (tmp_path / "rules.yaml").write_text(text)
        (tmp_path / "baseline.json").write_text(json.dumps(baseline))
        return tmp_path, "--rules", tmp_path / "rules.yaml"

    return write


@pytest.fixture
def diagnose(files, tmp_path):
    def run(nodes, rules, *flags, baseline=BASELINE):
        arguments = files(nodes, rules, baseline)
        return command("diagnose", *arguments, "--baseline", tmp_path / "baseline.json", *flags)

    return run


def failures(result):
    failed = [row for row in records(result) if row["verdict"] == "fail"]
    assert result.exit_code == bool(failed), result.stderr
    return {row["node"]: (row["categories"], row["details"]) for row in failed}


def test_superbenchs_own_example():
    folder = sample("superbench-rules")
    results = folder / "results-summary.jsonl"
    rules = "--rules", folder / "diagnosis-rules.yaml", "--baseline", folder / "baseline.json"
    expected = map(json.loads, (folder / "expected-diagnosis.jsonl").read_text().splitlines())
    assert failures(command("diagnose", results, *rules, "--csv")) == {
        line["index"]: (line["Category"], line["Defective Details"]) for line in expected
    }
    summary = command("summarize", results, "--rules", folder / "summary-rules.yaml")
    assert summary.stdout == (folder / "expected-summary.md").read_text()


def test_variance_value_and_the_host_list(diagnose):
    nodes = {"n10": copies(20, 18), "n2": copies(20, 20, code=4), "n3": copies(19.1, 25)}
    rules = {"mem": SLOW, "codes": CODES | {"function": "value"}}
    assert failures(diagnose(nodes, rules, "--csv")) == {
        "n2": ("Codes", "mem-bw/return_code(VAL: 4.0000 Rule:lambda x:x>0)"),
        "n10": (
            "Mem",
            "mem-bw/h2d_bw:1(B/L: 20.0000 VAL: 18.0000 VAR: -10.00% Rule:lambda x:x<-0.05)",
        ),
    }
    text = diagnose(nodes, rules).stdout
    assert "pass: n3\n" in text
    assert text.endswith("2 of 3 nodes fail: n2,n10\n")
    assert diagnose(nodes, rules, "--hostlist").stdout == "n2,n10\n"


@pytest.mark.parametrize("absent", [copies(20), copies(20, None), copies(20, "N/A")])
def test_a_missing_value_fails_unless_it_is_allowed(diagnose, absent):
    nodes = {"a": copies(20, 20), "b": absent}
    strict = diagnose(nodes, {"mem": SLOW}, "--csv")
    assert failures(strict) == {"b": ("FailedTest", "mem-bw/h2d_bw:1_miss")}
    assert "SuperBench would pass" in strict.stderr
    lax = diagnose(nodes, {"mem": SLOW}, "--csv", "--allow-missing")
    assert failures(lax) == {}
    assert "mem-bw/h2d_bw:1_miss" in lax.stderr


def test_a_failure_check_counts_what_is_absent(diagnose):
    nodes = {"a": copies(20), "b": {}}
    found = failures(diagnose(nodes, {"codes": CODES}, "--csv", "--allow-missing"))
    assert found == {"b": ("FailedTest", "mem-bw/return_code_miss")}
    never_ran = diagnose(nodes, {"codes": CODES | {"metrics": "burn/return_code"}}, "--csv")
    assert failures(never_ran) == dict.fromkeys("ab", ("Codes", "burn/return_code_miss"))


def test_multi_rules_take_stored_counts_and_values(diagnose):
    two = 'lambda label:True if label["mem"]>=2 else False'
    uneven = 'lambda s: min(s["raw"].values())/max(s["raw"].values())<0.8'
    rules = {
        "mem": SLOW | {"store": True},
        "raw": {"store": True, "metrics": SLOW["metrics"]},
        "two": {"function": "multi_rules", "criteria": two},
        "uneven": {"function": "multi_rules", "criteria": uneven},
    }
    nodes = {"one": copies(18, 20), "both": copies(18, 18), "far": copies(20, 30)}
    found = failures(diagnose(nodes | {"zero": copies(0, 0)}, rules, "--csv"))
    assert {node: categories for node, (categories, _) in found.items()} == {
        "both": "Two",
        "far": "Uneven",
        "zero": "FailedTest,Two",
    }
    assert found["far"][1] == f"uneven:{uneven}"
    assert found["both"][1].count("VAR: -10.00%") == 2


@pytest.mark.parametrize(
    ("key", "baseline"),
    [("nccl-bw:big/busbw:0", "nccl-bw:big/busbw"), ("m/t_10:0", "m/t_10"), ("m:a/t", "m")],
)
def test_a_baseline_is_found_without_the_rank(diagnose, key, baseline):
    rules = {"slow": SLOW | {"metrics": key}}
    result = diagnose({"a": {key: 1}}, rules, "--csv", baseline={baseline: "2e0"})
    assert "B/L: 2.0000" in failures(result)["a"][1]


@pytest.mark.parametrize(
    "text",
    [
        "lambda x: x > 0.05",
        "lambda x: -1 < x <= 2 and not x == 0",
        "lambda v: abs(v - 1) * 2 >= 3 or v % 2 == 1",
        "lambda x: True if max(x, 1) ** 2 // 3 != 0 else bool(x + 2)",
        "lambda x: sum([x, 1]) / len((1, 2)) > min(x, 0, 1)",
    ],
)
def test_criteria_mean_what_python_means(text):
    values = [-2.0, -0.5, 0.0, 0.06, 1.0, 2.0, 3.0]
    assert parse_criterion(text)(np.array(values)).tolist() == list(map(eval(text), values))


@pytest.mark.parametrize(
    "text",
    [
        "lambda x: x.real > 0",
        "lambda x: y > 0",
        "lambda x, y: x > 0",
        "lambda x=print(): x > 0",
        "lambda x: [y for y in x] > 0",
        "lambda x: x + 1",
        "x > 0",
        "lambda x: x >",
        "lambda x: " + "-" * 500 + "x > 0",
        "lambda x: x > " + "9" * 400,
    ],
)
def test_other_criteria_are_refused(text):
    with pytest.raises(CriterionError):
        parse_criterion(text)


def test_a_criterion_pasted_from_a_page():
    pasted = parse_criterion("lambda\u00a0x:\u202fx['a\u00a0b']\u00a0>\u00a01")
    assert pasted({"a\u00a0b": np.array([0.0, 2.0])}).tolist() == [0, 1]
    with pytest.raises(CriterionError, match=r"minus sign \(U\+2212\)"):
        parse_criterion("lambda x: x < \u22120.05")


def test_a_criterion_is_never_run(diagnose, tmp_path):
    text = f"lambda x: __import__('os').mkdir('{tmp_path}/ran') == 0"
    result = diagnose({"a": copies(20)}, {"mem": SLOW | {"criteria": text}})
    assert result.exit_code == 2
    assert "rules.yaml:3: rule 'mem': criteria: `__import__" in result.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "baseline", "words"),
    [
        ({"metrics": "mem-bw/d2h"}, BASELINE, "mem-bw/d2h matches no metric"),
        ({"metrics": "mem_bw/h2d"}, BASELINE, "Did you mean 'mem-bw'?"),
        ({"metrics": "mem-bw/("}, BASELINE, "not a regular expression"),
        ({}, {}, "baseline.json has no baseline for mem-bw/h2d_bw:0"),
        ({}, {"mem-bw/h2d_bw": 0}, "baseline.json has 0 for mem-bw/h2d_bw:0"),
        ({"function": "varience"}, BASELINE, "Did you mean 'variance'?"),
        ({"criteria": None}, BASELINE, "needs `criteria`"),
        ({"function": "multi_rules", "criteria": "lambda s: s['x']>0"}, {}, "'x' is not stored"),
        ({"criteria": "lambda x: x > 'a'"}, BASELINE, "not a number"),
        ({"statistics": "mean"}, BASELINE, "benchmill summarize"),
    ],
)
def test_a_bad_rule_is_named_with_its_file(diagnose, change, baseline, words):
    result = diagnose({"a": copies(20)}, {"mem": SLOW | change}, baseline=baseline)
    assert (result.exit_code, result.stdout) == (2, "")
    assert all(part in result.stderr for part in ("rules.yaml:", "'mem'", words))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\n", "holds no results"),
        ('{"node": "a"}', "holds no results"),
        ('{"node": "a", "m/x": 1}\n{"node": "b", "m', "jsonl:2: is not a JSON object"),
        ('{"m/x": 1}', "jsonl:1: has no name"),
        ('{"node": "a"}\n{"node": "a"}', "two lines"),
    ],
)
def test_bad_results(files, tmp_path, text, words):
    arguments = files({}, {"codes": CODES})
    (tmp_path / "results-summary.jsonl").write_text(text)
    result = command("diagnose", *arguments)
    assert result.exit_code == 2
    assert words in result.stderr


def test_a_variance_needs_a_baseline(files):
    result = command("diagnose", *files({"a": copies(20)}, {"mem": SLOW}))
    assert result.exit_code == 2
    assert "rule 'mem': a variance needs --baseline" in result.stderr


def test_files_saved_on_windows(files, tmp_path):
    arguments = files({"a": copies(20), "b": copies(10)}, {"mem": SLOW})
    for path in tmp_path.iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    result = command("diagnose", *arguments, "--baseline", tmp_path / "baseline.json", "--csv")
    assert list(failures(result)) == ["b"]


def test_our_own_results_against_a_baseline_from_the_fleet(files, tmp_path):
    rules = {
        "slow": SLOW | {"metrics": "b/.*/throughput"},
        "codes": CODES | {"metrics": "b/.*code"},
    }
    _, *given = files({}, rules)
    rows = [
        figure("t", speed, node=node, device=f"cuda:{gpu}", case="m=1 n=2")
        for node, speeds in {"a": (99, 101), "b": (100, 80)}.items()
        for gpu, speed in enumerate(speeds)
    ]
    rows += [figure("pair", 5 if "c" in pair else 9, node=pair) for pair in ("a;b", "a;c", "b;c")]
    results = saved(tmp_path / "run", [*rows, ended("t", "timeout", node="c")])
    made = command("baseline", results, *given).stdout
    assert json.loads(made).items() >= {"b/t/m=1,n=2/throughput": 100, "b/t/return_code": 0}.items()
    (tmp_path / "baseline.json").write_text(made)
    given += ["--baseline", tmp_path / "baseline.json", "--csv"]
    found = failures(command("diagnose", results.parent, *given))
    assert {node: categories for node, (categories, _) in found.items()} == {
        "b": "Slow",
        "c": "Codes,FailedTest,Slow",
    }


def test_one_wild_value_does_not_empty_a_baseline(files):
    arguments = files({"a": copies(20, 20), "b": copies(20, 900)}, {"mem": SLOW})
    both = {"mem": SLOW | {"criteria": "lambda x: abs(x) > 0.05"}}
    assert json.loads(command("baseline", arguments[0]).stdout)["mem-bw/h2d_bw"] == 240
    arguments = files({"a": copies(20, 20), "b": copies(20, 900)}, both)
    assert json.loads(command("baseline", *arguments).stdout)["mem-bw/h2d_bw"] == 20


def test_a_summary_rule_may_be_for_a_benchmark_that_did_not_run(files):
    disks = {"disks": {"statistics": "mean", "metrics": "disk-benchmark/.*_iops"}}
    nodes = {"a": copies(10), "b": copies(20)}
    arguments = files(nodes, disks | {"mem": {"statistics": "mean", "metrics": "mem-bw/h2d"}})
    result = command("summarize", *arguments, "--csv")
    assert [float(row["value"]) for row in records(result)] == [15]
    assert (result.exit_code, "rule 'disks'" in result.stderr) == (0, True)
    made = command("baseline", arguments[0], "--summary-rules", arguments[2]).stdout
    assert json.loads(made) == {"mem-bw/h2d_bw:0": 15}
    assert command("summarize", *files(nodes, disks)).exit_code == 2


def test_summary_rules_pool_ranks_and_groups(files):
    nodes = {"a": copies(1, 2) | {"ib:x/bw_10_up": 1, "ib:x/bw_2_down": 3}, "b": copies(6)}
    statistics = ["mean", "std", "count", "p75"]
    rules = {
        "ranks": {"statistics": statistics, "aggregate": True, "metrics": "mem-bw/h2d"},
        "plain": {"statistics": "max", "aggregate": True, "metrics": "mem-bw/return_code"},
        "groups": {"statistics": "min", "aggregate": r"bw_(\d+)_(\w+)", "metrics": "ib:x/bw"},
    }
    arguments = files(nodes, rules)
    rows = records(command("summarize", *arguments, "--csv"))
    assert [(row["metric"], float(row["value"])) for row in rows] == [
        *(("mem-bw/h2d_bw", pytest.approx(value)) for value in (3, 7**0.5, 3, 4)),
        ("mem-bw/return_code", 0),
        ("ib:x/bw_*_*", 1),
    ]
    assert "| mem-bw/h2d_bw | std | 2.65 |" in command("summarize", *arguments).stdout
    made = command("baseline", arguments[0], "--summary-rules", arguments[2]).stdout
    assert json.loads(made)["ib:x/bw_10_up"] == 2
