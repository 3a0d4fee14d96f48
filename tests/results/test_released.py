"""Folders that earlier commits wrote open whole: 36674be's in release-1, 1bd5422's in release-2.

`printed` holds what those commits' own commands printed for them.
"""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest

from benchmill import load_results
from benchmill.config import load_suite
from benchmill.results.csvfile import read_rows
from benchmill.results.rows import plan_columns
from benchmill.spec.jobs import read_job
from benchmill.summary.saved import current_rows, rows_from_samples
from tests.analysis.made import command, records
from tests.analysis.made import saved as write
from tests.support import NETS, benchmill

HERE = Path(__file__).parent


def copy_of(release, folder):
    shutil.copytree(HERE / release, folder, dirs_exist_ok=True)
    shutil.copy(NETS, folder)
    (folder / "results").mkdir()
    return (folder / "run").rename(folder / "results/released")


@pytest.fixture(params=["release-1", "release-2"])
def run(request, tmp_path):
    return copy_of(request.param, tmp_path)


@pytest.fixture
def second(tmp_path):
    return copy_of("release-2", tmp_path)


def saved(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def printed(run, name):
    return run.parents[1] / "printed" / name


def without(lines, *columns):
    return [{key: cell for key, cell in line.items() if key not in columns} for line in lines]


def measured_today(row, target):
    """The same figure as a row of today's target, for which `auto` chose channels_last."""
    ran = {"memory_format": "channels_last", "cuda_graph": False}
    target = target.applying({k: v for k, v in ran.items() if target.params.get(k) == "auto"})
    columns = {key: plan_columns(target)[key] for key in ("target", "params")}
    return row.model_copy(update=columns | {"measured_at": "2099-01-01T00:00:00Z"})


def test_the_rows_keep_their_names_and_values(run):
    frame, lines = load_results(run), saved(run / "results.csv")
    assert list(frame["value"].dropna()) == [float(x["value"]) for x in lines if x["value"]]
    assert list(frame["target"]) == [line["target"] for line in lines]
    count = len(set(frame["target"]))
    assert command("status", run).stdout == f"{count} done, 0 running, 0 failed, 0 left\n"
    for result in run.rglob("result.csv"):
        assert current_rows(result.parent) == read_rows(result)


def test_recommend_chooses_as_it_did(run):
    old = saved(printed(run, "recommend.csv"))
    # With too few requests for a p99, `ttft` and `tpot` once held a median, and are now empty.
    columns = old[0].keys() - {"params", "note", "tied_with", "ttft", "tpot"}
    # Training had no answer then.
    trained = {row.target for row in read_rows(run / "results.csv") if row.task == "training"}
    new = records(command("recommend", run, "--csv"))
    assert trained & {x["target"] for x in new}
    new = [x for x in new if x["target"] not in trained]
    assert [{key: x[key] for key in columns} for x in new] == without(old, *old[0].keys() - columns)


def test_the_first_releases_report_has_its_values(tmp_path):
    run = copy_of("release-1", tmp_path)
    assert command("report", run).exit_code == 0
    assert "5,668" in (run / "report.md").read_text()


def test_compare_trend_and_report_print_what_they_did(second):
    (before,) = second.glob("history/results-*.csv")
    compared = records(command("compare", before, second, "--csv"))
    assert compared == saved(printed(second, "compare.csv"))
    followed = records(command("trend", second, "--csv"))
    assert without(followed, "run") == without(saved(printed(second, "trend.csv")), "run")
    assert command("report", second).exit_code == 0
    cells = re.compile(r"\| ([\d.,e+-]+ ±[\d.]+%)")
    old = cells.findall(printed(second, "report.txt").read_text())
    assert len(old) > 50
    assert cells.findall((second / "report.md").read_text()) == old
    assert list(load_results(second).columns[-2:]) == ["image_size", "variant.env.MKL_DYNAMIC"]


@pytest.mark.parametrize("kept", ["folder", "run.json", "results.csv"])
def test_each_row_is_paired_with_todays_target_of_its_config(run, tmp_path, kept):
    targets = load_suite(tmp_path / "released.yaml", {}).targets
    old = list(dict.fromkeys(line["target"] for line in saved(run / "results.csv")))
    names = dict(zip(old, targets, strict=True))  # Both follow the config's order.
    today = write(tmp_path / "today", [measured_today(x, names[x.target]) for x in read_rows(run)])
    if kept != "folder":
        shutil.rmtree(run / "targets")
    if kept == "results.csv":
        (run / "run.json").unlink()
    result = command("compare", run, today, "--csv")
    lines = [line for line in records(result) if line["verdict"] != "unmeasured"]
    assert result.exit_code == 0
    assert {line["ratio"] for line in lines} == {"1.0"}
    assert {x["target"] for x in records(result)} == {target.name for target in targets}

    notes = {line["target"]: line["note"] for line in reversed(lines)}
    for target in (target for target in targets if target.name in notes):
        changes = [note for note in notes[target.name].split("; ") if " -> " in note]
        expected = ["memory_format contiguous -> channels_last"] * (
            "memory_format" in target.params
        )
        model, unknown = target.model and target.model.name, "not recorded"
        if target.benchmark == "train" and kept == "results.csv":  # Its family sets the optimizer.
            expected += [f"momentum {unknown} -> 0.9", f"nesterov {unknown} -> true"]
        if model == "mlp" and kept != "folder":
            expected += [f"source {unknown} -> factory:nets.py:mlp"]
        if model == "net":
            expected += [f"weights {unknown if kept == 'results.csv' else 'random'} -> pretrained"]
        if model == "lm" and kept == "results.csv":
            expected += [f"weights {unknown} -> random"]
        assert changes == expected

    followed = command("trend", run / "results.csv", today, "--csv")
    assert {line["target"] for line in records(followed)} == set(notes)
    assert any("contiguous -> channels_last" in line["note"] for line in records(followed))
    assert "contiguous -> channels_last" in followed.stderr


def test_only_drawn_weights_are_called_random(second):
    def weights(path):
        rows = load_results(path).query("model != ''")
        return {row.model: json.loads(row.params).get("weights") for row in rows.itertuples()}

    built_in = {"mlp": None, "squeezenet1_1": "random"}
    assert weights(second) == built_in | {"net": "random", "lm": "random"}
    alone = second.parent / "alone.csv"
    text = (second / "results.csv").read_text()
    alone.write_text(text)
    assert weights(alone) == built_in | {"net": None, "lm": None}
    # Another hash under a built-in name is a model that the config defined.
    alone.write_text(text.replace("65880862", "12345678"))
    assert weights(alone)["squeezenet1_1"] is None


def test_samples_of_format_1_give_the_rows_that_they_did(tmp_path):
    folders = [path.parent for path in copy_of("release-1", tmp_path).rglob("samples.json")]
    assert len(folders) == 6
    for folder in folders:
        old = [row.model_dump(exclude={"params"}) for row in read_rows(folder / "result.csv")]
        for row in old:  # Whether noise matters now depends on the run's other targets.
            row["flags"] = ";".join(flag for flag in row["flags"].split(";") if flag != "noisy")
        new = rows_from_samples(read_job(folder / "job.json"), folder, "")
        assert [row.model_dump(exclude={"params"}) for row in new] == list(map(pytest.approx, old))


def test_a_run_over_it_keeps_its_results_in_the_history(tmp_path):
    run = copy_of("release-1", tmp_path)
    before = (run / "results.csv").read_bytes()
    done = benchmill("run", "released.yaml", "--set", "only=matmul", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (kept,) = run.glob("history/results-*.csv")
    assert kept.read_bytes() == before
    (line,) = (x for x in records(command("compare", kept, run, "--csv")) if x["ratio"])
    assert line["target"].startswith("matmul-fp32-64-")


@pytest.mark.parametrize("name", ["export", "profile"])
def test_a_model_that_an_earlier_release_measured_is_not_built_again(tmp_path, name):
    run = copy_of("release-1", tmp_path)
    output = ["--output", tmp_path / "package"] if name == "export" else []
    done = command(name, run, "pytorch-fp32-online", *output)
    assert done.exit_code == 2 and "no longer in the cache; run the config again" in done.output
    assert not (tmp_path / "results/cache").exists()
