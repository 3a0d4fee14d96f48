"""What `run` and `recommend` print: 100 columns, names that can be pasted, and one speed-up."""

import io
import json
import re

import pytest
from rich.cells import cell_len

from benchmarks.invented import Inventor
from benchmill.report.targets import show_run, target_line
from benchmill.report.terminal import Line, console, print_table, say
from benchmill.table.derived import with_derived
from benchmill.table.measurements import group_by
from benchmill.table.words import matching, short_names
from tests.analysis.made import command, figure
from tests.analysis.test_ratios import member
from tests.generation.test_decisions import SWEEP
from tests.report.examples import save

LONG = "sentence-transformers-paraphrase-multilingual-MiniLM-L12-v2-finetuned-on-tickets"
TUNED = {"memory_format": "channels_last", "cuda_graph": True, "compile": "max-autotune"}


def tuned(rows):
    """Every other target has more settings than a line has room for, and three flags."""
    for own in list(group_by(rows, lambda row: row.target).values())[::2]:
        for row in own:
            row.params, row.flags = json.dumps(TUNED), "unsteady;stalls;retried"
    return rows


@pytest.mark.parametrize(
    "rows",
    [
        tuned(list(Inventor().inference(200, [f"{LONG}-{n}" for n in range(6)]))),
        list(Inventor().inference(200, [f"模型{n}" * 12 for n in range(50)])),
        [*Inventor().inference(6, [LONG]), *Inventor().training(), *Inventor().fleet(2), *SWEEP],
    ],
)
def test_run_and_recommend_keep_to_100_columns(tmp_path, monkeypatch, capsys, rows):
    monkeypatch.chdir(tmp_path)
    save(folder := tmp_path.relative_to(tmp_path) / "run", rows)
    for own in group_by(rows, lambda row: row.target).values():
        say(console(), f"[200/200] {target_line(own, TUNED, None, with_node=False)}")
    show_run(folder, rows)
    printed = capsys.readouterr().out + command("recommend", folder, "--max-error", 0.01).stdout
    # A failure stays on one line with its log, for grep.
    assert [x for x in printed.splitlines() if cell_len(x) > 100 and "(log: " not in x] == []
    lines = re.findall(r"^[* ] .*  ([0-9a-f]{8,})  .*$", printed, re.MULTILINE)
    names = {row.target for row in rows}
    assert lines and all(len(matching(name, names)) == 1 for name in lines)
    assert not re.search(r"^[* ] .*\.\.\..*  [0-9a-f]{8,}  ", printed, re.MULTILINE)


def test_a_table_has_what_varies_and_what_decides(tmp_path, capsys):
    rows = [*member("fp32", 100, 1, spread=0.01), *member("int8", 300, 3, spread=0.01)]
    shared = {"model": "m", "scenario": "offline", "batch_size": 8, "precision": "int8"}
    rows += [figure("int8", 0.02, metric="output_error", **shared)]
    rows += [figure("int8", 150, metric="peak_memory", **shared)]
    rows[2].flags = "emulated"
    save(tmp_path, rows)
    show_run(tmp_path, rows)
    assert capsys.readouterr().out.splitlines()[1:7] == [
        "m on NVIDIA L4: batch 8",
        "  settings      target  samples/s     speedup  error  MiB  notes",
        "* pytorch int8    int8  300 ±0.9%  3.00 ±1.0%   0.02  150  a",
        "  pytorch fp32    fp32  100 ±0.9%    baseline",
        "",
        "  a) emulated: the device or provider only imitates this precision",
    ]


