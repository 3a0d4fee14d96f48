import numpy as np
import pytest

from benchmarks.trend import rates
from benchmill.regress.levels import find_levels
from tests.analysis.made import command, figure, records, saved
from tests.report.examples import NASTY, save

WOBBLE = [1.0, 1.01, 0.99, 1.005, 0.995] * 4


def night(day, value, target="t", **columns):
    return figure(target, value, **{"measured_at": f"2026-01-{day:02}T03:00:00Z"} | columns)


def history(folder, values, **columns):
    """Leave the last run in the folder, and move the others to history/ as a rerun does."""
    (folder / "history").mkdir(parents=True)
    for day, value in enumerate(values, 1):
        rows = [night(day, value, node=f"runner{day}", **columns), night(1, 7, "reused")]
        save(folder, rows, software={"torch": "2.13" if day <= 12 else "2.14"})
        if day < len(values):
            (folder / "results.csv").rename(folder / f"history/results-{day:02}.csv")
            (folder / "run.json").rename(folder / f"history/run-{day:02}.json")
    return folder


def stepped(factor):
    return [100 * x * (factor if index >= 12 else 1) for index, x in enumerate(WOBBLE)]


@pytest.mark.parametrize(
    ("columns", "change", "ratio"),
    [({}, "faster", 1.1), ({"metric": "latency_mean", "scenario": "online"}, "slower", 1 / 1.1)],
)
def test_the_run_and_the_software_of_a_step_are_named(tmp_path, columns, change, ratio):
    rows = records(command("trend", history(tmp_path, stepped(1.1), **columns), "--csv"))
    assert [row["target"] for row in rows] == ["t"] * 20 + ["reused"]
    assert rows[-1]["run"].endswith("results-01.csv")
    (step,) = [row for row in rows if row["change"]]
    assert (step["change"], step["note"]) == (change, "torch: 2.13 -> 2.14")
    assert float(step["ratio_low"]) < ratio < float(step["ratio_high"])
    printed = " ".join(command("trend", tmp_path).stdout.split())
    assert f"became {change} at {tmp_path}/history/results-13.csv" in printed
    assert "No change of level" in command("trend", tmp_path, "--margin", "15%").stdout


def test_the_order_and_form_of_the_arguments_do_not_matter(tmp_path):
    whole = command("trend", history(tmp_path, stepped(0.9)), "--csv").stdout
    files = sorted(tmp_path.rglob("*.csv"), reverse=True)
    for paths in (files, [tmp_path / "history", tmp_path / "results.csv"], [tmp_path, *files]):
        assert command("trend", *paths, "--csv").stdout == whole


def test_the_report_charts_the_history_and_survives_damage_to_it(tmp_path):
    command("report", history(tmp_path, stepped(0.9), target=NASTY))
    html, markdown = ((tmp_path / f"report.{kind}").read_text() for kind in ("html", "md"))
    assert '<section id="trend">' in html and "slower from run 13" in html
    assert "<img src=x>" not in html + markdown
    assert "became slower at history/results-13.csv" in markdown
    (tmp_path / "history/results-03.csv").write_text("")
    assert command("report", tmp_path).exit_code == 0
    assert "There is no trend, because" in (tmp_path / "report.html").read_text()
    assert command("trend", tmp_path).exit_code == 2


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (night(1, 5), night(1, 6), "cannot be ordered in time"),
        (night(1, 5), night(2, 6, measured_at=""), "cannot be ordered in time"),
        (night(1, 5), night(2, 6, measured_at="02/01/2026"), "'02/01/2026'"),
        (night(1, 5, flags="smoke"), night(2, 6, flags="smoke"), "smoke rows are left out"),
    ],
)
def test_bad_input(tmp_path, first, second, words):
    result = command("trend", saved(tmp_path, [first], "a.csv"), saved(tmp_path, [second], "b.csv"))
    assert result.exit_code == 2 and words in result.stderr


def test_smoke_rows_and_other_devices_stay_out_of_a_series(tmp_path):
    rows = [night(1, 5), night(2, 900, flags="smoke"), night(3, 50, device_name="T4"), night(4, 6)]
    files = [saved(tmp_path, [row], f"{index}.csv") for index, row in enumerate(rows)]
    result = command("trend", *files, "--csv")
    assert [float(row["value"]) for row in records(result)] == [5, 6, 50]
    assert "takes 6 measurements" in result.stderr


@pytest.mark.parametrize(
    ("factors", "starts"),
    [
        ([1] * 20, [0]),
        ([1] * 9 + [2] + [1] * 10, [0]),
        ([1] * 19 + [2], [0]),
        ([1] * 18 + [2] * 2, [0]),
        ([1] * 17 + [1.1] * 3, [0, 17]),
        ([1] * 6 + [1.2] * 7 + [1] * 7, [0, 6, 13]),
        ([1] * 4 + [3] + [1] * 5 + [1.1] * 10, [0, 10]),
    ],
)
@pytest.mark.parametrize("noise", [1, WOBBLE])
def test_levels(factors, starts, noise):
    assert [level.start for level in find_levels(np.multiply(factors, noise), 0.05)] == starts


def test_a_step_is_found_and_noise_seldom_gives_one():
    found, false = rates(0.02, trials=200)
    assert found >= 0.95 and false <= 0.02
