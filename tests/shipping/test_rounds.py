"""When a round of `tune` is stopped, and what it keeps. The run itself is a fake."""

import math

import pytest

from benchmill.config import load_suite
from benchmill.deploy.tune.rounds import RoundRunner
from benchmill.machine.fingerprint import this_machine
from benchmill.pipeline.launch import Ending
from benchmill.planning.plan import Plan
from benchmill.results.outcome import Outcome
from benchmill.spec.jobs import needs
from tests.analysis.made import ended, figure, saved
from tests.support import write_config


@pytest.fixture
def suite(tmp_path):
    benchmark = {"task": "inference", "model": "nets:mlp", "runtime": ["pytorch", "onnxruntime"]}
    return load_suite(write_config(tmp_path, {"b": benchmark}), {})


def run(suite, monkeypatch, launch, targets, deadline=math.inf, planned_end=math.inf):
    def launch_apart(suite, flags, summary, should_stop):
        return launch(Plan(suite, this_machine(False)), should_stop)

    monkeypatch.setattr("benchmill.deploy.tune.rounds.launch_apart", launch_apart)
    return RoundRunner(suite, this_machine(False), []).run("1", targets, deadline, planned_end)


def test_late_builds_are_given_up_but_measuring_goes_on(suite, monkeypatch, tmp_path):
    answers = []

    def launch(plan, should_stop):
        answers.append(should_stop())
        (graph,) = needs(plan.selected[-1])
        Outcome(status="failed", ended=1.0).save(graph.parent)
        answers.append(should_stop())
        (graph.parent / "status.json").unlink()
        return Ending(0, saved(tmp_path, [figure("t", 1)]).parent)

    run(suite, monkeypatch, launch, suite.targets, planned_end=0)
    run(suite, monkeypatch, launch, suite.targets[1:], planned_end=0)  # Nothing else could run.
    assert answers == [True, False, False, False]


def test_a_stopped_round_keeps_the_targets_that_ended(suite, monkeypatch, tmp_path):
    rows = [figure("done", 1), ended("wrong", "invalid"), ended("cut", "failed")]

    def launch(plan, should_stop):
        assert should_stop()
        return Ending(1, saved(tmp_path, [*rows, ended("waiting", "not_run")]).parent)

    source = run(suite, monkeypatch, launch, suite.targets, deadline=0)
    assert [m.row.target for m in source.measurements] == ["done", "wrong"]


def test_only_targets_that_can_pause_are_interleaved(suite):
    rounds = RoundRunner(suite, this_machine(False), [])
    first, other = suite.targets
    assert rounds.interleaves(first, [other]) and not rounds.interleaves(first, [])
    server = {"scenario": "server", "max_latency": 50.0}
    assert not rounds.interleaves(first.applying(server), [other.applying(server)])
