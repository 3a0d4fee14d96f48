"""benchmill replaces or deletes only files that it wrote."""

import shutil

import pytest
from typer.testing import CliRunner

from benchmill.cli import app
from benchmill.config import ConfigError, load_suite
from benchmill.planning.folder import retire_results
from benchmill.planning.ownership import require_own_folder
from benchmill.report import write_reports
from benchmill.results.csvfile import read_rows
from benchmill.table.wide import write_tables
from tests.support import ROOT, benchmill, plan_of, snakemake, write_config

RELEASED = ROOT / "tests" / "results" / "release-1" / "run"
MATMUL = {"b": {"task": "matmul", "size": 16}}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write(path, text="my own, notes\n1, 2\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def earlier_run(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "results" / "test")
    write_tables(folder / "tables", read_rows(folder))
    write_reports(folder)
    return folder


@pytest.mark.parametrize("name", ["tables/table1.tex", "report.md", "results.csv", "run.json"])
def test_a_folder_of_the_users_is_refused(tmp_path, name):
    write(tmp_path / "results" / "test" / name)
    with pytest.raises(ConfigError, match="holds files that benchmill did not write"):
        require_own_folder(load_suite(write_config(tmp_path, MATMUL), {}))


@pytest.mark.parametrize("start", ["run MODEL", "snakemake", "snakemake --delete-all-output"])
def test_a_refused_run_changes_nothing(tmp_path, start):
    for name in ("test/tables/table1.tex", "test/report.md", "resnet50/report.html"):
        write(tmp_path / "results" / name)
    config, before = write_config(tmp_path, MATMUL), contents(tmp_path / "results")
    if start == "run MODEL":
        done = benchmill("run", "resnet50", cwd=tmp_path)
    else:
        done = snakemake(*start.split()[1:], "--configfile", config, cwd=tmp_path)
    assert done.returncode == 2
    assert "holds files that benchmill did not write" in done.stderr.splitlines()[-1]
    assert contents(tmp_path / "results") == before
    assert list(tmp_path.glob("*.yaml")) == [config]


@pytest.mark.parametrize("name", ["report.md", "report.html", "run.json", "tables/matmul.csv"])
def test_a_file_of_the_users_in_a_place_of_ours_is_refused(tmp_path, earlier_run, name):
    suite = load_suite(write_config(tmp_path, MATMUL), {})
    require_own_folder(suite)
    write(earlier_run / name)
    with pytest.raises(ConfigError, match=f"did not write .*{name}, and a run would replace it"):
        require_own_folder(suite)


def test_the_users_files_in_our_folder_outlive_its_results(tmp_path, earlier_run):
    names = ["notes.md", "tables/table1.tex", "tables/mine.csv", ".draft.partial"]
    for name in [*names, "results-summary.jsonl"]:
        write(earlier_run / name)
    shutil.copy(earlier_run / "tables" / "matmul.csv", earlier_run / "tables" / "matmul-old.csv")
    before = contents(earlier_run)
    retire_results(plan_of(write_config(tmp_path, MATMUL)))
    gone = {str(path.relative_to(earlier_run)) for path in before.keys() - contents(earlier_run)}
    tables = {f"tables/{row.task}.csv" for row in read_rows(RELEASED)}
    ours = {"results.csv", "run.json", "report.md", "report.html", *tables}
    assert {name for name in gone if not name.startswith(".state")} == ours


@pytest.mark.parametrize("flags", [[], ["--output", "."]])
def test_a_report_replaces_only_a_report(tmp_path, earlier_run, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    arguments = ["report", str(earlier_run), str(RELEASED), *flags]
    assert [CliRunner().invoke(app, arguments).exit_code for _ in range(2)] == [0, 0]
    write(tmp_path / "report.md")
    before = contents(tmp_path)
    done = CliRunner().invoke(app, arguments)
    assert (done.exit_code, contents(tmp_path)) == (2, before)
    assert "benchmill did not write report.md" in done.output
