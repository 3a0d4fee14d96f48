import math

import pytest

from benchmill.report.targets import show_run
from benchmill.results.csvfile import read_rows
from benchmill.table.derived import with_derived
from benchmill.table.measurements import group
from benchmill.table.ratios import Ratio, speed_ratio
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
        (
            member("fp16", 120),
            "as {} (95% interval 0.81 to 1.78, unpaired, too few repeats to tell)",
        ),
        (member("fp16", 90, 1.1), "1.10 times as fast as {} (95% interval 1.09 to 1.11, paired)"),
        (member("fp16", 300, 1.02, 0.025), "tied with {}, at 1.02 times its speed (95% interval"),
        (member("fp16", 300, 2, None), "2.00 times as fast as {} (no interval, paired)"),
    ],
)
def test_recommend_and_the_report_give_the_interval(tmp_path, narrow, words):
    file = saved(tmp_path, [*member("fp32", 100, 1), *narrow])
    assert words.format("pytorch fp32, batch 8") in " ".join(
        command("recommend", file).stdout.split()
    )
    command("report", tmp_path)
    assert words.format("pytorch fp32, batch 8")[1:] in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(("rate", "speedup", "flagged"), [(90, 1.03, False), (200, 1.005, True)])
def test_no_speedup_follows_the_paired_ratio(rate, speedup, flagged):
    rows = with_derived([*member("fp32", 100, 1), *member("fp16", rate, speedup)])
    assert any("no-speedup" in row.flags for row in rows) == flagged


def test_tables_show_the_speedup_and_compare_ignores_it(tmp_path, capsys):
    rows = [*member("fp32", 100, 1), *member("fp16", 150, 2)]
    rows[-1].flags = "split-group"
    save(tmp_path / "a", rows)
    save(tmp_path / "b", [*member("fp32", 100, 1), *member("fp16", 150, 9)])
    show_run(tmp_path / "a", rows)
    assert "2.00 ±1.0%" in capsys.readouterr().out
    command("report", tmp_path / "a", tmp_path / "b", "--output", tmp_path)
    for name in ("report.md", "report.html"):
        page = (tmp_path / name).read_text()
        for words in (
            "2.00 (1.98 to 2.02)",
            "1.00 (0.68 to 1.48, too few repeats to tell)",
            "share the baseline",
        ):
            assert words in page
    compared = records(command("compare", tmp_path / "a", tmp_path / "b", "--csv"))
    assert {(r["metric"], r["ratio"]) for r in compared} == {("throughput", "1.0")}


@pytest.mark.parametrize(
    ("ratio", "change", "interval"),
    [
        (Ratio(1 / 2.3, 0.09), "2.3 times slower", "2.1 to 2.5 times slower"),
        (Ratio(1.04, 0.02), "4.0% faster", "1.9% to 6.1% faster"),
        (Ratio(1 / 1.07, 0.1), "7.0% slower", "3.3% faster to 18% slower"),
        (Ratio(1.5, 0.1), "1.5 times faster", "36% faster to 1.7 times faster"),
        (Ratio(250, None), "250 times faster", ""),
    ],
)
def test_a_change_is_worded_the_same_way_for_times_and_rates(ratio, change, interval):
    assert (ratio.change, ratio.change_interval) == (change, interval)


@pytest.mark.parametrize(
    ("value", "width", "kind"),
    [
        (1.01, 0.02, "equal"),
        (11.42, 2.5, "undecided"),
        (1.01, None, "undecided"),
        (1.01, 0.005, "distinct"),
    ],
)
def test_too_few_repeats_is_no_tie(value, width, kind):
    kinds = ("equal", "undecided", "distinct")
    assert [name for name in kinds if getattr(Ratio(value, width), name)] == [kind]


@pytest.mark.parametrize(
    ("others", "flagged"),
    [
        ([("fp16", 2, 0.2), ("int8", 6, 0.3)], []),  # Wide, but the order is plain.
        ([("fp16", 3, 0.05), ("int8", 3.1, 0.2)], ["int8"]),  # Either could be the best.
        ([("fp16", 3, 0.01), ("int8", 3.01, 0.01)], []),  # Either is as good as the best.
        ([("fp16", 1.3, 0.4), ("int8", 6, 0.1)], ["fp16"]),  # Its speed-up may not be real.
        ([("fp16", 1.0, 0.3), ("int8", 6, 0.1)], ["fp16"]),  # Nor may its lack of one.
    ],
)
def test_noise_is_flagged_only_where_it_could_change_a_conclusion(others, flagged):
    rows = member("fp32", 100, 1, flags="noisy")
    rows += [row for name, x, width in others for row in member(name, 100 * x, x, width)]
    assert [m.row.target for m in group(with_derived(rows)) if "noisy" in m.flags] == flagged


def test_unpaired_rivals_and_lone_rows():
    def flagged(rows):
        return [m.row.target for m in group(with_derived(rows)) if "noisy" in m.flags]

    assert flagged(member("fp32", 100)) == []
    assert flagged([*member("fp32", 100, spread=0.01), *member("fp16", 110)]) == ["fp16"]
    other_work = member("fp16", 110, params='{"seq_len": 9}')
    assert flagged([*member("fp32", 100), *other_work]) == []


def test_a_merged_flag_is_read_under_its_new_name(tmp_path):
    file = saved(tmp_path, member("int8", 100, flags="FLAGS"))
    file.write_text(file.read_text().replace("FLAGS", "partial-int8;random-output;smoke"))
    assert read_rows(file)[0].flag_names == ("partly-quantized", "weak-check", "smoke")
