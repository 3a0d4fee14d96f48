import csv
import os
import re
import subprocess
import sys

import pytest

import benchmill
from benchmill.results.csvfile import read_rows, write_rows
from benchmill.results.files import atomic
from benchmill.results.rows import COLUMNS, Row
from benchmill.spec.cases import CaseKind
from tests.support import ROOT


def row(**columns):
    return Row(benchmark="b", target="t", task="inference", status="ok", **columns)


def test_the_columns_of_format_1():
    assert ", ".join(COLUMNS) == (
        "benchmark, target, task, model, runtime, precision, scenario, batch_size, ranks, params, "
        "node, device, device_name, device_id, status, reason, flags, case, metric, unit, value, "
        "ci_low, ci_high, repeats, measured_at"
    )


@pytest.mark.parametrize("text", ["=1+1", "@x", "-2", "'=1", "'plain", 'a,"b"\nc', "模型", "NA"])
def test_text_survives_and_is_never_a_formula(tmp_path, text):
    rows = [row(model=text, value=-1.5)]
    write_rows(tmp_path / "results.csv", rows)
    assert read_rows(tmp_path) == rows
    assert list(benchmill.load_results(tmp_path)["model"]) == [text]
    with (tmp_path / "results.csv").open(newline="", encoding="utf-8") as file:
        (record,) = csv.DictReader(file)
    assert record["model"][0] not in "=+-@"
    assert record["value"] == "-1.5"


def test_unknown_columns_are_ignored(tmp_path):
    (tmp_path / "results.csv").write_text(
        "later,benchmark,target,task,status\nx,b,t,inference,ok\n"
    )
    assert read_rows(tmp_path) == [row()]


@pytest.mark.parametrize("text", ["", ",".join(COLUMNS), "a,b\n1,2\n"])
def test_an_empty_or_foreign_file_is_an_error(tmp_path, text):
    (tmp_path / "results.csv").write_text(text)
    with pytest.raises(benchmill.ResultsError, match=r"results\.csv"):
        benchmill.load_results(tmp_path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), atomic(path) as partial:
        partial.write_text("half")
        raise OSError("full")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("file", "old")]


def test_an_ascii_locale_prints_any_name(tmp_path):
    write_rows(tmp_path / "results.csv", [row(node="nœud", metric="throughput", value=1)])
    command = [sys.executable, "-m", "benchmill", "compare", tmp_path, tmp_path, "--csv"]
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert "nœud".encode() in subprocess.check_output(command, env=os.environ | ascii_only)


def test_a_row_gives_its_facts_typed():
    shared = row(node="a;b", device="cuda:0;cuda:3", case="from=a to=b", flags="smoke;retried")
    assert (shared.nodes, shared.gpu_numbers, shared.device_ids) == (("a", "b"), (0, 3), ())
    assert (shared.kind, shared.point) == (CaseKind.LINK, {"from": "a", "to": "b"})
    assert shared.flagged(["noisy"]).flag_names == ("noisy", "retried", "smoke")
    kinds = [row(case=case).kind for case in ("", "epoch=2", "check=ecc", "bytes=8 epoch=2")]
    assert kinds == [CaseKind.WHOLE, CaseKind.EPOCH, CaseKind.CHECK, CaseKind.POINT]
    assert [row(metric=x, reason="against t").baseline for x in ("speedup", "xids")] == ["t", ""]


def test_only_one_module_parses_a_cell():
    parsing = r"""(split|count)\(";"\)|";" (not )?in |startswith\("(epoch=|check=|from=|against )"""
    files = (ROOT / "workflow").rglob("*.py")
    assert [path.name for path in files if re.search(parsing, path.read_text())] == ["cells.py"]
