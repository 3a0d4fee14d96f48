"""Enabling, interpolation, modes and prefixes."""

import json
import subprocess

import pytest

from benchmill.config import ConfigError
from benchmill.config.superbench.prefix import read_prefix
from tests.config.foreign import EACH, SUPERBENCH, entry, suite_of

ENTRIES = f"""
  benchmarks:
    matmul:on: {{enable: yes, {EACH}}}
    matmul:off: {{enable: "false", {EACH}}}
    matmul:unsaid: {{{EACH}}}
"""


@pytest.mark.parametrize(
    ("enable", "tags"),
    [
        *((form, "on") for form in ("", "enable: null", "enable: ''", "enable: []", "enable: no")),
        ("enable: matmul:off", "off"),
        ("enable: ['matmul:unsaid', 'Matmul:Off', missing]", "off unsaid"),
    ],
)
def test_enable(load, enable, tags):
    suite = load(f"superbench:\n  {enable}{ENTRIES}")
    assert [t.benchmark for t in suite.targets] == [f"matmul:{tag}" for tag in tags.split()]
    assert any("no entry 'missing'" in note for note in suite.notes) == ("missing" in enable)


@pytest.mark.parametrize("name", ["none", "matmul"])
def test_enabling_nothing_is_an_error(load, name):
    with pytest.raises(ConfigError, match=f":2: no benchmark is enabled.*no entry '{name}'"):
        load(f"superbench:\n  enable: {name}{ENTRIES}")


def test_overrides():
    pairs = (
        "superbench.enable=lstm_models",
        "superbench.var.batch=9",
        "fleet=[a, b]",
        "only_nodes=a",
    )
    suite = suite_of(SUPERBENCH, *pairs)
    assert [t.settings.batch_size for t in suite.targets] == [9]
    assert (suite.fleet, suite.only_nodes) == (("a", "b"), ("a",))
    with pytest.raises(ConfigError, match="Did you mean 'adaptive'"):
        suite_of(SUPERBENCH, "adaptiv=true")


@pytest.mark.parametrize(
    ("reference", "size"),
    [
        ("${superbench.var.size}", 12),
        ("${superbench.var.size}0", 120),
        ("${superbench.var.sizes[1]}", 6),
        ("${superbench.var.${superbench.var.which}}", 12),
        ("${superbench.var.again.0}", 5),
        ("${.n}", 77),
        ("${oc.env:SIDE}", 33),
        ("${oc.env:NO_SUCH_SIDE,44}", 44),
    ],
)
def test_interpolation(load, monkeypatch, reference, size):
    monkeypatch.setenv("SIDE", "33")
    top = "var: {size: 12, sizes: [5, 6], which: size, again: '${.sizes}', unused: '${nowhere}'}"
    assert load(entry("matmul", f"n: 77, k: '{reference}'", top=top)).targets[0].settings.k == size


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("${superbench.vra}", "Did you mean 'var'"),
        ("${.k}", "back to itself"),
        ("${a", "escape it"),
    ],
)
def test_bad_interpolation(load, reference, message):
    with pytest.raises(ConfigError, match=f":4: .*{message}"):
        load(entry("matmul", f"k: '{reference}'", top="var: {}"))


def local(prefix, more="", count=4):
    mode = f"name: local, proc_num: {count}, prefix: {json.dumps(prefix)}, {more}"
    return entry("matmul", keys=f"modes: [{{{mode}}}]", top="env: {SHARED: 1.10}")


