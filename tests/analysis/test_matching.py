"""Targets that differ only in effort or placement are paired by that, and never by their order."""

import pytest

from benchmill.config import load_mapping
from benchmill.results.rows import plan_columns
from benchmill.results.run import Run, TargetFiles
from tests.analysis.made import command, figure, records, saved

PARTS = {
    "a": ({"env": {"MODE": "secret-a", "TOKEN": "secret-t"}}, 100),
    "b": ({"env": {"MODE": "secret-b", "TOKEN": "secret-t"}}, 200),
    "c": ({"env": {"MODE": "secret-a", "TOKEN": "secret-t"}, "steps": 9}, 400),
}


@pytest.fixture
def run(tmp_path):
    def write(name, order, job_files=False, variants=True, **defaults):
        """Without `variants`, the rows are as version 0.1.0 wrote them."""
        parts = [{"task": "matmul", **PARTS[letter][0]} for letter in order]
        config = {"defaults": defaults, "benchmarks": {"m": parts}}
        folder, rows, files = tmp_path / name, [], {}
        for target, letter in zip(load_mapping(config, tmp_path, {}).targets, order, strict=True):
            params = plan_columns(target)["params"] if variants else "{}"
            rows.append(figure(target.name, PARTS[letter][1], params=params))
            files[target.name] = TargetFiles(folder=target.name, log=None)
            (folder / target.name).mkdir(parents=True)
            (folder / target.name / "job.json").write_text(
                f'{{"target": {target.model_dump_json()}}}'
            )
        if job_files:
            Run(name=name, config={}, software={}, machines=[], targets=files).save(folder)
        return saved(folder, rows)

    return write


def verdicts(base, new):
    rows = records(command("compare", base, new, "--csv"))
    assert all(row["base"] == row["new"] for row in rows if row["ratio"])
    return sorted(row["verdict"] for row in rows)


@pytest.mark.parametrize("order", ["abc", "bac", "cab", "cba"])
def test_the_order_does_not_matter_and_no_secret_is_written(run, order):
    base, new = run("base", "abc"), run("new", order, repeats=5)
    assert verdicts(base, new) == ["same"] * 3
    assert "secret" not in new.read_text()
    assert command("fleet", new, "--baseline", base).exit_code == 0


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("ab", "ab", ["same", "same"]),
        ("ab", "ba", ["same", "same"]),
        ("ab", "b", ["same", "vanished"]),
        ("b", "ab", ["appeared", "same"]),
        ("ab", "cb", ["appeared", "same", "vanished"]),
    ],
)
def test_job_files_tell_what_the_rows_do_not(run, before, after, expected):
    base = run("base", before, job_files=True, variants=False)
    assert verdicts(base, run("new", after, job_files=True)) == expected


@pytest.mark.parametrize(("before", "variants"), [("ab", False), ("a", True)])
def test_what_cannot_be_told_apart_gets_no_verdict(run, before, variants):
    base, new = run("base", before, variants=variants), run("new", "ba")
    assert set(verdicts(base, new)) <= {"inconclusive", "appeared"}
    assert "does not record which is which" in command("compare", base, new).stderr


def test_a_lone_target_is_compared_across_a_change_of_env(run):
    (row,) = records(command("compare", run("base", "a", True), run("new", "b", True), "--csv"))
    assert row["verdict"] == "faster"


def test_a_fleet_of_several_runs_pairs_twins_by_their_env(run):
    files = [run(name, order) for name, order in {"x": "ab", "y": "ab", "z": "ba"}.items()]
    for file in files:
        file.write_text(file.read_text().replace("n0", file.parent.name))
    for flags in ([], ["--baseline", run("base", "ba")]):
        result = command("fleet", *files, *flags)
        assert result.stdout.endswith("3 of 3 nodes pass.\n")
