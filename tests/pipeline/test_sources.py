"""A model, weights or data file that changes during a run fails the jobs that use it."""

import os
import shutil

import pytest

from benchmill.machine.sources import SourceChanged
from benchmill.models import store
from benchmill.runner import guard
from tests.support import NETS, job_for, run_job

SELF_EDITING = """
from pathlib import Path
import torch

def build(batch):
    file = Path(__file__)
    text = file.read_text()
    file.write_text(text + "# edited")
    file.write_text(text)
    return torch.nn.Linear(2, 2), (torch.randn(batch, 2),)
"""


@pytest.fixture
def planned(tmp_path):
    shutil.copy(NETS, tmp_path)
    for name in ("w.pt", "helpers/layers.py", "images/cat/1.png", "images/cat/2.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("one")
    model = {"factory": "nets.py:classifier", "weights": "w.pt", "files": ["helpers"]}
    models = {"m": model | {"preprocess": {"resize": 16}}}
    keys = {"runtime": "onnxruntime", "precision": "int8", "data_dir": "images"}
    plan, _ = job_for(tmp_path, models=models, model="m", **keys)
    for build in plan.jobs.values():
        if graph := getattr(build, "graph", None):
            graph.parent.mkdir(parents=True, exist_ok=True)
            graph.touch()
    return {job.kind: job for job in plan.jobs.values()}


@pytest.mark.parametrize("edited", ["nets.py", "w.pt", "helpers/layers.py", "images/cat/2.png"])
def test_an_edit_after_planning_fails_the_jobs_that_use_the_file(tmp_path, planned, edited):
    (tmp_path / edited).write_text("edited")
    kinds = ["measure", "quantize"] + ([] if edited.startswith("images") else ["export"])
    for kind in kinds:
        outcome = guard.run_job(planned[kind])
        assert outcome.status == "failed"
        assert outcome.reason.startswith(f"{tmp_path / edited} changed during the run")
    assert not planned["measure"].model.folder.exists()


def test_a_removed_file_is_named_by_its_folder(tmp_path, planned):
    (tmp_path / "images/cat/1.png").unlink()
    assert f"a file in {tmp_path}/images was removed" in guard.run_job(planned["measure"]).reason


def test_an_edit_that_is_undone_within_a_job_leaves_nothing_in_the_cache(tmp_path):
    (tmp_path / "mine.py").write_text(SELF_EDITING)
    _, job = job_for(tmp_path, models={"m": {"factory": "mine.py:build"}}, model="m")
    outcome = run_job(job)
    assert "repeat 2" in (job.folder / "log").read_text()
    assert outcome.status == "failed" and "mine.py changed during the run" in outcome.reason
    assert list(job.model.folder.glob("[!.]*")) == []
    assert not (job.folder / "samples.json").exists()


def test_a_worker_caches_a_touched_model_but_not_an_edited_one(tmp_path):
    """The worker checks too, since the guard cannot clean up after kill -9."""
    file = shutil.copy(NETS, tmp_path / "mine.py")
    _, job = job_for(tmp_path, models={"m": {"factory": "mine.py:mlp"}}, model="m")
    text, times = file.read_text(), file.stat()
    file.write_text(text.replace("64", "48"))
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(SourceChanged):
        store.ensure(job.model)
    assert not any(job.model.folder.glob("facts*.json"))
    file.write_text(text)
    store.ensure(job.model)
    assert any(job.model.folder.glob("facts*.json"))
