"""A terminal obeys nothing that a message or a results file says."""

import csv
import io

import pytest
from typer.testing import CliRunner

from benchmill.cli import app
from benchmill.report import terminal
from benchmill.results.csvfile import read_rows, write_rows
from benchmill.results.status import Status
from benchmill.runner import failures
from tests.support import ROOT

TITLE = "\x1b]0;title\x07 \x9b2J"
SHOWN = r"\x1b]0;title\x07 \x9b2J"


def test_a_reason_is_saved_as_text():
    assert failures.from_exception(ValueError(TITLE)).reason == f"ValueError: {SHOWN}"


def test_lines_and_tables_spell_them_out():
    out = terminal.console(file := io.StringIO())
    out.print(TITLE)
    terminal.print_table(out, [{"name": TITLE}], right=())
    assert file.getvalue().count(SHOWN) == 2


@pytest.mark.parametrize("command", ["status", "recommend", "compare", "report"])
def test_a_results_file_cannot_write_to_the_terminal(tmp_path, command):
    rows = [row for row in read_rows(ROOT / "tests/results/release-1/run") if row.model]
    for row in rows:
        row.target, row.model = row.target + TITLE, TITLE
    failed = {"target": "t", "status": Status.FAILED, "reason": TITLE, "metric": ""}
    write_rows(tmp_path / "results.csv", [*rows, rows[0].model_copy(update=failed)])
    done = CliRunner().invoke(app, [command, *[str(tmp_path)] * (1 + (command == "compare"))])
    text = (tmp_path / "report.md").read_text() if command == "report" else done.output
    assert "0;title" in text
    assert not {"\x1b", "\x07", "\x9b"} & set(text)


def test_csv_on_the_terminal_spells_them_out(tmp_path):
    rows = [row for row in read_rows(ROOT / "tests/results/release-1/run") if row.model]
    write_rows(tmp_path / "results.csv", (row.model_copy(update={"model": TITLE}) for row in rows))
    text = CliRunner().invoke(app, ["recommend", str(tmp_path), "--csv"]).stdout
    assert {record["model"] for record in csv.DictReader(io.StringIO(text))} == {SHOWN}
