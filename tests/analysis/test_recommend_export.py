"""What `recommend` says of exporting, and of what was not valid."""

import json
import shlex

import pytest

from benchmill.results.run import RunInfo, TargetFiles
from benchmill.spec.jobs import JOB_FILE
from tests.analysis.made import command, ended, figure, records, saved
from tests.support import job_for

SHARED = {"model": "m", "runtime": "onnxruntime", "scenario": "online"}


@pytest.fixture
def offer(tmp_path):
    """Return what `recommend` offers for the one target of a run, which has these columns."""
    (tmp_path / "net.py").write_text("")
    models = {"m": {"factory": "net.py:build"}}
    plan, job = job_for(tmp_path, model="m", models=models)
    (job.folder / JOB_FILE).write_text(job.model_dump_json())
    files = {"the one": TargetFiles.of(plan.folder, job.folder, None)}
    RunInfo(name="r", config={}, software={}, machines=[], targets=files).save(plan.folder)

    def offer(**columns):
        row = figure("the one", 10, precision="fp32", **SHARED)
        saved(plan.folder, [row.model_copy(update=columns)])
        result = command("recommend", plan.folder)
        assert result.exit_code == 0
        offered = result.stdout.partition("to ship it: ")[2].replace("\\\n", "")
        return shlex.split(offered.partition("\n")[0])

    return offer


def test_it_prints_the_command_that_ships_its_choice(offer, tmp_path):
    folder = str(tmp_path / "results/test")
    assert offer() == ["benchmill", "export", folder, "the one", "--output", "m-package"]


def test_it_offers_no_export_that_would_be_refused(offer, tmp_path):
    assert offer(params=json.dumps({"weights": "random"})) == []
    assert offer(runtime="a-plugins") == []
    assert offer(task="generation", runtime="endpoint", metric="token_throughput") == []
    assert offer(task="training", runtime="pytorch") == []
    (tmp_path / "net.py").write_text("# Edited since the run.")
    assert offer() == []


def test_it_tells_of_a_workload_with_nothing_valid_and_of_invalid_options(tmp_path):
    long, short = ({"params": f'{{"seq_len": {n}}}', **SHARED} for n in (64, 8))
    rows = [
        figure("long-fp32", 10, precision="fp32", **long),
        ended("long-int8", "invalid", precision="int8", **long),
        ended("short-int8", "invalid", precision="int8", **short),
        ended("other", "skipped", params='{"seq_len": 9}', **SHARED),
    ]
    result = command("recommend", saved(tmp_path, rows), "--csv")
    valid, nothing = records(result)
    assert "left out as invalid: (onnxruntime int8, batch 1)" in valid["note"]
    assert (nothing["workload"], nothing["target"]) == ("seq_len=8", "")
    assert "its rows are: invalid" in nothing["note"] and result.exit_code == 1
