"""Snakemake's flags do what they say, or are refused."""

import pytest

from tests.support import benchmill, job_for


@pytest.mark.parametrize(
    ("flags", "named"),
    [(["--sdm", "conda", "apptainer"], "conda"), (["--use-envmodules"], "env-modules")],
)
def test_an_environment_that_jobs_would_not_run_in_is_refused(tmp_path, flags, named):
    done = benchmill("run", "demo", *flags, cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and f"--sdm {named} cannot be used" in line
    assert not (tmp_path / "results").exists()


def test_a_dry_run_lists_the_builds_that_fresh_would_discard(tmp_path):
    _, job = job_for(tmp_path, model="nets:mlp", runtime="onnxruntime")
    job.graph.parent.mkdir(parents=True)
    job.graph.touch()
    alone = ("--set", "interleave=false")
    done = benchmill("run", "test.yaml", *alone, "--set", "fresh=true", "-n", cwd=tmp_path)
    assert f"Exporting {job.graph.parent.name}" in done.stdout + done.stderr
    assert job.graph.exists()