def test_batches_have_a_column_and_a_flag_of_all_rows_is_said_once(tmp_path, capsys):
    single = member("fp32", 50, 1, baseline="one", scenario="online", batch_size=1)
    for row in single:
        row.target = "one"
    rows = [*single, *member("fp32", 100, 1), *member("int8", 120, 1.2, width=5)]
    rows = [row.flagged(["throttled"]) for row in rows]
    save(tmp_path, rows)
    show_run(tmp_path, rows)
    assert capsys.readouterr().out.splitlines()[2:9] == [
        "  settings      batch  target  samples/s   speedup",
        "* pytorch int8      8    int8   120 ±28%   unknown",
        "  pytorch fp32      8    fp32   100 ±28%  baseline",
        "",
        "  pytorch fp32      1     one    50 ±28%  baseline",
        "",
        "  all rows) throttled: the GPU slowed itself for heat or a hardware fault",
    ]


def test_a_name_that_lost_its_middle_still_finds_its_target():
    names = [f"inference-{LONG}-{kind}-0123456{n}" for n, kind in enumerate(("fp32", "int8"))]
    out = console(file := io.StringIO())
    print_table(out, [Line({"target": name, "ms": "1"}) for name in names], right=["ms"])
    printed = [line.split()[0] for line in file.getvalue().splitlines()[1:3]]
    assert all("..." in name for name in printed)
    assert [matching(name, names) for name in printed] == [[name] for name in names]


def test_a_hash_that_two_names_hold_stands_for_neither():
    names = ["a-01234567", "a-01234567-2", "b-89abcdef", "plain"]
    assert list(short_names(names).values()) == [*names[:2], "89abcdef", "plain"]


def test_a_speedup_has_one_value_wherever_it_is_printed(tmp_path, capsys):
    """The group was timed against batch 1, and the means drifted apart from the paired ratios."""
    online = {"scenario": "online", "batch_size": 1}
    rows = member("fp32", 50, 1, baseline="first", **online)
    for row in rows:
        row.target = "first"
    rows += member("fp32", 90, 2, baseline="first") + member("int8", 700, 11.76, baseline="first")
    rows = with_derived(rows)
    save(tmp_path, rows)
    show_run(tmp_path, rows)
    command("report", tmp_path)
    page = (tmp_path / "report.html").read_text().partition("<script>")[0]
    texts = [capsys.readouterr().out, command("recommend", tmp_path).stdout, page]
    texts.append((tmp_path / "report.md").read_text())
    ratio = r"(?<![\d.])(\d+\.\d\d)(?:</b>)?(?: times| ±[\d.]+%| \(\d|\N{MULTIPLICATION SIGN})"
    assert [set(re.findall(ratio, text)) for text in texts] == [{"5.88"}] * 4
    assert len(re.findall(ratio, page)) >= 3  # The first screen, the bar and the table.
    (stored,) = (row.value for row in rows if (row.target, row.metric) == ("int8", "speedup"))
    assert stored == pytest.approx(5.88)


@pytest.mark.parametrize(
    ("effort", "spread", "flags", "step"),
    [
        ({}, 0.05, "noisy", "For narrower intervals, set budget to 120."),
        ({"budget": 3, "timeout": 20}, 0.05, "noisy", "set budget to 12 and timeout to 24."),
        ({"repeats": 10}, 0.05, "noisy", "set repeats to 40."),
        ({}, 0.5, "noisy", "This machine is too noisy for ±2%: measure again on an idle one."),
        ({}, 0.05, "noisy;shared-device", "Another process was using the device: stop it"),
    ],
)
def test_the_advice_on_noise_is_one_step(tmp_path, capsys, effort, spread, flags, step):
    rows = [figure("t", 100, spread, repeats=10, flags=flags)]
    folder = tmp_path / save(tmp_path, rows).targets["t"].folder
    folder.mkdir(parents=True)
    (folder / "job.json").write_text(json.dumps({"target": {"effort": effort}}))
    show_run(tmp_path, rows)
    printed = " ".join(capsys.readouterr().out.split())
    assert step in printed and f"1 target at ±{spread * 0.7154:.1%}" in printed


def test_help_shows_a_flag_as_a_flag_and_each_command_whole():
    assert re.search(r"--csv +Print CSV", command("recommend", "--help").stdout)
    assert "..." not in command("--help").stdout.partition("Commands:")[2]
