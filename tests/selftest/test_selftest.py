import csv
import json
import os
import subprocess
import sys
from itertools import cycle

import pytest

from benchmill.config import load_mapping
from benchmill.results.status import Skipped
from benchmill.runtimes.registry import RUNTIMES
from benchmill.runtimes.relations import Relation, TimedSide
from benchmill.runtimes.tensorrt import relations as trtexec
from benchmill.selftest import verdict
from benchmill.selftest.relations import relations
from tests.analysis.made import command

# Torch is told that it has no fused attention kernel.
HANDICAP = """
import sys
if "benchmill.runner.forkserver" in sys.orig_argv:
    import torch
    torch.backends.cuda.enable_flash_sdp(False)
"""
SMALL = """
from benchmill.cli import app
from benchmill.runtimes import relations
relations.BERT |= {"layers": 1, "hidden_size": 48, "seq_len": 8}
app()
"""


def selftest(folder, how):
    flags = ["selftest", "--device=cpu", "--csv", "--only=pytorch fused"]
    (folder / "sitecustomize.py").write_text(HANDICAP if how == "handicap" else "")
    path = {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    program = [sys.executable, "-c", SMALL, *flags]
    done = subprocess.run(
        program, cwd=folder, env=os.environ | path, capture_output=True, text=True
    )
    (line,) = csv.DictReader(done.stdout.splitlines())
    return done.returncode, line, folder / done.stderr.split("Evidence: ")[1].strip()


@pytest.mark.parametrize("how, code, found", [("plain", 0, 1), ("handicap", 1, 0)])
def test_a_handicapped_runtime_fails_and_leaves_its_evidence(tmp_path, how, code, found):
    ended, line, evidence = selftest(tmp_path, how)
    assert (ended, float(line["ratio"]), line["expected"]) == (code, found, "1")
    assert line["verdict"] == ("fail" if code else "pass") and line["source"]
    (result,) = evidence.glob("*/result.json")
    assert json.loads(result.read_text())["findings"][0]["evidence"]["fused_attention"] == found
    assert {"run.json", "selftest.csv"} <= {path.name for path in evidence.iterdir()}


@pytest.mark.parametrize(
    ("speeds", "expected", "ratio"),
    [([3.0], "pass", 3), ([1.1], "fail", 1.1), ([3.0] * 7 + [0.1], "pass", 3)],
)
def test_a_slow_runtime_fails_and_a_stall_does_not(speeds, expected, ratio):
    relation = Relation(
        "fp16 over fp32", TimedSide({}), TimedSide({}), 1.5, float("inf"), "a source"
    )
    line = verdict.in_turns(relation, cycle(speeds).__next__, lambda: 1.0)
    assert (line.verdict, line.ratio, line.expected) == (expected, ratio, "1.5 or more")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_side_of_each_relation_is_one_valid_target(tmp_path, device):
    sides = [side for relation in relations(device) for side in relation.sides]
    suite = load_mapping(
        {"benchmarks": {f"b{n}": x.keys for n, x in enumerate(sides)}}, tmp_path, {}
    )
    assert (len(suite.targets), suite.notes) == (len(sides), ())


def test_a_cuda_graph_is_held_against_plain_launches():
    pairs = [x.sides for x in relations("cuda") if "CUDA graph over" in x.name]
    assert [[side.keys["cuda_graph"] for side in pair] for pair in pairs] == [[True, False]] * 3


def test_every_runtime_has_relations():
    sides = [side for device in ("cpu", "cuda") for x in relations(device) for side in x.sides]
    assert {side.keys.get("runtime", "pytorch") for side in sides} == set(RUNTIMES.usable)


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--only=nothing"], "matches no relation"), (["--only=("], "regular")]
)
def test_bad_input_is_named(flags, cause):
    result = command("selftest", *flags)
    assert result.exit_code == 2 and cause in result.stderr


@pytest.mark.parametrize("version, banner", [("10.16.1.11", 101601), ("11.4.0.106", 110400)])
def test_trtexec_replays_a_graph_without_copies(tmp_path, monkeypatch, version, banner):
    fake, times = tmp_path / "trtexec", tmp_path / "times.json"
    calls = json.dumps([{"computeMs": ms} for ms in (9, 2, 1)])
    fake.write_text(
        f"#!/bin/sh\necho '[TensorRT v{banner}]'; echo \"$@\" > {tmp_path}/flags\n"
        f"echo '{calls}' > {times}"
    )
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    program = trtexec.find_trtexec(version)
    assert trtexec.compute_seconds(program, version, tmp_path / "e", [2, 3], 0, times) == 0.002
    flags = (tmp_path / "flags").read_text().split()
    assert "--shapes=input_0:2x3" in flags
    assert ("--useCudaGraph" in flags) == ("--noDataTransfers" in flags) == (banner < 110000)
    with pytest.raises(Skipped, match="cannot load an engine"):
        trtexec.find_trtexec("10.13.0")
