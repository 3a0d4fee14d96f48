"""The wide tables, the tally and the terminal agree with the exit code."""

import csv

import pytest

from benchmill.report.targets import show_run, target_line
from benchmill.table.varied import varied_settings
from benchmill.table.wide import write_tables
from benchmill.table.words import tally
from tests.analysis.made import ended, figure
from tests.report.examples import save

SWEEP = [
    figure("mm", 5, metric="flops", task="matmul", case="size=1"),
    figure("mm", 9, metric="flops", task="matmul", case="size=2"),
    figure("mm", 3, metric="latency_mean", task="matmul", case="size=2"),
    ended("mm", "oom", task="matmul", case="size=3", reason="too large"),
]


def test_a_wide_table_has_a_line_for_each_case(tmp_path):
    write_tables(tmp_path, SWEEP)
    with (tmp_path / "matmul.csv").open() as file:
        names = ("case", "status", "flops (TFLOP/s)", "latency_mean (ms)")
        lines = [tuple(record[name] for name in names) for record in csv.DictReader(file)]
    assert lines == [
        ("size=1", "ok", "5.0", ""),
        ("size=2", "ok", "9.0", "3.0"),
        ("size=3", "oom", "", ""),
    ]


@pytest.mark.parametrize(
    ("rows", "text"),
    [
        ([figure("a", 1), ended("a", "oom", device="cuda:1"), figure("a", 1)], "1 target: 1 oom"),
        (SWEEP, "1 target: 1 ok; 1 case did not fit in memory"),
        (SWEEP[3:], "1 target: 1 too large; 1 case did not fit in memory"),
        ([ended("a", "skipped", case="x=1"), figure("a", 1, case="x=2")], "1 target: 1 ok"),
        ([figure("a", 1, case="x=1"), ended("a", "invalid", case="x=2")], "1 target: 1 invalid"),
        (
            [figure("a", 1), ended("a", "not_run", node="n1")],
            "1 target: 1 not_run; 1 of 2 nodes had no failure of their own",
        ),
    ],
)
def test_a_target_counts_as_failed_only_if_it_fails_the_run(rows, text):
    assert tally(rows) == text


def test_the_terminal_shows_a_sweeps_best_case_and_the_log_of_the_node_that_failed(
    tmp_path, capsys
):
    rows = [*SWEEP, figure("t", 250), ended("t", "failed", node="n1", reason="[red]on purpose")]
    save(tmp_path, rows, nodes=True)
    show_run(tmp_path, rows)
    printed = capsys.readouterr().out
    assert "9 TFLOP/s ±0.9%  size=2, of 2 cases" in printed
    assert "oom: mm: too large for memory, no failure: size=3" in printed
    assert f"failed: t n1 cuda:0: [red]on purpose (log: {tmp_path}/t/1/n1/log)" in printed


def test_a_long_list_of_layers_leaves_room_for_the_figures():
    varied = {"float_layers": [f"layer{i}" for i in range(8)], "shape": [3, 8, 8]}
    line = target_line([figure("t", 250)], varied, None, with_node=False)
    assert "float_layers=[layer0, layer1 and 6 more] shape=[3, 8, 8]: " in line


def test_a_servers_flags_are_named_like_other_settings():
    varied = {"serve_args": {"slots": 4, "block": None}}
    assert "t slots=4: " in target_line([figure("t", 250)], varied, None, with_node=False)


def test_a_target_without_a_speed_ends_with_its_name():
    assert target_line([ended("health", "ok")], {}, None, with_node=False) == "ok: health"


def test_a_row_is_not_given_a_setting_that_cannot_apply_to_it():
    given = ("{}", '{"recipe": "mixed"}', '{"recipe": "symmetric"}')
    rows = [figure("t", 1, task="generation", params=params) for params in given]
    found = list(map(varied_settings(rows, "benchmark"), rows))
    assert found == [{}, {"recipe": "mixed"}, {"recipe": "symmetric"}]