OWN = "CUDA_VISIBLE_DEVICES={proc_rank}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (local(OWN), {"gpus": 4, "parallel": True, "numa": None, "env": {"SHARED": "1.10"}}),
        (local(OWN, "parallel: no"), {"parallel": False}),
        (local("HIP_VISIBLE_DEVICES={proc_rank} numactl -N {proc_rank}"), {"numa": (0, 1, 2, 3)}),
        (local(OWN + " numactl -N $(({proc_rank}/2)) -m $((PROC_RANK/2))"), {"numa": (0, 0, 1, 1)}),
        (local(OWN + " numactl --cpunodebind=1 -l"), {"numa": 1}),
        (local("", "env: {CUDA_VISIBLE_DEVICES: '{proc_rank}'}"), {"gpus": 4}),
        (
            local("CUDA_VISIBLE_DEVICES=$(({proc_rank}+4)) N={proc_num} B='{{x y}}'", count=2),
            {"env": {"SHARED": "1.10", "N": "2", "B": "{x y}", "CUDA_VISIBLE_DEVICES": "4,5"}},
        ),
    ],
)
def test_local_mode(load, text, expected):
    assert load(text).targets[0].placement.model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    "prefix",
    [
        "V=$(( ({proc_rank} + 1) * 3 % {proc_num} ))",
        "V=$((-{proc_rank}/2)),$((-{proc_rank}%3)),$(({proc_rank}>>1))",
        'A=2 B=$A V="$B $((B*{proc_rank}))"',
        "V='$((1+1)) ; |'",
    ],
)
def test_a_prefix_means_what_it_means_to_a_shell(prefix):
    command = prefix.format(proc_rank=5, proc_num=8) + " printenv V"
    expected = subprocess.check_output(["sh", "-c", command], text=True).strip()
    assert read_prefix(prefix, 5, 8, {}).variables["V"] == expected


@pytest.mark.parametrize(
    "prefix",
    [
        "touch FILE", "A=1; touch FILE;", "A=$(touch FILE)", "A=`touch FILE`", "A=1 >FILE",
        "numactl -N 0 touch FILE", "A=$((1/0))", "A=$((9**9**9))", "A={rank}", "A='",
    ],
)  # fmt: skip
def test_a_prefix_that_needs_a_shell_is_refused(load, tmp_path, prefix):
    with pytest.raises(ConfigError, match=":4: prefix: "):
        load(local(prefix.replace("FILE", str(tmp_path / "made"))))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("prefix", "reason"),
    [
        ("", "share a GPU"),
        ("CUDA_VISIBLE_DEVICES=$(({proc_rank}/2))", "share a GPU"),
        (OWN + " X={proc_rank}", "its own X"),
        (OWN + " numactl -N 0 -m 1", "membind 1"),
        (OWN + " numactl -C 0-7", "one NUMA node"),
    ],
)
def test_a_placement_that_we_cannot_make_gets_a_row(load, prefix, reason):
    assert reason in load(local(prefix)).targets[0].settings.reason


@pytest.mark.parametrize(
    ("mode", "ranks", "nodes"),
    [
        ("name: torch.distributed", 8, 3),
        ("name: torch.distributed, proc_num: 2, node_num: 1", 2, 1),
        ("name: mpi, proc_num: 4, node_num: all, pattern: {type: all-nodes}", 4, 3),
    ],
)
def test_a_mode_that_spans_hosts_takes_nodes(load, mode, ranks, nodes):
    text = entry("sharding-matmul", keys=f"modes: [{{{mode}}}]")
    settings = load(text, "nodes=3").targets[0].settings
    assert (settings.ranks, settings.nodes) == (ranks, nodes)
    assert any("nodes=N" in note for note in load(text).notes) == (nodes > 1)


def test_nodes_gets_a_note_where_it_changes_nothing(load):
    (note,) = load(entry("matmul"), "nodes=2").notes
    assert "matmul runs on one node" in note


def test_two_modes_both_run(load):
    modes = "modes: [{name: local}, {name: local, env: {A: '1', B: 2}}], timeout: 5"
    suite = load(entry("matmul", keys=modes))
    first, second = suite.targets
    assert second.name != first.name
    assert second.placement.env == {"A": "1"}
    assert first.effort.timeout == 60
    assert "B is not set" in suite.notes[0]
