import math

import pytest

from benchmill.report import terminal
from benchmill.table.derived import with_derived
from benchmill.table.measurements import group
from benchmill.table.ratios import speed_ratio
from tests.analysis.made import command, figure, records, saved
from tests.report.examples import save


def member(precision, rate, speedup=None, width=0.01, spread=0.3, baseline="fp32", **columns):
    shared = {"model": "m", "scenario": "offline", "batch_size": 8, "runtime": "pytorch"}
    shared |= {"precision": precision} | columns
    rows = [figure(precision, rate, spread, **shared)]
    if speedup:
        ends = {"ci_low": None, "ci_high": None}
        if width and precision != baseline:
            ends = {"ci_low": speedup / math.exp(width), "ci_high": speedup * math.exp(width)}
        paired = {"metric": "speedup", "reason": f"against {baseline}"}
        rows.append(figure(precision, speedup, **paired | shared | ends))
    return rows


def test_members_are_paired_through_their_baseline():
    base, half, int8 = group(
        [*member("fp32", 100, 1), *member("fp16", 150, 2, 0.01), *member("int8", 900, 3, 0.02)]
    )
    assert speed_ratio(half, base) == pytest.approx((2, 0.01, True))
    assert speed_ratio(base, int8) == pytest.approx((1 / 3, 0.02, True))
    assert speed_ratio(int8, half) == pytest.approx((1.5, 0.03, True))
    assert int8.headline.metric == "throughput"


@pytest.mark.parametrize(
    "other", [{"baseline": "x"}, {"node": "n1"}, {"case": "size=1"}, {"device_name": "T4"}]
)
def test_other_groups_are_not_paired(other):
    base, half = group([*member("fp32", 100, 1), *member("fp16", 150, 2, **other)])
    assert speed_ratio(half, base) == pytest.approx((1.5, 0.3924, False), abs=1e-4)


@pytest.mark.parametrize(
    ("narrow", "words"),
    [
        (member("fp16", 300), "3.00 times as fast as {} (95% interval 2.03 to 4.44, unpaired)"),
        (member("fp16", 120), "tied with {}, at 1.20 times its speed (95% interval 0.81 to 1.78"),
        (member("fp16", 90, 1.1), "1.10 times as fast as {} (95% interval 1.09 to 1.11, paired)"),
        (member("fp16", 300, 1.02, 0.04), "tied with {}, at 1.02 times its speed (95% interval"),
        (member("fp16", 300, 2, None), "2.00 times as fast as {} (no interval, paired)"),
    ],
)
def test_recommend_and_the_report_give_the_interval(tmp_path, narrow, words):
    file = saved(tmp_path, [*member("fp32", 100, 1), *narrow])
    assert words.format("pytorch fp32, batch 8") in command("recommend", file).stdout
    command("report", tmp_path)
    assert words.format("pytorch fp32") in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(("rate", "speedup", "flagged"), [(90, 1.03, False), (200, 1.005, True)])
def test_no_speedup_follows_the_paired_ratio(rate, speedup, flagged):
    rows = with_derived([*member("fp32", 100, 1), *member("fp16", rate, speedup)])
    assert any("no-speedup" in row.flags for row in rows) == flagged


def test_tables_show_the_speedup_and_compare_ignores_it(tmp_path, capsys):
    rows = [*member("fp32", 100, 1), *member("fp16", 150, 2)]
    rows[-1].flags = "split-group"
    save(tmp_path / "a", rows)
    save(tmp_path / "b", [*member("fp32", 100, 1), *member("fp16", 150, 9)])
    terminal.show(tmp_path / "a", rows)
    assert "2.00 (1.98 to 2.02)" in capsys.readouterr().out
    command("report", tmp_path / "a", tmp_path / "b", "--output", tmp_path)
    for name in ("report.md", "report.html"):
        page = (tmp_path / name).read_text()
        for words in ("2.00 (1.98 to 2.02)", "1.00 (0.68 to 1.48, a tie)", "share the baseline"):
            assert words in page
    compared = records(command("compare", tmp_path / "a", tmp_path / "b", "--csv"))
    assert {(r["metric"], r["ratio"]) for r in compared} == {("throughput", "1.0")}
